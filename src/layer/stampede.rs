//! The five layers in the right order.

use super::cached::Cached;
use crate::{
    Cache, CircuitBreaker, CircuitBreakerLayer, CircuitState, ConcurrencyLimit, ConcurrencyLimitLayer, Error,
    Keyed, LimitState, NoFallback, SwrLayer,
    clock::Clock,
    policy::{Lifetime, lifetime_setters},
    protocol::{
        caching::Storage,
        keyed::{Key, Value},
        message::Message,
    },
};
use std::time::Duration;
use tower::{BoxError, Layer, Service, ServiceExt, util::BoxCloneService};

/// The service of a [`StampedeLayer`], for naming a wrapped client in a struct field.
///
/// ```
/// # use {std::{io, time::Duration}, tower::{Layer, service_fn, util::BoxCloneService}};
/// # use tower_stampede::{Cache, Stampede, StampedeLayer, Values};
/// struct Shop {
///     prices: Stampede<Values<u64, u64>, BoxCloneService<u64, u64, io::Error>>,
/// }
///
/// let backend = BoxCloneService::new(service_fn(async |id: u64| io::Result::Ok(id * 100)));
/// let cache = Cache::values("prices").build();
/// let shop = Shop { prices: StampedeLayer::new(&cache, Duration::from_secs(60)).layer(backend) };
/// ```
pub type Stampede<P, S, F = NoFallback> =
    Cached<P, CircuitBreaker<P, ConcurrencyLimit<P, <P as Wraps<S>>::Inner, F>, F>>;

/// How the preset holds its inner service.
#[diagnostic::on_unimplemented(
    message = "a `Cache<{Self}>` does not fit the service `{S}`",
    note = "the service must be `Clone + Send`, take the cache's request type and answer with its value type"
)]
pub trait Wraps<S>: Storage {
    type Inner;

    fn wrap(inner: S) -> Self::Inner;
}

impl<P: Storage + Message, S> Wraps<S> for P {
    type Inner = S;

    fn wrap(inner: S) -> S {
        inner
    }
}

/// Erased, since a type that mentions `BoxError` cannot be awaited inside `tokio::spawn`: the compiler forgets that
/// its lifetime is `'static` ("implementation of `From` is not general enough").
impl<Req: 'static, K: Key, V: Value, S> Wraps<S> for Keyed<Req, K, V>
where
    S: Service<Req, Response = V, Error: Into<BoxError> + 'static, Future: Send + 'static>
        + Clone
        + Send
        + 'static,
{
    type Inner = BoxCloneService<Req, V, Error>;

    fn wrap(inner: S) -> Self::Inner {
        BoxCloneService::new(inner.map_err(Error::from_backend))
    }
}

/// Caching, absences, coalescing, a circuit breaker and a concurrency limit, in that order.
///
/// It serves nothing stale until asked to. Every service that it makes shares one breaker and one limit.
///
/// ```
/// # use {axum::{Router, routing::get}, std::time::Duration, tower_stampede::{Cache, StampedeLayer}};
/// let cache = Cache::http("catalog").build();
/// let stampede = StampedeLayer::new(&cache, Duration::from_secs(60))
///     .stale_while_revalidate(Duration::from_secs(30))
///     .limit(|limit| limit.max(16));
/// let app: Router = Router::new().route("/products", get(async || "[]")).layer(stampede);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct StampedeLayer<P: Storage, F = NoFallback> {
    /// It coalesces, and all that a negative layer beneath it would add is the lifetime of an absence.
    swr: SwrLayer<P>,
    breaker: CircuitBreakerLayer<P>,
    limit: ConcurrencyLimitLayer<P>,
    fallback: F,
}

impl<P: Storage> StampedeLayer<P> {
    /// Values are fresh for `lifetime`, unless they state their own.
    pub fn new(cache: &Cache<P>, lifetime: impl Into<Lifetime>) -> Self {
        Self {
            swr: SwrLayer::new(cache, lifetime.into().or_default_absence()),
            breaker: CircuitBreakerLayer::for_cache(cache),
            limit: ConcurrencyLimitLayer::for_cache(cache),
            fallback: NoFallback,
        }
    }

