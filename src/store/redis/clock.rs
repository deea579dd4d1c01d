//! Deadlines in Redis are on Redis's clock, so that nodes' clocks need not agree.

use crate::{clock::Moment, policy::Anchor};

/// A reading of Redis's clock, which was taken at some time between `asked_at` and `answered_at`.
#[derive(Clone, Copy)]
pub struct RedisClock {
    /// It is rounded down.
    pub millis: i64,
    pub asked_at: Moment,
    pub answered_at: Moment,
}

impl RedisClock {
    /// The furthest ahead that Redis's clock can be. A deadline that is read with it errs early.
    pub fn at_most(self) -> Anchor {
        Anchor { moment: self.asked_at, micros: (self.millis + 1) * 1000 }
    }

    /// The furthest behind that it can be. A deadline that is written with it errs early.
    pub fn at_least(self) -> Anchor {
        Anchor { moment: self.answered_at, micros: self.millis * 1000 }
    }
}
