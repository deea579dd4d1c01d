//! Stops calling a backend that keeps failing.

mod call;
mod circuit;
mod circuits;
#[cfg(feature = "config")]
mod config;
mod controller;
mod evidence;
mod machine;
mod outage;
mod policy;
mod rules;

pub use circuit::CircuitMode;
#[cfg(feature = "reqwest")]
pub use circuit::HUNG_AFTER;
pub use circuits::Circuits;
#[cfg(feature = "config")]
pub use config::BreakerConfig;
pub use machine::CircuitState;
pub use rules::{CircuitBy, FailureIf, ResponseClassifier, WithRule};

use self::{call::CircuitCall, policy::BreakerSettings};
use super::admission::{AdmissionFuture, Fallback, InnerService, NoFallback, ServiceReply, forward, reject};
use crate::{ConcurrencyLimit, Error, Http, Plain, clock::Clock, error::or_panic, protocol::Classify};
use std::{
    any::TypeId,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};
use tower::{Layer, Service};

/// Stops calling a backend that keeps failing, and probes it until it is well again.
///
/// ```
/// use axum::{Router, routing::get};
/// use std::time::Duration;
/// use tower_stampede::{CircuitBreakerLayer, CircuitState};
///
/// let breaker = CircuitBreakerLayer::http().slow_call(Duration::from_secs(2));
/// let app: Router = Router::new().route("/products", get(async || "[]")).layer(breaker.clone());
///
/// assert_eq!(breaker.state_of("/products"), CircuitState::Closed);
/// ```
///
/// Each Axum route, gRPC method or upstream host has its own circuit. Client errors, absences and this crate's
/// own rejections are not failures. Put it beneath the caches, so that hits go on while a circuit is open, and
/// above the limit, so that a rejection does not queue.
///
/// The breaker of a `StampedeLayer`, of direct loads and of [`for_cache`](Self::for_cache) has another default: a
/// circuit opens only once 10 keys have failed over a second with no success. Setting a threshold, `cooldown` or
/// `probes` replaces that rule with the one that these setters describe.
///
/// # Thresholds beneath a cache
///
/// Beneath a cache a breaker sees only misses, and one broken URL can be most of them. So there a key counts towards
/// a threshold once, the count restarts each minute, and the kind of failure matters:
///
/// | Failure | Counts |
/// |---|---|
/// | A timeout, a transport error, 502 to 504, a 408 for a load, or their gRPC codes and `RESOURCE_EXHAUSTED` | Always |
/// | One that took over 1 s, and twice the slowest success | Always |
/// | One of a key that has worked before | Always |
/// | Any other, such as a quick 500 | After 3 s with no success and no hit on the route. With your own threshold, also until the route first works |
///
/// - After those 3 s a key counts each time, if the request bypasses the cache, there is a fallback, or you have set
///   a threshold or a policy.
/// - If a probe's failure is of the last kind, or its key has failed before, another probe replaces it. That goes on
///   for 2 s or 100 probes, or while the route has hits.
/// - A breaker is beneath a cache if it is that cache's own, or if a cache's call reaches it with the cache's request
///   type and before any limit. A client's breaker inside a handler under `StampedeLayer` counts every failure.
///
/// # Shared state
///
/// Every clone of the layer, and every service made by one, trips the same circuits. Changing a setting starts
/// new ones, so configure first and clone afterwards.
#[derive(Clone, Debug)]
#[must_use]
pub struct CircuitBreakerLayer<P, F = NoFallback> {
    protocol: P,
    pub(crate) circuits: Arc<Circuits>,
    fallback: F,
}

impl CircuitBreakerLayer<Http> {
    /// A breaker for HTTP. Errors and 5xx responses but 501 and 505 are failures; a rejection is a 503
    /// with `Retry-After`.
    pub fn http() -> Self {
        Self::with_protocol(Http::default(), "http")
    }
}

#[cfg(feature = "grpc")]
impl CircuitBreakerLayer<crate::Grpc> {
    /// A breaker for gRPC. It reads the status from headers or trailers; a rejection is `UNAVAILABLE`.
    pub fn grpc() -> Self {
        Self::with_protocol(crate::Grpc::default(), "grpc")
    }
}

impl CircuitBreakerLayer<Plain> {
    /// A breaker for any service. Every `Err` is a failure; a rejection is [`Error::CircuitOpen`].
    pub fn plain() -> Self {
        Self::with_protocol(Plain, "plain")
    }
}

impl<P> CircuitBreakerLayer<P> {
    /// A breaker for a protocol of your own, which [`Classify`] describes.
    pub fn new(protocol: P) -> Self {
        Self::with_protocol(protocol, "custom")
    }

    pub(crate) fn with_protocol(protocol: P, name: &str) -> Self {
        Self { protocol, circuits: Circuits::new(BreakerSettings::new(name)), fallback: NoFallback }
    }

