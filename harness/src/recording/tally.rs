//! Running totals of requests, and of the backend's readings.

use std::collections::BTreeMap;
use std::time::Duration;

use loadtests::{Outcome, Sample, Source, Status};

use super::slices::Slices;
use super::times::Times;

/// The requests of one stretch of a run, of all kinds or of one.
#[derive(Clone, Debug)]
pub struct Tally {
    pub requests: u64,
    pub successes: u64,
    pub sheds: u64,
    pub statuses: BTreeMap<Status, u64>,
    pub latency: Times,
    /// Of successes and sheds alone.
    pub answered: Times,
    pub lag: Times,
    /// `None` until an answer names its source.
    pub hits: Option<Hits>,
    pub staleness: Option<Duration>,
    pub node_staleness: Option<Duration>,
    pub slices: Slices,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Hits {
    pub any_tier: u64,
    pub memory: u64,
}

impl Tally {
    pub fn new(significant_digits: u8) -> Self {
        Self {
            requests: 0,
            successes: 0,
            sheds: 0,
            statuses: BTreeMap::new(),
            latency: Times::new(significant_digits),
            answered: Times::new(significant_digits),
            lag: Times::new(significant_digits),
            hits: None,
            staleness: None,
            node_staleness: None,
            slices: Slices::default(),
        }
    }

    /// `offset` is when it was due, from the start of the stretch.
    pub fn add(&mut self, sample: &Sample, offset: Duration) {
        let (succeeded, shed) = (sample.outcome == Outcome::Success, sample.outcome == Outcome::Shed);
        self.requests += 1;
        self.successes += u64::from(succeeded);
        self.sheds += u64::from(shed);
        *self.statuses.entry(sample.status).or_default() += 1;
        self.latency.add(sample.latency);
        if succeeded || shed {
            self.answered.add(sample.latency);
        }
        self.lag.add(sample.lag);
        if let Some(source) = sample.source {
            let hits = self.hits.get_or_insert_default();
            hits.any_tier += u64::from(source != Source::Backend);
            hits.memory += u64::from(source == Source::Memory);
        }
        self.staleness = self.staleness.max(sample.staleness.map(|staleness| staleness.fleet));
        self.node_staleness = self.node_staleness.max(sample.staleness.map(|staleness| staleness.node));
        let slice = self.slices.at(offset);
        slice.requests += 1;
        slice.successes += u32::from(succeeded);
    }

    pub fn share(&self, count: u64) -> Option<f64> {
        (self.requests > 0).then(|| count as f64 / self.requests as f64)
    }
}

/// The backend over some time. What cannot be observed is `None`.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Calls begun.
    pub calls: Option<f64>,
    /// The most calls in flight.
    pub in_flight: Option<f64>,
    /// How long the backend, at its full capacity, takes for the answers that reached a caller.
    pub useful_seconds: Option<f64>,
    /// Why a node is missing from these figures, which are then only a lower bound.
    pub gap: Option<String>,
}

impl Reading {
    /// Takes in the time that follows.
    pub fn extend(&mut self, next: &Self) {
        self.calls = combine(self.calls, next.calls, |a, b| a + b);
        self.in_flight = combine(self.in_flight, next.in_flight, f64::max);
        self.useful_seconds = combine(self.useful_seconds, next.useful_seconds, |a, b| a + b);
        self.gap = self.gap.take().or_else(|| next.gap.clone());
    }
}

pub fn combine(a: Option<f64>, b: Option<f64>, by: fn(f64, f64) -> f64) -> Option<f64> {
    a.into_iter().chain(b).reduce(by)
}
