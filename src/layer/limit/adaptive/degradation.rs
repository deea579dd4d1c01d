//! A backend whose calls have become slow, for a reason that is not known yet. The limit holds, and a few new calls
//! pass it as probes.
//!
//! After an abrupt slowdown, the first slow calls started with few calls in flight, and the probes with more. Comparing
//! them shows the reason. After a gradual one, both started with many, so only a cut can show it.
//!
//! | What follows | The backend is |
//! |---|---|
//! | A later call takes the usual time | Healthy |
//! | The probes take as long as the first slow calls | Slower. Its baselines are scaled, and it is on probation |
//! | The probes take longer still, or the node is overloaded | Congested, if the first cut confirms that |
//! | A queue stands, and the slowdown was gradual or came on probation | The same |
//! | The probes do not end, and the queue grows | Stalled |
//! | Calls are late by no more than this node's own lag | Not classified. The limit grows |

use super::{
    Adaptive, BackendState, LimiterSample,
    arrivals::{ArrivalCount, is_surge},
    calls::Judged,
    congestion::compute_throughput_window,
    lag::{Lag, LagTotal},
};
use crate::{clock::Moment, layer::limit::pressure::Level};
use std::time::Duration;

/// This many slow calls in a row make the backend degraded, and this many later ones confirm it.
const SLOW_IN_A_ROW: usize = 12;
const SLOW_PROBES: usize = 4;

/// The limit holds at the calls in flight, or at this many if that is more. A fleet multiplies it.
const MIN_HELD_LIMIT: usize = 8;

/// The sizes of the two groups whose median latencies are compared: the first slow calls, and the first probes.
pub(super) const FIRST_GROUP_SIZE: usize = 9;
const PROBE_GROUP_SIZE: usize = 5;

/// Latency that grows by more than this from one group to the other indicates congestion. Below the second, it is flat.
const CONGESTED_GROWTH: f64 = 1.25;
const FLAT_GROWTH: f64 = 1.1;

/// The two medians of a route whose latency varies widely differ by chance, by up to this power of its slow ratio.
/// That much growth is ignored after an abrupt slowdown at the usual rate, which is seldom congestion.
const NOISE_EXPONENT: f64 = 0.7;

/// A queue at the backend lengthens calls gradually. First slow calls beyond this multiple of the threshold show that
/// the backend itself has become slower too.
const ABRUPT_SLOWDOWN: f64 = 1.3;

/// The least time for which a slow call counts after it has ended.
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(1);

/// The least time for which a backend must be degraded to count as stalled. Callers outlast a shorter pause.
const STALLED_AFTER: Duration = Duration::from_secs(5);
const MAX_PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// The baselines of a lagging node are kept for this long. After that the lag is part of the usual time.
const MAX_LAG_WAIT: Duration = Duration::from_secs(10);

pub(super) fn compute_stall_duration(slow_after: Duration) -> Duration {
    STALLED_AFTER.max(8 * slow_after)
}

#[derive(Clone, Copy)]
pub(super) struct Degradation {
    pub since: ArrivalCount,
    pub is_stalled: bool,
    usual_rate: f64,
    lag_at_start: LagTotal,
    /// When the first of the slow calls started.
    onset: Moment,
    /// The threshold of the latest slow call, as a time and as a ratio to its route's mean.
    slow_after: Duration,
    slow_ratio: f64,
    /// The limit before it was held.
    limit: usize,
    next_probe: Moment,
    /// When a call last ended that only the node's lag had made slow.
    last_lagged_call: Moment,
}

impl Degradation {
    pub fn take_probe(&mut self, now: Moment) -> bool {
        let is_due = now >= self.next_probe;
        if is_due {
            let backed_off = (now.since(self.since.at) / 8).min(MAX_PROBE_INTERVAL);
            self.next_probe = now + backed_off.max(self.slow_after / SLOW_PROBES as u32);
        }
        is_due
    }

