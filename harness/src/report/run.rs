//! Condenses one run's recording into judged gates, figures and notes.

use loadtests::{Name, Outcome};
use serde::Serialize;

use super::Verdict;
use super::doubts::{self, CURE_FOR_LAG, Doubt};
use super::figures::Figures;
use crate::gate::{Gate, Judgement, Ruling, Unit};
use crate::plan::Plan;
use crate::recording::{Recording, Stretch};
use crate::run::Arm;
use crate::scenario::{Commands, Fault, Scenario};

#[derive(Debug, Serialize)]
pub struct RunReport {
    pub(super) arm: Arm,
    pub(super) gates: Vec<GateReport>,
    /// Why it cannot pass, even with no failure.
    pub(super) doubts: Vec<Doubt>,
    pub(super) faults: Vec<FaultReport>,
    /// One for each phase of the scenario.
    pub(super) phases: Vec<Figures>,
    pub(super) timeline: Vec<Figures>,
    #[serde(skip)]
    pub(super) notes: Vec<String>,
    #[serde(skip)]
    was_cut_short: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct GateReport {
    /// `None` for the gates that every run has.
    pub phase: Option<Name>,
    pub gate: String,
    #[serde(flatten)]
    pub judgement: Judgement,
    pub passed: bool,
    /// The measurement, with its unit.
    pub shown: String,
}

/// A fault, from when it took effect until it was healed.
#[derive(Debug, Serialize)]
pub(super) struct FaultReport {
    pub fault: String,
    pub start: f64,
    pub end: f64,
}

impl RunReport {
    pub fn new(plan: &Plan, arm: Arm, recording: &Recording) -> Self {
        let scenario = &plan.scenario;
        let mut gates = Vec::new();
        for phase in &scenario.phases {
            gates.extend(phase.gates().map(|gate| GateReport::of(gate, &phase.name, scenario, recording)));
        }
        gates.push(GateReport::none_of("no wrong answer", recording.wrong_answers));
        gates.push(GateReport::none_of("no crash", recording.crashes.len() as u64));

        let doubts = match &recording.cut_short {
            Some(cause) => vec![Doubt::new(cause.clone())],
            None => doubts::find(plan, recording)
                .into_iter()
                .chain(gates.iter().filter_map(GateReport::doubt))
                .collect(),
        };
        let mut faults: Vec<_> = recording.faults.iter().collect();
        faults.sort_by_key(|times| times.span.start);
        let faults = faults.into_iter().map(|times| FaultReport {
            fault: times.fault.to_string(),
            start: times.span.start.as_secs_f64(),
            end: times.span.end.as_secs_f64(),
        });
        let figures = |stretches: &[Stretch]| {
            stretches.iter().map(|stretch| Figures::of(stretch, &scenario.requests)).collect()
        };
        Self {
            arm,
            gates,
            doubts,
            faults: faults.collect(),
            phases: figures(&recording.phases),
            timeline: figures(&recording.timeline),
            notes: notes(plan, recording),
            was_cut_short: recording.cut_short.is_some(),
        }
    }

    /// A failure that was measured stands, whatever else could not be.
    pub(super) fn verdict(&self) -> Verdict {
        if self.failures() > 0 {
            Verdict::Failed
        } else if self.doubts.is_empty() {
            Verdict::Passed
        } else {
            Verdict::NotRun
        }
    }

    /// Whether the generator's lag is all that kept it from passing.
    pub fn only_lagged(&self) -> bool {
        self.verdict() == Verdict::NotRun && self.doubts.iter().all(|doubt| doubt.is_lag)
    }

    /// Whether it ended early for a reason that says nothing about the service.
    pub fn was_cut_short(&self) -> bool {
        self.was_cut_short && self.failures() == 0
    }

    /// Says why the run was made a second time.
    pub fn after(mut self, first: &Self) -> Self {
        let reasons = first.doubts.iter().map(|doubt| format!("this is a second try, as {}", doubt.cause));
        self.notes.splice(..0, reasons);
        self
    }

    pub(super) fn failures(&self) -> usize {
        self.gates.iter().filter(|gate| gate.has_failed()).count()
    }
}

fn notes(plan: &Plan, recording: &Recording) -> Vec<String> {
    let scenario = &plan.scenario;
    let mut notes = recording.crashes.clone();
    notes.extend(recording.examples.iter().map(|sample| {
        let label = if sample.outcome == Outcome::Wrong { "wrong answer" } else { "error" };
        let problem = sample.problem.as_deref().unwrap_or_default();
        format!("{label} at {:.1} s: {problem}", sample.due.as_secs_f64())
    }));
    if let Some(share) = recording.share_of_2xx().filter(|share| plan.replays() && *share < 0.5) {
        notes.push(format!("only {} of the replayed requests got a 2xx", Unit::Share.show(share)));
    }
    for phase in &scenario.phases {
        if phase.faults.iter().any(|fault| matches!(fault, Fault::Commands(Commands { probe: None, .. }))) {
            notes.push(format!(
                "without a `probe`, only its exit status confirms the fault in `{}`",
                phase.name
            ));
        }
    }
    notes
}

impl GateReport {
    fn of(gate: &Gate, phase: &Name, scenario: &Scenario, recording: &Recording) -> Self {
        let judgement = gate.judge(phase, scenario, recording);
        let show = |value: Option<f64>| value.map_or("no samples".to_owned(), |v| gate.metric.unit().show(v));
        let measured = show(judgement.measured);
        let shown = match &judgement.ruling {
            Ruling::FailedBecause(reason) => format!("{measured} ({reason})"),
            Ruling::Skipped => format!("{measured} (no baseline)"),
            _ if gate.relative_to().is_some() => format!("{measured} (bound: {})", show(judgement.bound)),
            _ => measured,
        };
        let passed = matches!(judgement.ruling, Ruling::Held | Ruling::Skipped);
        Self { phase: Some(phase.clone()), gate: gate.to_string(), judgement, passed, shown }
    }

    fn none_of(gate: &str, count: u64) -> Self {
        let ruling = if count == 0 { Ruling::Held } else { Ruling::Failed };
        Self {
            phase: None,
            gate: gate.to_owned(),
            judgement: Judgement { measured: Some(count as f64), bound: Some(0.0), ruling },
            passed: count == 0,
            shown: Unit::Count.show(count as f64),
        }
    }

    fn doubt(&self) -> Option<Doubt> {
        let gate = format!("`{}` in `{}`", self.gate, self.scope());
        match &self.judgement.ruling {
            Ruling::Unmeasured(reason) => Some(Doubt::new(format!("{gate} was not measured: {reason}"))),
            Ruling::Lagged => Some(Doubt::of_lag(format!(
                "the load generator's own lag decided {gate}, which measured {}; {CURE_FOR_LAG}",
                self.shown
            ))),
            _ => None,
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.judgement.ruling, Ruling::Failed | Ruling::FailedBecause(_))
    }

    pub fn word(&self) -> &'static str {
        match self.judgement.ruling {
            Ruling::Held => "ok",
            Ruling::Skipped => "skipped",
            Ruling::Failed | Ruling::FailedBecause(_) => "FAIL",
            Ruling::Lagged | Ruling::Unmeasured(_) => "UNKNOWN",
        }
    }

    pub fn scope(&self) -> &str {
        self.phase.as_deref().unwrap_or("whole run")
    }
}
