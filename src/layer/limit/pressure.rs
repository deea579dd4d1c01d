//! Tells a burst, which the queue will work off, from overload, where waiting only delays the rejection.
//!
//! *Demand* is the calls in flight, those that wait, and those that were shed lately. After a burst it falls, and a
//! fixed number of clients keeps it level. Only under overload does it go on rising.

use crate::clock::Moment;
use std::time::Duration;

/// The least time that a burst has to arrive in.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

/// The call time that is assumed for a queue which has stood for twice as long while no call has ended.
const UNKNOWN_CALL_TIME: Duration = Duration::from_secs(1);

/// A queue is long if it has this many callers for each call in flight.
const LONG_QUEUE: usize = 4;

/// How hard callers press on a limit. Ordered from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Idle,
    /// Callers find the limit reached.
    Queued,
    /// They have done so for a whole interval.
    Standing,
    Overloaded,
}

pub struct Pressure {
    formed_at: Moment,
    /// Long enough for the queue to move. `None` while the call time is unknown.
    interval: Option<Duration>,
    interval_began: Moment,
    /// The most calls that were in flight or waiting in this interval.
    peak: usize,
    /// The demand that counts as rising when it is passed. `None` in the first interval.
    threshold: Option<usize>,
    /// The threshold has followed a queue that was being worked off.
    has_drained: bool,
    /// In this interval, since the threshold was last passed.
    shed: usize,
    last_shed: Moment,
    overloaded_until: Moment,
}

impl Pressure {
    pub fn new(now: Moment) -> Self {
        Self {
            formed_at: now,
            interval: None,
            interval_began: now,
            peak: 0,
            threshold: None,
            has_drained: false,
            shed: 0,
            last_shed: Moment::MIN,
            overloaded_until: Moment::MIN,
        }
    }

    /// A caller has found the limit reached, with `in_flight` calls in flight and `queued` ahead of it.
    pub fn arrive(&mut self, in_flight: usize, queued: usize, call_time: Option<Duration>, now: Moment) {
        if self.level(queued, now) == Level::Idle {
            *self = Self::new(now);
        }
        let call_time =
            call_time.or((now >= self.formed_at + 2 * UNKNOWN_CALL_TIME).then_some(UNKNOWN_CALL_TIME));
        let interval = call_time.map(|time| (time * 3 / 2).max(MIN_INTERVAL));
        self.interval = self.interval.or(interval);
        let present = in_flight + queued + 1;
        let margin = present / 8;
        if self.interval.is_some_and(|interval| now >= self.interval_began + interval) {
            let lowered = self.peak + margin;
            self.has_drained |= self.threshold.is_some_and(|threshold| lowered < threshold);
            self.threshold = Some(self.threshold.map_or(lowered, |threshold| threshold.min(lowered)));
            self.begin_interval(interval, now);
        }
        self.peak = self.peak.max(present);
        if self.threshold.is_none_or(|threshold| present + self.shed <= threshold) {
            return;
        }
        if std::mem::take(&mut self.has_drained)
            && queued > LONG_QUEUE * in_flight
            && now >= self.overloaded_until
        {
            // It may be a second burst, which gets its own time to arrive.
            self.threshold = None;
            self.begin_interval(interval, now);
        } else {
            self.threshold = Some(present + margin);
            self.shed = 0;
            self.overloaded_until = now + 3 * self.interval.unwrap_or(MIN_INTERVAL);
        }
    }

    fn begin_interval(&mut self, interval: Option<Duration>, now: Moment) {
        *self = Self { interval, interval_began: now, peak: 0, shed: 0, ..*self };
    }

    pub fn count_shed(&mut self, now: Moment) {
        self.shed += 1;
        self.last_shed = now;
    }

    pub fn level(&self, queued: usize, now: Moment) -> Level {
        if now < self.overloaded_until {
            Level::Overloaded
        } else if queued == 0 && now >= self.last_shed + self.interval.unwrap_or(MIN_INTERVAL) {
            Level::Idle
        } else if self.interval.is_some_and(|interval| now >= self.formed_at + interval) {
            Level::Standing
        } else {
            Level::Queued
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The level after a caller has found each of these queue lengths, 50 ms apart. Calls take 100 ms.
    fn level_after(lengths: impl IntoIterator<Item = usize>) -> Level {
        let mut now = Moment::now();
        let mut pressure = Pressure::new(now);
        for queued in lengths {
            now = now + Duration::from_millis(50);
            pressure.arrive(8, queued, Some(Duration::from_millis(100)), now);
        }
        pressure.level(1, now)
    }

    #[test]
    fn only_a_queue_that_goes_on_growing_is_overloaded() {
        assert_eq!(level_after([0, 100, 500]), Level::Queued);
        assert_eq!(level_after([0].into_iter().chain((1..100).rev())), Level::Standing);
        assert_eq!(level_after([0].into_iter().chain([50; 100])), Level::Standing);
        assert_eq!(level_after((0..100).map(|step| step * 10)), Level::Overloaded);
        assert_eq!(level_after((0..100).chain([99; 20])), Level::Standing);
    }
}
