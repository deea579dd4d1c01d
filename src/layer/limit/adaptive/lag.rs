//! Measures the time for which this node's own tasks run late. It makes every call longer, whatever the backend does.
//!
//! A task ticks while the backend is degraded or congested. The gap between two ticks is *lag* if the second is late.

use crate::clock::{Moment, TIMER_ERROR};
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(2);

/// The ticks go on for this long after they were last asked for, and a gap is remembered for at least this long.
const WINDOW: Duration = Duration::from_secs(1);

/// A call waits for the runtime each time that it is woken. At most this many of the longest gap are subtracted from its time.
const WAKE_UPS: u32 = 8;

/// With more lag than this in one gap, or in one call, the node itself is overloaded, and fewer calls are the remedy.
const MAX_GAP: Duration = Duration::from_millis(200);
const MAX_LAG_TIME: Duration = Duration::from_millis(500);

/// All the lag up to some moment.
#[derive(Clone, Copy)]
pub struct LagTotal(Duration);

pub struct Lag {
    /// Up to the last tick.
    total: Duration,
    last_tick: Moment,
    /// Of the window before this one, and of this one.
    longest_gaps: [Duration; 2],
    window_began: Moment,
    watch_until: Moment,
}

impl Lag {
    pub fn new() -> Self {
        Self {
            total: Duration::ZERO,
            last_tick: Moment::MIN,
            longest_gaps: [Duration::ZERO; 2],
            window_began: Moment::MIN,
            watch_until: Moment::MIN,
        }
    }

    pub fn total(&self, now: Moment) -> LagTotal {
        LagTotal(self.total + self.open_gap(now))
    }

    /// How much of a call's time may be lag, if it began when the total was `start`.
    pub fn lag_time_since(&self, start: LagTotal, now: Moment) -> Duration {
        self.total(now).0.saturating_sub(start.0).min(WAKE_UPS * self.find_longest_gap(now)).min(MAX_LAG_TIME)
    }

    /// Whether the lag since `start` shows that the node itself is overloaded.
    pub fn is_excessive_since(&self, start: LagTotal, now: Moment) -> bool {
        self.lag_time_since(start, now) >= MAX_LAG_TIME || self.find_longest_gap(now) >= MAX_GAP
    }

    fn find_longest_gap(&self, now: Moment) -> Duration {
        self.longest_gaps.into_iter().fold(self.open_gap(now), Duration::max)
    }

    /// Asks for ticks. Returns whether a task must be started for them, as the last one has ended or lost its runtime.
    pub fn watch(&mut self, now: Moment) -> bool {
        let needs_task = now >= self.watch_until.min(self.last_tick + WINDOW);
        if needs_task {
            self.close_gap(now);
        }
        self.watch_until = now + WINDOW;
        needs_task
    }

    /// Returns whether the task should go on. It should not if another one has ticked while it slept.
    pub fn tick(&mut self, now: Moment) -> bool {
        if now < self.last_tick + TICK {
            return false;
        }
        self.close_gap(now);
        now < self.watch_until
    }

    /// The lag since the last tick. An overdue tick counts already, since its task may be the last in line.
    fn open_gap(&self, now: Moment) -> Duration {
        let gap = now.min(self.watch_until).since(self.last_tick);
        if gap > TICK + TIMER_ERROR { gap.min(MAX_GAP) } else { Duration::ZERO }
    }

    fn close_gap(&mut self, now: Moment) {
        let gap = self.open_gap(now);
        if now >= self.window_began + WINDOW {
            (self.longest_gaps, self.window_began) = ([self.longest_gaps[1], Duration::ZERO], now);
        }
        self.longest_gaps[1] = self.longest_gaps[1].max(gap);
        self.total += gap;
        self.last_tick = now;
    }
}
