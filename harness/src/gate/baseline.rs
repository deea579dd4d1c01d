//! The figures of an earlier run, from its JSON report, for gates like `p99 <= 110% of baseline`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use loadtests::Name;
use serde_json::Value;

use super::Gate;
use crate::run::Arm;
use crate::scenario::Scenario;

/// By phase, and by what stands on the left of a gate.
#[derive(Clone, Debug)]
pub struct Baseline(BTreeMap<(Name, String), f64>);

impl Baseline {
    /// What a gate's bound names, unless the scenario has a phase of that name.
    pub const NAME: &str = "baseline";

    /// Takes from the report at `path` every figure that the scenario's gates need.
    pub fn read(path: &Path, scenario: &Scenario, arm: Arm) -> Result<Self> {
        let read = || {
            let bytes = std::fs::read(path)?;
            let report = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0);
            Self::from_report(&report.context("it is not what --json writes")?, scenario, arm)
        };
        read().with_context(|| format!("cannot use {} as the baseline", path.display()))
    }

    pub fn get(&self, phase: &Name, gate: &Gate) -> Option<f64> {
        self.0.get(&(phase.clone(), gate.subject.clone())).copied()
    }

    fn from_report(report: &Value, scenario: &Scenario, arm: Arm) -> Result<Self> {
        let name = &scenario.name;
        let earlier = items(&report["scenarios"]).iter().find(|earlier| earlier["name"] == *name);
        let earlier = earlier.with_context(|| format!("it has no scenario named {name}"))?;
        ensure!(earlier["verdict"] == "passed", "its run did not pass");
        for (setting, now) in [("rate", scenario.load.rate.0), ("nodes", scenario.nodes())] {
            ensure!(earlier[setting] == now, "its `{setting}` was {}, and is now {now}", earlier[setting]);
        }
        let run = items(&earlier["runs"]).iter().find(|run| run["arm"] == arm.to_string());
        let run = run.with_context(|| format!("it has no {arm} run"))?;
        let figures = scenario.baseline_gates().map(|(phase, gate)| {
            let index = items(&earlier["phases"]).iter().position(|other| other["name"] == **phase);
            let figure = index.and_then(|index| figure(run, index, phase, gate)).with_context(|| {
                format!("it has no `{}` for `{phase}`; write it again with --no-baseline", gate.subject)
            })?;
            Ok(((phase.clone(), gate.subject.clone()), figure))
        });
        figures.collect::<Result<_>>().map(Self)
    }
}

/// From a gate on the same figure, or else from the phase's table.
fn figure(run: &Value, index: usize, phase: &Name, gate: &Gate) -> Option<f64> {
    let is_alike = |earlier: &&Value| {
        let parsed = earlier["gate"].as_str().and_then(|text| Gate::try_from(text.to_owned()).ok());
        earlier["phase"] == **phase && parsed.is_some_and(|parsed| parsed.subject == gate.subject)
    };
    if let Some(earlier) = items(&run["gates"]).iter().find(is_alike) {
        return earlier["measured"].as_f64();
    }
    let table = &run["phases"][index];
    match &gate.request {
        Some(request) => table["by_request"][&**request][&gate.subject[request.len() + 1..]].as_f64(),
        None => table[&gate.subject].as_f64(),
    }
}

fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}
