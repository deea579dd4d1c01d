//! What a cache tracks about each route's loads: their recent time, and how many are queued, abandoned or optional.

use crate::{
    cache::handle::CacheParts,
    clock::{AtomicMoment, Moment},
    protocol::caching::Storage,
    store::entry::Entry,
    telemetry::RouteLabel,
};
use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

/// The hedge delay is this multiple of the route's high load time.
const HEDGE_DELAY_FACTOR: u32 = 4;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(250);
const HEDGE_DELAY_WITHOUT_HISTORY: Duration = Duration::from_secs(5);

/// No attempt is added for this long after the breaker or the limit has rejected a load of the route.
const REJECTION_WINDOW: Duration = Duration::from_secs(1);

/// Further loads are cancelled when their last caller leaves.
const MAX_ABANDONED_LOADS: u32 = 64;

/// Bounds a route's concurrent reloads of unconfirmed entries. The limit alone would let them build a queue at the
/// backend, behind which real misses wait.
const MAX_OPTIONAL_LOADS: u32 = 8;

pub struct RouteLoads {
    /// A decaying maximum of successful load times. It is 0 before the first.
    high_load_micros: AtomicU32,
    queued_count: AtomicU32,
    abandoned_count: AtomicU32,
    optional_count: AtomicU32,
    rejected_at: AtomicMoment,
}

/// Counts one load as queued, abandoned or optional, until it is dropped.
pub struct CountGuard<'a>(&'a AtomicU32);

impl<'a> CountGuard<'a> {
    fn try_new(count: &'a AtomicU32, max_count: u32) -> Option<Self> {
        count
            .try_update(Relaxed, Relaxed, |count| (count < max_count).then_some(count + 1))
            .ok()
            .map(|_| Self(count))
    }
}

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl RouteLoads {
    pub fn new() -> Self {
        Self {
            high_load_micros: AtomicU32::new(0),
            queued_count: AtomicU32::new(0),
            abandoned_count: AtomicU32::new(0),
            optional_count: AtomicU32::new(0),
            rejected_at: AtomicMoment::new(Moment::MIN),
        }
    }

    /// One outlier at most doubles the hedge delay, and each quicker load closes a sixteenth of the difference.
    pub fn record_load_time(&self, load_time: Duration) {
        let micros = load_time.as_micros().clamp(1, u32::MAX.into()) as u32;
        let lowest_effective = MIN_HEDGE_DELAY.as_micros() as u32 / HEDGE_DELAY_FACTOR;
        let high = self.high_load_micros.load(Relaxed);
        let updated = match high {
            0 => micros,
            _ if micros > high => micros.min(high.max(lowest_effective).saturating_mul(2)),
            _ => high - (high - micros) / 16,
        };
        // Below `lowest_effective` a change has no effect, and a write would contend with other threads.
        if high == 0 || updated.max(high) > lowest_effective {
            self.high_load_micros.store(updated, Relaxed);
        }
    }

    pub fn record_rejection(&self, now: Moment) {
        self.rejected_at.set(now);
    }

    pub fn count_queued(&self) -> CountGuard<'_> {
        self.queued_count.fetch_add(1, Relaxed);
        CountGuard(&self.queued_count)
    }

    /// `None` if the route has [`MAX_ABANDONED_LOADS`] already.
    pub fn try_count_abandoned(&self) -> Option<CountGuard<'_>> {
        CountGuard::try_new(&self.abandoned_count, MAX_ABANDONED_LOADS)
    }

    /// `None` if the route has [`MAX_OPTIONAL_LOADS`] already.
    pub fn try_count_optional(&self) -> Option<CountGuard<'_>> {
        CountGuard::try_new(&self.optional_count, MAX_OPTIONAL_LOADS)
    }
}

/// What a request's hedge delay is computed from.
#[derive(Clone, Copy)]
pub struct LoadTiming {
    pub route: RouteLabel,
    /// The duration of the key's last load. It is zero if that is unknown.
    pub key_load_time: Duration,
}

impl LoadTiming {
    pub fn new<K, V>(route: RouteLabel, entry: Option<&Entry<K, V>>) -> Self {
        Self { route, key_load_time: entry.map_or(Duration::ZERO, |entry| entry.expiry.load_time()) }
    }
}

impl<P: Storage> CacheParts<P> {
    pub(in crate::cache) fn route_loads(&self, route: RouteLabel) -> &RouteLoads {
        &self.route_loads[usize::from(route.0)]
    }

    /// How long a load may run before it counts as slow. On a node that has loaded nothing for the route, the key's
    /// last load time, which comes with its entry from Redis, stands for the route's.
    pub(in crate::cache) fn compute_hedge_delay(&self, timing: LoadTiming) -> Duration {
        let high_load_time = match self.route_loads(timing.route).high_load_micros.load(Relaxed) {
            0 if timing.key_load_time.is_zero() => return HEDGE_DELAY_WITHOUT_HISTORY,
            0 => timing.key_load_time,
            micros => Duration::from_micros(micros.into()),
        };
        (HEDGE_DELAY_FACTOR * high_load_time).max(2 * timing.key_load_time).max(MIN_HEDGE_DELAY)
    }

    /// False while another attempt would only add to an overload or an outage.
    pub(in crate::cache) fn may_hedge(&self, route: RouteLabel, now: Moment) -> bool {
        let loads = self.route_loads(route);
        self.settings.hedges
            && loads.queued_count.load(Relaxed) == 0
            && now >= loads.rejected_at.get() + REJECTION_WINDOW
    }
}
