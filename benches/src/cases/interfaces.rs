//! Each convenient interface, beside the plain one that it wraps.

use super::{OURS, named};
use axum::{Router, body::Body, response::IntoResponse, routing::get};
use http::Request;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use std::{convert::Infallible, net::SocketAddr};
use tower::Layer;
use tower_stampede::{
    Cache, CacheBuilder, Http, Invalidates, Lifetime, StampedeLayer, StampedeMiddleware, Tags, Values,
};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    keys::Keys,
    measure::{Case, Contender, ask, block_on, hitting},
    page::Pages,
};

type Names = Cache<Values<String, u64>>;

pub fn cases() -> impl Iterator<Item = Case> {
    let cases: [fn() -> Case; _] = [
        || borrowed_hit(16),
        || borrowed_hit(500),
        get_hit,
        || invalidate_many(10),
        || invalidate_many(1000),
        || route_rules(1),
        || route_rules(30),
        || handlers_terms(1),
        || handlers_terms(100),
        || reqwest_hit(1024),
        || reqwest_hit(512 << 10),
        reqwest_bypass,
    ];
    cases.into_iter().map(|case| case())
}

fn beside(name: String, ours: Contender, plain: Vec<Contender>) -> Case {
    Case { name: named(name), goal: Goal::default(), ours, rivals: plain }
}

fn names(keys: Keys, length: usize) -> &'static [String] {
    (0..keys.count).map(|key| format!("{key:0length$}")).collect::<Vec<_>>().leak()
}

async fn get_owned(cache: &Names, name: &str, loads: Loads) -> u64 {
    let load = async move || {
        loads.add();
        Ok::<_, Infallible>(1)
    };
    cache.get_or_load(name.to_owned(), HOUR, load).await.expect("an answer")
}

fn owned_hits(keys: Keys, names: &'static [String]) -> Contender {
    let build = |loads| (Cache::values("bench").build(), loads);
    hitting("`get_or_load`", keys, build, async |(cache, loads), key| {
        get_owned(cache, &names[key], *loads).await
    })
}

fn borrowed_hit(length: usize) -> Case {
    let keys = Keys::zipf(3000);
    let names = names(keys, length);
    let build = |loads| (Cache::values("bench").build(), loads);
    let ours = hitting(OURS, keys, build, async |(cache, loads): &mut (Names, Loads), key| {
        let loads = *loads;
        let load = async move |_| {
            loads.add();
            Ok::<_, Infallible>(1)
        };
        cache.get_or_load_ref(names[key].as_str(), HOUR, load).await.expect("an answer")
    });
    beside(format!("`get_or_load_ref` hit, keys of {length} bytes"), ours, vec![owned_hits(keys, names)])
}

fn get_hit() -> Case {
    let (keys, cache) = (Keys::zipf(3000), Cache::values("bench").build());
    let names = names(keys, 16);
    block_on(async {
        for name in names {
            get_owned(&cache, name, Loads::default()).await;
        }
    });
    let ours = Contender::new(OURS, cache, async move |cache: &mut Names, number| {
        cache.get(names[keys.at(number)].as_str()).await.expect("a hit")
    });
    beside("`get` hit, keys of 16 bytes".into(), ours, vec![owned_hits(keys, names)])
}

/// The time is for each key.
fn invalidate_many(size: u64) -> Case {
    let cache = || Cache::<Values<u64, u64>>::values("bench").build();
    let keys: &[u64] = (0..size).collect::<Vec<_>>().leak();
    let ours = Contender::new(OURS, cache(), async move |cache, number| {
        if number.is_multiple_of(size) {
            cache.invalidate_many(keys).await;
        }
    });
    let plain = Contender::new("`invalidate`", cache(), async move |cache, number| {
        cache.invalidate(&(number % size)).await
    });
    beside(format!("`invalidate_many`, for each of {size} keys"), ours, vec![plain])
}

