//! Tells whether calls arrive faster than usual.

use crate::clock::Moment;
use std::{collections::VecDeque, time::Duration};

const PERIOD: Duration = Duration::from_secs(2);
const PERIODS: usize = 32;

/// How many calls had arrived by a moment. The count wraps around.
#[derive(Clone, Copy, Debug)]
pub struct ArrivalCount {
    pub calls: u32,
    pub at: Moment,
}

impl ArrivalCount {
    fn since(self, earlier: Self) -> (f64, f64) {
        (
            self.calls.wrapping_sub(earlier.calls).cast_signed().max(0).into(),
            self.at.since(earlier.at).as_secs_f64(),
        )
    }
}

/// The counts at the starts of the latest periods, oldest first.
#[derive(Default)]
pub struct Arrivals(VecDeque<ArrivalCount>);

impl Arrivals {
    pub fn note(&mut self, count: ArrivalCount) {
        if self.0.back().is_none_or(|latest| count.at >= latest.at + PERIOD) {
            self.0.pop_front_if(|oldest| count.at >= oldest.at + PERIOD * PERIODS as u32);
            self.0.push_back(count);
        }
    }

    /// Calls a second, over the busiest time that ends at `end`. A shorter time than `min_span` counts as that long.
    pub fn usual_rate(&self, end: ArrivalCount, min_span: Duration) -> f64 {
        let rate_since = |start: &ArrivalCount| {
            let (calls, seconds) = end.since(*start);
            calls / seconds.max(min_span.as_secs_f64())
        };
        self.0.iter().filter(|start| start.at < end.at).map(rate_since).fold(0.0, f64::max)
    }
}

/// Whether more calls arrived between two counts than chance explains.
pub fn is_surge(usual_rate: f64, from: ArrivalCount, to: ArrivalCount) -> bool {
    let (calls, seconds) = to.since(from);
    let expected = usual_rate * seconds;
    calls > 1.5 * expected + 3.0 * expected.sqrt() + 3.0
}
