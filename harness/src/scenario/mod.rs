//! A scenario: what to start, what to send, what to break, and what must hold.

mod fault;
mod file;
mod service;
pub mod units;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use loadtests::{Login, Name, Pace, Request, SCENARIOS};
use serde::Deserialize;
use toml::Spanned;

pub use self::fault::{Commands, Fault, HungCalls};
pub use self::service::{Helper, Host, Metrics, Service};
use self::units::{Count, Share};
pub use self::units::{MAX_RATE, Nodes, Period, Rate, positive};
use crate::demo::Demo;
use crate::gate::{Baseline, Gate};

/// Shorter than this, a phase would be over before its fault was in place.
const SHORTEST_PHASE: Duration = Duration::from_millis(500);

/// A scenario file, read and found consistent.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// The file's name, without its extension.
    pub name: String,
    pub description: String,
    /// Where its commands run.
    pub folder: PathBuf,
    pub load: Load,
    pub subject: Subject,
    pub helpers: Vec<Helper>,
    pub login: Option<Login>,
    pub requests: Vec<Request>,
    pub phases: Vec<Phase>,
    /// From `--baseline`.
    pub baseline: Option<Baseline>,
}

/// What is under test.
#[derive(Clone, Debug)]
pub enum Subject {
    Demo(Demo),
    Service(Service),
}

/// `[load]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Load {
    pub rate: Rate,
    pub deadline: Period,
    pub seed: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self { rate: Count(100), deadline: Period::millis(2000), seed: 1 }
    }
}

/// `[[phase]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Phase {
    pub name: Name,
    pub duration: Period,
    /// The share of the scenario's rate that is sent.
    load: Option<Share>,
    #[serde(default)]
    ramp: bool,
    #[serde(default, rename = "fault", deserialize_with = "fault::one_or_several")]
    pub faults: Vec<Fault>,
    #[serde(default)]
    gates: Vec<Spanned<Gate>>,
}

impl Phase {
    pub fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.gates.iter().map(Spanned::get_ref)
    }

    /// Its faults in words, if it has any.
    pub fn trouble(&self) -> Option<String> {
        self.faults.iter().map(Fault::to_string).reduce(|all, next| format!("{all}, and {next}"))
    }
}

/// The text of a built-in scenario.
pub fn built_in(name: &str) -> Result<&'static str> {
    let found = SCENARIOS.iter().find(|(known, _)| *known == name);
    let names: Vec<_> = SCENARIOS.iter().map(|(name, _)| *name).collect();
    let (_, text) = found
        .with_context(|| format!("{name:?} is not a built-in scenario, which are: {}", names.join(", ")))?;
    Ok(text)
}

impl Scenario {
    /// The built-in scenario of that name, or else the file at that path.
    pub fn find(name_or_path: &str) -> Result<Self> {
        let path = Path::new(name_or_path);
        match built_in(name_or_path) {
            Ok(text) => file::parse(path, text.as_bytes()),
            Err(error) if !path.exists() => Err(error.context("there is no such file")),
            Err(_) => {
                let bytes = std::fs::read(path).with_context(|| format!("cannot read {name_or_path}"));
                file::parse(path, &bytes?)
            }
        }
    }

    /// Every built-in scenario.
    pub fn all() -> Result<Vec<Self>> {
        SCENARIOS.iter().map(|(name, _)| Self::find(name)).collect()
    }

    pub fn nodes(&self) -> usize {
        match &self.subject {
            Subject::Demo(demo) => demo.nodes.0,
            Subject::Service(service) => service.nodes.0,
        }
    }

    pub fn has_control(&self) -> bool {
        match &self.subject {
            Subject::Demo(_) => true,
            Subject::Service(service) => service.control_env.is_some(),
        }
    }

    pub fn length(&self) -> Duration {
        self.phases.iter().map(|phase| phase.duration.0).sum()
    }

    /// Each phase, with when it begins and ends.
    pub fn timetable(&self) -> impl Iterator<Item = (&Phase, Range<Duration>)> {
        self.phases.iter().scan(Duration::ZERO, |end, phase| {
            let start = std::mem::replace(end, *end + phase.duration.0);
            Some((phase, start..*end))
        })
    }

    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.phases.iter().flat_map(|phase| &phase.faults)
    }

    pub fn phase_index(&self, name: &Name) -> Option<usize> {
        self.phases.iter().position(|phase| phase.name == *name)
    }

    /// The gates that compare with an earlier run, each with its phase.
    pub fn baseline_gates(&self) -> impl Iterator<Item = (&Name, &Gate)> {
        let gates = self.phases.iter().flat_map(|phase| phase.gates().map(|gate| (&phase.name, gate)));
        gates.filter(|(_, gate)| gate.relative_to().is_some_and(|name| self.phase_index(name).is_none()))
    }

    /// Scales every phase alike, to the nearest tenth of a second.
    pub fn stretch_to(&mut self, length: Period) -> Result<()> {
        let factor = length.0.div_duration_f64(self.length());
        for phase in &mut self.phases {
            let tenths = (phase.duration.0.as_secs_f64() * factor * 10.0).round();
            phase.duration = Period::millis(tenths as u64 * 100);
            ensure!(
                phase.duration.0 >= SHORTEST_PHASE,
                "a duration of {length} leaves less than {SHORTEST_PHASE:?} for `{}`",
                phase.name
            );
        }
        Ok(())
    }

    pub fn pace(&self, phase: &Phase) -> Pace {
        Pace {
            name: phase.name.clone(),
            duration: phase.duration.0,
            rate: self.load.rate.0 as f64 * phase.load.map_or(1.0, |share| share.0),
            ramp: phase.ramp,
        }
    }
}

/// The plan, for `check`.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = match &self.subject {
            Subject::Demo(_) => "the demo service".to_owned(),
            Subject::Service(service) => format!("{:?}", service.command),
        };
        writeln!(f, "{} x {subject}", self.nodes())?;
        for phase in &self.phases {
            let sent = self.requests.iter().filter(|r| r.is_sent_in(&phase.name));
            let sent = sent.map(|r| &*r.name).collect::<Vec<_>>().join(", ");
            let Pace { name, rate, ramp, .. } = self.pace(phase);
            let pace = if ramp { "rising to" } else { "at" };
            write!(f, "{name}: {} of {sent} {pace} {rate:.0}/s", phase.duration)?;
            match phase.trouble() {
                Some(fault) => writeln!(f, "; {fault}")?,
                None => writeln!(f)?,
            }
            phase.gates().try_for_each(|gate| writeln!(f, "  {gate}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub mod tests;