    pub fn record_lagged_call(&mut self, now: Moment) {
        self.last_lagged_call = now;
        self.is_stalled &= !self.tolerates_lag(now);
    }

    pub fn is_lagging(&self, now: Moment) -> bool {
        now < self.last_lagged_call + EVIDENCE_LIFETIME
    }

    pub fn is_node_overloaded(&self, lag: &Lag, now: Moment) -> bool {
        lag.is_excessive_since(self.lag_at_start, now)
    }

    pub fn tolerates_lag(&self, now: Moment) -> bool {
        now < self.since.at + MAX_LAG_WAIT
    }

    fn compute_stall_time(&self) -> Moment {
        let slow_without_lag_since = self.last_lagged_call.clamp(self.since.at, self.since.at + MAX_LAG_WAIT);
        slow_without_lag_since + compute_stall_duration(self.slow_after)
    }
}

impl Adaptive {
    pub(super) fn detect_degradation(&mut self, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let Some((newest, _)) = self.find_slow_run(SLOW_IN_A_ROW, None, now) else { return };
        let oldest = self.iterate_slow_run(None, now).last().unwrap_or(newest);
        let onset = ArrivalCount { calls: oldest.arrivals, at: oldest.started };
        self.state = BackendState::Degraded(Degradation {
            since: sample.arrivals,
            is_stalled: false,
            usual_rate: self.arrivals.usual_rate(onset, 4 * oldest.slow_after),
            lag_at_start: self.lag.total(now),
            onset: onset.at,
            slow_after: newest.slow_after,
            slow_ratio: newest.slow_after.div_duration_f64(newest.mean),
            limit: self.limit,
            next_probe: now,
            last_lagged_call: Moment::MIN,
        });
        self.baselines.sample_anew(true);
        self.set_limit(self.limit.min(sample.in_flight.max(MIN_HELD_LIMIT)));
    }

    pub(super) fn review_degraded(&mut self, mut degradation: Degradation, sample: LimiterSample) {
        let now = sample.arrivals.at;
        if self.find_slow_run(SLOW_IN_A_ROW, None, now).is_none() {
            // The backend has capacity beside the slow calls, and more of them may be waiting.
            let factor = if sample.level > Level::Idle && self.probation_until.is_none() { 2 } else { 1 };
            self.set_limit(self.limit.saturating_mul(factor).max(degradation.limit));
            return self.mark_healthy();
        }
        degradation.is_stalled |=
            sample.level == Level::Overloaded && now >= degradation.compute_stall_time();
        self.state = BackendState::Degraded(degradation);

        let are_probes_slow = self
            .find_slow_run(SLOW_PROBES, Some(&self.lag), now)
            .is_some_and(|(_, oldest)| oldest.started >= degradation.since.at);
        // A backend that responds to no call is stalled, and there is no throughput to cut the limit to.
        let is_responding = self.last_response >= now - compute_throughput_window(degradation.slow_after);
        if are_probes_slow && is_responding {
            self.classify_slowdown(degradation, sample);
        }
    }