    /// Sends the reads that the breaker or the limit turns away to another service, such as a replica, under
    /// that service's own limit. Its answers are never stored.
    ///
    /// ```
    /// # use {axum::{Router, routing::*}, std::time::Duration, tower::Layer, tower_stampede::*};
    /// # let cache = Cache::http("catalog").build();
    /// # let primary: Router = Router::new().route("/products", get(async || "[]"));
    /// let replica: MethodRouter = get(async || "from the replica");
    /// let replica = ConcurrencyLimitLayer::http().name("replica").max(8).layer(replica);
    /// let app = primary.layer(StampedeLayer::new(&cache, Duration::from_secs(60)).fallback(replica));
    /// ```
    pub fn fallback<Q, S>(
        self,
        fallback: ConcurrencyLimit<Q, S>,
    ) -> StampedeLayer<P, ConcurrencyLimit<Q, S>> {
        StampedeLayer { swr: self.swr, breaker: self.breaker, limit: self.limit, fallback }
    }
}

impl<P: Storage, F> StampedeLayer<P, F> {
    /// Remembers an absence for `window`. The default is 10 s, or the lifetime if that is shorter and not zero.
    pub fn absent_for(mut self, window: Duration) -> Self {
        self.lifetime().absent_for = Some(window);
        self
    }

    /// Changes the breaker's settings.
    pub fn breaker(mut self, change: impl FnOnce(CircuitBreakerLayer<P>) -> CircuitBreakerLayer<P>) -> Self {
        self.breaker = change(self.breaker);
        self
    }

    /// Changes the limit's settings. Without `max` it adapts to the backend.
    pub fn limit(
        mut self,
        change: impl FnOnce(ConcurrencyLimitLayer<P>) -> ConcurrencyLimitLayer<P>,
    ) -> Self {
        self.limit = change(self.limit);
        self
    }

    /// The breaker, as it is set now, for [`force`](CircuitBreakerLayer::force) or for `Admin`.
    pub fn breaker_layer(&self) -> &CircuitBreakerLayer<P> {
        &self.breaker
    }

    /// The limit, as it is set now, for [`force`](ConcurrencyLimitLayer::force) or for `Admin`. A cache or another
    /// layer that gets a clone of it shares it.
    pub fn limit_layer(&self) -> &ConcurrencyLimitLayer<P> {
        &self.limit
    }

    /// The state of the breaker's worst circuit.
    pub fn circuit_state(&self) -> CircuitState {
        self.breaker.state()
    }

    /// The limit, and the calls within it and waiting for it.
    pub fn limit_state(&self) -> LimitState {
        self.limit.state()
    }

    fn lifetime(&mut self) -> &mut Lifetime {
        self.swr.lifetime()
    }

    lifetime_setters!(lifetime);
}

impl<P: Wraps<S>, S, F: Clone> Layer<S> for StampedeLayer<P, F> {
    type Service = Stampede<P, S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        let breaker = self.breaker.clone().with_fallback(self.fallback.clone());
        let limit = self.limit.clone().with_fallback(self.fallback.clone());
        self.swr.layer(breaker.layer(limit.layer(P::wrap(inner))))
    }
}

impl<P: Storage> CircuitBreakerLayer<P> {
    /// The breaker of a [`StampedeLayer`]. It has `cache`'s name, and tells failures from absences as `cache` does.
    pub fn for_cache(cache: &Cache<P>) -> Self {
        let breaker = Self::with_protocol(cache.0.protocol.clone(), &cache.0.name).beneath_a_cache();
        if matches!(cache.0.store.clock, Clock::Tokio) { breaker.tokio_clock() } else { breaker }
    }
}

impl<P: Storage> ConcurrencyLimitLayer<P> {
    /// A limit with `cache`'s name, which tells failures from absences as `cache` does.
    pub fn for_cache(cache: &Cache<P>) -> Self {
        Self::with_protocol(cache.0.protocol.clone(), &cache.0.name)
    }
}