    /// Sends the reads that an open circuit rejects to another service, such as a replica, under that service's
    /// own limit. No cache stores its answers. See [`ConcurrencyLimitLayer::fallback`] for an example.
    ///
    /// [`ConcurrencyLimitLayer::fallback`]: crate::ConcurrencyLimitLayer::fallback
    pub fn fallback<Q, S>(
        self,
        fallback: ConcurrencyLimit<Q, S>,
    ) -> CircuitBreakerLayer<P, ConcurrencyLimit<Q, S>> {
        self.with_fallback(fallback)
    }

    pub(crate) fn with_fallback<F>(self, fallback: F) -> CircuitBreakerLayer<P, F> {
        CircuitBreakerLayer { protocol: self.protocol, circuits: self.circuits, fallback }
    }
}

impl<P, F> CircuitBreakerLayer<P, F> {
    /// Names the breaker in metrics and logs. The default is the name of its protocol or cache.
    pub fn name(self, name: &str) -> Self {
        self.set(|settings| settings.name = name.into())
    }

    /// Opens a circuit after this many failures in a row. The default is 10.
    ///
    /// # Panics
    /// If `failures` is 0.
    #[track_caller]
    pub fn consecutive_failures(self, failures: u32) -> Self {
        self.set_threshold(|settings| settings.consecutive_failures = failures)
    }

    /// Opens a circuit once the share `rate` of its last `calls` calls have failed. The default is 0.5 of 100.
    ///
    /// # Panics
    /// Unless `rate` is above 0 and at most 1, and `calls` is from 1 to 100,000.
    #[track_caller]
    pub fn failure_rate(self, rate: f64, calls: usize) -> Self {
        self.set_threshold(|settings| (settings.failure_rate, settings.window) = (rate, calls))
    }

    /// Counts a call as failed if it is answered or dropped after this long. The call is not cancelled.
    ///
    /// By default a slow success is no failure, and a dropped call is one after 10 s, or after twice the time of the
    /// slowest success if that is longer. The time runs to the head of the response, less any wait in a limit's
    /// queue or for the client's body.
    ///
    /// # Panics
    /// If `after` is zero.
    #[track_caller]
    pub fn slow_call(self, after: Duration) -> Self {
        self.set(|settings| settings.set_slow_call(after))
    }

    /// How long an open circuit rejects calls before it lets probes through. The default is 5 s.
    ///
    /// # Panics
    /// If `cooldown` is zero.
    #[track_caller]
    pub fn cooldown(self, cooldown: Duration) -> Self {
        self.set(|settings| (settings.cooldown, settings.has_own_recovery) = (cooldown, true))
    }

    /// How many calls are let through after the cooldown, all of which must succeed. The default is 1.
    ///
    /// # Panics
    /// If `probes` is 0.
    #[track_caller]
    pub fn probes(self, probes: u32) -> Self {
        self.set(|settings| (settings.probes, settings.has_own_recovery) = (probes, true))
    }