    /// Leaves the degraded state once the first slow calls and the probes can be compared.
    fn classify_slowdown(&mut self, degradation: Degradation, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let median = |from, count| self.calls.compute_median_ratio(from, count, &self.baselines, now);
        let first = median(degradation.onset, FIRST_GROUP_SIZE).filter(|first| first.is_final);
        let Some((first, probes)) = first.zip(median(degradation.since.at, PROBE_GROUP_SIZE)) else { return };
        let growth = if first.ratio.is_finite() { probes.ratio / first.ratio } else { f64::INFINITY };
        let is_on_probation = self.probation_until.is_some();
        let was_gradual = self.was_gradual(&degradation, now);
        let is_node_overloaded = degradation.is_node_overloaded(&self.lag, now);
        let is_slower_too = !is_on_probation
            && !was_gradual
            && !is_node_overloaded
            && (ABRUPT_SLOWDOWN * degradation.slow_ratio..f64::INFINITY).contains(&first.ratio)
            && !(sample.level > Level::Idle
                && is_surge(degradation.usual_rate, degradation.since, sample.arrivals));
        let noise = if is_slower_too { degradation.slow_ratio.powf(NOISE_EXPONENT) } else { 1.0 };

        if growth > CONGESTED_GROWTH.max(noise)
            || is_node_overloaded
            || ((is_on_probation || was_gradual) && sample.level >= Level::Standing)
        {
            if sample.level > Level::Idle || sample.in_flight >= SLOW_IN_A_ROW {
                self.begin_congestion(
                    degradation,
                    is_slower_too.then_some(first.ratio),
                    probes.ratio,
                    sample,
                );
            }
        } else if probes.is_final
            && !is_on_probation
            && !degradation.is_lagging(now)
            && (!was_gradual || sample.level == Level::Idle)
        {
            let ratio = probes.ratio.max(first.ratio).max(1.0);
            self.baselines.scale(ratio, now);
            if growth < FLAT_GROWTH {
                self.release_queue(sample.in_flight, sample);
            }
            self.begin_probation(degradation.slow_after.mul_f64(ratio), now);
        }
    }

    /// Whether most of the calls just before the run of slow calls were slow too.
    fn was_gradual(&self, degradation: &Degradation, now: Moment) -> bool {
        self.calls
            .find_start_of_latest(FIRST_GROUP_SIZE, degradation.onset)
            .and_then(|from| self.calls.compute_median_ratio(from, FIRST_GROUP_SIZE, &self.baselines, now))
            .is_some_and(|earlier| earlier.ratio >= degradation.slow_ratio)
    }

    /// Makes the first cut. `slowdown` is the latency ratio of the first slow calls, if the backend itself has become slower.
    fn begin_congestion(
        &mut self,
        degradation: Degradation,
        slowdown: Option<f64>,
        probe_ratio: f64,
        sample: LimiterSample,
    ) {
        let was_on_probation = self.probation_until.take().is_some();
        let scale = slowdown.unwrap_or(1.0);
        if slowdown.is_some() {
            self.baselines.scale(scale, sample.arrivals.at);
        }
        self.baselines.sample_anew(false);
        // A baseline that was learnt while the backend's queue built up is too high.
        let needs_measuring = slowdown.is_some() || was_on_probation || self.baselines.are_all_first();
        self.exemptions.iter_mut().for_each(|exemptions| exemptions.begin_congestion(sample.arrivals.at));
        let slow_after = degradation.slow_after.mul_f64(scale);
        let long_calls = self.count_long_calls(slow_after, sample);
        self.cut(slow_after, None, sample);
        if needs_measuring {
            self.measure_at(long_calls + self.limit.saturating_sub(long_calls) / 3);
        }
        // A smaller cut might not show in the latency.
        self.set_limit(self.limit.min(long_calls.midpoint(sample.in_flight)));
        self.begin_trial(probe_ratio / scale, degradation.slow_ratio, slowdown, sample);
    }

    /// The newest and the oldest of the latest `length` calls that can be classified, if all of them are slow.
    fn find_slow_run(&self, length: usize, lag: Option<&Lag>, now: Moment) -> Option<(Judged, Judged)> {
        let mut run = self.iterate_slow_run(lag, now);
        Some((run.next()?, run.nth(length - 2)?))
    }

    /// The latest calls that can be classified, from the newest back to the first that is not slow.
    fn iterate_slow_run<'a>(&'a self, lag: Option<&'a Lag>, now: Moment) -> impl Iterator<Item = Judged> {
        let is_recent = move |call: &Judged| now <= call.seen + EVIDENCE_LIFETIME.max(4 * call.slow_after);
        self.calls.judged(&self.baselines, lag, now).take_while(|call| call.is_slow).filter(is_recent)
    }
}
