//! The command line.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use loadtests::{FieldNames, Log, Replay};

use crate::demo::{Node, Protocol};
use crate::gate::Baseline;
use crate::plan::Plan;
use crate::run::Arm;
use crate::scenario::{Nodes, Period, Rate, Scenario, Subject, positive};

/// Breaks Redis and the backend under load, and checks that a service degrades instead of
/// cascading.
#[derive(Parser)]
#[command(
    name = "stampede-harness",
    version,
    after_help = "Exit status: 0 if every gate held, 1 if one failed, 2 if the run did not measure what its file says."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a scenario and judge its gates
    Chaos(Box<Chaos>),
    /// List the built-in scenarios
    List,
    /// Print a built-in scenario's file
    Show {
        /// A name from `list`
        name: String,
    },
    /// Write a starter scenario for your own service
    Init {
        /// The file to create
        #[arg(default_value = "chaos.toml")]
        file: PathBuf,
    },
    /// Read a scenario and print its plan and its first requests, without starting anything
    Check {
        /// A name from `list`, or a scenario file
        scenario: String,
        #[command(flatten)]
        options: Box<LoadOptions>,
    },
    #[command(hide = true)]
    DemoNode(Node),
}

#[derive(Args)]
pub struct Chaos {
    /// A name from `list`, a scenario file, or `all`
    pub scenario: String,
    /// Run and judge only the control, which lacks the protections
    #[arg(long)]
    pub unprotected: bool,
    /// Run and judge only the demo's second control: cache-aside with a semaphore
    #[arg(long, conflicts_with = "unprotected")]
    pub semaphore: bool,
    /// Leave out the controls
    #[arg(long, conflicts_with_all = ["unprotected", "semaphore"])]
    pub no_control: bool,
    /// An earlier --json report, for gates such as `p99 <= 110% of baseline`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Measure such gates but do not judge them, to make the first baseline
    #[arg(long, conflicts_with = "baseline")]
    no_baseline: bool,
    /// Repeat the scenario to find the highest rate at which its gates hold
    #[arg(long, conflicts_with_all = ["baseline", "speed"])]
    pub find_max_rate: bool,
    #[command(flatten)]
    pub load: LoadOptions,
    #[command(flatten)]
    pub outputs: Outputs,
}

#[derive(Args)]
#[command(next_help_heading = "Load")]
pub struct LoadOptions {
    /// Requests per second
    #[arg(long)]
    rate: Option<Rate>,
    /// The length of the run, such as 90s; every phase is stretched alike
    #[arg(long)]
    duration: Option<Period>,
    /// How many nodes to start
    #[arg(long)]
    nodes: Option<Nodes>,
    /// Seeds the choice of keys and nodes
    #[arg(long)]
    seed: Option<u64>,
    /// Take the first request's paths from an access log or a list
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Follow the log's own times, N times as fast, instead of the rate
    #[arg(long, value_name = "N", requires = "replay", value_parser = positive)]
    speed: Option<f64>,
    /// Allow a service whose `host` is not loopback
    #[arg(long)]
    allow_remote: bool,
    #[command(flatten)]
    fields: Fields,
}

#[derive(Args)]
#[command(next_help_heading = "A log's fields, where they are not recognized")]
#[group(requires = "replay", multiple = true)]
struct Fields {
    /// Holds the path or the URL; dots reach into nested JSON
    #[arg(long, value_name = "NAME")]
    path_field: Option<String>,
    /// Holds the query, if it is apart from the path
    #[arg(long, value_name = "NAME")]
    query_field: Option<String>,
    /// Holds the method
    #[arg(long, value_name = "NAME")]
    method_field: Option<String>,
    /// Holds the time
    #[arg(long, value_name = "NAME")]
    time_field: Option<String>,
    /// Holds the status
    #[arg(long, value_name = "NAME")]
    status_field: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct Outputs {
    /// Write one self-contained page, with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write every figure as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the gates as JUnit test cases
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write the tables as Markdown
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Write one scenario's chart
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Keep the output of the nodes and helpers, and goose's tables, in this folder
    #[arg(long, value_name = "DIR")]
    pub logs: Option<PathBuf>,
}

impl Chaos {
    /// The earlier figures for the scenario's gates, if it has such gates and they are to be judged.
    pub fn baseline(&self, scenario: &Scenario, arm: Arm) -> Result<Option<Baseline>> {
        match (&self.baseline, scenario.baseline_gates().next()) {
            (Some(path), Some(_)) => {
                let real_path = |path: &PathBuf| path.canonicalize().ok();
                let baseline = Baseline::read(path, scenario, arm)?;
                ensure!(
                    self.outputs.json.as_ref().and_then(real_path) != real_path(path),
                    "--json would overwrite the baseline, also with a run that fails; name another file"
                );
                Ok(Some(baseline))
            }
            (Some(_), None) => bail!("no gate uses the baseline; add one like `p99 <= 110% of baseline`"),
            (None, Some((_, gate))) if !self.no_baseline => {
                bail!("`{gate}` needs --baseline FILE; to make that file, pass --no-baseline --json FILE")
            }
            (None, _) => Ok(None),
        }
    }
}

impl Fields {
    fn names(&self) -> FieldNames {
        FieldNames {
            path: self.path_field.clone(),
            query: self.query_field.clone(),
            method: self.method_field.clone(),
            time: self.time_field.clone(),
            status: self.status_field.clone(),
        }
    }
}

impl LoadOptions {
    /// Applies the flags to a scenario, and reads the log, saying what it holds.
    pub fn plan(&self, mut scenario: Scenario) -> Result<Plan> {
        scenario.load.rate = self.rate.unwrap_or(scenario.load.rate);
        scenario.load.seed = self.seed.unwrap_or(scenario.load.seed);
        if let Some(length) = self.duration {
            scenario.stretch_to(length)?;
        }
        let mut is_grpc = scenario.requests[0].is_grpc();
        match &mut scenario.subject {
            Subject::Demo(demo) => {
                demo.nodes = self.nodes.unwrap_or(demo.nodes);
                is_grpc |= demo.protocol == Protocol::Grpc;
            }
            Subject::Service(service) => {
                service.nodes = self.nodes.unwrap_or(service.nodes);
                ensure!(
                    service.host.is_loopback() || self.allow_remote,
                    "the service's host, {}, is not loopback; \
                     if it is yours to put under load, pass --allow-remote",
                    service.host
                );
            }
        }
        let replay = self.replay.as_deref().map(|path| {
            ensure!(!is_grpc, "a log's paths cannot be sent over gRPC; pick an HTTP scenario");
            let log = Log::open(path, &self.fields.names())?;
            println!("{log}");
            Replay::new(log, self.speed)
        });
        Plan::new(scenario, replay.transpose()?)
    }
}
