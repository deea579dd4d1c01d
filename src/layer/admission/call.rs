//! Making an admitted call.

use crate::protocol::Classify;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, MaybeDone, maybe_done},
};
use std::{
    future::ready,
    marker::PhantomData,
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};
use tower::{Service, ServiceExt};

/// A service that a call can take along while it waits.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Clone + Send + 'static` service for `{Req}`",
    note = "its response, error and future must be `Send + 'static` too; `tower::buffer::Buffer` makes a service `Clone`"
)]
pub trait InnerService<Req>:
    Service<Req, Response: Send + 'static, Error: Send + 'static, Future: Send + 'static> + Clone + Send + 'static
{
}

impl<S, Req> InnerService<Req> for S
where
    S: Service<Req, Response: Send + 'static, Error: Send + 'static, Future: Send + 'static>,
    S: Clone + Send + 'static,
{
}

/// What protocol `P` makes of the answers of service `S`.
pub type ServiceReply<P, S, Req> = Result<
    <P as Classify<Req, <S as Service<Req>>::Response, <S as Service<Req>>::Error>>::Response,
    <P as Classify<Req, <S as Service<Req>>::Response, <S as Service<Req>>::Error>>::Error,
>;

/// The future of a layer around service `S`, whose admissions are `T`.
pub type AdmissionFuture<P, S, Req, T> =
    CallFuture<AdmittedCall<P, Req, <S as Service<Req>>::Future, T>, ServiceReply<P, S, Req>>;

/// The right to make one call. Dropping it gives the call up.
pub trait Admission: Sized + Send + 'static {
    /// Runs one poll of the call.
    #[inline]
    fn watch<Req: 'static, T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        poll()
    }

    /// The head of the answer has arrived: adapts it, and uses up the admission in `slot`.
    ///
    /// The admission is left where it is if possible. Moving a value that was only just written stalls the processor
    /// for as long as the rest of the call takes.
    fn finish<P: Classify<Req, Res, Err>, Req, Res, Err>(
        slot: &mut Option<Self>,
        protocol: &P,
        answer: Result<Res, Err>,
    ) -> Result<P::Response, P::Error>;
}

/// Calls `inner` as soon as it is ready, which is usually now.
#[inline]
pub fn forward<P, S, Req, T>(
    protocol: &P,
    inner: &mut S,
    request: Req,
    admission: T,
) -> AdmissionFuture<P, S, Req, T>
where
    P: Classify<Req, S::Response, S::Error>,
    S: InnerService<Req>,
    Req: Send + 'static,
    T: Admission,
{
    let protocol = protocol.clone();
    match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(())) => {
            CallFuture::Direct { call: AdmittedCall::new(protocol, inner.call(request), admission) }
        }
        not_ready => {
            // The polled service may hold a place in a queue, or be spent, so it is the clone that stays.
            let clone = inner.clone();
            let polled = mem::replace(inner, clone);
            let call = match not_ready {
                Poll::Ready(Err(error)) => Either::Left(ready(Err(error))),
                _ => Either::Right(polled.oneshot(request)),
            };
            CallFuture::boxed(AdmittedCall::new(protocol, call, admission))
        }
    }
}

pin_project_lite::pin_project! {
    /// Only a call that waits or is rejected allocates. Unlike `Either`'s, this poll is inlined.
    #[project = Projected]
    pub enum CallFuture<F, T> {
        Direct { #[pin] call: F },
        Boxed { #[pin] call: MaybeDone<BoxFuture<'static, T>> },
    }
}

impl<F, T> CallFuture<F, T> {
    #[inline]
    pub fn boxed(call: impl Future<Output = T> + Send + 'static) -> Self {
        Self::Boxed { call: maybe_done(call.boxed()) }
    }
}

impl<F: Future<Output = T>, T> Future for CallFuture<F, T> {
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match self.project() {
            Projected::Direct { call } => call.poll(cx),
            // Returning the boxed poll itself would force the direct arm's reply through memory too.
            Projected::Boxed { mut call } => {
                ready!(call.as_mut().poll(cx));
                Poll::Ready(call.take_output().expect("polled after completion"))
            }
        }
    }
}

pin_project_lite::pin_project! {
    /// A call in flight, with its admission.
    pub struct AdmittedCall<P, Req, F, T> {
        #[pin]
        call: F,
        admission: Option<T>,
        protocol: P,
        request: PhantomData<fn(Req)>,
    }
}

impl<P, Req, F, T> AdmittedCall<P, Req, F, T> {
    #[inline]
    pub fn new(protocol: P, call: F, admission: T) -> Self {
        Self { call, admission: Some(admission), protocol, request: PhantomData }
    }
}

impl<P, Req, Res, Err, F, T> Future for AdmittedCall<P, Req, F, T>
where
    P: Classify<Req, Res, Err>,
    Req: 'static,
    F: Future<Output = Result<Res, Err>>,
    T: Admission,
{
    type Output = Result<P::Response, P::Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let admission = this.admission.as_mut().expect("polled after completion");
        let answer = ready!(admission.watch::<Req, _>(|| this.call.poll(cx)));
        Poll::Ready(T::finish(this.admission, this.protocol, answer))
    }
}
