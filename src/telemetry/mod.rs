//! What a cache counts, for [`Stats`] and for the `metrics` facade.
//!
//! A hit writes only to its own thread's counters. They reach the recorder once a second, so a hit costs the same
//! whichever recorder is installed.

mod descriptions;
#[cfg(feature = "redis")]
mod redis_latency;
mod routes;
mod stats;

pub use descriptions::describe;
#[cfg(feature = "redis")]
pub use redis_latency::RedisLatency;
pub use routes::{ROUTE_LABELS, RouteLabel};
pub use stats::{RedisStats, Stats, as_seconds};

use self::routes::Routes;
use crate::policy::{Change, Name, Served};
use metrics::{Histogram, SharedString, counter, gauge, histogram};
use parking_lot::Mutex;
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use thread_local::ThreadLocal;

const OUTCOMES: [&str; 4] = ["hit", "coalesced", "miss", "bypass"];
const SCOPES: [&str; 3] = ["key", "tag", "all"];

/// Written by one thread only, so it needs no locked instruction.
#[derive(Default)]
struct Count(AtomicU64);

impl Count {
    #[inline]
    fn add(&self, amount: u64) -> u64 {
        let sum = self.0.load(Relaxed).wrapping_add(amount);
        self.0.store(sum, Relaxed);
        sum
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Counts {
    served: [Count; Served::ALL.len()],
    /// It is large, so only a thread that counts a route has it.
    by_route: OnceLock<Box<ByRoute>>,
    invalidations: [Count; SCOPES.len()],
    loads: Count,
    failed_loads: Count,
    waited_micros: Count,
    /// It is looked up again after each publication, in case a recorder has been installed since.
    load_time: Mutex<Option<Histogram>>,
}

type ByRoute = [[Count; OUTCOMES.len()]; ROUTE_LABELS];

pub struct Telemetry {
    pub routes: Routes,
    has_routes: bool,
    name: SharedString,
    counts: ThreadLocal<Counts>,
    published: Mutex<Published>,
}

/// The counts that the recorder has been given so far.
#[derive(Default)]
struct Published {
    served: [u64; Served::ALL.len()],
    by_route: Vec<[u64; OUTCOMES.len()]>,
    invalidations: [u64; SCOPES.len()],
    stats: Stats,
}

impl Telemetry {
    pub fn new(name: &str, has_routes: bool) -> Self {
        Self {
            routes: Routes::default(),
            has_routes,
            name: Arc::<str>::from(name).into(),
            counts: ThreadLocal::new(),
            published: Mutex::default(),
        }
    }

    /// Returns how many requests this thread has served in that way.
    #[inline(always)]
    pub fn served(&self, served: Served, route: RouteLabel) -> u64 {
        // Unlike `get_or_default`, `get` is inlined.
        let counts = self.counts.get().unwrap_or_else(|| self.counts.get_or_default());
        if route != RouteLabel::NONE {
            let by_route =
                counts.by_route.get_or_init(|| Box::new(std::array::from_fn(|_| Default::default())));
            by_route[usize::from(route.0) % ROUTE_LABELS][outcome_index(served)].add(1);
        }
        counts.served[served.index()].add(1)
    }

    pub fn invalidated(&self, change: Change) {
        let scope = if change.name == Name::ALL { 2 } else { usize::from(!change.is_key) };
        self.counts.get_or_default().invalidations[scope].add(1);
    }

    pub fn waited(&self, time: Duration) {
        self.counts.get_or_default().waited_micros.add(time.as_micros() as u64);
    }

    pub fn loaded(&self, failed: bool) {
        let counts = self.counts.get_or_default();
        counts.loads.add(1);
        counts.failed_loads.add(failed.into());
    }

    pub fn load_time(&self, time: Duration) {
        let mut histogram = self.counts.get_or_default().load_time.lock();
        histogram.get_or_insert_with(|| self.load_histogram()).record(time);
    }

    fn load_histogram(&self) -> Histogram {
        histogram!("stampede_load_seconds", "name" => self.name.clone())
    }

    /// The counts alone; the cache adds its size.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            loads: self.total(|counts| &counts.loads),
            failed_loads: self.total(|counts| &counts.failed_loads),
            invalidations: (0..SCOPES.len())
                .map(|scope| self.total(|counts| &counts.invalidations[scope]))
                .sum(),
            waited: Duration::from_micros(self.total(|counts| &counts.waited_micros)),
            ..Stats::default()
        };
        for served in Served::ALL {
            *match served {
                Served::Memory => &mut stats.memory_hits,
                Served::Redis => &mut stats.redis_hits,
                Served::Stale | Served::StaleIfError | Served::Unconfirmed => &mut stats.stale_hits,
                Served::Filtered => &mut stats.screened,
                Served::Coalesced => &mut stats.coalesced,
                Served::Stored | Served::Unstored | Served::Private | Served::Failed | Served::BackedOff => {
                    &mut stats.misses
                }
                Served::Bypass(_) => &mut stats.bypasses,
            } += self.total_served(served);
        }
        stats
    }

