//! The limit as a service.

use super::{ConcurrencyLimitLayer, adaptive::RouteId, limiter::Permit};
use crate::{
    Error,
    cache::context::permits::PermitId,
    layer::admission::{
        Admission, AdmissionFuture, Fallback, InnerService, NoFallback, ServiceReply, forward, reject,
    },
    protocol::Classify,
    signal::{Signal, SignalWatch},
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    any::TypeId,
    future::poll_fn,
    hash::BuildHasher,
    pin::pin,
    task::{Context, Poll},
};
use tower::{Layer, Service, ServiceExt};

/// The service made by [`ConcurrencyLimitLayer`]. It is always ready: a call waits in its own future, so an idle
/// clone holds no capacity.
#[derive(Clone, Debug)]
pub struct ConcurrencyLimit<P, S, F = NoFallback> {
    layer: ConcurrencyLimitLayer<P, F>,
    inner: S,
}

impl<P: Clone, S, F: Clone> Layer<S> for ConcurrencyLimitLayer<P, F> {
    type Service = ConcurrencyLimit<P, S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        self.limiter.announce();
        ConcurrencyLimit { layer: self.clone(), inner }
    }
}

impl<P, S, F, Req> Service<Req> for ConcurrencyLimit<P, S, F>
where
    P: Classify<Req, S::Response, S::Error>,
    S: InnerService<Req>,
    F: Fallback<P, Req, ServiceReply<P, S, Req>>,
    Req: Send + 'static,
{
    type Response = P::Response;
    type Error = P::Error;
    type Future = AdmissionFuture<P, S, Req, Permit>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let ConcurrencyLimitLayer { protocol, limiter, .. } = &self.layer;
        if protocol.is_health_check(&request) {
            let protocol = protocol.clone();
            return Self::Future::boxed(
                self.inner.clone().oneshot(request).map(move |answer| protocol.adapt(answer)),
            );
        }
        let has_upload = protocol.watch_upload(&mut request);
        match limiter.try_enter(|| route_of(protocol, &request)) {
            Ok(permit) if !has_upload => forward(protocol, &mut self.inner, request, permit),
            entered => Self::Future::boxed(self.clone().wait_and_call(entered, request)),
        }
    }
}

fn route_of<P: Classify<Req, Res, Err>, Req, Res, Err>(protocol: &P, request: &Req) -> RouteId {
    foldhash::fast::FixedState::default().hash_one(protocol.circuit(request))
}

impl<P, S, F> ConcurrencyLimit<P, S, F> {
    /// The way of a call that may have to wait: for a permit, or for its client's body.
    async fn wait_and_call<Req>(
        self,
        entered: Result<Permit, PermitId>,
        request: Req,
    ) -> ServiceReply<P, S, Req>
    where
        P: Classify<Req, S::Response, S::Error>,
        S: InnerService<Req>,
        F: Fallback<P, Req, ServiceReply<P, S, Req>>,
        Req: 'static,
    {
        let ConcurrencyLimitLayer { protocol, limiter, fallback } = self.layer;
        let route = route_of(&protocol, &request);
        let permit = match entered {
            Ok(permit) => Some(permit),
            Err(id) => limiter.wait(id, route, Some(TypeId::of::<Req>())).await,
        };
        let Some(mut permit) = permit else {
            return reject(limiter.settings.name.clone(), protocol, fallback, request, Error::Shed).await;
        };

        let mut call = pin!(self.inner.oneshot(request));
        loop {
            let answer = poll_fn(|cx| {
                let watch = SignalWatch::new();
                match permit.watch::<Req, _>(|| call.as_mut().poll(cx)) {
                    Poll::Pending if watch.seen() == Some(Signal::Upload) => Poll::Ready(None),
                    poll => poll.map(Some),
                }
            });
            if let Some(answer) = answer.await {
                return Permit::finish(&mut Some(permit), &protocol, answer);
            }
            // The backend is idle until the client sends more, which will wake this task.
            let id = permit.id;
            permit.pause();
            next_wake().await;
            permit = limiter.resume_upload(id, route).await;
        }
    }
}

async fn next_wake() {
    let mut is_first_poll = true;
    poll_fn(|_| if std::mem::take(&mut is_first_poll) { Poll::Pending } else { Poll::Ready(()) }).await;
}

/// Only a limited service will do: a fallback gets all of the load just when there is too much of it.
impl<P, Q, S, Req, Res, Err> Fallback<P, Req, Result<P::Response, P::Error>> for ConcurrencyLimit<Q, S>
where
    Self: InnerService<Req, Response = Res, Error = Err>,
    P: Classify<Req, Res, Err>,
    Req: Send + 'static,
{
    fn divert(self, protocol: &P, request: Req) -> BoxFuture<'static, Result<P::Response, P::Error>> {
        let protocol = protocol.clone();
        self.oneshot(request).map(move |answer| protocol.adapt(answer)).boxed()
    }
}
