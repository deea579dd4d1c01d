//! The one response body of every HTTP and gRPC layer.

use crate::protocol::Health;
use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use std::{
    any::Any,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tower::BoxError;

/// A response body: stored bytes, the backend's stream, or the one followed by the other.
#[derive(Default)]
pub struct Body {
    ready: Bytes,
    /// It is kept to two words, since the compiler moves a response of over 128 bytes with a call of `memcpy`.
    rest: Option<UnsyncBoxBody<Bytes, BodyError>>,
}

/// How an attempt to read a whole body ended. Nothing that was read is lost.
pub enum Buffered {
    Whole(Bytes, Option<HeaderMap>),
    TooLong(Body),
    /// It has no known length, and has not ended in time.
    TooSlow(Body),
    OverBudget(Body),
    Broken(Body),
}

/// Why reading a body has stopped.
enum Stop {
    End,
    TooLong,
    TooSlow,
    OverBudget,
}

impl Buffered {
    pub fn into_body(self) -> Body {
        match self {
            Self::Whole(data, trailers) => Body::whole(data, trailers),
            Self::TooLong(body) | Self::TooSlow(body) | Self::OverBudget(body) | Self::Broken(body) => body,
        }
    }
}

/// The backend's body failed. Its own error is the [`source`](std::error::Error::source).
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct BodyError {
    problem: &'static str,
    source: Option<BoxError>,
}

impl BodyError {
    pub(crate) fn panicked() -> Self {
        Self { problem: "the backend's body panicked", source: None }
    }
}

/// A body that a layer can wrap.
pub trait InnerBody: HttpBody<Data: Send, Error: Into<BoxError>> + Send + 'static {}

impl<B: HttpBody<Data: Send, Error: Into<BoxError>> + Send + 'static> InnerBody for B {}

impl Body {
    /// Wraps `body`, unless an inner layer already has.
    pub(crate) fn new(body: impl InnerBody) -> Self {
        let mut body = body;
        if let Some(own) = (&mut body as &mut dyn Any).downcast_mut::<Self>() {
            return mem::take(own);
        }
        if body.is_end_stream() {
            return Self::default();
        }
        Self { ready: Bytes::new(), rest: Some(Converted { body }.boxed_unsync()) }
    }

    #[inline]
    pub(crate) fn whole(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        Self { ready: data, rest: trailers.map(|trailers| Ending(Some(Ok(trailers))).boxed_unsync()) }
    }

    fn broken(data: Bytes, error: BodyError) -> Self {
        Self { ready: data, rest: Some(Ending(Some(Err(error))).boxed_unsync()) }
    }

    /// Its bytes, if it is nothing more.
    #[cfg(feature = "reqwest")]
    pub(crate) fn into_bytes(self) -> Result<Bytes, Self> {
        if self.rest.is_none() { Ok(self.ready) } else { Err(self) }
    }

    /// Reads the body to its end, unless it is longer than `limit`, or has no known length and outlasts `timeout`.
    /// `has_room` is asked before the buffer grows to a size.
    pub(crate) async fn buffer(
        mut self,
        declared: Option<u64>,
        limit: usize,
        timeout: Duration,
        mut has_room: impl FnMut(usize) -> bool,
    ) -> Buffered {
        let length = self.size_hint().exact().or(declared);
        if length.unwrap_or(self.size_hint().lower()) > limit as u64 {
            return Buffered::TooLong(self);
        }
        let capacity = length.unwrap_or(0) as usize;
        if !has_room(capacity) {
            return Buffered::OverBudget(self);
        }
        let (mut data, mut trailers) = (Vec::with_capacity(capacity), None);
        let read = async {
            while let Some(frame) = self.frame().await {
                match frame?.into_data() {
                    Ok(chunk) => data.extend_from_slice(&chunk),
                    Err(frame) => trailers = frame.into_trailers().ok(),
                }
                if data.len() > limit {
                    return Ok(Stop::TooLong);
                }
                if trailers.is_some() {
                    break;
                }
                if !has_room(data.capacity()) {
                    return Ok(Stop::OverBudget);
                }
            }
            Ok(Stop::End)
        };
        let ended = match length {
            Some(_) => read.await,
            None => tokio::time::timeout(timeout, read).await.unwrap_or(Ok(Stop::TooSlow)),
        };
        let ready = Bytes::from(data.into_boxed_slice());
        match ended {
            Ok(Stop::End) if declared.is_some_and(|declared| declared != ready.len() as u64) => {
                let error =
                    BodyError { problem: "the body is not as long as its Content-Length says", source: None };
                Buffered::Broken(Self::broken(ready, error))
            }
            Ok(Stop::End) => Buffered::Whole(ready, trailers),
            Ok(Stop::TooLong) => Buffered::TooLong(Self { ready, rest: self.rest }),
            Ok(Stop::TooSlow) => Buffered::TooSlow(Self { ready, rest: self.rest }),
            Ok(Stop::OverBudget) => Buffered::OverBudget(Self { ready, rest: self.rest }),
            Err(error) => Buffered::Broken(Self::broken(ready, error)),
        }
    }

    /// Calls `ended` with what `judge` makes of the trailers, once the body has ended, failed or been dropped.
    pub(crate) fn on_end(
        &mut self,
        judge: impl FnOnce(Option<&HeaderMap>) -> Health + Send + 'static,
        ended: impl FnOnce(Health) + Send + 'static,
    ) {
        if self.is_end_stream() {
            return ended(judge(None));
        }
        let report = move |end: BodyEnd<'_>| {
            ended(match end {
                BodyEnd::Complete(trailers) => judge(trailers),
                BodyEnd::Failed => Health::Failed,
                BodyEnd::Dropped => Health::Unknown,
            })
        };
        let observed = ObservedBody { body: mem::take(self), report: Some(Box::new(report)) };
        self.rest = Some(observed.boxed_unsync());
    }
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = BodyError;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if !self.ready.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.ready)))));
        }
        self.rest.as_mut().map_or(Poll::Ready(None), |rest| Pin::new(rest).poll_frame(cx))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.ready.is_empty() && self.rest.as_ref().is_none_or(HttpBody::is_end_stream)
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), HttpBody::size_hint);
        let (ready, mut hint) = (self.ready.len() as u64, SizeHint::new());
        hint.set_lower(rest.lower().saturating_add(ready));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(ready));
        }
        hint
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").field("size_hint", &self.size_hint()).finish_non_exhaustive()
    }
}

