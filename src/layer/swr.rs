//! Stores answers, and keeps serving them while they are renewed.

use super::cached::Cached;
use crate::{
    Cache,
    cache::call::{Mode, Policy},
    policy::{Lifetime, lifetime_setters},
    protocol::caching::Storage,
};
use tower::Layer;

/// Answers from memory and Redis; on a miss runs one load for each key in the whole fleet; serves stale and refreshes.
///
/// It goes outermost, so that a hit waits for nothing. A load goes on if its caller leaves. It stores an absence only
/// if a [`NegativeCacheLayer`](crate::NegativeCacheLayer) beneath it, or the answer itself, gives that a lifetime.
///
/// ```
/// # use {axum::{Router, routing::get}, std::time::Duration, tower_stampede::{Cache, SwrLayer}};
/// let cache = Cache::http("news").build();
/// let swr = SwrLayer::new(&cache, Duration::from_secs(60)).stale_if_error(Duration::from_secs(600));
/// let app: Router = Router::new().route("/", get(async || "headlines")).layer(swr);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SwrLayer<P: Storage> {
    cache: Cache<P>,
    lifetime: Lifetime,
}

impl<P: Storage> SwrLayer<P> {
    /// Values are fresh for `lifetime`, unless they state their own.
    pub fn new(cache: &Cache<P>, lifetime: impl Into<Lifetime>) -> Self {
        Self { cache: cache.clone(), lifetime: lifetime.into() }
    }

    pub(super) fn lifetime(&mut self) -> &mut Lifetime {
        &mut self.lifetime
    }

    lifetime_setters!(lifetime);
}

impl<P: Storage, S> Layer<S> for SwrLayer<P> {
    type Service = Cached<P, S>;

    fn layer(&self, inner: S) -> Cached<P, S> {
        Cached::new(&self.cache, Policy { mode: Mode::SWR, lifetime: self.lifetime }, inner)
    }
}