    /// Opens each circuit when, and for as long as, a failsafe policy says. It replaces
    /// [`consecutive_failures`](Self::consecutive_failures) and [`failure_rate`](Self::failure_rate).
    ///
    /// Successes take no lock, so the policy hears of them only with the next failure, and of at most 100 in a row.
    /// Its `revived` is called when the circuit closes. Beneath a cache, failures are counted for a minute at a time, so
    /// there it is also called at the first failure after such a minute.
    ///
    /// ```
    /// # use {std::time::Duration, tower_stampede::CircuitBreakerLayer};
    /// use failsafe::{backoff, failure_policy::consecutive_failures};
    ///
    /// let longer_each_time = || backoff::exponential(Duration::from_secs(1), Duration::from_secs(60));
    /// let breaker = CircuitBreakerLayer::http().policy(move || consecutive_failures(5, longer_each_time()));
    /// ```
    #[cfg(feature = "failsafe")]
    pub fn policy<T>(self, make: impl Fn() -> T + Send + Sync + 'static) -> Self
    where
        T: failsafe::FailurePolicy + Send + 'static,
    {
        self.set_threshold(|settings| {
            settings.custom_policy =
                Some(policy::MakePolicy(Arc::new(move || Box::new(policy::Failsafe(make())))))
        })
    }

    /// Counts a call as failed exactly if `is_failure` holds for its reply. This crate's own rejections never count.
    ///
    /// ```
    /// # use {std::io, tower_stampede::{CircuitBreakerLayer, Error}};
    /// let breaker = CircuitBreakerLayer::plain().failure_if(|reply: &Result<String, Error>| {
    ///     reply.as_ref().is_err_and(|error| error.downcast_ref::<io::Error>().is_some())
    /// });
    /// ```
    pub fn failure_if<C, T, E>(self, is_failure: C) -> CircuitBreakerLayer<WithRule<P, FailureIf<C>>, F>
    where
        C: Fn(&Result<T, E>) -> bool,
    {
        self.with_rule(FailureIf(is_failure))
    }

    /// Judges HTTP or gRPC responses with one of tower-http's classifiers. An error is always a failure.
    ///
    /// ```
    /// # use {tower_http::classify::StatusInRangeAsFailures, tower_stampede::CircuitBreakerLayer};
    /// let breaker = CircuitBreakerLayer::http().classifier(StatusInRangeAsFailures::new(502..=504));
    /// ```
    pub fn classifier<C>(self, classifier: C) -> CircuitBreakerLayer<WithRule<P, ResponseClassifier<C>>, F>
    where
        C: tower_http::classify::ClassifyResponse,
    {
        self.with_rule(ResponseClassifier(classifier))
    }

    /// Gives each name that `circuit` finds in a request its own circuit. Requests with `None` share one.
    ///
    /// ```
    /// # use {axum::extract::Request, tower_stampede::CircuitBreakerLayer};
    /// let breaker = CircuitBreakerLayer::http()
    ///     .circuit_by(|request: &Request| Some(request.headers().get("x-shard")?.to_str().ok()?.into()));
    /// ```
    pub fn circuit_by<C, Req>(self, circuit: C) -> CircuitBreakerLayer<WithRule<P, CircuitBy<C>>, F>
    where
        C: Fn(&Req) -> Option<String>,
    {
        self.with_rule(CircuitBy(circuit))
    }

    fn with_rule<R>(self, rule: R) -> CircuitBreakerLayer<WithRule<P, R>, F> {
        let Self { protocol, circuits, fallback } = self.set(|_| {});
        CircuitBreakerLayer { protocol: WithRule { protocol, rule }, circuits, fallback }
    }

    /// Times calls by tokio's clock, which a paused test controls, instead of the system's cheaper one.
    pub fn tokio_clock(self) -> Self {
        self.set(|settings| settings.clock = Clock::Tokio)
    }

    /// The state of the circuit that is worst off.
    pub fn state(&self) -> CircuitState {
        self.circuits.worst()
    }

    /// The state of one circuit: a route such as `/products/{id}`, a gRPC method's path, or a `host:port`.
    pub fn state_of(&self, circuit: &str) -> CircuitState {
        self.circuits.state_of(circuit)
    }

    /// Forces every circuit open or closed while the program runs, for every clone of the layer, or releases them all.
    pub fn force(&self, mode: CircuitMode) {
        self.circuits.force_all(mode);
    }

    /// As [`force`](Self::force), for one circuit, which is named as for [`state_of`](Self::state_of).
    /// False if the breaker has no room for another circuit.
    ///
    /// ```
    /// # use tower_stampede::{CircuitBreakerLayer, CircuitMode, CircuitState};
    /// let breaker = CircuitBreakerLayer::http();
    /// assert!(breaker.force_circuit("/search", CircuitMode::Open));
    /// assert_eq!(breaker.state_of("/search"), CircuitState::Open);
    /// assert_eq!(breaker.state_of("/products"), CircuitState::Closed);
    /// ```
    pub fn force_circuit(&self, circuit: &str, mode: CircuitMode) -> bool {
        self.circuits.force(circuit, mode)
    }

    pub(super) fn beneath_a_cache(self) -> Self {
        self.set(|settings| settings.is_for_cache = true)
    }

    #[track_caller]
    fn set_threshold(self, change: impl FnOnce(&mut BreakerSettings)) -> Self {
        self.set(|settings| {
            settings.has_own_threshold = true;
            change(settings);
        })
    }

    #[track_caller]
    fn set(self, change: impl FnOnce(&mut BreakerSettings)) -> Self {
        let mut settings = self.circuits.settings().clone();
        change(&mut settings);
        or_panic(settings.check());
        Self { circuits: Circuits::new(settings), ..self }
    }
}

impl<P: Clone, S, F: Clone> Layer<S> for CircuitBreakerLayer<P, F> {
    type Service = CircuitBreaker<P, S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        self.circuits.announce();
        CircuitBreaker { layer: self.clone(), inner }
    }
}

/// The service made by [`CircuitBreakerLayer`]. It is always ready; a call waits for the inner service itself.
#[derive(Clone, Debug)]
pub struct CircuitBreaker<P, S, F = NoFallback> {
    layer: CircuitBreakerLayer<P, F>,
    inner: S,
}

impl<P, S, F, Req> Service<Req> for CircuitBreaker<P, S, F>
where
    P: Classify<Req, S::Response, S::Error>,
    S: InnerService<Req>,
    F: Fallback<P, Req, ServiceReply<P, S, Req>>,
    Req: Send + 'static,
{
    type Response = P::Response;
    type Error = P::Error;
    type Future = AdmissionFuture<P, S, Req, CircuitCall>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let CircuitBreakerLayer { protocol, circuits, fallback } = &self.layer;
        let admitted =
            circuits.admit(protocol.circuit(&request).as_deref(), Some(TypeId::of::<Req>), F::EXISTS);
        match admitted {
            Ok(call) => {
                protocol.watch_upload(&mut request);
                forward(protocol, &mut self.inner, request, call)
            }
            Err(retry_after) => {
                let (name, open) = (circuits.settings().name.clone(), Error::CircuitOpen { retry_after });
                Self::Future::boxed(reject(name, protocol.clone(), fallback.clone(), request, open))
            }
        }
    }
}
