//! A scenario with the flags applied and every file that it names read.

use std::sync::Arc;

use anyhow::Result;
use loadtests::{Replay, Script, Workload};

use crate::report::printable;
use crate::scenario::{Scenario, Subject};

const PREVIEWED_REQUESTS: usize = 5;

#[derive(Clone)]
pub struct Plan {
    pub scenario: Scenario,
    script: Arc<Script>,
    replay: Option<Replay>,
}

impl Plan {
    pub fn new(scenario: Scenario, replay: Option<Replay>) -> Result<Self> {
        let script = Script::open(&scenario.requests, scenario.login.as_ref(), &scenario.folder)?;
        Ok(Self { scenario, script: Arc::new(script), replay })
    }

    pub fn workload(&self) -> Workload {
        let scenario = &self.scenario;
        Workload {
            script: Arc::clone(&self.script),
            phases: scenario.phases.iter().map(|phase| scenario.pace(phase)).collect(),
            deadline: scenario.load.deadline.0,
            seed: scenario.load.seed,
            replay: self.replay.clone(),
            // The demo has a page at every path, whatever the log's site had.
            expects_logged_status: matches!(scenario.subject, Subject::Service(_)),
        }
    }

    pub fn replays(&self) -> bool {
        self.replay.is_some()
    }

    /// What `check` prints.
    pub fn describe(&self) -> Result<String> {
        let requests = self.workload().preview(PREVIEWED_REQUESTS)?;
        Ok(printable(&format!("{}first requests:\n{requests}", self.scenario)))
    }
}
