//! Remembers what does not exist.

use super::cached::Cached;
use crate::{
    Cache,
    cache::call::{Mode, Policy},
    policy::Lifetime,
    protocol::caching::Storage,
};
use std::time::Duration;
use tower::Layer;

/// Remembers absences (404 and 410, `NOT_FOUND`, or what `absent_if` names), and turns away keys that the cache's
/// validator or filter rules out.
///
/// Beneath an [`SwrLayer`](crate::SwrLayer) it gives that layer's absences their lifetime, so that they reach the whole
/// fleet. Elsewhere it keeps them in memory. They have room of their own, and never evict a value.
///
/// ```
/// # use {axum::Router, std::time::Duration, tower_stampede::{Cache, NegativeCacheLayer}};
/// let cache = Cache::http("catalog").build();
/// let app: Router = Router::new().layer(NegativeCacheLayer::new(&cache, Duration::from_secs(10)));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NegativeCacheLayer<P: Storage> {
    cache: Cache<P>,
    lifetime: Duration,
}

impl<P: Storage> NegativeCacheLayer<P> {
    /// Absences last for at most `lifetime`, unless they state their own.
    pub fn new(cache: &Cache<P>, lifetime: Duration) -> Self {
        Self { cache: cache.clone(), lifetime }
    }
}

impl<P: Storage, S> Layer<S> for NegativeCacheLayer<P> {
    type Service = Cached<P, S>;

    fn layer(&self, inner: S) -> Cached<P, S> {
        let lifetime = Lifetime::new(Duration::ZERO).absent_for(self.lifetime);
        let mode = Mode { stores_values: false, stores_absences: true, coalesces: false, is_layer: true };
        Cached::new(&self.cache, Policy { mode, lifetime }, inner)
    }
}
