//! Makes identical requests wait for one another.

use super::cached::Cached;
use crate::{
    Cache,
    cache::call::{Mode, Policy},
    protocol::caching::Storage,
};
use std::time::Duration;
use tower::Layer;

/// Gives requests with the same key, in this process and at the same time, one call of the backend. It stores nothing.
///
/// The call goes on if its caller leaves. A private answer is never shared, and nor is one from before an
/// [`invalidate`](Cache::invalidate). Beneath an [`SwrLayer`](crate::SwrLayer), which coalesces too, it steps aside.
///
/// ```
/// # use {axum::{Router, routing::get}, tower_stampede::{Cache, SingleFlightLayer}};
/// let cache = Cache::http("reports").build();
/// let app: Router = Router::new().route("/", get(async || "totals")).layer(SingleFlightLayer::new(&cache));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SingleFlightLayer<P: Storage> {
    cache: Cache<P>,
}

impl<P: Storage> SingleFlightLayer<P> {
    /// Every service of every such layer of `cache` shares its flights.
    pub fn new(cache: &Cache<P>) -> Self {
        Self { cache: cache.clone() }
    }
}

impl<P: Storage, S> Layer<S> for SingleFlightLayer<P> {
    type Service = Cached<P, S>;

    fn layer(&self, inner: S) -> Cached<P, S> {
        let lifetime = Duration::ZERO.into();
        let mode = Mode { stores_values: false, stores_absences: false, coalesces: true, is_layer: true };
        Cached::new(&self.cache, Policy { mode, lifetime }, inner)
    }
}
