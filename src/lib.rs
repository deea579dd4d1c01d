//! Tower layers that keep a cache miss from becoming an outage.
//!
//! When a hot key expires or Redis dies, traffic falls on the database. These layers make one load for each key in
//! the whole fleet, serve stale values while it runs, and bound what reaches the backend whatever happens to Redis.
//!
//! ```
//! use axum::{Router, routing::get};
//! use std::time::Duration;
//! use tower_stampede::{Cache, StampedeLayer};
//!
//! let cache = Cache::http("catalog").build(); // `.redis(url)?` shares it with other nodes
//! let app: Router = Router::new()
//!     .route("/products/{id}", get(async || "a product"))
//!     .layer(StampedeLayer::new(&cache, Duration::from_secs(60)).limit(|limit| limit.max(16)));
//! ```
//!
//! **Authentication goes outside the cache**, since a hit skips everything inside it.
//!
//! A [`Cache`] holds the state, for HTTP, gRPC or any service with a key. [`StampedeLayer`] is these five in order:
//!
//! | Layer | Job |
//! |---|---|
//! | [`SwrLayer`] | Serves from memory and Redis, loads once per fleet, serves stale, refreshes |
//! | [`NegativeCacheLayer`] | Remembers absences |
//! | [`SingleFlightLayer`] | Coalesces in one process, and stores nothing |
//! | [`CircuitBreakerLayer`] | Stops calling a failing backend |
//! | [`ConcurrencyLimitLayer`] | Bounds calls in flight, and sheds the excess |
//!
//! The [manual] explains them, and [lists the cargo features](manual::choosing#cargo-features).
#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// What only these features call is left in place without them, so that the read path needs no `cfg`.
#![cfg_attr(not(all(feature = "key-filter", feature = "redis", feature = "snapshot")), allow(dead_code))]

#[cfg(feature = "admin")]
mod admin;
mod background;
mod cache;
mod clock;
#[cfg(feature = "config")]
mod config;
mod error;
mod layer;
mod policy;
mod protocol;
#[cfg(feature = "reqwest")]
mod reqwest_client;
mod signal;
mod single_flight;
mod store;
mod telemetry;
mod warm_up;
#[cfg(feature = "write-behind")]
pub mod write_behind;

#[cfg(feature = "admin")]
pub use admin::Admin;
#[cfg(feature = "key-filter")]
pub use cache::KeyScan;
pub use cache::{
    CacheBuilder, Explanation, Invalidation, KeyState, ParseTokenError, PendingInvalidation, WriteToken,
    context::LoadContext, future::CacheFuture, handle::Cache,
};
pub use error::{Cause, ConfigError, Error};
pub use layer::{
    admission::NoFallback,
    breaker::{
        CircuitBreaker, CircuitBreakerLayer, CircuitBy, CircuitMode, CircuitState, FailureIf,
        ResponseClassifier, WithRule,
    },
    cached::Cached,
    limit::{ConcurrencyLimit, ConcurrencyLimitLayer, LimitState},
    negative::NegativeCacheLayer,
    single_flight::SingleFlightLayer,
    stampede::{Stampede, StampedeLayer},
    swr::SwrLayer,
};
pub use policy::{Lifetime, MissReason, Tags};
#[cfg(feature = "grpc")]
pub use protocol::grpc::Grpc;
pub use protocol::{
    Blame, Classify, Health,
    caching::{Protocol, Storage, Target},
    http::{Http, Invalidates, KeyPart},
    keyed::{Keyed, Values},
    message::{
        Head,
        body::{Body, BodyError},
        fields::remove_hop_by_hop,
    },
    plain::Plain,
};
#[cfg(feature = "reqwest")]
pub use reqwest_client::StampedeMiddleware;
#[cfg(feature = "redis")]
pub use store::redis::{RedisLink, RedisLinkBuilder};
pub use telemetry::{RedisStats, Stats};
pub use warm_up::{WarmUp, WarmUpProgress, Warming};
#[cfg(feature = "config")]
pub use {
    cache::CacheConfig,
    layer::{breaker::BreakerConfig, limit::LimitConfig},
};

/// The manual. Its code is compiled and run by the tests.
#[cfg(any(doc, all(doctest, feature = "redis")))]
// The conditions in here only say which pages are tested, so they must not become feature badges.
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod manual;

/// Property tests draw the same cases on every run, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config { failure_persistence: None, ..Config::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, ..config }
}
