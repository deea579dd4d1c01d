//! The limit of a congested backend: it is cut on slow calls, and rises in steps between the cuts.

use super::{
    Adaptive, BackendState, INITIAL_LIMIT, LimiterSample,
    arrivals::Arrivals,
    baseline::{Baseline, RouteId},
    calls::Judged,
    degradation::compute_stall_duration,
    trial::Trial,
};
use crate::{clock::Moment, layer::limit::pressure::Level};
use std::time::Duration;

/// The limit rises by an eighth this many times, and then by half.
const SMALL_STEPS: u32 = 5;

/// The limit is cut if this many of the latest six calls are slow, and rises only if at most this few are.
const SLOW_FOR_A_CUT: usize = 5;
const SLOW_FOR_A_RISE: usize = 2;

/// A change of the limit is evaluated on at least this many of the calls after it, and on at most this many.
const MIN_CALLS_AFTER_CHANGE: usize = 4;
const MAX_CALLS_AFTER_CHANGE: usize = 32;

/// A cut keeps this multiple of the concurrency that the throughput needs, so that the backend is never idle.
/// Unless callers are being shed, a tight limit only moves their wait from the backend to the queue.
const OVERLOAD_HEADROOM: f64 = 1.25;
const HEADROOM: f64 = 1.75;

/// With calls shorter than this a trial is brief, and a prompt rejection is worth the few callers that it may cost.
const MAX_BRIEF_CALL: Duration = Duration::from_millis(150);

/// The time over which throughput is measured.
pub(super) fn compute_throughput_window(slow_after: Duration) -> Duration {
    (3 * slow_after).max(Duration::from_millis(500))
}

#[derive(Clone, Copy)]
pub(super) struct Congestion {
    cut_at: Moment,
    changed_at: Moment,
    last_queued: Moment,
    /// The limit rises in large steps once this is zero.
    small_steps_left: u32,
    /// The limit and the calls' latency ratio before the last change, if that was a rise.
    before_rise: Option<(usize, f64)>,
    pub slow_after: Duration,
    /// How many cuts in a row have found the limit at its floor. A slow sample at a low limit counts as one.
    cuts_at_floor: u32,
    /// The limit to return to after measuring: that of the last cut which followed a rise.
    resume_at: usize,
    /// The limit stays low until a sample has shown what calls take there.
    pub is_measuring: bool,
    /// Set until the first cut is shown to reduce latency.
    pub trial: Option<Trial>,
    /// Callers have given up on a call since the cut, or the backend has stalled. Waiting for the trial then helps no caller.
    pub sheds_during_trial: bool,
    /// The fewest calls in flight or waiting since the first cut. `None` once they have risen from there by an eighth.
    /// Until then the queue may be a backlog that is draining, as after a stall.
    lowest_demand: Option<usize>,
}

impl Congestion {
    /// With no queue for this long the backend is healthy again, and with no call started for this long a probe passes.
    pub fn idle_timeout(&self) -> Duration {
        Duration::from_secs(1).max(4 * self.slow_after)
    }

    pub fn is_confirmed(&self) -> bool {
        self.trial.is_none()
    }

    pub fn may_shed(&self) -> bool {
        (self.is_confirmed() || self.sheds_during_trial || self.slow_after < MAX_BRIEF_CALL)
            && self.lowest_demand.is_none()
    }
}

impl Adaptive {
    pub(super) fn review_congested(&mut self, mut congestion: Congestion, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let demand = sample.in_flight + sample.queued;
        if sample.level == Level::Idle || demand < self.limit / 2 {
            if now >= congestion.last_queued + congestion.idle_timeout() {
                self.set_limit(self.limit.max(INITIAL_LIMIT));
                // Reset `arrivals`, so that overload traffic is excluded from the usual rate.
                self.arrivals = Arrivals::default();
                self.mark_healthy();
            }
            return;
        }
        congestion.last_queued = now;
        congestion.sheds_during_trial |=
            now >= self.last_response + compute_stall_duration(congestion.slow_after);
        congestion.lowest_demand = congestion
            .lowest_demand
            .map(|lowest| lowest.min(demand))
            .filter(|lowest| demand <= lowest + lowest / 8);
        if let Some(trial) = congestion.trial {
            return self.review_trial(congestion, trial, sample);
        }
        if congestion.is_measuring {
            self.state = BackendState::Congested(congestion);
            return;
        }
        // A call counts only when it is old enough to be slow, or the quick ones would be counted first.
        let is_old_enough = |call: &Judged| now.since(call.started) > call.slow_after;
        let since_cut = self
            .calls
            .judged(&self.baselines, Some(&self.lag), now)
            .take_while(|call| call.started >= congestion.cut_at);
        let latest: Vec<_> = since_cut.filter(is_old_enough).take(MAX_CALLS_AFTER_CHANGE).collect();
        let slow_count = latest.iter().take(6).filter(|call| call.is_slow).count();
        let since_change = &latest[..latest.partition_point(|call| call.started >= congestion.changed_at)];
        if slow_count >= SLOW_FOR_A_CUT {
            return self.cut(latest[0].slow_after, Some(congestion), sample);
        } else if since_change.len() >= MIN_CALLS_AFTER_CHANGE
            && slow_count <= SLOW_FOR_A_RISE
            && now >= congestion.changed_at + 2 * latest[0].slow_after
        {
            let ratio_sum: f64 = since_change.iter().map(Judged::compute_latency_ratio).sum();
            self.raise_limit(&mut congestion, ratio_sum / since_change.len() as f64);
            (congestion.changed_at, congestion.cuts_at_floor) = (now, 0);
        }
        self.state = BackendState::Congested(congestion);
    }

