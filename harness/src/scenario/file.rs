//! Reads a scenario file, and points at the line of whatever is wrong with it.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow};
use loadtests::{Login, Name, Request};
use serde::Deserialize;
use toml::Spanned;

use super::fault::Target;
use super::{Fault, Helper, Load, Phase, SHORTEST_PHASE, Scenario, Service, Subject};
use crate::demo::{Demo, Protocol};
use crate::gate::{Baseline, Gate, Metric};

const VERSION: i64 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: i64,
    #[serde(default)]
    description: String,
    #[serde(default)]
    load: Load,
    demo: Option<Spanned<Demo>>,
    service: Option<Service>,
    #[serde(default)]
    helper: Vec<Spanned<Helper>>,
    login: Option<Spanned<Login>>,
    #[serde(default)]
    request: Vec<Spanned<Request>>,
    #[serde(default)]
    phase: Vec<Spanned<Phase>>,
}

struct Mistake {
    place: Option<Range<usize>>,
    message: String,
}

impl Mistake {
    fn at<T>(item: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { place: Some(item.span()), message: message.into() }
    }
}

impl From<&str> for Mistake {
    fn from(message: &str) -> Self {
        Self { place: None, message: message.to_owned() }
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        Self { place: error.span(), message: error.message().to_owned() }
    }
}

pub fn parse(path: &Path, bytes: &[u8]) -> Result<Scenario> {
    // A carriage return would otherwise end up inside a command of several lines.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
    read(path, &text).map_err(|Mistake { place, message }| match place {
        Some(place) => {
            let line = text.bytes().take(place.start).filter(|&b| b == b'\n').count();
            let quoted = text.lines().nth(line).unwrap_or_default().trim();
            let quoted: String = quoted.chars().filter(|c| !c.is_control()).take(200).collect();
            anyhow!("{}, line {}: {message}\n    {quoted}", path.display(), line + 1)
        }
        None => anyhow!("{}: {message}", path.display()),
    })
}

fn read(path: &Path, text: &str) -> Result<Scenario, Mistake> {
    // The version comes first, as a later format's keys are not this one's mistakes.
    let table: toml::Table = toml::from_str(text)?;
    if table.get("version").and_then(toml::Value::as_integer) != Some(VERSION) {
        return Err("this harness reads scenario files that start with `version = 1`".into());
    }
    // What could not be decoded does no harm in a comment.
    if table.to_string().contains(char::REPLACEMENT_CHARACTER) {
        return Err("a value holds text that is not UTF-8; save the file as UTF-8".into());
    }
    let file: File = toml::from_str(text)?;
    file.check()?;
    let subject = match (file.demo, file.service) {
        (Some(demo), None) => Subject::Demo(demo.into_inner()),
        (None, Some(service)) => Subject::Service(service),
        (Some(demo), Some(_)) => return Err(Mistake::at(&demo, "[demo] excludes [service]")),
        (None, None) => return Err("add a [service] table, to say what to start".into()),
    };
    Ok(Scenario {
        name: path.file_stem().unwrap_or_default().display().to_string(),
        description: file.description,
        folder: Path::new(".").join(path.parent().unwrap_or(path)),
        load: file.load,
        subject,
        helpers: file.helper.into_iter().map(Spanned::into_inner).collect(),
        login: file.login.map(Spanned::into_inner),
        baseline: None,
        requests: file.request.into_iter().map(Spanned::into_inner).collect(),
        phases: file.phase.into_iter().map(Spanned::into_inner).collect(),
    })
}

impl File {
    fn check(&self) -> Result<(), Mistake> {
        if self.request.is_empty() {
            return Err("add a [[request]], to say what to send".into());
        }
        if self.phase.iter().all(|phase| phase.get_ref().gates.is_empty()) {
            return Err("add a [[phase]] with `gates`, or no run could fail".into());
        }
        check_distinct(&self.helper, Helper::variable_prefix)?;
        check_distinct(&self.request, |request| request.name.to_string())?;
        check_distinct(&self.phase, |phase| phase.name.to_string())?;
        check_each(self.login.as_slice(), Login::check)?;
        check_each(&self.request, |request| {
            request.check(self.login.as_ref().map(Spanned::get_ref))?;
            (request.phases.iter().flatten()).try_for_each(|name| self.find_phase(name))
        })?;
        check_each(&self.phase, |phase| self.check_phase(phase))?;
        self.phase
            .iter()
            .map(Spanned::get_ref)
            .try_for_each(|phase| check_each(&phase.gates, |gate| self.check_gate(gate, phase)))
    }