    /// It names every series each time, so that they exist before they first change, also for a recorder that comes late.
    pub fn publish(&self, stats: Stats) {
        describe();
        drop(self.load_histogram());
        let published = &mut *self.published.lock();
        let name = || self.name.clone();
        for (served, before) in Served::ALL.into_iter().zip(&mut published.served) {
            let ((outcome, detail), total) = (served.labels(), self.total_served(served));
            counter!("stampede_requests_total", "name" => name(), "outcome" => outcome, "detail" => detail)
                .increment(total - std::mem::replace(before, total));
        }
        for (route, label) in self.routes.names().filter(|_| self.has_routes) {
            published.by_route.resize(published.by_route.len().max(route + 1), Default::default());
            for (index, outcome) in OUTCOMES.into_iter().enumerate() {
                let threads = self.counts.iter().filter_map(|counts| counts.by_route.get());
                let total: u64 = threads.map(|by_route| by_route[route][index].0.load(Relaxed)).sum();
                counter!("stampede_route_requests_total", "name" => name(), "route" => label.clone(), "outcome" => outcome)
                    .increment(total - std::mem::replace(&mut published.by_route[route][index], total));
            }
        }
        for (index, scope) in SCOPES.into_iter().enumerate() {
            let total = self.total(|counts| &counts.invalidations[index]);
            counter!("stampede_invalidations_total", "name" => name(), "scope" => scope)
                .increment(total - std::mem::replace(&mut published.invalidations[index], total));
        }
        let before = &published.stats;
        gauge!("stampede_enabled", "name" => name()).set(u8::from(stats.enabled));
        counter!("stampede_loads_total", "name" => name()).increment(stats.loads - before.loads);
        counter!("stampede_failed_loads_total", "name" => name())
            .increment(stats.failed_loads - before.failed_loads);
        counter!("stampede_evictions_total", "name" => name()).increment(stats.evictions - before.evictions);
        gauge!("stampede_flights", "name" => name()).set(stats.flights as f64);
        gauge!("stampede_memory_entries", "name" => name()).set(stats.entries as f64);
        gauge!("stampede_memory_weight", "name" => name()).set(stats.weight as f64);
        if let Some(redis) = &stats.redis {
            gauge!("stampede_redis_up", "name" => name()).set(u8::from(redis.connected));
            gauge!("stampede_pending_invalidations", "name" => name())
                .set(redis.pending_invalidations as f64);
            let before = before.redis.clone().unwrap_or_default().problems();
            for ((kind, count), (_, before)) in redis.problems().into_iter().zip(before) {
                counter!("stampede_redis_problems_total", "name" => name(), "kind" => kind)
                    .increment(count.saturating_sub(before));
            }
        }
        self.counts.iter().for_each(|counts| *counts.load_time.lock() = None);
        published.stats = stats;
    }

    fn total_served(&self, served: Served) -> u64 {
        self.total(|counts| &counts.served[served.index()])
    }

    fn total(&self, count: impl Fn(&Counts) -> &Count) -> u64 {
        self.counts.iter().map(|counts| count(counts).0.load(Relaxed)).sum()
    }
}

#[inline(always)]
fn outcome_index(served: Served) -> usize {
    match served {
        Served::Memory => 0,
        _ => OUTCOMES
            .iter()
            .position(|&outcome| outcome == served.labels().0)
            .expect("OUTCOMES lists them all"),
    }
}
