//! The ways in which a run can fail to be the one that its file describes.

use std::time::Duration;

use serde::Serialize;

use crate::gate::{Gate, Metric, Unit};
use crate::plan::Plan;
use crate::recording::Recording;

/// A phase in which over 1% of the requests were later than this did not get the stated load.
const TOLERATED_LAG: Duration = Duration::from_millis(100);
/// A fault may start late by this share of its phase, which is then judged from there.
const TOLERATED_ONSET: f64 = 0.25;
/// The same for a phase without a fault, which starts when the one before it is healed.
const TOLERATED_HEALING: f64 = 0.5;
pub const CURE_FOR_LAG: &str = "lower the rate, use a release build, or give the machine less else to do";

/// A reason why a run cannot pass, although the service may be sound.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Doubt {
    pub cause: String,
    /// Another try may be free of it.
    #[serde(skip)]
    pub is_lag: bool,
}

impl Doubt {
    pub fn new(cause: String) -> Self {
        Self { cause, is_lag: false }
    }

    pub fn of_lag(cause: String) -> Self {
        Self { cause, is_lag: true }
    }
}

/// Those that do not belong to one gate.
pub fn find(plan: &Plan, recording: &Recording) -> Vec<Doubt> {
    let scenario = &plan.scenario;
    let mut doubts = Vec::new();
    for ((phase, planned), stretch) in scenario.timetable().zip(&recording.phases) {
        let name = &phase.name;
        let is_gated = phase.gates().next().is_some();
        let delay = stretch.span.start - planned.start;
        let (what, tolerated) = match phase.faults.is_empty() {
            false => (format!("the fault in `{name}` began"), TOLERATED_ONSET),
            true => (
                format!("the fault before `{name}` was healed"),
                if is_gated { TOLERATED_HEALING } else { 1.0 },
            ),
        };
        if delay > phase.duration.0.mul_f64(tolerated) {
            doubts.push(Doubt::new(format!(
                "{what} {} into a phase of {}; make that phase longer, or put one without gates before it",
                Unit::Seconds.show(delay.as_secs_f64()),
                phase.duration
            )));
        }
        if !is_gated {
            continue;
        }
        let is_on_outcomes =
            |gate: &Gate| matches!(gate.metric, Metric::Success | Metric::Shed | Metric::Errors);
        if stretch.all.share(stretch.all.successes) == Some(0.0) && !phase.gates().any(is_on_outcomes) {
            doubts.push(Doubt::new(format!(
                "no request succeeded in `{name}`, and no gate asks; if that is right, add `success >= 0%`"
            )));
        }
        if let Some(lag) = stretch.all.lag.percentile(0.99).filter(|lag| *lag > TOLERATED_LAG.as_secs_f64()) {
            doubts.push(Doubt::of_lag(format!(
                "the load generator could not keep its schedule in `{name}`: 1% of the requests were \
                 over {} late; {CURE_FOR_LAG}",
                Unit::Seconds.show(lag)
            )));
        }
        if plan.replays() && scenario.requests[0].is_sent_in(name) && stretch.by_request[0].requests == 0 {
            doubts
                .push(Doubt::new(format!("the log has no request for the time of `{name}`; raise --speed")));
        }
    }
    if plan.replays() && recording.share_of_2xx() == Some(0.0) && !scenario.requests[0].states_its_status() {
        let cause = "no replayed request was answered with a 2xx; if that is right, set `expect.status`";
        doubts.push(Doubt::new(cause.to_owned()));
    }
    doubts
}