    fn find_phase(&self, name: &Name) -> Result<(), String> {
        find("phase", &self.phase, |phase| &phase.name, name).map(drop)
    }

    fn check_phase(&self, phase: &Phase) -> Result<(), String> {
        if phase.duration.0 < SHORTEST_PHASE {
            return Err(format!("a phase must last at least {SHORTEST_PHASE:?}"));
        }
        let targets: Vec<_> = phase.faults.iter().flat_map(Fault::targets).collect();
        for (index, target) in targets.iter().enumerate() {
            if targets[..index].contains(target) {
                return Err("two of its faults act on the same thing; give each a phase".to_owned());
            }
            if let Target::Helper(name) = target {
                find("helper", &self.helper, |helper| &helper.name, name)?;
            }
        }
        phase.faults.iter().try_for_each(|fault| Ok(self.check_fault(fault)?))
    }

    fn check_fault(&self, fault: &Fault) -> Result<(), &'static str> {
        let protocol = self.demo.as_ref().map(|demo| demo.get_ref().protocol);
        let mut faults = self.phase.iter().flat_map(|phase| &phase.get_ref().faults);
        match fault {
            Fault::BackendDown | Fault::BackendSlow(_) if protocol.is_none() => {
                Err(r#"this fault needs [demo]; for your own backend use { helper-down = "NAME" }"#)
            }
            Fault::LeaderKilled if protocol != Some(Protocol::Http) => {
                Err(r#"this fault needs [demo] over HTTP; otherwise use "node-down""#)
            }
            Fault::BackendHung(_) if protocol != Some(Protocol::Http) => Err(
                r#"this fault needs [demo] over HTTP; for your own backend use { helper-frozen = "NAME" }"#,
            ),
            Fault::RedisFailover if faults.any(Fault::needs_proxy) => {
                Err("redis-failover cannot share a scenario with redis-slow or redis-partition")
            }
            _ => Ok(()),
        }
    }

    fn check_gate(&self, gate: &Gate, phase: &Phase) -> Result<(), String> {
        if let Some(name) = &gate.request {
            let request = find("request", &self.request, |request| &request.name, name)?;
            if !request.is_sent_in(&phase.name) {
                return Err(format!("`{name}` is not sent in `{}`", phase.name));
            }
        }
        gate.relative_to()
            .filter(|name| &***name != Baseline::NAME)
            .map_or(Ok(()), |name| self.find_phase(name))?;
        let Some(service) = &self.service else {
            return Ok(());
        };
        let metrics = service.metrics.as_ref();
        let (key, name) = match gate.metric {
            Metric::BackendCalls | Metric::BackendRate | Metric::BackendRateAfter(_) => {
                ("backend_calls", metrics.map(|m| &m.backend_calls))
            }
            Metric::BackendInFlight => ("backend_in_flight", metrics.map(|m| &m.backend_in_flight)),
            Metric::BackendGoodput => return Err("only [demo] has a known capacity".into()),
            _ => return Ok(()),
        };
        match name {
            Some(Some(_)) => Ok(()),
            _ => Err(format!("this gate needs `{key}` under [service.metrics]")),
        }
    }
}

fn check_each<T>(
    items: &[Spanned<T>],
    mut check: impl FnMut(&T) -> Result<(), String>,
) -> Result<(), Mistake> {
    (items.iter()).try_for_each(|item| check(item.get_ref()).map_err(|why| Mistake::at(item, why)))
}

fn check_distinct<T>(items: &[Spanned<T>], name: impl Fn(&T) -> String) -> Result<(), Mistake> {
    let mut seen = std::collections::HashSet::new();
    check_each(items, |item| match seen.replace(name(item)) {
        Some(name) => Err(format!("the name `{name}` is used twice")),
        None => Ok(()),
    })
}

fn find<'a, T>(
    kind: &str,
    items: &'a [Spanned<T>],
    name_of: impl Fn(&T) -> &Name,
    name: &Name,
) -> Result<&'a T, String> {
    (items.iter().map(Spanned::get_ref))
        .find(|item| name_of(item) == name)
        .ok_or_else(|| format!("there is no [[{kind}]] named `{name}`"))
}
