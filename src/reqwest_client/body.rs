//! A response's body, and a timeout, as reqwest wants them.

use crate::{Body, BodyError};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

/// An error for which `is_timeout` holds. reqwest has no constructor for one, but wraps the error of a body.
pub fn timed_out() -> reqwest::Error {
    let failure =
        futures_util::stream::iter([Err::<Frame<Bytes>, _>(io::Error::from(io::ErrorKind::TimedOut))]);
    let frame = reqwest::Body::wrap(StreamBody::new(failure)).frame().now_or_never();
    frame.flatten().and_then(Result::err).expect("the body fails at once")
}

pub fn for_reqwest(body: Body) -> reqwest::Body {
    body.into_bytes().map_or_else(|body| reqwest::Body::wrap(SyncBody(Mutex::new(body))), Into::into)
}

struct SyncBody(Mutex<Body>);

impl HttpBody for SyncBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        Pin::new(self.0.get_mut()).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().size_hint()
    }
}
