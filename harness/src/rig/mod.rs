//! Every process of one run. Signals reach only what is started here.

mod commands;
mod faults;
mod helper;
mod launcher;
mod program;
mod scrape;
mod server;
mod store;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use loadtests::{Origins, Targets};
use reqwest::blocking::Client;
use reqwest::redirect::Policy;
use testkit::Process;

use self::helper::RunningHelper;
use self::launcher::{Launcher, NodePlan};
use self::server::Server;
use self::store::Store;
use crate::demo::{self, BackendServer, Demo};
use crate::monitor::Meter;
use crate::recording::Reading;
use crate::run::Arm;
use crate::scenario::{Host, Metrics, Scenario, Service, Subject};

/// On loopback, a server that says nothing for this long is not just busy.
const SILENCE: Duration = Duration::from_millis(100);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const DEMO_START_TIMEOUT: Duration = Duration::from_secs(30);

/// Stops everything when it is dropped: first the nodes, then what they depend on.
pub struct Rig {
    nodes: Vec<Server>,
    helpers: Vec<RunningHelper>,
    /// What `heal` commands have left running.
    background: Vec<Process>,
    store: Store,
    backend: Backend,
    origins: Vec<Origins>,
    targets: Arc<Targets>,
    launcher: Launcher,
    /// Crashes of processes that have since been restarted.
    past_crashes: Vec<String>,
}

/// How the backend's load is known.
enum Backend {
    Demo(BackendServer),
    Scraped(Metrics),
    Unseen,
}

type Fleet = Vec<(Server, Origins)>;

impl Rig {
    /// Returns once every node is ready.
    pub fn start(scenario: &Scenario, arm: Arm, logs: &Path) -> Result<Self> {
        let store = Store::start(scenario)?;
        let http = Client::builder().no_proxy().redirect(Policy::none());
        let mut launcher = Launcher {
            folder: scenario.folder.clone(),
            logs: logs.to_owned(),
            http: http.timeout(PROBE_TIMEOUT).build()?,
            environment: Vec::new(),
        };
        for (name, value) in store.environment() {
            launcher.export(name, value);
        }
        let mut helpers = Vec::new();
        for helper in &scenario.helpers {
            let behind_proxy = scenario.faults().any(|fault| fault.proxied_helper() == Some(&helper.name));
            helpers.push(launcher.start_helper(helper, behind_proxy)?);
        }
        let (fleet, backend) = match &scenario.subject {
            Subject::Demo(demo) => demo_fleet(demo, arm, &launcher)?,
            Subject::Service(service) => service_fleet(service, arm, &mut launcher)?,
        };
        let (nodes, origins): (_, Vec<_>) = fleet.into_iter().unzip();
        let mut rig = Self {
            nodes,
            helpers,
            background: Vec::new(),
            store,
            backend,
            targets: Arc::new(Targets::new(origins.clone())),
            origins,
            launcher,
            past_crashes: Vec::new(),
        };
        rig.start_nodes(0..rig.nodes.len())?;
        Ok(rig)
    }

    pub fn targets(&self) -> Arc<Targets> {
        Arc::clone(&self.targets)
    }

    pub fn meter(&self) -> Meter {
        match &self.backend {
            Backend::Demo(server) => {
                let backend = server.backend();
                Box::new(move || backend.take_reading())
            }
            Backend::Scraped(metrics) => {
                let nodes = self.origins.iter().zip(&self.nodes);
                let nodes = nodes.map(|(origins, node)| (&*origins.http, Arc::clone(&node.is_serving)));
                scrape::meter(&self.launcher.http, nodes.collect(), metrics.clone())
            }
            Backend::Unseen => Box::new(Reading::default),
        }
    }

    /// Confirms what could not be confirmed when the faults began.
    pub fn confirm_faults(&mut self) -> Result<()> {
        self.store.confirm_early_fault()
    }

    /// A note for each process that has ended without being killed.
    pub fn crashes(mut self) -> Result<Vec<String>> {
        let helpers = self.helpers.iter_mut().map(|helper| &mut helper.server);
        for server in self.nodes.iter_mut().chain(helpers) {
            self.past_crashes.extend(server.crash()?);
        }
        Ok(self.past_crashes)
    }

    fn start_nodes(&mut self, nodes: std::ops::Range<usize>) -> Result<()> {
        self.nodes[nodes.clone()].iter_mut().try_for_each(Server::spawn)?;
        self.nodes[nodes.clone()].iter_mut().try_for_each(Server::wait_until_ready)?;
        // Together, or the first would take the whole load.
        nodes.for_each(|node| self.targets.set_in_rotation(node, true));
        Ok(())
    }
}

fn demo_fleet(demo: &Demo, arm: Arm, launcher: &Launcher) -> Result<(Fleet, Backend)> {
    let backend = BackendServer::start(demo)?;
    let plan = NodePlan {
        host: &Host::default(),
        ready: Some(demo::READY_PATH),
        separate_grpc_port: false,
        start_timeout: DEMO_START_TIMEOUT,
    };
    let node = |index| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(demo::Node::arguments(demo, arm, backend.addr())?);
        launcher.node(index, command, &plan)
    };
    let fleet = (0..demo.nodes.0).map(node).collect::<Result<_>>()?;
    Ok((fleet, Backend::Demo(backend)))
}

fn service_fleet(service: &Service, arm: Arm, launcher: &mut Launcher) -> Result<(Fleet, Backend)> {
    let control_env = service.control_env.iter().flatten();
    for (name, value) in (service.env.iter()).chain(control_env.filter(|_| arm == Arm::Control)) {
        launcher.export(name, value);
    }
    if let Some(script) = &service.setup {
        launcher.set_up(script)?;
    }
    let plan = NodePlan {
        host: &service.host,
        ready: service.ready.as_ref().map(|path| &*path.0),
        separate_grpc_port: service.separate_grpc_port,
        start_timeout: service.start_timeout.0,
    };
    let node = |index| launcher.node(index, launcher.shell(&service.command), &plan);
    let fleet = (0..service.nodes.0).map(node).collect::<Result<_>>()?;
    let backend = service.metrics.clone().map_or(Backend::Unseen, Backend::Scraped);
    Ok((fleet, backend))
}
