//! How long an answer may be served, and how it is renewed.

use crate::error::{ConfigError, require};
use std::time::Duration;

/// How long an answer is fresh, and what happens after that.
///
/// A plain [`Duration`] converts to a lifetime with no stale windows. Each window is cut to a year.
///
/// ```
/// # use {std::time::Duration, tower_stampede::Lifetime};
/// let lifetime = Lifetime::new(Duration::from_secs(60))
///     .stale_while_revalidate(Duration::from_secs(30))
///     .absent_for(Duration::from_secs(5));
/// ```
///
/// An Axum handler can return one beside its body, and any other HTTP or gRPC service can put one in its response's
/// extensions. It is never sent to the client. It takes the place of the layer's lifetime, stale windows and jitter,
/// and of those in `Cache-Control`.
///
/// ```
/// # use {axum::response::IntoResponse, std::time::Duration, tower_stampede::Lifetime};
/// async fn search() -> impl IntoResponse {
///     (Lifetime::new(Duration::from_secs(5)), "results")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Lifetime {
    pub(crate) ttl: Duration,
    pub(crate) stale_while_revalidate: Duration,
    pub(crate) stale_if_error: Duration,
    pub(crate) absent_for: Option<Duration>,
    pub(crate) soft_timeout: Option<Duration>,
    pub(crate) jitter: f64,
    pub(crate) beta: f64,
    pub(crate) refresh_ahead: usize,
}

impl Lifetime {
    const DEFAULT_ABSENCE: Duration = Duration::from_secs(10);

    /// Fresh for at most `ttl` after its load ends, and never served stale.
    pub const fn new(ttl: Duration) -> Self {
        Self {
            ttl,
            stale_while_revalidate: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            absent_for: None,
            soft_timeout: None,
            jitter: 0.1,
            beta: 1.0,
            refresh_ahead: 0,
        }
    }

    /// Remembers an absence for `window`. The default is 10 s, or the lifetime if that is shorter and not zero.
    pub fn absent_for(mut self, window: Duration) -> Self {
        self.absent_for = Some(window);
        self
    }

    pub(crate) fn or_default_absence(self) -> Self {
        let default = match self.ttl {
            Duration::ZERO => Self::DEFAULT_ABSENCE,
            ttl => ttl.min(Self::DEFAULT_ABSENCE),
        };
        self.absent_for(self.absent_for.unwrap_or(default))
    }

    pub(crate) fn as_mut(&mut self) -> &mut Self {
        self
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        require((0.0..1.0).contains(&self.jitter), "jitter", "must be at least 0 and less than 1")?;
        require((0.0..=100.0).contains(&self.beta), "early_refresh", "must be from 0 to 100")
    }

    lifetime_setters!(as_mut);
}

impl From<Duration> for Lifetime {
    fn from(ttl: Duration) -> Self {
        Self::new(ttl)
    }
}

/// The settings of a [`Lifetime`], for every type that has one. `$lifetime` is the method that lends it.
macro_rules! lifetime_setters {
    ($lifetime:ident) => {
        /// For `window` after it expires, serves the old value at once and refreshes it in the background.
        pub fn stale_while_revalidate(mut self, window: std::time::Duration) -> Self {
            self.$lifetime().stale_while_revalidate = window;
            self
        }

        /// For `window` after it expires, serves the old value when its load fails, is shed or is slow.
        pub fn stale_if_error(mut self, window: std::time::Duration) -> Self {
            self.$lifetime().stale_if_error = window;
            self
        }

        /// Serves the stale-if-error copy to a caller who has waited this long. The load goes on. The default is the
        /// hedge delay: about four times the route's recent high load time, and at least 250 ms.
        pub fn soft_timeout(mut self, wait: std::time::Duration) -> Self {
            self.$lifetime().soft_timeout = Some(wait);
            self
        }

        /// Shortens each lifetime by a random part of up to `fraction`, so that what was loaded together does not
        /// expire together. The default is 0.1.
        ///
        /// # Panics
        /// Unless `0 <= fraction < 1`.
        #[track_caller]
        pub fn jitter(mut self, fraction: f64) -> Self {
            self.$lifetime().jitter = fraction;
            $crate::error::or_panic(self.$lifetime().check());
            self
        }

        /// How eagerly a hit refreshes a value that is about to expire: XFetch's beta. The default is 1; 0 is never.
        ///
        /// # Panics
        /// Unless `0 <= beta <= 100`.
        #[track_caller]
        pub fn early_refresh(mut self, beta: f64) -> Self {
            self.$lifetime().beta = beta;
            $crate::error::or_panic(self.$lifetime().check());
            self
        }

        /// Refreshes a value that has had two hits just before it expires, even if no request comes then.
        /// The second hit's request is kept for this, for at most `max_keys` keys of the cache at a time.
        pub fn refresh_ahead(mut self, max_keys: usize) -> Self {
            self.$lifetime().refresh_ahead = max_keys;
            self
        }
    };
}
pub(crate) use lifetime_setters;
