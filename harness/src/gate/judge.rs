//! Judges a gate, and tells a failure of the service from a failure to measure it.

use loadtests::Name;
use serde::Serialize;

use super::{Bound, Direction, Gate, Metric};
use crate::recording::{Recording, Stretch};
use crate::scenario::Scenario;

/// Forgives the rounding in `99.9 / 100`, so that 999 of 1,000 is at least 99.9%.
const ROUNDING: f64 = 1e-12;

#[derive(Debug, PartialEq, Serialize)]
pub struct Judgement {
    pub measured: Option<f64>,
    pub bound: Option<f64>,
    #[serde(skip)]
    pub ruling: Ruling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    Held,
    Failed,
    /// Fails whatever the figures say, for this reason.
    FailedBecause(&'static str),
    /// The ruling depends on the requests that the generator delayed.
    Lagged,
    /// The run cannot tell, for this reason.
    Unmeasured(String),
    /// It compares with a baseline, and the user has said that there is none.
    Skipped,
}

impl Gate {
    pub fn judge(&self, phase: &Name, scenario: &Scenario, recording: &Recording) -> Judgement {
        let mut judgement = self.judge_on(&recording.phases, phase, scenario);
        let held = judgement.ruling == Ruling::Held;
        if matches!(judgement.ruling, Ruling::Unmeasured(_) | Ruling::Skipped) {
            return judgement;
        }
        let phases = [phase].into_iter().chain(self.relative_to());
        let mut backends =
            phases.filter_map(|name| Some(&recording.phases[scenario.phase_index(name)?].backend));
        let gap = backends.find_map(|backend| backend.gap.clone()).filter(|_| self.metric.is_of_backend());
        // With a node missing, the true figure is at least the measured one.
        let exceeds_anyway = !held && self.direction == Direction::AtMost && self.relative_to().is_none();
        if let Some(gap) = gap.filter(|_| !exceeds_anyway) {
            judgement.ruling = Ruling::Unmeasured(gap);
            return judgement;
        }
        let holds_without_lag = matches!(
            self.judge_on(&recording.excused_phases, phase, scenario).ruling,
            Ruling::Held | Ruling::Unmeasured(_)
        );
        if held != holds_without_lag {
            judgement.ruling = Ruling::Lagged;
        }
        judgement
    }

    fn judge_on(&self, phases: &[Stretch], phase: &Name, scenario: &Scenario) -> Judgement {
        let request = (scenario.requests.iter()).position(|r| Some(&r.name) == self.request.as_ref());
        let measure = |name| self.metric.measure(&phases[scenario.phase_index(name)?], request);
        let measured = measure(phase);
        let mut reference = None;
        let bound = match &self.bound {
            Bound::Absolute(bound) => Some(*bound),
            Bound::PerNode(each) => Some(each * scenario.nodes() as f64),
            Bound::Relative(share, other) => {
                reference = match (scenario.phase_index(other), &scenario.baseline) {
                    (Some(_), _) => measure(other),
                    (None, Some(baseline)) => baseline.get(phase, self),
                    (None, None) => return Judgement { measured, bound: None, ruling: Ruling::Skipped },
                };
                reference.map(|reference| reference * share)
            }
        };
        let Some((value, limit)) = measured.zip(bound) else {
            let ruling = Ruling::Unmeasured(self.metric.why_missing().to_owned());
            return Judgement { measured, bound, ruling };
        };
        let excess = match self.direction {
            Direction::AtMost => value - limit,
            Direction::AtLeast => limit - value,
        };
        let timed_out =
            matches!(self.metric, Metric::Latency(_)) && value >= scenario.load.deadline.0.as_secs_f64();
        let ruling = if reference.is_some_and(|reference| reference == 0.0 || reference.is_infinite()) {
            Ruling::FailedBecause("relative to nothing; give an absolute bound")
        } else if timed_out && self.direction == Direction::AtMost {
            // Nobody knows how much longer these requests would have taken.
            Ruling::FailedBecause("timed out")
        } else if excess <= ROUNDING {
            Ruling::Held
        } else {
            Ruling::Failed
        };
        Judgement { measured, bound, ruling }
    }
}
