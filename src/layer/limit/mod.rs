//! Bounds the calls in flight.

mod adaptive;
#[cfg(feature = "config")]
mod config;
mod limiter;
mod permit;
mod pressure;
mod queue;
mod rate;
mod sampling;
mod service;
mod settings;
#[cfg(test)]
mod tests;
mod wait;

#[cfg(feature = "config")]
pub use config::LimitConfig;
pub use limiter::{LimitState, Limiter};
pub use service::ConcurrencyLimit;

use self::settings::LimitSettings;
use super::admission::NoFallback;
use crate::{
    Http, Plain,
    error::{or_panic, require},
};
use std::{ops::RangeInclusive, sync::Arc, time::Duration};

/// Bounds the calls in flight. The rest wait in a bounded queue, and are shed if that goes on growing.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_stampede::ConcurrencyLimitLayer;
///
/// let limit = ConcurrencyLimitLayer::http().max(16);
/// let app: Router = Router::new().route("/products", get(async || "[]")).layer(limit.clone());
///
/// assert_eq!(limit.state().in_flight, 0);
/// ```
///
/// Without [`max`](Self::max) the limit grows while callers wait, and sheds only for a backend that is shown to be
/// crowded. A call made inside a permitted call borrows that call's permit. Put the layer last, next to the backend.
/// Callers are admitted in order of arrival and ahead of background refreshes; a dropped call frees its place at once.
///
/// Every clone of the layer, and every service made by one, counts against the same limit. Changing a setting
/// starts a new count, so configure first and clone afterwards.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConcurrencyLimitLayer<P, F = NoFallback> {
    protocol: P,
    pub(crate) limiter: Arc<Limiter>,
    fallback: F,
}

impl ConcurrencyLimitLayer<Http> {
    /// A limit for HTTP. A call that is shed gets a 503 with `Retry-After`.
    pub fn http() -> Self {
        Self::with_protocol(Http::default(), "http")
    }
}

#[cfg(feature = "grpc")]
impl ConcurrencyLimitLayer<crate::Grpc> {
    /// A limit for gRPC. A call that is shed gets `RESOURCE_EXHAUSTED`.
    pub fn grpc() -> Self {
        Self::with_protocol(crate::Grpc::default(), "grpc")
    }
}

impl ConcurrencyLimitLayer<Plain> {
    /// A limit for any service. A call that is shed gets [`Error::Shed`](crate::Error::Shed).
    pub fn plain() -> Self {
        Self::with_protocol(Plain, "plain")
    }
}

impl<P> ConcurrencyLimitLayer<P> {
    /// A limit for a protocol of your own, which [`Classify`](crate::Classify) describes.
    pub fn new(protocol: P) -> Self {
        Self::with_protocol(protocol, "custom")
    }

    pub(crate) fn with_protocol(protocol: P, name: &str) -> Self {
        Self { protocol, limiter: Limiter::new(LimitSettings::new(name)), fallback: NoFallback }
    }

    /// Sends the reads that would be shed to another service, such as a replica, under that service's own limit.
    ///
    /// No cache stores its answers. Background refreshes and HTTP methods that write never reach it.
    ///
    /// ```
    /// use tower::{Layer, ServiceBuilder, service_fn};
    /// use tower_stampede::{CircuitBreakerLayer, ConcurrencyLimitLayer};
    /// # let primary = service_fn(async |id: u64| Ok::<_, std::io::Error>(id));
    /// # let replica = service_fn(async |id: u64| Ok::<_, std::io::Error>(id));
    ///
    /// let replica = ConcurrencyLimitLayer::plain().name("replica").max(8).layer(replica);
    /// let products = ServiceBuilder::new()
    ///     .layer(CircuitBreakerLayer::plain().fallback(replica.clone()))
    ///     .layer(ConcurrencyLimitLayer::plain().max(16).fallback(replica))
    ///     .service(primary);
    /// ```
    pub fn fallback<Q, S>(
        self,
        fallback: ConcurrencyLimit<Q, S>,
    ) -> ConcurrencyLimitLayer<P, ConcurrencyLimit<Q, S>> {
        self.with_fallback(fallback)
    }

