//! How soon Redis answers a partition's syncs, which tells a distant server from a sick one.

use crate::clock::Moment;
use std::time::Duration;

/// A longer round trip is not allowed for.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(250);

/// The usual round trip is the shortest in this window and the one before.
const WINDOW: Duration = Duration::from_secs(10);

/// After this many late answers in a row, requests must be missing their budgets too.
const LATE_ANSWERS: u32 = 4;

pub struct Pace {
    shortest: [Duration; 2],
    window_ends: Moment,
    last_asked_at: Moment,
    late_in_a_row: u32,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            shortest: [Duration::MAX; 2],
            window_ends: Moment::MIN,
            last_asked_at: Moment::MIN,
            late_in_a_row: 0,
        }
    }

    pub fn note_answer(&mut self, asked_at: Moment, now: Moment, budget: Duration) {
        let took = now.since(asked_at);
        if now >= self.window_ends {
            (self.shortest, self.window_ends) = ([took, self.shortest[0]], now + WINDOW);
        }
        self.shortest[0] = self.shortest[0].min(took);
        self.last_asked_at = asked_at;
        let is_late = took.saturating_sub(self.round_trip()) > budget;
        self.late_in_a_row = if is_late { self.late_in_a_row.saturating_add(1) } else { 0 };
    }

    /// It is zero before the first answer.
    pub fn round_trip(&self) -> Duration {
        let shortest = self.shortest[0].min(self.shortest[1]);
        if shortest == Duration::MAX { Duration::ZERO } else { shortest.min(MAX_ROUND_TRIP) }
    }

    /// Up to this time Redis is known to have kept its usual pace.
    pub fn healthy_until(&self) -> Moment {
        self.last_asked_at + self.round_trip()
    }

    pub fn is_too_slow(&self) -> bool {
        self.late_in_a_row >= LATE_ANSWERS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_turns_slow_becomes_the_usual_only_after_a_while_and_up_to_a_limit() {
        let (mut pace, start, ms) = (Pace::new(), Moment::now(), Duration::from_millis);
        let mut answer = |seconds: std::ops::Range<u64>, took| {
            for asked_at in seconds.map(|second| start + Duration::from_secs(second)) {
                pace.note_answer(asked_at, asked_at + ms(took), ms(50));
            }
            (pace.round_trip(), pace.is_too_slow())
        };
        assert_eq!(answer(0..5, 1), (ms(1), false));
        assert_eq!(answer(5..15, 100), (ms(1), true));
        assert_eq!(answer(15..30, 100), (ms(100), false));
        assert_eq!(answer(30..60, 400), (MAX_ROUND_TRIP, true));
    }
}
