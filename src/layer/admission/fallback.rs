//! What becomes of a call that is rejected.

use crate::{
    Error,
    cache::{context::LoadContext, do_not_store},
    protocol::Classify,
    signal::Signal,
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{any::TypeId, future::poll_fn, sync::Arc};

/// The fallback of a layer that was given none: a call that is rejected gets the rejection.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NoFallback;

/// Somewhere else to send a `Req`, for a `ServiceReply` in protocol `P`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the fallback for `{Req}`",
    note = "a fallback takes the backend's requests, gives its kind of answer, and has its own `ConcurrencyLimitLayer`"
)]
pub trait Fallback<P, Req, ServiceReply>: Clone + Send + 'static {
    const EXISTS: bool = true;

    fn divert(self, protocol: &P, request: Req) -> BoxFuture<'static, ServiceReply>;
}

impl<P, Req, ServiceReply> Fallback<P, Req, ServiceReply> for NoFallback {
    const EXISTS: bool = false;

    fn divert(self, _: &P, _: Req) -> BoxFuture<'static, ServiceReply> {
        unreachable!("nothing is sent to a fallback that does not exist")
    }
}

/// Answers a call that the layer called `name` has refused with `rejection`.
pub async fn reject<P, F, Req, Res, Err>(
    name: Arc<str>,
    protocol: P,
    fallback: F,
    request: Req,
    rejection: Error,
) -> Result<P::Response, P::Error>
where
    P: Classify<Req, Res, Err>,
    F: Fallback<P, Req, Result<P::Response, P::Error>>,
    Req: 'static,
{
    let context = LoadContext::current();
    // A refresh exists to store its answer, and a fallback's is never stored.
    if !F::EXISTS || !protocol.is_read(&request) || context.is_background {
        return protocol.reject(rejection);
    }
    let is_in_a_load = context.forbid_storing();
    if !is_in_a_load {
        do_not_store::announce(&request);
    }
    let mut call = fallback.divert(&protocol, request);
    metrics::counter!("stampede_fallback_total", "name" => name).increment(1);
    let mut reply = poll_fn(|cx| {
        let poll = call.poll_unpin(cx);
        Signal::Fallback(TypeId::of::<Req>()).report();
        poll
    })
    .await;
    do_not_store::add_extension(&mut reply);
    reply
}