    pub(crate) fn with_fallback<F>(self, fallback: F) -> ConcurrencyLimitLayer<P, F> {
        ConcurrencyLimitLayer { protocol: self.protocol, limiter: self.limiter, fallback }
    }
}

impl<P, F> ConcurrencyLimitLayer<P, F> {
    /// Names the limit in metrics and logs. The default is the name of its protocol or cache.
    pub fn name(self, name: &str) -> Self {
        self.set(|settings| settings.name = name.into())
    }

    /// Fixes the limit, typically at this process's share of the backend's pool.
    ///
    /// # Panics
    /// If `calls` is 0.
    #[track_caller]
    pub fn max(self, calls: usize) -> Self {
        self.set(|settings| settings.range = calls..=calls)
    }

    /// Lets the limit adapt within `range`, from 32 or the nearest value in it. By default it is at least 2, has no
    /// upper bound, and exempts routes that are shown to be independent. A range that you set bounds every route.
    ///
    /// # Panics
    /// If `range` is empty or includes 0.
    #[track_caller]
    pub fn adaptive(self, range: RangeInclusive<usize>) -> Self {
        self.set(|settings| settings.range = range)
    }

    /// How many calls may wait. With 0, a call that finds the limit reached is shed.
    ///
    /// The default is 1,024 for a fixed limit or a rate. An adaptive limit and direct loads have no bound.
    pub fn queue(self, queue_capacity: usize) -> Self {
        self.set(|settings| settings.queue_capacity = Some(queue_capacity))
    }

    /// The longest that a call waits in the queue.
    ///
    /// The default is 1 s for a fixed limit or a rate. An adaptive limit has no bound, and nor has a direct load, such
    /// as [`get_or_load`](crate::Cache::get_or_load)'s.
    pub fn max_wait(self, wait: Duration) -> Self {
        self.set(|settings| settings.max_wait = Some(wait))
    }

    /// The longest wait under overload, which is a queue that still grows after one and a half call times, or 200 ms
    /// if that is longer. The default is 50 ms.
    pub fn overload_wait(self, wait: Duration) -> Self {
        self.set(|settings| settings.overload_wait = wait)
    }

    /// Also starts no more than `calls` calls every `per`, evenly spaced. After a lull, a tenth of them may
    /// start at once. Calls wait for their turn in the same queue.
    ///
    /// # Panics
    /// If `calls` or `per` is zero.
    #[track_caller]
    pub fn rate(self, calls: u32, per: Duration) -> Self {
        self.set(|settings| settings.rate = Some((calls, per)))
    }

    /// Counts a call as in flight until its response body ends or is dropped, not just until the head.
    /// For backends that keep a connection busy while they stream.
    pub fn hold_until_body_ends(self) -> Self {
        self.set(|settings| settings.hold_until_body_ends = true)
    }

    /// The limit and its use at this moment.
    pub fn state(&self) -> LimitState {
        self.limiter.state()
    }

    /// Fixes the limit at `calls` while the program runs, for every clone of the layer. `None` returns to its settings.
    ///
    /// Calls in flight go on, so a lower limit holds once enough of them have ended.
    ///
    /// # Panics
    /// If `calls` is 0.
    #[track_caller]
    pub fn force(&self, calls: Option<usize>) {
        or_panic(require(calls != Some(0), "force", "must be at least 1"));
        self.limiter.force(calls);
    }

    #[track_caller]
    fn set(self, change: impl FnOnce(&mut LimitSettings)) -> Self {
        let mut settings = self.limiter.settings.clone();
        change(&mut settings);
        or_panic(settings.check());
        Self { limiter: Limiter::new(settings), ..self }
    }
}
