//! Which calls are timed while there is room. Timing one costs several times as much as admitting it.

use crate::clock::Moment;
use std::time::Duration;

/// The rate of timed calls is judged after this many, and kept from 1,000 to 4,000 a second.
const ROUND: u32 = 64;
const SHORTEST_ROUND: Duration = Duration::from_millis(16);
const LONGEST_ROUND: Duration = Duration::from_millis(64);
const MAX_STRIDE: u32 = 1024;

pub struct Sampling {
    /// One call in this many is timed. It is a power of two.
    stride: u32,
    timed: u32,
    round_began: Moment,
}

impl Sampling {
    pub fn new() -> Self {
        Self { stride: 1, timed: 0, round_began: Moment::MIN }
    }

    pub fn stride(&self) -> u32 {
        self.stride
    }

    pub fn count_timed_call(&mut self, now: Moment) {
        self.timed += 1;
        let took = now.since(self.round_began);
        if took > LONGEST_ROUND {
            self.stride = (self.stride * self.timed / ROUND / 2).next_power_of_two();
        } else if self.timed < ROUND {
            return;
        } else if took < SHORTEST_ROUND {
            self.stride = (2 * self.stride).min(MAX_STRIDE);
        }
        (self.timed, self.round_began) = (0, now);
    }
}
