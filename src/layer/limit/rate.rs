//! The rate cap: the generic cell rate algorithm, on our clock.

use crate::clock::Moment;
use std::time::Duration;

/// The resolution of tokio's timer.
const TICK: Duration = Duration::from_millis(1);
/// Keeps the schedule within what a [`Moment`] can hold.
const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

pub struct Rate {
    interval: Duration,
    /// How far ahead of an even schedule calls may run. This is the burst, and it makes up for late timers.
    lead: Duration,
    /// When the next call is due on that schedule.
    due: Moment,
}

impl Rate {
    pub fn new(calls: u32, per: Duration) -> Self {
        let per = per.min(CENTURY);
        Self { interval: per / calls, lead: per / 10, due: Moment::MIN }
    }

    pub fn allows(&self, now: Moment) -> bool {
        now >= self.due - self.lead
    }

    pub fn spend(&mut self, now: Moment) {
        self.due = self.due.max(now) + self.interval;
    }

    /// When to look again for a call that the rate holds back. Always in the future.
    pub fn next_turn(&self, now: Moment) -> Moment {
        if self.allows(now) { now + self.interval.min(self.lead).max(TICK) } else { self.due - self.lead }
    }
}
