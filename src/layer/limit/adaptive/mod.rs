//! The adaptive limit: it grows while callers wait, and is cut only for a backend that is shown to be congested.
//! It takes the time as an argument and admits nobody.
//!
//! Slow calls alone prove nothing, since a healthy backend has them in bursts, stalls, and becomes slower for good.
//! Only a congested backend's latency depends on the number of calls in flight, so that is what the states test.
//!
//! ```text
//!            12 slow calls in a row             later calls are slower still
//! Healthy --------------------------> Degraded ------------------------------> Congested
//!    ^                                   |                                         |
//!    +-- a usual call, or flat latency --+                                         |
//!    +-------------- the first cut does not reduce latency, or the queue is gone --+
//! ```
//!
//! [`degradation`] and [`congestion`] have the rules of those states, and [`exemptions`] takes routes out of the limit.

mod arrivals;
mod baseline;
mod calls;
mod congestion;
mod degradation;
mod exemptions;
mod lag;
mod trial;

pub use {
    arrivals::ArrivalCount,
    baseline::RouteId,
    exemptions::{Exemptions, RouteAdmission},
    lag::TICK,
};

use self::{
    arrivals::Arrivals,
    baseline::{Baseline, Baselines, SampleId},
    calls::{CallState, RecentCalls},
    congestion::Congestion,
    degradation::Degradation,
    lag::{Lag, LagTotal},
};
use super::pressure::Level;
use crate::clock::Moment;
use std::{ops::RangeInclusive, time::Duration};

const INITIAL_LIMIT: usize = 32;

/// While callers wait, each call that takes its usual time adds this much. A congested backend ends too few such
/// calls to raise the limit far.
const GROWTH_PER_CALL: usize = 4;

/// Calls longer than this end too seldom to raise the limit in time, so it doubles every [`DOUBLING_INTERVAL`].
const LONG_CALL_TIME: Duration = Duration::from_secs(1);
const DOUBLING_INTERVAL: Duration = Duration::from_millis(400);

/// A baseline follows a gradual change no more often than this, so that it does not follow a growing queue.
const DRIFT_INTERVAL: Duration = Duration::from_secs(5);

/// After the backend has become slower, it is on *probation* for twenty slow calls' time, within these bounds, since
/// congestion may be the cause. The limit then grows more slowly, and a further slowdown counts as congestion.
const MIN_PROBATION: Duration = Duration::from_secs(10);
const MAX_PROBATION: Duration = Duration::from_secs(60);

/// On probation, the limit doubles only for a caller who has waited this long.
const DOUBLING_WAIT_ON_PROBATION: Duration = Duration::from_secs(5);

/// When latency is shown not to depend on concurrency, the queue is admitted up to this multiple of that concurrency.
const MAX_RELEASE_FACTOR: usize = 4;

/// The running calls are searched for overdue ones no more often than this.
const EXEMPTION_INTERVAL: Duration = Duration::from_millis(10);

/// The limiter's state at one time.
#[derive(Clone, Copy)]
pub struct LimiterSample {
    pub arrivals: ArrivalCount,
    pub in_flight: usize,
    pub queued: usize,
    pub level: Level,
    /// When the caller who has waited longest arrived.
    pub oldest_waiter: Option<Moment>,
    /// The mean of recent calls.
    pub call_time: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Succeeded,
    /// It succeeded, but took longer than its callers were prepared to wait.
    TooLate,
    Failed,
    /// Its callers have left.
    Dropped,
    /// It was dropped because another attempt has replaced it or has served its callers.
    Superseded,
    /// It has given up its permit to wait for its client's body.
    Paused,
}

/// What [`Adaptive`] needs to know of a call when it ends.
pub struct Tracked {
    serial: u64,
    route: RouteId,
    started: Moment,
    sample: Option<SampleId>,
    lag_at_start: LagTotal,
    /// It passed the limit of a congested backend.
    is_probe: bool,
}

pub struct Adaptive {
    range: RangeInclusive<usize>,
    limit: usize,
    state: BackendState,
    baselines: Baselines,
    calls: RecentCalls,
    arrivals: Arrivals,
    lag: Lag,
    /// `None` if the user's range or rate bounds every call.
    pub exemptions: Option<Exemptions>,
    next_exemption_update: Moment,
    probation_until: Option<Moment>,
    is_next_a_probe: bool,
    last_start: Moment,
    last_end: Moment,
    /// As `last_end`, without the calls that were dropped.
    last_response: Moment,
    last_doubling: Moment,
    ceiling: Ceiling,
}

