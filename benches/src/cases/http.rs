//! An HTTP call, from building the request to dropping the response, without a socket.

use super::{OURS, Recipe, build, grpc, zipf};
use axum::{Router, body::Body};
use http::Request;
use http_body_util::Full;
use tower::{Layer, service_fn};
use tower_stampede::{Cache, StampedeLayer};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    keys::Keys,
    measure::{Case, Contender, ask},
    others::{self, http::Site},
    page::Pages,
};

/// What Chrome sends when it follows a link, without its cookies.
const BROWSER: &[(&str, &str)] = &[
    ("host", "shop.example.com"),
    ("connection", "keep-alive"),
    ("sec-ch-ua", r#""Chromium";v="140", "Not=A?Brand";v="24", "Google Chrome";v="140""#),
    ("sec-ch-ua-mobile", "?0"),
    ("sec-ch-ua-platform", r#""Linux""#),
    ("upgrade-insecure-requests", "1"),
    ("user-agent", "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0.0.0 Safari/537.36"),
    ("accept", "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8"),
    ("sec-fetch-site", "same-origin"),
    ("sec-fetch-mode", "navigate"),
    ("sec-fetch-user", "?1"),
    ("sec-fetch-dest", "document"),
    ("referer", "https://shop.example.com/"),
    ("accept-encoding", "gzip, deflate, br, zstd"),
    ("accept-language", "en-US,en;q=0.9"),
];

const TWICE: Goal = Goal::lead(2.0).above_the_floor();
const AHEAD: Goal = Goal::lead_on_one_thread(1.2);

const CASES: &[Recipe] = &[
    ("HTTP hit, 1 KiB, hot key", |name| Case { goal: TWICE, ..hit(name, Keys::hot(), Pages::new(1, 1024)) }),
    ("HTTP hit, 1 KiB, Zipf over 10,000", |name| Case {
        goal: TWICE,
        ..hit(name, zipf(), Pages::new(10_000, 1024))
    }),
    ("HTTP hit, 15 browser headers", |name| Case {
        goal: AHEAD,
        ..hit(name, zipf(), Pages::with_headers(10_000, 1024, BROWSER))
    }),
    ("HTTP hit in an Axum router", |name| Case { goal: AHEAD, ..routed(name, zipf()) }),
    ("gRPC hit, 1 KiB", |name| grpc::hit(name, zipf())),
];

pub fn cases(only: &str) -> impl Iterator<Item = Case> {
    build(CASES, only)
}

/// Our hit on 1 KiB pages, for other cases to be compared with.
pub fn plain_hit(name: &'static str, keys: Keys) -> Contender {
    ours(name, keys, Pages::new(keys.count, 1024))
}

fn ours(name: &'static str, keys: Keys, pages: &'static Pages) -> Contender {
    let cache = Cache::http("bench").build();
    pages.hits(name, keys, |loads| site(&cache, pages, loads))
}

pub fn site(cache: &Cache<tower_stampede::Http>, pages: &'static Pages, loads: Loads) -> impl Site + use<> {
    StampedeLayer::new(cache, HOUR).layer(loads.serving(|| pages.response().map(Body::from)))
}

pub fn cached(app: Router) -> Router {
    app.layer(StampedeLayer::new(&Cache::http("bench").build(), HOUR))
}

pub fn hit(name: &'static str, keys: Keys, pages: &'static Pages) -> Case {
    Case {
        name,
        goal: Goal::default(),
        ours: ours(OURS, keys, pages),
        rivals: others::http::hits(keys, pages),
    }
}

/// The layer as an application has it: on a route, which Axum clones for each call.
fn routed(name: &'static str, keys: Keys) -> Case {
    let pages = Pages::new(keys.count, 1024);
    let routed = |name, layer: fn(Router) -> Router| {
        pages.hits(name, keys, |loads| layer(pages.router(loads)).with_state(()))
    };
    let bare = Contender::new(
        "no cache",
        pages.router(Loads::default()).with_state(()),
        async move |app: &mut Router, number| {
            pages.read(ask(app, pages.request(keys.at(number))).await).await
        },
    );
    Case {
        name,
        goal: Goal::default(),
        ours: routed(OURS, cached),
        rivals: vec![routed("axum-response-cache", others::http::axum_response_cache), bare.floor()],
    }
}

/// Every key is new, and the cache fills within the first rounds. The backend yields once.
pub fn miss(name: &'static str) -> Case {
    fn missing(name: &'static str, site: impl Site, pages: &'static Pages) -> Contender {
        Contender::new(name, site, async move |site, number| {
            let request =
                Request::get(format!("/products/{number}")).body(Body::empty()).expect("a valid URI");
            pages.read(ask(site, request).await).await
        })
        .spawning()
    }
    let (pages, loads) = (Pages::new(0, 1024), Loads::default());
    let backend = service_fn(move |_: Request<Body>| loads.yielding(pages.response().map(Full::new)));
    // Both have room for about 2,300 pages.
    let cache = Cache::http("bench").max_bytes(4 << 20).build();
    let rival = others::http::tower_http_cache_in_memory(2300).layer(backend);
    Case {
        name,
        goal: Goal::lead_on_one_thread(2.0),
        ours: missing(OURS, StampedeLayer::new(&cache, HOUR).layer(backend), pages),
        rivals: vec![missing("tower-http-cache", rival, pages), missing("no cache", backend, pages).floor()],
    }
}
