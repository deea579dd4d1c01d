//! What the layers cannot know about requests and answers. Each layer is written once against these traits.

pub mod caching;
#[cfg(feature = "grpc")]
pub mod grpc;
pub mod http;
pub mod keyed;
pub mod message;
pub mod plain;

use crate::Error;
use std::borrow::Cow;

/// What an answer says about the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It worked, even if only to say that the request was wrong or the key absent.
    Healthy,
    /// It failed.
    Failed,
    /// Nothing: the answer is one of our own rejections, or its reader left before the end.
    Unknown,
}

impl Health {
    fn of_error(error: &Error) -> Self {
        match error {
            Error::Absent(_) => Self::Healthy,
            Error::CircuitOpen { .. } | Error::Shed => Self::Unknown,
            _ if error.is_leaders_timeout() => Self::Unknown,
            Error::Backend(_) | Error::Timeout | Error::Panicked => Self::Failed,
        }
    }
}

/// Whose fault a [failure](Health::Failed) is. It matters to a breaker beneath a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blame {
    /// The backend is down or too slow, as a refused connection or a 503 shows.
    Backend,
    /// The request may be at fault, as with a 500.
    Unclear,
    /// This caller may only have asked too often.
    RateLimit,
    /// A 408. It is the backend's only in a cache's load, which has no body to be slow with.
    SlowClientOrBackend,
}

impl Blame {
    pub(crate) fn of_result<T>(reply: &Result<T, Error>) -> Self {
        use std::io::ErrorKind::*;
        let Err(error) = reply else { return Self::Unclear };
        let is_of_transport = error.downcast_ref::<std::io::Error>().is_some_and(|error| {
            matches!(
                error.kind(),
                ConnectionRefused
                    | ConnectionReset
                    | ConnectionAborted
                    | NotConnected
                    | BrokenPipe
                    | TimedOut
                    | HostUnreachable
                    | NetworkUnreachable
                    | NetworkDown
            )
        });
        let is_timeout = matches!(error, Error::Timeout)
            || error.downcast_ref::<tokio::time::error::Elapsed>().is_some()
            || error.downcast_ref::<tower::timeout::error::Elapsed>().is_some();
        if is_of_transport || is_timeout { Self::Backend } else { Self::Unclear }
    }
}

/// All that the breaker and the limit need to know of a service from `Req` to `Result<Res, Err>`.
///
/// [`Http`](crate::Http), [`Plain`](crate::Plain) and the other protocols implement it. For one rule of your own, the
/// breaker's `failure_if`, `classifier` and `circuit_by` are shorter. Implement it to keep a service's own error type:
///
/// ```
/// use std::io;
/// use tower_stampede::{CircuitBreakerLayer, Classify, Error, Health};
///
/// #[derive(Clone)]
/// struct Io;
///
/// impl<Req, Res: 'static> Classify<Req, Res, io::Error> for Io {
///     type Response = Res;
///     type Error = io::Error;
///
///     fn adapt(&self, answer: io::Result<Res>) -> io::Result<Res> {
///         answer
///     }
///
///     fn reject(&self, error: Error) -> io::Result<Res> {
///         Err(io::Error::other(error))
///     }
///
///     fn health(&self, reply: &io::Result<Res>) -> Option<Health> {
///         let timed_out = reply.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
///         Some(if timed_out { Health::Failed } else { Health::Healthy })
///     }
/// }
///
/// let breaker = CircuitBreakerLayer::new(Io);
/// ```
#[diagnostic::on_unimplemented(
    message = "the protocol `{Self}` does not fit a service from `{Req}` to `Result<{Res}, {Err}>`",
    note = "`http()` and `grpc()` need an `http::Request`, and an `http::Response` whose body is `Send + 'static`",
    note = "for any other service use `plain()`, whose error must be `Into<BoxError> + 'static`"
)]
pub trait Classify<Req, Res, Err>: Clone + Send + Sync + 'static {
    /// What the layer answers with.
    type Response: 'static;
    /// What the layer fails with.
    type Error: 'static;

    /// Converts the inner service's answer to the layer's own types. Adapting twice changes nothing.
    fn adapt(&self, answer: Result<Res, Err>) -> Result<Self::Response, Self::Error>;

    /// The answer to a call that the backend did not answer, such as one that an open circuit rejects.
    fn reject(&self, error: Error) -> Result<Self::Response, Self::Error>;

    /// What the reply says about the backend. `None` if only the end of the body will tell: see [`Self::on_end`].
    fn health(&self, reply: &Result<Self::Response, Self::Error>) -> Option<Health>;

    /// Whose fault it is, if the reply is a failure.
    fn blame(&self, _reply: &Result<Self::Response, Self::Error>) -> Blame {
        Blame::Unclear
    }

    /// Makes the request's body tell the layers when it waits for its client. False if it has no such body.
    #[doc(hidden)]
    #[inline]
    fn watch_upload(&self, _request: &mut Req) -> bool {
        false
    }

    /// Whether the request is a health check, which no limit counts or sheds.
    #[doc(hidden)]
    #[inline]
    fn is_health_check(&self, _request: &Req) -> bool {
        false
    }

    /// Calls `ended` when the reply's body ends, fails or is dropped; at once if there is no body.
    fn on_end(
        &self,
        reply: &mut Result<Self::Response, Self::Error>,
        ended: impl FnOnce(Health) + Send + 'static,
    ) {
        ended(self.health(reply).unwrap_or(Health::Unknown));
    }

    /// The route, method or upstream that the request is for, where that is known.
    fn circuit<'a>(&self, _request: &'a Req) -> Option<Cow<'a, str>> {
        None
    }

    /// Whether a fallback, which may be a read replica, can be given the request.
    fn is_read(&self, _request: &Req) -> bool {
        true
    }
}
