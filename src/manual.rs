/// `build.rs` has copied each page, with its links rewritten. A page's code is tested if the features that it needs are on.
macro_rules! pages {
    ($($page:ident $(if $features:meta)?),* $(,)?) => {
        $(
            $(#[cfg(any(not(doctest), $features))])?
            #[doc = include_str!(concat!(env!("OUT_DIR"), "/", stringify!($page), ".md"))]
            pub mod $page {}
        )*
    };
}

pages! {
    architecture,
    benchmarks,
    choosing,
    grpc if feature = "grpc",
    harness,
    http,
    layers,
    operations if all(feature = "admin", feature = "config"),
    promises,
    protection,
    redis,
    replay,
    repositories,
    reqwest if feature = "reqwest",
    scenarios,
    writes if feature = "write-behind",
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
