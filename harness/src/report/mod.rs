//! The results of a command. These types are also the JSON format: times are in seconds, and
//! shares are fractions.

mod chart;
mod doubts;
mod figures;
mod files;
mod run;
mod table;
pub mod terminal;

use anyhow::Result;
use loadtests::Name;
use serde::Serialize;

pub use self::files::Files;
use self::run::GateReport;
pub use self::run::RunReport;
use crate::gate::Ruling;
use crate::run::Arm;
use crate::scenario::Scenario;

const JSON_VERSION: u32 = 1;

/// In order of gravity: a failure that was measured stands, whatever else could not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    /// The run could not be made, or did not measure what its file says.
    NotRun,
    Failed,
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Passed => "PASSED",
            Self::Failed => "FAILED",
            Self::NotRun => "NO VERDICT",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    pub verdict: Verdict,
    pub scenarios: Vec<ScenarioReport>,
}

impl Report {
    pub fn new(scenarios: Vec<ScenarioReport>) -> Self {
        let verdict = scenarios.iter().map(|scenario| scenario.verdict).max();
        Self { version: JSON_VERSION, verdict: verdict.unwrap_or(Verdict::NotRun), scenarios }
    }

    /// What follows the verdict.
    fn headline(&self) -> String {
        match &self.scenarios[..] {
            [only] => format!("{}: {}", only.name, only.headline()),
            all => {
                let passed = all.iter().filter(|scenario| scenario.verdict == Verdict::Passed);
                format!("{} of {} scenarios passed", passed.count(), all.len())
            }
        }
    }
}

#[derive(Debug, Serialize)]
pub struct ScenarioReport {
    name: String,
    description: String,
    pub verdict: Verdict,
    rate: usize,
    nodes: usize,
    seed: u64,
    /// What `--find-max-rate` found.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_rate: Option<usize>,
    phases: Vec<PhasePlan>,
    /// The first is the one that the verdict is about.
    runs: Vec<RunReport>,
    /// Why a run could not be made, and examples of what went wrong in those that were.
    notes: Vec<String>,
}

#[derive(Debug, Serialize)]
struct PhasePlan {
    name: Name,
    start: f64,
    end: f64,
    fault: Option<String>,
}

impl ScenarioReport {
    pub fn new(scenario: &Scenario) -> Self {
        let phases = scenario.timetable().map(|(phase, span)| PhasePlan {
            name: phase.name.clone(),
            start: span.start.as_secs_f64(),
            end: span.end.as_secs_f64(),
            fault: phase.trouble(),
        });
        let one_line = |text: &str| printable(text).replace('\n', " ");
        Self {
            name: one_line(&scenario.name),
            description: one_line(&scenario.description),
            verdict: Verdict::NotRun,
            rate: scenario.load.rate.0,
            nodes: scenario.nodes(),
            seed: scenario.load.seed,
            max_rate: None,
            phases: phases.collect(),
            runs: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// The first run decides the verdict; another is only for comparison.
    pub fn add(&mut self, arm: Arm, run: Result<RunReport>) {
        match run {
            Ok(run) => {
                if self.runs.is_empty() {
                    self.verdict = run.verdict();
                }
                let causes = run.doubts.iter().map(|doubt| &doubt.cause);
                run.notes.iter().chain(causes).for_each(|note| self.note(&format!("{arm}: {note}")));
                self.runs.push(run);
            }
            Err(error) => self.note(&format!("the {arm} run could not be made: {error:#}")),
        }
    }

    /// Ends `--find-max-rate`. `ceiling` is the verdict on the next higher rate.
    pub fn conclude_search(&mut self, max_rate: Option<usize>, ceiling: Verdict, tries: &[String]) {
        tries.iter().for_each(|line| self.note(line));
        self.max_rate = max_rate;
        if max_rate.is_some() && ceiling == Verdict::NotRun {
            self.verdict = Verdict::NotRun;
        }
    }

    /// The verdict and its first reason, on one line.
    pub fn outcome(&self) -> String {
        let failed = self.judged_gates().iter().find(|gate| gate.has_failed());
        let reason = match failed {
            Some(gate) => format!("`{}` in `{}` measured {}", gate.gate, gate.scope(), gate.shown),
            None if self.verdict == Verdict::Passed => "every gate held".to_owned(),
            None => self.notes.last().cloned().unwrap_or_default(),
        };
        format!("{}, {reason}", self.verdict.word())
    }

    fn note(&mut self, text: &str) {
        self.notes.push(printable(text));
    }

    /// What follows the verdict.
    fn headline(&self) -> String {
        let score = |run: &RunReport| {
            let judged = run.gates.iter().filter(|gate| gate.judgement.ruling != Ruling::Skipped);
            let held = judged.clone().filter(|gate| gate.passed).count();
            format!("the {} run held {held} of {} gates", run.arm, judged.count())
        };
        match (&self.runs[..], self.max_rate, self.verdict) {
            ([], ..) => "the run could not be made".to_owned(),
            (_, Some(rate), Verdict::Passed) => format!("the gates hold up to {rate} requests/s"),
            (_, Some(rate), _) => {
                format!("the gates hold at {rate} requests/s, and no more could be measured")
            }
            (.., Verdict::NotRun) => "the run did not measure what its file says; see the notes".to_owned(),
            (runs, ..) => runs.iter().map(score).collect::<Vec<_>>().join("; "),
        }
    }

    /// When each fault of the judged run was in place.
    fn fault_lines(&self) -> Vec<String> {
        let faults = self.runs.iter().take(1).flat_map(|run| &run.faults);
        faults
            .map(|fault| format!("From {:.1} to {:.1} s: {}.", fault.start, fault.end, fault.fault))
            .collect()
    }

    fn judged_gates(&self) -> &[GateReport] {
        self.runs.first().map_or(&[], |run| &run.gates)
    }

    fn failures(&self) -> usize {
        self.runs.first().map_or(0, RunReport::failures)
    }

    fn settings(&self) -> String {
        let plural = if self.nodes == 1 { "" } else { "s" };
        format!("{} requests/s, {} node{plural}, seed {}", self.rate, self.nodes, self.seed)
    }

    fn seconds(&self) -> f64 {
        self.phases.last().map_or(0.0, |phase| phase.end)
    }
}

/// Replaces what would drive a terminal or is illegal in XML. Each format escapes the rest.
pub fn printable(text: &str) -> String {
    let illegal =
        |c: char| (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.replace("\r\n", "\n").replace(illegal, "\u{fffd}")
}

#[cfg(test)]
mod tests;
