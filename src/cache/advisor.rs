//! Says why a route gets few hits, and what would win them back.
//!
//! Each route counts its requests and its misses. The last misses of a window are kept as samples, and if the window
//! had few hits, the suspect that explains the most samples is logged.

use super::history::{ROUTE_SLOTS, route_slot};
use crate::{clock::Moment, policy::Suspect};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

const MISSES_IN_A_WINDOW: u64 = 1000;
const SAMPLES: usize = 64;
const MAX_SUSPECTS_IN_A_SAMPLE: usize = 64;
const POOR_HIT_RATIO: f64 = 0.2;

/// Below this ratio a route is worth a warning even if nothing explains it.
const USELESS_HIT_RATIO: f64 = 0.01;

/// One hit in this many is counted, for them all.
const HIT_SAMPLING: u64 = 64;
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

pub struct Advisor {
    cache: String,
    routes: Box<[RouteCounts]>,
    /// When each mistake was last logged.
    mistakes: Mutex<HashMap<String, Moment>>,
}

#[derive(Default)]
struct RouteCounts {
    requests: AtomicU64,
    misses: AtomicU64,
    evidence: Mutex<MissSamples>,
}

#[derive(Default)]
struct MissSamples {
    samples: Vec<Vec<Suspect>>,
    warned_at: Option<Moment>,
}

/// A request that is on its way to the backend.
pub struct PendingMiss {
    slot: usize,
    sample: Option<MissSample>,
}

struct MissSample {
    route: Option<String>,
    suspects: Vec<Suspect>,
}

impl PendingMiss {
    pub fn is_sampled(&self) -> bool {
        self.sample.is_some()
    }
}

impl Advisor {
    pub fn new(cache: &str) -> Self {
        let routes = (0..ROUTE_SLOTS).map(|_| RouteCounts::default()).collect();
        Self { cache: cache.into(), routes, mistakes: Mutex::default() }
    }

    /// Whether to report a thread's hit of this number. The numbers are scattered, since traffic has periods.
    #[inline]
    pub fn samples_hit(number: u64) -> bool {
        number.wrapping_mul(0x9e37_79b9_7f4a_7c15) <= u64::MAX / HIT_SAMPLING
    }

    #[cold]
    pub fn count_sampled_hit(&self, route: Option<&str>) {
        self.routes[route_slot(route)].requests.fetch_add(HIT_SAMPLING, Relaxed);
    }

    pub fn count_request(&self, route: Option<&str>) {
        self.routes[route_slot(route)].requests.fetch_add(1, Relaxed);
    }

    pub fn begin_miss(&self, route: Option<&str>, suspects: impl FnOnce() -> Vec<Suspect>) -> PendingMiss {
        let slot = route_slot(route);
        let is_sampled = self.routes[slot].misses.load(Relaxed) >= MISSES_IN_A_WINDOW - SAMPLES as u64;
        PendingMiss {
            slot,
            sample: is_sampled.then(|| MissSample { route: route.map(Into::into), suspects: suspects() }),
        }
    }

    pub fn count_miss(&self, miss: PendingMiss, in_answer: Option<Suspect>) {
        let route = &self.routes[miss.slot];
        route.misses.fetch_add(1, Relaxed);
        let Some(MissSample { route: name, mut suspects }) = miss.sample else { return };
        suspects.truncate(MAX_SUSPECTS_IN_A_SAMPLE);
        suspects.extend(in_answer);

        let mut evidence = route.evidence.lock();
        evidence.samples.push(suspects);
        if evidence.samples.len() < SAMPLES {
            return;
        }
        let samples = std::mem::take(&mut evidence.samples);
        let misses = route.misses.swap(0, Relaxed);
        let requests = route.requests.swap(0, Relaxed).max(misses);
        let hit_ratio = 1.0 - misses as f64 / requests as f64;
        let unexplained = "it has no key, or one that no other request has had";
        let advice = culprit(&samples).or((hit_ratio < USELESS_HIT_RATIO).then_some(unexplained));
        if let Some(advice) = advice.filter(|_| hit_ratio < POOR_HIT_RATIO)
            && evidence.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL)
        {
            evidence.warned_at = Some(Moment::now());
            tracing::warn!(
                cache = self.cache,
                route = name,
                "{misses} of about {requests} recent requests went to the backend; for a typical one, {advice}"
            );
        }
    }

    /// Logs a mistake that needs no evidence. There must be only a few different ones.
    pub fn warn(&self, mistake: &str) {
        let mut mistakes = self.mistakes.lock();
        if mistakes.get(mistake).is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            mistakes.insert(mistake.into(), Moment::now());
            tracing::warn!(cache = self.cache, "{mistake}");
        }
    }
}

/// The advice of the suspect that explains the most samples, if that is at least a quarter of them. A part of the key
/// explains one miss for each of its different values.
fn culprit(samples: &[Vec<Suspect>]) -> Option<&str> {
    let mut explained: HashMap<_, HashSet<u64>> = HashMap::new();
    for (number, sample) in (0..).zip(samples) {
        // A header with several lines or members counts once in a sample.
        let mut values: HashMap<_, u64> = HashMap::new();
        for suspect in sample {
            let value = values.entry((suspect.is_general, &*suspect.advice)).or_default();
            *value = suspect.value.map_or(number, |own| value.rotate_left(1) ^ own);
        }
        for (suspect, value) in values {
            explained.entry(suspect).or_default().insert(value);
        }
    }
    explained
        .into_iter()
        .filter(|(_, values)| values.len() * 4 >= samples.len())
        .max_by_key(|&((is_general, advice), ref values)| (!is_general, values.len(), advice))
        .map(|((_, advice), _)| advice)
}