/// Whether the upper bound of the user's range can serve the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ceiling {
    NotReached,
    /// An observation period began then. The first lets the queue settle, and each later one has its initial length.
    Reached(Moment, Option<usize>),
    /// The queue has not shrunk in a period.
    TooLow,
}

#[derive(Clone, Copy)]
enum BackendState {
    Healthy,
    Degraded(Degradation),
    Congested(Congestion),
}

impl Adaptive {
    pub fn new(range: RangeInclusive<usize>, exempts_routes: bool) -> Self {
        Self {
            limit: INITIAL_LIMIT.clamp(*range.start(), *range.end()),
            range,
            state: BackendState::Healthy,
            baselines: Baselines::default(),
            calls: RecentCalls::default(),
            arrivals: Arrivals::default(),
            lag: Lag::new(),
            exemptions: exempts_routes.then(Exemptions::default),
            next_exemption_update: Moment::MIN,
            probation_until: None,
            is_next_a_probe: false,
            last_start: Moment::MIN,
            last_end: Moment::MIN,
            last_response: Moment::MIN,
            last_doubling: Moment::MIN,
            ceiling: Ceiling::NotReached,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn is_healthy(&self) -> bool {
        matches!(self.state, BackendState::Healthy)
    }

    /// Whether an overloaded queue may be shed. Otherwise the limit can still grow to serve it.
    pub fn may_shed(&self) -> bool {
        match self.state {
            BackendState::Congested(congestion) => congestion.may_shed(),
            BackendState::Degraded(degradation) if degradation.is_stalled => true,
            _ => self.ceiling == Ceiling::TooLow,
        }
    }

    /// Whether no call has started for so long that a probe should not wait for the next caller to arrive.
    pub fn is_queue_blocked(&self, now: Moment) -> bool {
        now >= self.last_start + LONG_CALL_TIME
    }

    /// Whether a call may pass the limit.
    pub fn take_probe(&mut self, in_flight: usize, now: Moment) -> bool {
        if in_flight >= *self.range.end() {
            return false;
        }
        match &mut self.state {
            BackendState::Healthy => false,
            BackendState::Degraded(degradation) => degradation.take_probe(now),
            // Long calls may hold every permit, and then nothing would ever show that the congestion has ended.
            BackendState::Congested(congestion) => {
                self.is_next_a_probe = now >= self.last_start + congestion.idle_timeout();
                self.is_next_a_probe
            }
        }
    }

    /// The call stands for `weight` calls, of which the others are not timed.
    pub fn start(&mut self, route: RouteId, weight: u32, now: ArrivalCount) -> Tracked {
        self.last_start = now.at;
        let lag_at_start = self.lag.total(now.at);
        Tracked {
            serial: self.calls.start(route, weight, now, lag_at_start),
            route,
            started: now.at,
            lag_at_start,
            sample: self.baselines.enrol(route, now.at),
            is_probe: std::mem::take(&mut self.is_next_a_probe),
        }
    }

    pub fn end(&mut self, call: Tracked, time: Duration, ending: Ending, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let lag_time = self.lag.lag_time_since(call.lag_at_start, now);
        let slow_after = self.baselines.of(call.route).map(|baseline| baseline.slow_after);
        let excess = slow_after.map_or(Duration::ZERO, |slow_after| time.saturating_sub(slow_after));
        let (is_slow, succeeded) = (!excess.is_zero(), matches!(ending, Ending::Succeeded | Ending::TooLate));
        let is_cancelled = ending == Ending::Dropped || (ending == Ending::TooLate && is_slow);
        let is_slow_by_lag = succeeded && is_slow && excess <= lag_time;
        if is_slow_by_lag && let BackendState::Degraded(degradation) = &mut self.state {
            degradation.record_lagged_call(now);
        }
        let ended = CallState::Took { time, lag_time, is_cancelled };
        self.calls.end(call.serial, if succeeded || is_slow { ended } else { CallState::Void });
        if let Some(exemptions) = &mut self.exemptions {
            let baseline = self.baselines.of(call.route).filter(|_| succeeded);
            exemptions.end_counted_call(call.route, call.started, baseline, now);
        }
        // A timeout must not become the usual time.
        let usable_time = succeeded.then_some(time);
        if let Some(learnt) =
            call.sample.and_then(|id| self.baselines.record(call.route, id, usable_time, now))
        {
            self.learn_baseline(call.route, learnt, sample);
        }
        if let BackendState::Congested(congestion) = &mut self.state {
            congestion.sheds_during_trial |= is_cancelled;
        }
        match ending {
            Ending::Paused => return,
            Ending::Dropped | Ending::Superseded => self.last_end = now,
            Ending::Succeeded | Ending::TooLate | Ending::Failed => {
                (self.last_end, self.last_response) = (now, now)
            }
        }
        let is_full = sample.level > Level::Idle && (sample.queued > 0 || sample.in_flight + 1 >= self.limit);
        match self.state {
            BackendState::Healthy if !is_slow && is_full => {
                self.set_limit(self.limit.saturating_add(self.compute_growth(
                    call.route,
                    time,
                    sample.level,
                )));
            }
            BackendState::Healthy if succeeded && !is_slow => self.calls.trim(),
            BackendState::Degraded(degradation)
                if is_slow_by_lag && is_full && degradation.tolerates_lag(now) =>
            {
                self.set_limit(self.limit.saturating_add(1))
            }
            // The calls in flight are long ones that need capacity beside the others, and cause no congestion.
            BackendState::Congested(_)
                if call.is_probe && succeeded && excess <= lag_time && sample.in_flight >= self.limit =>
            {
                self.set_limit(sample.in_flight.saturating_add(self.limit));
            }
            _ => {}
        }
    }

    /// What a call that was not slow adds to a full limit.
    fn compute_growth(&self, route: RouteId, time: Duration, level: Level) -> usize {
        let is_typical = |baseline: &Baseline| time <= baseline.median.mul_f64(1.15);
        match self.probation_until {
            None => GROWTH_PER_CALL,
            // A growing queue makes congestion likely, and a large overshoot would take long to drain.
            Some(_) if level == Level::Overloaded => 1,
            Some(_) if self.baselines.of(route).is_none_or(is_typical) => GROWTH_PER_CALL - 1,
            Some(_) => 0,
        }
    }

    /// Whether a task must be started that calls [`tick`](Self::tick) every [`TICK`].
    pub fn needs_ticks(&mut self, now: Moment) -> bool {
        !self.is_healthy() && self.lag.watch(now)
    }

    /// Returns whether that task should go on.
    pub fn tick(&mut self, now: Moment) -> bool {
        self.lag.tick(now)
    }

    /// Acts on the calls so far.
    pub fn review(&mut self, sample: LimiterSample) {
        let now = sample.arrivals.at;
        self.arrivals.note(sample.arrivals);
        self.review_ceiling(sample);
        self.review_exemptions(sample);
        match self.state {
            BackendState::Healthy => {
                self.probation_until.take_if(|until| now >= *until);
                self.detect_degradation(sample);
            }
            BackendState::Degraded(degradation) => self.review_degraded(degradation, sample),
            BackendState::Congested(congestion) => self.review_congested(congestion, sample),
        }
        if self.should_double(sample) {
            self.set_limit(self.limit.saturating_mul(2));
            self.last_doubling = now;
        }
    }

    fn review_exemptions(&mut self, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let is_contended =
            !self.is_healthy() || sample.level > Level::Idle || sample.in_flight >= self.limit / 2;
        if let Some(exemptions) = self.exemptions.as_mut().filter(|_| now >= self.next_exemption_update) {
            exemptions.update(is_contended.then(|| self.calls.find_long_calls(&self.baselines, now)), now);
            self.next_exemption_update = now + EXEMPTION_INTERVAL;
            // The route's first slow calls were not counted, so the later ones could show a congested latency as flat.
            if exemptions.take_new_revocation() {
                self.probation_until = self.probation_until.max(Some(now + MIN_PROBATION));
            }
        }
    }

    fn review_ceiling(&mut self, sample: LimiterSample) {
        let (now, ceiling) = (sample.arrivals.at, *self.range.end());
        // The queue must have time to show what the ceiling does for it.
        let period = LONG_CALL_TIME.max(3 * sample.call_time.unwrap_or_default());
        self.ceiling = match self.ceiling {
            _ if self.limit < ceiling || sample.level == Level::Idle => Ceiling::NotReached,
            Ceiling::NotReached if sample.in_flight >= ceiling => Ceiling::Reached(now, None),
            Ceiling::Reached(at, queued) if now >= at + period => match queued {
                Some(queued) if sample.queued >= queued && sample.level == Level::Overloaded => {
                    Ceiling::TooLow
                }
                _ => Ceiling::Reached(now, Some(sample.queued)),
            },
            unchanged => unchanged,
        };
    }

    /// Applies the baseline that a sample of `route`'s calls has produced.
    fn learn_baseline(&mut self, route: RouteId, learnt: Baseline, sample: LimiterSample) {
        let now = sample.arrivals.at;
        let Some(&known) = self.baselines.of(route) else { return self.baselines.set(route, learnt) };
        let is_due_to_drift = now >= known.learnt_at + DRIFT_INTERVAL.max(10 * known.slow_after);
        match self.state {
            // A trial compares latencies as ratios to the baseline.
            BackendState::Congested(congestion) if !congestion.is_confirmed() => {}
            BackendState::Congested(congestion) if congestion.is_measuring => {
                self.end_measuring(congestion, route, known, learnt)
            }
            BackendState::Congested(_) if learnt.is_faster_by(1.2, &known) => {
                self.baselines.set(route, learnt)
            }
            _ if learnt.is_faster_by(1.5, &known) => {
                self.baselines.set(route, learnt);
                self.probation_until = None;
            }
            BackendState::Healthy if self.probation_until.is_none() && is_due_to_drift => {
                self.baselines.set(route, learnt)
            }
            BackendState::Degraded(degradation)
                if degradation.tolerates_lag(now)
                    && (degradation.is_lagging(now) || degradation.is_node_overloaded(&self.lag, now)) => {}
            BackendState::Degraded(degradation)
                if self.probation_until.is_none()
                    || sample.level == Level::Idle
                    || degradation.is_lagging(now) =>
            {
                self.baselines.accept_slower(route, learnt);
                self.begin_probation(learnt.slow_after, now);
            }
            _ => {}
        }
    }

    fn should_double(&self, sample: LimiterSample) -> bool {
        let now = sample.arrivals.at;
        let interval_began = now - DOUBLING_INTERVAL;
        let none_has_ended = self.last_end <= interval_began;
        let are_calls_long = match self.state {
            BackendState::Healthy => none_has_ended || sample.call_time > Some(LONG_CALL_TIME),
            BackendState::Degraded(degradation) => {
                self.last_end <= degradation.since.at
                    && !degradation.is_stalled
                    && sample.level < Level::Overloaded
            }
            BackendState::Congested(_) => false,
        };
        let has_waited_long =
            sample.oldest_waiter.is_some_and(|since| now >= since + DOUBLING_WAIT_ON_PROBATION);
        are_calls_long
            && (self.probation_until.is_none() || (none_has_ended && has_waited_long))
            && sample.oldest_waiter.is_some_and(|since| since.max(self.last_doubling) <= interval_began)
    }

    /// Raises the limit for the waiting callers, since latency has not depended on `tested_concurrency`.
    fn release_queue(&mut self, tested_concurrency: usize, sample: LimiterSample) {
        let demand =
            (sample.in_flight + sample.queued).min(MAX_RELEASE_FACTOR.saturating_mul(tested_concurrency));
        self.set_limit(self.limit.max(tested_concurrency).max(demand));
    }

    /// The backend counts as healthy, with calls that are now slow beyond `slow_after`.
    fn begin_probation(&mut self, slow_after: Duration, now: Moment) {
        self.probation_until = Some(now + (20 * slow_after).clamp(MIN_PROBATION, MAX_PROBATION));
        self.mark_healthy();
    }

    fn mark_healthy(&mut self) {
        self.state = BackendState::Healthy;
        self.exemptions.iter_mut().for_each(Exemptions::end_congestion);
        self.baselines.sample_anew(false);
    }

    fn set_limit(&mut self, limit: usize) {
        self.limit = limit.clamp(*self.range.start(), *self.range.end());
    }
}
