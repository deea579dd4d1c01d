//! A cache's figures, as a user reads them.

use serde::{Serialize, Serializer};
use std::time::Duration;

/// A cache's counts since it was built, and its present size.
///
/// ```
/// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let prices = Cache::values("prices").build();
/// for _ in 0..4 {
///     prices.get_or_load(7, Duration::from_secs(60), async || io::Result::Ok(100)).await?;
/// }
/// let stats = prices.stats();
/// assert_eq!((stats.misses, stats.memory_hits, stats.hit_ratio()), (1, 3, 0.75));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// False while the cache is [switched off](crate::Cache::set_enabled).
    pub enabled: bool,
    /// Requests answered with a fresh value or absence from memory.
    pub memory_hits: u64,
    /// Requests answered with a fresh value or absence from Redis.
    pub redis_hits: u64,
    /// Requests answered with a stale or an unconfirmed value.
    pub stale_hits: u64,
    /// Requests that the key validator or the filter turned away.
    pub screened: u64,
    /// Requests answered by a load that another started.
    pub coalesced: u64,
    /// Requests answered by their own load, or by the last failure of a key that is backed off.
    pub misses: u64,
    /// Requests that went to the backend without the cache being asked.
    pub bypasses: u64,
    /// Loads that have ended, refreshes included.
    pub loads: u64,
    /// Loads that failed or were rejected.
    pub failed_loads: u64,
    /// The time that requests, other than bypasses, have spent waiting.
    #[serde(rename = "waited_seconds", serialize_with = "as_seconds")]
    pub waited: Duration,
    /// Invalidations and expirations that were asked of this node, by a call or by a write.
    pub invalidations: u64,
    /// Flights under way.
    pub flights: u64,
    /// Entries in memory.
    pub entries: u64,
    /// Their weight, in the unit of the capacity: bytes, entries, or the weigher's.
    pub weight: u64,
    /// Entries that were evicted, or not stored, for lack of room.
    pub evictions: u64,
    /// `None` for a cache in memory alone.
    pub redis: Option<RedisStats>,
}

/// The state of a cache's link to Redis. The server's own figures are at most 5 s old while it is connected.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RedisStats {
    /// Whether sharing works: Redis takes this node's reads and scripts, and answers every partition's heartbeat in time.
    pub connected: bool,
    /// This node's invalidations that Redis does not have yet.
    pub pending_invalidations: u64,
    /// Leases that this node holds or is ending.
    pub leases: u64,
    /// Reads and scripts that failed, such as a write to a full server.
    pub errors: u64,
    /// Requests and invalidations that gave up waiting for Redis.
    pub missed_budgets: u64,
    /// Values that could not be written to Redis, or did not come back from it as they were.
    pub unusable_values: u64,
    /// Times that Redis had gone back to an earlier state, and this node sent the lost invalidations again.
    pub repairs: u64,
    /// Times that this node could not learn what had been invalidated, and so began to distrust its memory.
    pub gaps: u64,
    /// Times that this node found Redis emptied or rolled back too far, so that every entry in it had to go.
    pub resets: u64,
    /// Times that too many invalidations were pending, so that one of everything took their place.
    pub overflows: u64,
    /// Redis's `evicted_keys`, over all its primaries. It is 0 where `INFO` is refused.
    pub evicted_keys: u64,
    /// Redis's `mem_fragmentation_ratio`, on the worst primary.
    pub fragmentation: f64,
}

impl RedisStats {
    /// Each count of problems, with its label in the metrics.
    pub(super) fn problems(&self) -> [(&'static str, u64); 7] {
        [
            ("error", self.errors),
            ("missed-budget", self.missed_budgets),
            ("unusable-value", self.unusable_values),
            ("repair", self.repairs),
            ("gap", self.gaps),
            ("reset", self.resets),
            ("overflow", self.overflows),
        ]
    }
}

impl Stats {
    /// The share of requests, other than bypasses, that did not wait for the backend.
    pub fn hit_ratio(&self) -> f64 {
        self.hits() as f64 / self.lookups().max(1) as f64
    }

    /// The mean wait of a request, other than a bypass. A hit in memory counts as none.
    pub fn effective_latency(&self) -> Duration {
        self.waited.div_f64(self.lookups().max(1) as f64)
    }

    fn hits(&self) -> u64 {
        self.memory_hits + self.redis_hits + self.stale_hits + self.screened
    }

    fn lookups(&self) -> u64 {
        self.hits() + self.coalesced + self.misses
    }
}

pub fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