    /// Raises the limit, or reverts the last rise if that only made calls longer. They take `ratio` times their mean.
    fn raise_limit(&mut self, congestion: &mut Congestion, ratio: f64) {
        match congestion.before_rise.take() {
            // Calls are clearly longer than usual, and have grown nearly as much as the limit has.
            Some((limit, before))
                if ratio > 1.1 && ratio / before > (self.limit as f64 / limit as f64).powf(0.8) =>
            {
                self.set_limit(limit);
                congestion.small_steps_left = SMALL_STEPS;
            }
            _ => {
                congestion.before_rise = Some((self.limit, ratio));
                let step = if congestion.small_steps_left > 0 { self.limit / 8 } else { self.limit / 2 };
                self.set_limit(self.limit.saturating_add(step.max(1)));
                congestion.small_steps_left = congestion.small_steps_left.saturating_sub(1);
            }
        }
    }

    /// Cuts the limit to what the backend's throughput needs. `before` is `None` for the first cut.
    pub(super) fn cut(&mut self, slow_after: Duration, before: Option<Congestion>, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let is_at_floor = self.limit == *self.range.start();
        let cuts_at_floor = before.filter(|_| is_at_floor).map_or(0, |before| before.cuts_at_floor + 1);
        let window = compute_throughput_window(slow_after);
        let long_calls = self.count_long_calls(slow_after, sample);
        let headroom = if sample.level == Level::Overloaded { OVERLOAD_HEADROOM } else { HEADROOM };
        let needed = (self.calls.useful_concurrency(&self.baselines, window, now) as f64 * headroom) as usize;
        self.set_limit(long_calls + needed.min(self.limit.saturating_sub(long_calls).saturating_mul(3) / 4));
        self.state = BackendState::Congested(Congestion {
            cut_at: now,
            changed_at: now,
            last_queued: now,
            // The first cut is an estimate from before the backend's best throughput was seen.
            small_steps_left: if before.is_some() && self.limit > *self.range.start() {
                SMALL_STEPS
            } else {
                0
            },
            before_rise: None,
            slow_after,
            cuts_at_floor,
            resume_at: before
                .filter(|before| before.changed_at == before.cut_at)
                .map_or(self.limit, |before| before.resume_at),
            is_measuring: false,
            trial: None,
            sheds_during_trial: false,
            lowest_demand: before
                .map_or(Some(sample.in_flight + sample.queued), |before| before.lowest_demand),
        });
        if cuts_at_floor >= 2 {
            self.measure_at(*self.range.start());
        }
    }

    /// Long polls and streams that take their usual time. They keep their permits when the limit is cut.
    pub(super) fn count_long_calls(&self, slow_after: Duration, sample: LimiterSample) -> usize {
        let window = compute_throughput_window(slow_after);
        sample.in_flight.saturating_sub(self.calls.count_congesting(
            &self.baselines,
            window,
            sample.arrivals.at,
        ))
    }

    /// Holds the limit low, to learn what calls take without congestion.
    pub(super) fn measure_at(&mut self, limit: usize) {
        if let BackendState::Congested(congestion) = &mut self.state {
            congestion.is_measuring = true;
            self.set_limit(limit);
            self.baselines.sample_anew(true);
        }
    }

    /// Applies a sample from the low limit, and returns to the limit that the new baseline calls for.
    pub(super) fn end_measuring(
        &mut self,
        mut congestion: Congestion,
        route: RouteId,
        known: Baseline,
        learnt: Baseline,
    ) {
        // Other nodes' calls may still be draining, so it takes a second sample to show that the backend is slower.
        if congestion.cuts_at_floor == 0 && learnt.median > known.slow_after {
            self.state = BackendState::Congested(Congestion { cuts_at_floor: 1, ..congestion });
            return;
        }
        let is_faster = learnt.is_faster_by(1.0, &known);
        if is_faster || congestion.cuts_at_floor > 0 {
            congestion.resume_at =
                (congestion.resume_at as f64 * learnt.mean.div_duration_f64(known.mean)) as usize;
        }
        if is_faster {
            self.baselines.set(route, learnt);
        } else if congestion.cuts_at_floor > 0 {
            // The backend is slow without congestion, so it has become slower.
            self.baselines.accept_slower(route, learnt);
        }
        // While calls get much faster, other nodes' calls may still be draining.
        if !learnt.is_faster_by(1.2, &known) {
            let now = learnt.learnt_at;
            congestion = Congestion {
                cut_at: now,
                changed_at: now,
                cuts_at_floor: 0,
                small_steps_left: 0,
                is_measuring: false,
                ..congestion
            };
            self.set_limit(congestion.resume_at);
            self.baselines.sample_anew(false);
        }
        self.state = BackendState::Congested(congestion);
    }
}
