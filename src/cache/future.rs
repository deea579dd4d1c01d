//! The future that a caching layer returns.

use super::context::{self, KeyId, Provenance};
use crate::clock::Moment;
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

/// The future of a [`Cached`](crate::Cached) service. A hit is ready at once, and is not boxed.
#[must_use = "futures do nothing unless polled"]
pub struct CacheFuture<T, E>(FutureState<T, E>);

enum FutureState<T, E> {
    Hit { reply: Option<Result<T, E>>, key: KeyId, stored_until: Moment },
    Waiting(Pin<Box<dyn Future<Output = Result<T, E>> + Send>>),
}

impl<T, E> CacheFuture<T, E> {
    #[inline(always)]
    pub(super) fn hit(reply: Result<T, E>, key: KeyId, stored_until: Moment) -> Self {
        Self(FutureState::Hit { reply: Some(reply), key, stored_until })
    }

    #[inline(always)]
    pub(super) fn waiting(future: impl Future<Output = Result<T, E>> + Send + 'static) -> Self {
        Self(FutureState::Waiting(Box::pin(future)))
    }
}

/// The reply is never pinned.
impl<T, E> Unpin for CacheFuture<T, E> {}

impl<T, E: 'static> Future for CacheFuture<T, E> {
    type Output = Result<T, E>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        match &mut self.0 {
            FutureState::Waiting(future) => future.as_mut().poll(cx),
            FutureState::Hit { reply, key, stored_until } => {
                if let Some(reply) = reply {
                    context::report_reply(*key, Provenance::stored(*stored_until), reply);
                }
                Poll::Ready(reply.take().expect("polled after completion"))
            }
        }
    }
}

impl<T, E> fmt::Debug for CacheFuture<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheFuture").finish_non_exhaustive()
    }
}
