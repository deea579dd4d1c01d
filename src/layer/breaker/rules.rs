//! The user's own rules for what a failure is, and for which circuit a request belongs to.

use crate::{
    error::Error,
    protocol::{Blame, Classify, Health, message::body::Body},
};
use http::Response;
use std::{borrow::Cow, fmt};
use tower_http::classify::{ClassifiedResponse, ClassifyEos, ClassifyResponse};

/// Protocol `P`, with one of its judgements made by rule `R`. The breaker's settings make it.
#[derive(Clone)]
pub struct WithRule<P, R> {
    pub(super) protocol: P,
    pub(super) rule: R,
}

impl<P: fmt::Debug, R> fmt::Debug for WithRule<P, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WithRule").field("protocol", &self.protocol).finish_non_exhaustive()
    }
}

/// The rule of [`failure_if`](crate::CircuitBreakerLayer::failure_if).
#[derive(Clone, Debug)]
pub struct FailureIf<F>(pub(super) F);

/// The rule of [`classifier`](crate::CircuitBreakerLayer::classifier).
#[derive(Clone, Debug)]
pub struct ResponseClassifier<C>(pub(super) C);

/// The rule of [`circuit_by`](crate::CircuitBreakerLayer::circuit_by).
#[derive(Clone, Debug)]
pub struct CircuitBy<F>(pub(super) F);

type ReplyOf<P, Req, Res, Err> =
    Result<<P as Classify<Req, Res, Err>>::Response, <P as Classify<Req, Res, Err>>::Error>;

/// Each method follows the protocol, unless a rule overrides it.
pub trait BreakerRule<P: Classify<Req, Res, Err>, Req, Res, Err>: Clone + Send + Sync + 'static {
    fn health(&self, protocol: &P, reply: &ReplyOf<P, Req, Res, Err>) -> Option<Health> {
        protocol.health(reply)
    }

    /// What the user calls a failure is one, whoever was slow.
    fn blame(&self, protocol: &P, reply: &ReplyOf<P, Req, Res, Err>) -> Blame {
        match protocol.blame(reply) {
            Blame::SlowClientOrBackend => Blame::Backend,
            blame => blame,
        }
    }

    fn on_end(
        &self,
        protocol: &P,
        reply: &mut ReplyOf<P, Req, Res, Err>,
        ended: impl FnOnce(Health) + Send + 'static,
    ) {
        protocol.on_end(reply, ended);
    }

    fn circuit<'a>(&self, protocol: &P, request: &'a Req) -> Option<Cow<'a, str>> {
        protocol.circuit(request)
    }
}

fn health_of<T>(verdict: Result<(), T>) -> Health {
    verdict.map_or(Health::Failed, |()| Health::Healthy)
}

impl<P, F, Req, Res, Err> BreakerRule<P, Req, Res, Err> for FailureIf<F>
where
    P: Classify<Req, Res, Err>,
    F: Fn(&Result<P::Response, P::Error>) -> bool + Clone + Send + Sync + 'static,
{
    fn health(&self, protocol: &P, reply: &ReplyOf<P, Req, Res, Err>) -> Option<Health> {
        Some(match protocol.health(reply) {
            Some(Health::Unknown) => Health::Unknown,
            _ if self.0(reply) => Health::Failed,
            _ => Health::Healthy,
        })
    }
}

impl<P, C, Req, Res, Err> BreakerRule<P, Req, Res, Err> for ResponseClassifier<C>
where
    P: Classify<Req, Res, Err, Response = Response<Body>>,
    C: ClassifyResponse<ClassifyEos: Send + 'static> + Clone + Send + Sync + 'static,
{
    fn health(&self, protocol: &P, reply: &ReplyOf<P, Req, Res, Err>) -> Option<Health> {
        match (protocol.health(reply), reply) {
            (Some(Health::Unknown), _) => Some(Health::Unknown),
            (_, Err(_)) => Some(Health::Failed),
            (_, Ok(response)) => match self.0.clone().classify_response(response) {
                ClassifiedResponse::Ready(verdict) => Some(health_of(verdict)),
                ClassifiedResponse::RequiresEos(_) => None,
            },
        }
    }

    fn on_end(
        &self,
        _: &P,
        reply: &mut ReplyOf<P, Req, Res, Err>,
        ended: impl FnOnce(Health) + Send + 'static,
    ) {
        let Ok(response) = reply else { return ended(Health::Failed) };
        match self.0.clone().classify_response(response) {
            ClassifiedResponse::Ready(verdict) => ended(health_of(verdict)),
            ClassifiedResponse::RequiresEos(classifier) => {
                response.body_mut().on_end(|trailers| health_of(classifier.classify_eos(trailers)), ended)
            }
        }
    }
}

impl<P, F, Req, Res, Err> BreakerRule<P, Req, Res, Err> for CircuitBy<F>
where
    P: Classify<Req, Res, Err>,
    F: Fn(&Req) -> Option<String> + Clone + Send + Sync + 'static,
{
    fn circuit<'a>(&self, _: &P, request: &'a Req) -> Option<Cow<'a, str>> {
        self.0(request).map(Cow::Owned)
    }

    fn blame(&self, protocol: &P, reply: &ReplyOf<P, Req, Res, Err>) -> Blame {
        protocol.blame(reply)
    }
}

impl<P, R, Req, Res, Err> Classify<Req, Res, Err> for WithRule<P, R>
where
    P: Classify<Req, Res, Err>,
    R: BreakerRule<P, Req, Res, Err>,
{
    type Response = P::Response;
    type Error = P::Error;

    fn adapt(&self, answer: Result<Res, Err>) -> Result<P::Response, P::Error> {
        self.protocol.adapt(answer)
    }

    fn reject(&self, error: Error) -> Result<P::Response, P::Error> {
        self.protocol.reject(error)
    }

    fn health(&self, reply: &Result<P::Response, P::Error>) -> Option<Health> {
        self.rule.health(&self.protocol, reply)
    }

    fn blame(&self, reply: &Result<P::Response, P::Error>) -> Blame {
        self.rule.blame(&self.protocol, reply)
    }

    fn watch_upload(&self, request: &mut Req) -> bool {
        self.protocol.watch_upload(request)
    }

    fn on_end(&self, reply: &mut Result<P::Response, P::Error>, ended: impl FnOnce(Health) + Send + 'static) {
        self.rule.on_end(&self.protocol, reply, ended);
    }

    fn circuit<'a>(&self, request: &'a Req) -> Option<Cow<'a, str>> {
        self.rule.circuit(&self.protocol, request)
    }

    fn is_read(&self, request: &Req) -> bool {
        self.protocol.is_read(request)
    }
}
