//! What a timed case must show.

use crate::table::{Target, target};

/// On several threads a time this close to the floor meets a goal that is counted above the floor.
const NEAR_THE_FLOOR: f64 = 1.15;

/// How many times faster than the fastest rival we must be. The default asks for nothing.
#[derive(Clone, Copy, Default)]
pub struct Goal {
    on_one_thread: Option<f64>,
    on_several: Option<f64>,
    is_above_the_floor: bool,
}

impl Goal {
    pub const fn lead(times: f64) -> Self {
        Self { on_several: Some(times), ..Self::lead_on_one_thread(times) }
    }

    pub const fn lead_on_one_thread(times: f64) -> Self {
        Self { on_one_thread: Some(times), on_several: None, is_above_the_floor: false }
    }

    pub const fn and_on_several(self, times: f64) -> Self {
        Self { on_several: Some(times), ..self }
    }

    pub const fn above_the_floor(self) -> Self {
        Self { is_above_the_floor: true, ..self }
    }

    /// On several threads the floor is itself contended, so it is no longer a part of every contender's time.
    pub fn subtracts_the_floor(self, threads: usize) -> bool {
        self.is_above_the_floor && threads == 1
    }

    /// `floors` is our time as a multiple of the floor's.
    pub fn judge(self, threads: usize, lead: Option<f64>, floors: Option<f64>) -> Target {
        let goal = if threads == 1 { self.on_one_thread } else { self.on_several }?;
        let (name, leads) = (format!("{}x", (goal * 100.0).round() / 100.0), lead >= Some(goal));
        match floors.filter(|_| self.is_above_the_floor && threads > 1) {
            Some(floors) => target(
                format!("{name}, or {NEAR_THE_FLOOR} times the floor"),
                leads || floors <= NEAR_THE_FLOOR,
            ),
            None => target(name, leads),
        }
    }
}
