//! Lets the breaker and the limit see that a call waits for its client's body, and not for the backend.
//!
//! A layer cannot change the type of a request's body, so this works for the types that can hold any body.

use crate::signal::Signal;
use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::LengthLimitError;
use std::{
    any::Any,
    pin::Pin,
    task::{Context, Poll},
};
use tower::BoxError;

/// False if the body is empty, or of another type.
#[inline]
pub fn watch<B: 'static>(body: &mut B) -> bool {
    let body: &mut dyn Any = body;
    #[cfg(feature = "axum")]
    {
        use {
            super::request_body::limited, axum::body::Body, http_body_util::Limited,
            tower_http::timeout::TimeoutBody,
        };
        let forever = |body| TimeoutBody::new(std::time::Duration::MAX, body);
        if replace(body, Body::empty, Body::new)
            || replace(body, || limited(Body::empty(), 0), |watched| watched.beneath(limited))
            || replace(body, || Limited::new(Body::empty(), 0), |watched| watched.beneath(Limited::new))
            || replace(body, || forever(Body::empty()), |watched| forever(Body::new(watched)))
        {
            return true;
        }
    }
    #[cfg(feature = "grpc")]
    if replace(body, tonic::body::Body::empty, tonic::body::Body::new) {
        return true;
    }
    replace(body, super::Body::default, super::Body::new)
}

#[inline]
fn replace<B: HttpBody + 'static>(
    body: &mut dyn Any,
    empty: impl FnOnce() -> B,
    wrap: impl FnOnce(Watched<B>) -> B,
) -> bool {
    let Some(body) = body.downcast_mut::<B>().filter(|body| !body.is_end_stream()) else { return false };
    *body = wrap(Watched { body: std::mem::replace(body, empty()), is_beneath_its_limit: false });
    true
}

pin_project_lite::pin_project! {
    struct Watched<B> {
        #[pin]
        body: B,
        is_beneath_its_limit: bool,
    }
}

#[cfg(feature = "axum")]
impl<B: HttpBody<Data = Bytes, Error = BoxError> + Send + 'static> Watched<B> {
    /// Puts a body with a length limit beneath a second limit of the same length.
    fn beneath(self, limit: fn(axum::body::Body, usize) -> B) -> B {
        let length = bytes_left(&self.body);
        limit(axum::body::Body::new(Self { is_beneath_its_limit: true, ..self }), length)
    }
}

fn bytes_left(limited: &impl HttpBody) -> usize {
    limited.size_hint().upper().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

impl<B: HttpBody<Data = Bytes, Error: Into<BoxError>>> HttpBody for Watched<B> {
    type Data = Bytes;
    type Error = BoxError;

    /// Axum answers 413 only if it finds the limit's error beneath at most two of its own, so this must add none.
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let left = self.is_beneath_its_limit.then(|| bytes_left(&self.body));
        match (self.project().body.poll_frame(cx).map_err(Into::into), left) {
            (Poll::Pending, _) => {
                Signal::Upload.report();
                Poll::Pending
            }
            // The second limit refuses this chunk, which is no longer than the real one, and so makes the error itself.
            (Poll::Ready(Some(Err(error))), Some(left)) if error.is::<LengthLimitError>() => {
                Poll::Ready(Some(Ok(Frame::data(vec![0; left + 1].into()))))
            }
            #[cfg(feature = "axum")]
            (poll, _) => poll.map_err(|error| {
                error.downcast().map_or_else(|other| other, |own| axum::Error::into_inner(*own))
            }),
            #[cfg(not(feature = "axum"))]
            (poll, _) => poll,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
