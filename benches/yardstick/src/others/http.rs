//! HTTP caches. Each is keyed on the URI alone, which is less than tower-stampede looks at.

use crate::{
    backend::{HOUR, Loads},
    keys::Keys,
    measure::Contender,
    page::Pages,
};
use axum::{Router, body::Body};
use bytes::Bytes;
use hitbox::{Config, policy::PolicyConfig};
use hitbox_backend::{CacheBackend, format::RkyvFormat};
use hitbox_http::{
    extractors::Path,
    predicates::{NeutralRequestPredicate, NeutralResponsePredicate},
};
use hitbox_moka::MokaBackend;
use http::{Request, Response, Uri};
use http_body_util::Full;
use std::{collections::HashSet, fmt::Debug, hint::black_box};
use tower::{Layer, Service};
use tower_http_cache::{CacheLayer, StreamingPolicy, backend::memory::InMemoryBackend, policy::CachePolicy};

/// A service that answers the requests of [`Pages`], from any task.
pub trait Site:
    Service<Request<Body>, Response = Response<Self::Body>, Error: Debug, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
    type Body: http_body::Body<Data: Send, Error: Debug> + Send;
}

impl<S, B> Site for S
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: http_body::Body<Data: Send, Error: Debug> + Send,
{
    type Body = B;
}

/// A hit in memory in each of them, and the floor.
pub fn hits(keys: Keys, pages: &'static Pages) -> Vec<Contender> {
    let room = 2 * keys.count as u64;
    let moka = MokaBackend::builder().max_entries(room).value_format(RkyvFormat::new()).build();
    vec![
        pages.hits("axum-response-cache", keys, |loads| {
            let backend = loads.serving(|| pages.response().map(Body::from));
            axum_response_cache::CacheLayer::with_lifespan_and_keyer(HOUR, uri).layer(backend)
        }),
        pages.hits("tower-http-cache", keys, |loads| {
            tower_http_cache(InMemoryBackend::new(room), pages, loads)
        }),
        pages.hits("hitbox", keys, |loads| hitbox(moka, pages, loads)),
        floor(keys, pages),
    ]
}

/// The same request and the same reading, around the clone of a response that needs no looking up.
fn floor(keys: Keys, pages: &'static Pages) -> Contender {
    let ready: &[_] = (0..keys.count).map(|_| pages.response()).collect::<Vec<_>>().leak();
    let clone = async move |_: &mut (), number| {
        let key = keys.at(number);
        black_box(pages.request(key));
        pages.read(ready[key].clone().map(Full::new)).await
    };
    Contender::new("floor", (), clone).floor()
}

pub fn axum_response_cache(app: Router) -> Router {
    app.layer(axum_response_cache::CacheLayer::with_lifespan_and_keyer(HOUR, uri))
}

fn uri(request: &Request<Body>) -> Uri {
    request.uri().clone()
}

pub fn tower_http_cache<B>(store: B, pages: &'static Pages, loads: Loads) -> impl Site
where
    B: tower_http_cache::backend::CacheBackend,
{
    tower_http_cache_layer(store).layer(loads.serving(|| pages.response().map(Full::new)))
}

pub fn tower_http_cache_in_memory(room: u64) -> CacheLayer<InMemoryBackend> {
    tower_http_cache_layer(InMemoryBackend::new(room))
}

/// It clones its policy on every call, so the policy's sets are as small as they can be.
fn tower_http_cache_layer<B: tower_http_cache::backend::CacheBackend>(store: B) -> CacheLayer<B> {
    let streaming = StreamingPolicy {
        enabled: false,
        excluded_content_types: HashSet::new(),
        force_cache_content_types: HashSet::new(),
        ..StreamingPolicy::default()
    };
    let policy = CachePolicy::default().with_ttl(HOUR).with_statuses([200]).with_streaming_policy(streaming);
    CacheLayer::builder(store).policy(policy).respect_cache_control(false).build()
}

pub fn hitbox<B>(store: B, pages: &'static Pages, loads: Loads) -> impl Site
where
    B: CacheBackend + Clone + Send + Sync + 'static,
{
    let config = Config::builder()
        .request_predicate(NeutralRequestPredicate::<Body>::new())
        .response_predicate(NeutralResponsePredicate::<Full<Bytes>>::new())
        .extractor(Path::new("/products/{key}"))
        .policy(PolicyConfig::builder().ttl(HOUR).build())
        .build();
    let layer = hitbox_tower::Cache::builder().backend(store).config(config).build();
    layer.layer(loads.serving(|| pages.response().map(Full::new)))
}
