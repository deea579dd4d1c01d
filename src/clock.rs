//! The one clock: tokio's, so that paused tests move it, with a cheap approximation for hot paths.

use std::{
    ops::{Add, Sub},
    sync::{
        LazyLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// A timer that is later than this shows that the node's own tasks wait in line. Windows has coarser timers.
pub const TIMER_ERROR: Duration = Duration::from_millis(if cfg!(windows) { 17 } else { 2 });

static ORIGIN: LazyLock<(Instant, Option<i64>)> = LazyLock::new(|| (Instant::now(), coarse_nanos()));

/// A point in monotonic time. Its arithmetic saturates, so no lifetime can overflow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(i64);

impl Moment {
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    pub fn now() -> Self {
        let (origin, now) = (ORIGIN.0, tokio::time::Instant::now().into_std());
        match now.checked_duration_since(origin) {
            Some(after) => Self(0) + after,
            None => Self(0) - (origin - now),
        }
    }

    /// The time from `earlier` to `self`, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// Negative if `other` is later.
    #[inline]
    pub fn nanos_since(self, other: Self) -> i64 {
        self.0.saturating_sub(other.0)
    }

    #[inline]
    pub fn plus_nanos(self, nanos: i64) -> Self {
        Self(self.0.saturating_add(nanos))
    }

    /// The same moment for tokio's timers, without reading the clock.
    pub fn instant(self) -> tokio::time::Instant {
        let (origin, distance) = (ORIGIN.0, Duration::from_nanos(self.0.unsigned_abs()));
        if self.0 < 0 { origin.checked_sub(distance).unwrap_or(origin) } else { origin + distance }.into()
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }
}

#[inline]
pub fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;
    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;
    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

/// A [`Moment`] that threads share. It orders nothing else.
#[derive(Debug)]
pub struct AtomicMoment(AtomicI64);

impl AtomicMoment {
    pub fn new(moment: Moment) -> Self {
        Self(AtomicI64::new(moment.0))
    }

    #[inline]
    pub fn get(&self) -> Moment {
        Moment(self.0.load(Relaxed))
    }

    #[inline]
    pub fn set(&self, moment: Moment) {
        self.0.store(moment.0, Relaxed);
    }

    pub fn raise(&self, moment: Moment) {
        self.0.fetch_max(moment.0, Relaxed);
    }
}

/// Where a hot path reads the time. An exact reading costs as much as the rest of a hit.
#[derive(Clone, Copy, Debug)]
pub enum Clock {
    /// The kernel's time as of its last tick. At the first [`Moment`] it showed `origin`.
    Coarse { origin: i64 },
    /// [`Moment::now`], which a paused test controls.
    Tokio,
}

impl Default for Clock {
    fn default() -> Self {
        Self::Coarse { origin: ORIGIN.1.unwrap_or_default() }
    }
}

impl Clock {
    /// The most that a rough reading is off by: a tick is at most 10 ms, and the kernel notices five missed ones.
    pub const ERROR: Duration = Duration::from_millis(100);

    #[inline(always)]
    pub fn roughly(self) -> Moment {
        if let Self::Coarse { origin } = self
            && let Some(now) = coarse_nanos()
        {
            return Moment(now - origin);
        }
        std::hint::cold_path();
        Moment::now()
    }
}

#[inline(always)]
fn coarse_nanos() -> Option<i64> {
    #[cfg(target_os = "linux")]
    {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        Some(now.tv_sec * 1_000_000_000 + now.tv_nsec)
    }
    #[cfg(not(target_os = "linux"))]
    None
}
