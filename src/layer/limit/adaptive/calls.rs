//! The latest timed calls, in the order in which they started, and what they say about the backend.

use super::{
    arrivals::ArrivalCount,
    baseline::{Baselines, RouteId},
    degradation::FIRST_GROUP_SIZE,
    exemptions::{LongCall, compute_overdue_time},
    lag::{Lag, LagTotal},
};
use crate::clock::Moment;
use std::{collections::VecDeque, time::Duration};

/// With more calls in flight than this, the oldest are not judged.
const MAX_CALLS: usize = 4096;

/// Bounds the result of [`RecentCalls::find_long_calls`].
const MAX_LONG_CALLS: usize = 64;

/// While all is well, only this many are needed.
const CALLS_WHILE_HEALTHY: usize = 64;

struct TimedCall {
    route: RouteId,
    started: Moment,
    /// How many calls had arrived by then.
    arrivals: u32,
    /// How many calls it stands for.
    weight: u32,
    lag_at_start: LagTotal,
    state: CallState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallState {
    Running,
    Took {
        time: Duration,
        /// The part of it that may have been the node's own lag.
        lag_time: Duration,
        /// It was slow, and its callers did not wait for it. If it was dropped, `time` is only a lower bound.
        is_cancelled: bool,
    },
    /// It failed or was dropped early, which says nothing about the backend's speed.
    Void,
}

/// A call that can be compared with its route's baseline.
#[derive(Clone, Copy)]
pub struct Judged {
    pub started: Moment,
    pub arrivals: u32,
    /// When it ended, or now if it is running.
    pub seen: Moment,
    pub is_slow: bool,
    /// Its route's mean time.
    pub mean: Duration,
    /// The time beyond which it is slow.
    pub slow_after: Duration,
}

impl Judged {
    /// Its time so far, divided by its route's mean.
    pub fn compute_latency_ratio(&self) -> f64 {
        self.seen.since(self.started).div_duration_f64(self.mean)
    }
}

/// The median of some calls' times, each divided by its route's mean.
#[derive(Clone, Copy)]
pub struct MedianRatio {
    pub ratio: f64,
    /// False if `ratio` may still rise.
    pub is_final: bool,
}

#[derive(Default)]
pub struct RecentCalls {
    calls: VecDeque<TimedCall>,
    /// The serial number of the first.
    front: u64,
    /// When the last of the forgotten calls ended.
    complete_from: Option<Moment>,
}

impl RecentCalls {
    /// Returns the call's serial number.
    pub fn start(&mut self, route: RouteId, weight: u32, now: ArrivalCount, lag: LagTotal) -> u64 {
        if self.calls.len() == MAX_CALLS {
            self.forget_oldest();
        }
        self.calls.push_back(TimedCall {
            route,
            started: now.at,
            arrivals: now.calls,
            weight,
            lag_at_start: lag,
            state: CallState::Running,
        });
        self.front + self.calls.len() as u64 - 1
    }

    pub fn end(&mut self, serial: u64, state: CallState) {
        if let Some(call) =
            serial.checked_sub(self.front).and_then(|index| self.calls.get_mut(index as usize))
        {
            call.state = state;
        }
    }

    /// Forgets the oldest calls, but for the running ones and one group before them, to which they may be compared.
    pub fn trim(&mut self) {
        while self.calls.len() > CALLS_WHILE_HEALTHY
            && self.calls.range(..=FIRST_GROUP_SIZE).all(|call| call.state != CallState::Running)
        {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some(TimedCall { started, state: CallState::Took { time, .. }, .. }) = self.calls.pop_front() {
            self.complete_from = self.complete_from.max(Some(started + time));
        }
        self.front += 1;
    }

    /// From the newest back. A running call is judged once it is slow. With `lag`, a call must be slow even
    /// without the time that the node has lagged.
    pub fn judged<'a>(
        &'a self,
        baselines: &'a Baselines,
        lag: Option<&'a Lag>,
        now: Moment,
    ) -> impl Iterator<Item = Judged> + 'a {
        self.calls.iter().rev().filter_map(move |call| {
            let baseline = baselines.of(call.route)?;
            let (time, lag_time) = match call.state {
                CallState::Running => {
                    (now.since(call.started), lag.map(|lag| lag.lag_time_since(call.lag_at_start, now)))
                }
                // A far quicker answer, such as a refusal, may never have reached what is congested.
                CallState::Took { time, lag_time, .. } if time >= baseline.median / 2 => {
                    (time, lag.and(Some(lag_time)))
                }
                _ => return None,
            };
            let is_slow = time > baseline.slow_after + lag_time.unwrap_or_default();
            (is_slow || call.state != CallState::Running).then(|| Judged {
                started: call.started,
                arrivals: call.arrivals,
                seen: call.started + time,
                is_slow,
                mean: baseline.mean,
                slow_after: baseline.slow_after,
            })
        })
    }