fn route_rules(count: usize) -> Case {
    let keys = Keys::zipf(3000);
    let pages = Pages::new(keys.count, 1024);
    let hits = |name, cache: CacheBuilder<Http>| {
        pages.hits(name, keys, |loads| {
            pages.router(loads).layer(StampedeLayer::new(&cache.build(), HOUR)).with_state::<()>(())
        })
    };
    let with_rules = (0..count).fold(Cache::http("bench"), |cache, number| {
        cache
            .bypass_route(&format!("/route{number}/{{id}}"))
            .on_write(&format!("/other{number}"), Invalidates::Nothing)
    });
    beside(
        format!("Hit in a router, with {count} `bypass_route` and `on_write`"),
        hits(OURS, with_rules),
        vec![hits("no rules", Cache::http("bench"))],
    )
}

fn handlers_terms(count: usize) -> Case {
    fn missing(name: &'static str, app: Router) -> Contender {
        let cache = Cache::http("bench").max_bytes(4 << 20).build();
        let app = app.layer(StampedeLayer::new(&cache, HOUR)).with_state(());
        Contender::new(name, app, async |app: &mut Router, number| {
            let request =
                Request::get(format!("/products/{number}")).body(Body::empty()).expect("a valid URI");
            yardstick::page::drain(ask(app, request).await).await
        })
        .spawning()
    }
    let tags: &[String] = (0..count).map(|tag| format!("product:{tag}")).collect::<Vec<_>>().leak();
    let terms = get(async move || (Lifetime::new(HOUR), Tags::new(tags), "a product").into_response());
    let headers = get(async move || {
        ([("cache-control", "max-age=3600".into()), ("cache-tag", tags.join(","))], "a product")
            .into_response()
    });
    let app = |handler| Router::new().route("/products/{id}", handler);
    beside(
        format!("Miss with a `Lifetime` and {count} `Tags`"),
        missing(OURS, app(terms)),
        vec![missing("as headers", app(headers))],
    )
}

/// Serves `pages` on loopback, until the process ends.
fn serve(pages: &'static Pages) -> SocketAddr {
    let listener = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).expect("a free port");
    let address = listener.local_addr().expect("an address");
    tokio::spawn(axum::serve(listener, pages.router(Loads::default())).into_future());
    address
}

fn http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().expect("a client")
}

fn cached_client(cache: &Cache<Http>) -> ClientWithMiddleware {
    let middleware = StampedeMiddleware::new(StampedeLayer::new(cache, HOUR), http_client());
    ClientBuilder::new(http_client()).with(middleware).build()
}

fn fetching(name: &'static str, client: ClientWithMiddleware, url: &reqwest::Url, size: usize) -> Contender {
    let url = url.clone();
    let fetch = async move |(client, url): &mut (ClientWithMiddleware, reqwest::Url), _| {
        let body = client.get(url.clone()).send().await.expect("an answer").bytes().await.expect("a body");
        assert_eq!(body.len(), size);
    };
    block_on(fetch(&mut (client.clone(), url.clone()), 0));
    Contender::new(name, (client, url), fetch)
}

/// A middleware that answers at once, which is what reqwest itself costs.
struct Ready(http::Response<bytes::Bytes>);

#[async_trait::async_trait]
impl Middleware for Ready {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut http::Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        Ok(self.0.clone().into())
    }
}

fn reqwest_hit(size: usize) -> Case {
    let (pages, cache) = (Pages::new(1, size), Cache::http("bench").build());
    let url = format!("http://{}/products/0", serve(pages)).parse().expect("a URL");
    let ready = ClientBuilder::new(http_client()).with(Ready(pages.response())).build();
    let layer = pages.hits("the layer alone", Keys::hot(), |loads| {
        StampedeLayer::new(&Cache::http("bench").build(), HOUR)
            .layer(loads.serving(|| pages.response().map(Body::from)))
    });
    let plain = vec![layer, fetching("reqwest with a ready answer", ready, &url, size).floor()];
    beside(
        format!("reqwest hit, {} KiB", size >> 10),
        fetching(OURS, cached_client(&cache), &url, size),
        plain,
    )
}

/// Over loopback.
fn reqwest_bypass() -> Case {
    let (pages, cache) = (Pages::new(1, 1024), Cache::http("bench").bypass_route("/*").build());
    let url = format!("http://{}/products/0", serve(pages)).parse().expect("a URL");
    let plain = fetching("reqwest", ClientBuilder::new(http_client()).build(), &url, 1024);
    beside(
        "reqwest bypass, over loopback".into(),
        fetching(OURS, cached_client(&cache), &url, 1024),
        vec![plain],
    )
}
