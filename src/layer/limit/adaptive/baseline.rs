//! What each route's calls usually take.
//!
//! It is learnt from a *sample*: some calls that started one after the other. Calls that merely ended one after the
//! other would leave out the slow ones.

use crate::clock::Moment;
use std::{collections::HashMap, time::Duration};

/// Callers may choose their route. When there are this many, some or all are forgotten and learn anew.
const MAX_ROUTES: usize = 1024;

/// A route with no baseline needs one soon, and from before any crowd has built up.
const FIRST_SAMPLE: usize = 12;
const LATER_SAMPLE: usize = 32;

/// A sample that takes this long has calls that may never end, and is begun again.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(120);

const MAX_SCALED_SECONDS: f64 = 3600.0;

/// The hash of a route's name.
pub type RouteId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Baseline {
    pub median: Duration,
    pub mean: Duration,
    /// A healthy backend takes longer for one call in five at most, whatever its distribution.
    pub slow_after: Duration,
    pub learnt_at: Moment,
}

impl Baseline {
    pub fn is_faster_by(&self, factor: f64, other: &Self) -> bool {
        self.slow_after.mul_f64(factor) < other.slow_after
    }
}

#[derive(Default)]
struct Route {
    baseline: Option<Baseline>,
    sample: Option<Sample>,
    /// Its baseline has been replaced.
    has_relearnt: bool,
}

struct Sample {
    id: SampleId,
    began: Moment,
    size: usize,
    started: usize,
    times: Vec<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SampleId(u64);

#[derive(Default)]
pub struct Baselines {
    routes: HashMap<RouteId, Route, foldhash::fast::RandomState>,
    samples: u64,
    /// Whether samples are as small as a first one.
    is_urgent: bool,
}

impl Baselines {
    pub fn of(&self, route: RouteId) -> Option<&Baseline> {
        self.routes.get(&route)?.baseline.as_ref()
    }

    /// Adds a call to its route's sample, if that has room.
    pub fn enrol(&mut self, route: RouteId, now: Moment) -> Option<SampleId> {
        if self.routes.len() >= MAX_ROUTES && !self.routes.contains_key(&route) {
            // A route that never completes a sample has too few calls to matter.
            self.routes.retain(|_, route| route.baseline.is_some());
            if self.routes.len() >= MAX_ROUTES / 2 {
                self.routes.clear();
            }
        }
        let route = self.routes.entry(route).or_default();
        route.sample.take_if(|sample| sample.started == sample.size && now > sample.began + SAMPLE_TIMEOUT);
        let sample = route.sample.get_or_insert_with(|| {
            self.samples += 1;
            let size = if route.baseline.is_none() || self.is_urgent { FIRST_SAMPLE } else { LATER_SAMPLE };
            Sample {
                id: SampleId(self.samples),
                began: now,
                size,
                started: 0,
                times: Vec::with_capacity(size),
            }
        });
        (sample.started < sample.size).then(|| {
            sample.started += 1;
            sample.id
        })
    }

    /// Records the end of an enrolled call. One with no `time` gives its place to another.
    /// Returns what the sample has shown, if this completes it.
    pub fn record(
        &mut self,
        route: RouteId,
        id: SampleId,
        time: Option<Duration>,
        now: Moment,
    ) -> Option<Baseline> {
        let route = self.routes.get_mut(&route)?;
        let sample = route.sample.as_mut().filter(|sample| sample.id == id)?;
        match time {
            Some(time) => sample.times.push(time),
            None => sample.started -= 1,
        }
        // The last few may run for very long. They are above every figure that is taken, but for the mean.
        let Sample { size, mut times, .. } =
            route.sample.take_if(|sample| sample.times.len() >= sample.size - sample.size / 8)?;
        times.sort_unstable();
        let high = if size == FIRST_SAMPLE { times[times.len() - 1] } else { times[size * 4 / 5] };
        Some(Baseline {
            median: times[size / 2],
            mean: (times.iter().sum::<Duration>() / times.len() as u32).max(Duration::from_micros(1)),
            slow_after: high.mul_f64(1.3) + Duration::from_millis(2),
            learnt_at: now,
        })
    }

    pub fn set(&mut self, route: RouteId, learnt: Baseline) {
        let route = self.routes.entry(route).or_default();
        route.has_relearnt = route.baseline.replace(learnt).is_some();
    }

    /// Whether every baseline is from its route's very first calls.
    pub fn are_all_first(&self) -> bool {
        self.routes.values().all(|route| !route.has_relearnt)
    }

    /// Drops the samples under way, so that the next findings are about calls that start from now on.
    pub fn sample_anew(&mut self, is_urgent: bool) {
        self.routes.values_mut().for_each(|route| route.sample = None);
        self.is_urgent = is_urgent;
    }

    /// The backend has become slower. That is likely to hold for every route, so the others learn anew.
    pub fn accept_slower(&mut self, route: RouteId, learnt: Baseline) {
        self.routes.values_mut().for_each(|route| route.baseline = None);
        self.routes.entry(route).or_default().baseline = Some(learnt);
    }

    /// Multiplies every route's times by `ratio`.
    pub fn scale(&mut self, ratio: f64, now: Moment) {
        for route in self.routes.values_mut() {
            // An idle route never learns anew, so its times would grow until they overflow.
            let is_plausible = |known: &Baseline| known.slow_after.as_secs_f64() * ratio < MAX_SCALED_SECONDS;
            route.baseline = route.baseline.filter(is_plausible).map(|known| Baseline {
                median: known.median.mul_f64(ratio),
                mean: known.mean.mul_f64(ratio),
                slow_after: known.slow_after.mul_f64(ratio),
                learnt_at: now,
            });
        }
    }
}
