//! What the nodes and the judge agree on: the time, the keys, and their lifetimes.

use rand::{RngExt, rngs::StdRng};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    ops::{Add, Range, Sub},
    sync::LazyLock,
    time::{Duration, Instant},
};
use tower_stampede::Lifetime;

pub type Node = usize;
pub const NODES: usize = 4;

/// It keeps the default Redis budget, so it often gives up on a question that Redis goes on to answer.
pub const HASTY: Node = 0;

/// It never invalidates, so it syncs only when another node's message or its heartbeat tells it to.
pub const READER: Node = 3;

pub type Key = u16;
pub const HOT: Range<Key> = 0..8;
pub const WARM: Range<Key> = 8..72;

/// These come and go, and most do not exist.
pub const COLD: Range<Key> = 72..1000;

/// These are in a cache of their own that never invalidates or evicts, so a node that has had one always has it.
pub const STEADY: Range<Key> = 1000..1008;

/// These are read over HTTP.
pub const PAGES: Range<Key> = 1008..1056;

/// These are in a cache of their own that has no memory, and gets invalidations only of other names.
pub const KEPT: Range<Key> = 1056..1088;
pub const KEYS: usize = KEPT.end as usize;

/// On a Cluster.
pub const PARTITIONS: usize = 4;

/// `fresh_while_cut_off`.
pub const GRACE: Duration = ms(3000);

/// Of any key that is invalidated.
pub const LONGEST_REVALIDATE: Duration = ms(1000);

pub type Tag = u8;
pub const TAGS: Tag = 8;

pub const SOFT_TIMEOUT: Duration = ms(150);

/// The shortest hedge delay.
pub const MIN_HEDGE_DELAY: Duration = ms(250);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn between(rng: &mut StdRng, millis: Range<u64>) -> Duration {
    ms(rng.random_range(millis))
}

/// The windows of a key. Both stale ones count from the end of `fresh`.
pub struct Windows {
    pub fresh: Duration,
    pub revalidate: Duration,
    pub error: Duration,
    pub absent: Duration,
}

impl Windows {
    /// Brief lifetimes test age. Lasting ones test invalidation, whose faults an expiry would hide.
    pub fn of(key: Key) -> Self {
        let [fresh, revalidate, error, absent] = match key {
            _ if STEADY.contains(&key) => [50, 0, 3_600_000, 0],
            _ if KEPT.contains(&key) => [3_600_000, 0, 0, 0],
            _ if key % 4 == 1 => [300, 200, 600, 200],
            _ if key % 4 == 3 => [200, 0, 0, 400],
            _ => [20_000, 1000, 5000, 20_000],
        }
        .map(ms);
        Self { fresh, revalidate, error, absent }
    }

    pub fn lifetime(&self) -> Lifetime {
        let lifetime = Lifetime::new(self.fresh).absent_for(self.absent);
        lifetime.stale_while_revalidate(self.revalidate).stale_if_error(self.error)
    }
}

/// Nanoseconds on the one monotonic clock that all nodes share by being in one process.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(u64);

impl Time {
    pub fn now() -> Self {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(1) + ORIGIN.elapsed()
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0 + span.as_nanos() as u64)
    }
}

impl Sub<Duration> for Time {
    type Output = Self;
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_nanos() as u64))
    }
}

impl fmt::Debug for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.6}", self.0 as f64 / 1e9)
    }
}