/// The trailers or the error that a body ends with.
struct Ending(Option<Result<HeaderMap, BodyError>>);

impl HttpBody for Ending {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        Poll::Ready(self.0.take().map(|ending| ending.map(Frame::trailers)))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    /// With an exact length HTTP/1 would send no trailers, and would pass a broken body off as whole.
    fn size_hint(&self) -> SizeHint {
        if self.is_end_stream() { SizeHint::with_exact(0) } else { SizeHint::new() }
    }
}

pin_project_lite::pin_project! {
    /// Any body, with our data and error types. `BodyExt::map_frame` would lose its length.
    struct Converted<B> {
        #[pin]
        body: B,
    }
}

impl<B: InnerBody> HttpBody for Converted<B> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.project()
            .body
            .poll_frame(cx)
            .map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
            .map_err(|error| BodyError { problem: "the backend's body failed", source: Some(error.into()) })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

enum BodyEnd<'a> {
    /// With its trailers.
    Complete(Option<&'a HeaderMap>),
    Failed,
    Dropped,
}

type ReportEnd = Box<dyn FnOnce(BodyEnd<'_>) + Send>;

struct ObservedBody {
    body: Body,
    report: Option<ReportEnd>,
}

impl ObservedBody {
    fn end(&mut self, end: BodyEnd<'_>) {
        if let Some(report) = self.report.take() {
            report(end);
        }
    }
}

impl HttpBody for ObservedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let end = match &next {
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => return Poll::Ready(next),
            Some(Ok(frame)) => BodyEnd::Complete(frame.trailers_ref()),
            Some(Err(_)) => BodyEnd::Failed,
            None => BodyEnd::Complete(None),
        };
        self.end(end);
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ObservedBody {
    fn drop(&mut self) {
        self.end(BodyEnd::Dropped);
    }
}
