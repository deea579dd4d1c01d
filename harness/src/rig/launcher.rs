//! Turns a scenario's commands into servers, each with the environment that it is promised.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use loadtests::Origins;
use reqwest::blocking::Client;
use tempfile::TempDir;
use testkit::{Port, Proxy};

use super::helper::RunningHelper;
use super::program::Program;
use super::server::{Probe, Server};
use crate::interrupt;
use crate::scenario::{Helper, Host};

/// Values reach a command only as variables, never as part of its text.
pub struct Launcher {
    pub folder: PathBuf,
    pub logs: PathBuf,
    pub http: Client,
    /// Given to every command from now on. A later value replaces an earlier one.
    pub environment: Vec<(String, OsString)>,
}

/// What it takes to start a node, besides its command.
pub struct NodePlan<'a> {
    pub host: &'a Host,
    pub ready: Option<&'a str>,
    pub separate_grpc_port: bool,
    pub start_timeout: Duration,
}

impl Launcher {
    pub fn export(&mut self, name: impl Into<String>, value: impl Into<OsString>) {
        self.environment.push((name.into(), value.into()));
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).current_dir(&self.folder);
        command
    }

    /// A script that listens on no port.
    pub fn script(&self, name: String, script: &str) -> Result<Program> {
        self.program(name, self.shell(script), &[])
    }

    /// Runs a service's `setup` to its end. It may be a long build, so it has no time limit.
    pub fn set_up(&self, script: &str) -> Result<()> {
        eprintln!("running the service's setup");
        self.script("setup".into(), script)?.run_to_success(Duration::MAX, interrupt::check).map(drop)
    }

    /// Starts a helper and waits for it. Its empty folder and its port are exported: to its own
    /// commands the real port, and to later ones the proxy's.
    pub fn start_helper(&mut self, helper: &Helper, behind_proxy: bool) -> Result<RunningHelper> {
        let (port, folder) = (Port::reserve()?, TempDir::with_prefix("stampede-helper-")?);
        let prefix = helper.variable_prefix();
        self.export(format!("{prefix}_PORT"), port.number().to_string());
        self.export(format!("{prefix}_DIR"), folder.path());

        let program = |name, script| self.program(name, self.shell(script), std::slice::from_ref(&port));
        let name = format!("helper {}", helper.name);
        let probe = match &helper.ready {
            Some(script) => Probe::Command(Box::new(program(format!("{name} ready"), script)?)),
            None => Probe::PortOpen,
        };
        let program = program(name, &helper.command)?;
        let proxy = behind_proxy.then(|| Proxy::start(port.addr())).transpose()?;
        if let Some(proxy) = &proxy {
            self.export(format!("{prefix}_PORT"), proxy.addr().port().to_string());
        }
        let host = Host::default().to_string();
        let mut server = Server::new(program, host, vec![port], probe, helper.start_timeout.0);
        server.spawn()?;
        server.wait_until_ready()?;
        Ok(RunningHelper { name: helper.name.clone(), proxy, server, _folder: folder })
    }

    /// A node that has not been started yet, and where it will listen.
    pub fn node(&self, index: usize, mut command: Command, plan: &NodePlan<'_>) -> Result<(Server, Origins)> {
        let ports = (0..=usize::from(plan.separate_grpc_port)).map(|_| Port::reserve());
        let ports: Vec<_> = ports.collect::<Result<_>>()?;
        let origin = |port: &Port| format!("http://{}:{}", plan.host, port.number());
        let origins = Origins { http: origin(&ports[0]), grpc: origin(&ports[ports.len() - 1]) };
        command.env("NODE_INDEX", index.to_string());
        let program = self.program(format!("node {index}"), command, &ports)?;
        let url = |path| Probe::Url(self.http.clone(), format!("{}{path}", origins.http));
        let probe = plan.ready.map_or(Probe::PortOpen, url);
        Ok((Server::new(program, plan.host.to_string(), ports, probe, plan.start_timeout), origins))
    }

    fn program(&self, name: String, mut command: Command, ports: &[Port]) -> Result<Program> {
        command.envs(self.environment.iter().cloned());
        command
            .envs(["PORT", "GRPC_PORT"].into_iter().zip(ports.iter().map(|port| port.number().to_string())));
        Program::new(name, command, &self.logs)
    }
}
