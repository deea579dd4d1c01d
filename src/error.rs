//! What goes wrong in a call, and in a setting.

use std::{any::Any, error::Error as StdError, fmt, sync::Arc, time::Duration};
use tower::BoxError;

/// A backend's own error, shared by everyone who waited for its load.
pub type Cause = Arc<dyn StdError + Send + Sync>;

/// Why a call has no value.
///
/// [`Keyed`](crate::Keyed) services return it, and stacked layers never nest it. HTTP and gRPC services
/// answer with a response instead, and put the `Error` in that response's extensions.
///
/// The backend's own error is the [`source`](StdError::source), so the message does not repeat it.
///
/// ```
/// # use {std::{io, time::Duration}, tower_stampede::Cache};
/// # #[tokio::main] async fn main() {
/// let load = async || Err::<u64, _>(io::Error::from(io::ErrorKind::TimedOut));
/// let error = Cache::values("prices").build().get_or_load(7, Duration::from_secs(60), load).await.unwrap_err();
/// assert_eq!(error.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::TimedOut));
/// # }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The backend failed. HTTP 502, gRPC `UNAVAILABLE`.
    Backend(Cause),
    /// There is no such key. The backend's error stays on the node that saw it. HTTP 404, gRPC `NOT_FOUND`.
    Absent(Option<Cause>),
    /// The backend is failing and was not called. HTTP 503, gRPC `UNAVAILABLE`.
    CircuitOpen {
        /// When the backend will be tried again.
        retry_after: Duration,
    },
    /// The backend is busy and was not called. HTTP 503, gRPC `RESOURCE_EXHAUSTED`.
    Shed,
    /// The load, or this caller's wait for it, passed its deadline. HTTP 504, gRPC `DEADLINE_EXCEEDED`.
    Timeout,
    /// The load panicked. HTTP 500, gRPC `INTERNAL`.
    Panicked,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Backend(_) => "the backend failed",
            Self::Absent(_) => "no such key",
            Self::CircuitOpen { .. } => "the circuit is open",
            Self::Shed => "the call was shed to protect the backend",
            Self::Timeout => "the load timed out",
            Self::Panicked => "the load panicked",
        })
    }
}

/// A derived `source` would be the `Arc`, which no one can downcast to the backend's error.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Backend(cause) | Self::Absent(Some(cause)) => Some(&**cause),
            _ => None,
        }
    }
}

/// The cause of an absence that a loader got for another key than its own.
#[derive(Debug)]
pub(crate) struct OtherKeyAbsent(Option<Cause>);

impl fmt::Display for OtherKeyAbsent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key that the loader asked for is absent")
    }
}

impl StdError for OtherKeyAbsent {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&**self.0.as_ref()?)
    }
}

/// A load has run out of the time that its first caller gave it. Others may have more.
#[derive(Debug, thiserror::Error)]
#[error("the load ran out of another caller's time")]
struct LeadersTimeout;

impl Error {
    #[cfg(feature = "reqwest")]
    pub(crate) fn leaders_timeout() -> Self {
        Self::Backend(Arc::new(LeadersTimeout))
    }

    pub(crate) fn is_leaders_timeout(&self) -> bool {
        matches!(self, Self::Backend(cause) if cause.is::<LeadersTimeout>())
    }

    /// The first `E` among the backend's error and its sources. That also looks inside an `anyhow::Error`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        std::iter::successors(self.source(), |&error| error.source()).find_map(|error| error.downcast_ref())
    }

    /// Whether the breaker or the limit turned the call away, so that the backend never saw it.
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::CircuitOpen { .. } | Self::Shed)
    }

    /// What those who waited are told of a failure that is not theirs to see.
    pub(crate) fn failed() -> Self {
        Self::from_backend("the load that this call waited for failed")
    }

    pub(crate) fn from_backend(error: impl Into<BoxError> + 'static) -> Self {
        let mut error = Some(error);
        // anyhow's own conversion hides the error that it holds from `downcast` and from `source`.
        let anyhow =
            (&mut error as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>().and_then(Option::take);
        let boxed = match anyhow {
            Some(anyhow) => anyhow.reallocate_into_boxed_dyn_error_without_backtrace(),
            None => error.expect("only an anyhow error is taken").into(),
        };
        boxed.downcast().map_or_else(|other| Self::Backend(other.into()), |own| *own)
    }

    pub(crate) fn attribute_to_another_key(&mut self) {
        if let Self::Absent(cause) = self {
            *cause = Some(Arc::new(OtherKeyAbsent(cause.take())));
        }
    }
}

/// A setting that cannot work. It never quotes a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("invalid `{setting}`: {problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: String,
}

impl ConfigError {
    pub(crate) fn new(setting: &'static str, problem: impl ToString) -> Self {
        Self { setting, problem: problem.to_string() }
    }

    /// The name of the setting.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}

pub(crate) fn require(holds: bool, setting: &'static str, problem: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(setting, problem)) }
}

/// Refuses a setting where it is written, since `Layer::layer` has no way to report it.
#[track_caller]
pub(crate) fn or_panic<T>(checked: Result<T, ConfigError>) -> T {
    match checked {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