    /// The median latency ratio of the first `count` calls that started at `from` or later. It is a lower bound while
    /// it depends on a running call, and `None` until that many have started.
    /// A cancelled call's ratio is infinite, or the callers' deadline would make a growing latency look flat.
    pub fn compute_median_ratio(
        &self,
        from: Moment,
        count: usize,
        baselines: &Baselines,
        now: Moment,
    ) -> Option<MedianRatio> {
        let first_index = self.calls.partition_point(|call| call.started < from);
        let compute_ratio = |call: &TimedCall| {
            let mean = baselines.of(call.route)?.mean;
            let (time, is_final) = match call.state {
                CallState::Running => (now.since(call.started), false),
                CallState::Took { is_cancelled: true, .. } => {
                    return Some(MedianRatio { ratio: f64::INFINITY, is_final: true });
                }
                CallState::Took { time, .. } => (time, true),
                CallState::Void => return None,
            };
            Some(MedianRatio { ratio: time.div_duration_f64(mean), is_final })
        };
        let mut ratios: Vec<_> =
            self.calls.range(first_index..).filter_map(compute_ratio).take(count).collect();
        if ratios.len() < count {
            return None;
        }
        ratios.sort_unstable_by(|one, other| one.ratio.total_cmp(&other.ratio));
        let lower_half = &ratios[..=count / 2];
        Some(MedianRatio {
            ratio: lower_half[count / 2].ratio,
            is_final: lower_half.iter().all(|call| call.is_final),
        })
    }

    /// The start of the `count`th latest call among those that started earlier than `before`.
    pub fn find_start_of_latest(&self, count: usize, before: Moment) -> Option<Moment> {
        let earlier_count = self.calls.partition_point(|call| call.started < before);
        self.calls.get(earlier_count.checked_sub(count)?).map(|call| call.started)
    }

    /// The oldest running calls that are overdue, or whose route has no baseline.
    pub fn find_long_calls(&self, baselines: &Baselines, now: Moment) -> Vec<LongCall> {
        let running = self.calls.iter().filter(|call| call.state == CallState::Running);
        let as_long_call = |&TimedCall { route, started, .. }: &TimedCall| match baselines.of(route) {
            Some(baseline) if now <= started + compute_overdue_time(baseline) => None,
            baseline => Some(LongCall { route, started, is_overdue: baseline.is_some() }),
        };
        running.filter_map(as_long_call).take(MAX_LONG_CALLS).collect()
    }

    /// The calls in flight that may cause congestion: those that are slow, or started within `window`.
    pub fn count_congesting(&self, baselines: &Baselines, window: Duration, now: Moment) -> usize {
        let is_congesting = |call: &&TimedCall| {
            let time = now.since(call.started);
            call.state == CallState::Running
                && (time <= window
                    || baselines.of(call.route).is_some_and(|baseline| time > baseline.slow_after))
        };
        self.calls.iter().filter(is_congesting).map(|call| call.weight as usize).sum()
    }

    /// By Little's law, the calls in flight that would give the throughput of the last `window` at the usual speed.
    pub fn useful_concurrency(&self, baselines: &Baselines, window: Duration, now: Moment) -> usize {
        let first_start = || self.calls.front().map_or(now, |oldest| oldest.started);
        let from = self.complete_from.unwrap_or_else(first_start).max(now - window);
        let work = self.calls.iter().filter_map(|call| match call.state {
            CallState::Took { time, .. } if call.started + time >= from => {
                Some(baselines.of(call.route).map_or(time, |baseline| baseline.mean) * call.weight)
            }
            _ => None,
        });
        work.sum::<Duration>().div_duration_f64(now.since(from).max(Duration::from_millis(1))).ceil() as usize
    }
}
