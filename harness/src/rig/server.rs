//! A node or a helper: a command that can be started, broken and started again.

use std::io::{ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::blocking::Client;
use testkit::{Port, Process, wait_until};

use super::program::Program;
use crate::interrupt;

/// How long a server has after SIGTERM, and a killed one to release its port.
const GRACE: Duration = Duration::from_secs(3);

/// How to tell that a server is ready.
pub enum Probe {
    PortOpen,
    /// A URL that answers 2xx.
    Url(Client, String),
    /// A command that succeeds.
    Command(Box<Program>),
}

/// A program that listens on a port. It is stopped on drop.
pub struct Server {
    program: Program,
    process: Option<Process>,
    host: String,
    ports: Vec<Port>,
    probe: Probe,
    start_timeout: Duration,
    /// False until it is ready, and while it is killed or frozen.
    pub is_serving: Arc<AtomicBool>,
}

impl Server {
    pub fn new(
        program: Program,
        host: String,
        ports: Vec<Port>,
        probe: Probe,
        start_timeout: Duration,
    ) -> Self {
        Self { program, process: None, host, ports, probe, start_timeout, is_serving: Arc::default() }
    }

    pub fn spawn(&mut self) -> Result<()> {
        self.process = Some(self.program.spawn()?);
        Ok(())
    }

    pub fn wait_until_ready(&mut self) -> Result<()> {
        let limit = self.start_timeout;
        let start = Instant::now();
        wait_until("a server to start", Duration::MAX, || {
            interrupt::check()?;
            if let Some(crash) = self.crash()? {
                bail!(crash);
            }
            let Some(obstacle) = self.obstacle()? else {
                self.is_serving.store(true, Ordering::Relaxed);
                return Ok(true);
            };
            if start.elapsed() > limit {
                let did = format!("was not ready within its start_timeout of {limit:?} ({obstacle})");
                bail!(self.program.describe(&did)?);
            }
            Ok(false)
        })
    }

    /// What happened, if it has ended without being killed.
    pub fn crash(&mut self) -> Result<Option<String>> {
        let status = self.process.as_mut().map(Process::exit_status).transpose()?;
        let describe = |status| self.program.describe(&format!("ended by itself ({status})"));
        status.flatten().map(describe).transpose()
    }

    /// SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        self.is_serving.store(false, Ordering::Relaxed);
        self.process = None;
        wait_until("its port to close", GRACE, || Ok(self.connections().next().is_none()))
            .with_context(|| self.escaped("SIGKILL"))
    }

    /// Fails if something, such as a container's supervisor, has started it again since the kill.
    pub fn confirm_dead(&self) -> Result<()> {
        ensure!(self.connections().next().is_none(), self.escaped("SIGKILL"));
        Ok(())
    }

    /// SIGSTOP.
    pub fn freeze(&self) -> Result<()> {
        self.is_serving.store(false, Ordering::Relaxed);
        self.running()?.freeze().with_context(|| self.escaped("SIGSTOP"))
    }

    /// Checks that what holds its port is frozen too. The kernel accepts a connection for a frozen
    /// server, but only a running one, of any protocol, notices that the client has hung up.
    pub fn confirm_silent(&self) -> Result<()> {
        for mut stream in self.connections() {
            stream.set_read_timeout(Some(super::SILENCE))?;
            let reaction = stream.shutdown(Shutdown::Write).and_then(|()| stream.read(&mut [0]));
            ensure!(
                reaction.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
                self.escaped("SIGSTOP")
            );
        }
        Ok(())
    }

    /// Fails if it did not stay frozen.
    pub fn thaw(&self) -> Result<()> {
        let process = self.running()?;
        ensure!(process.is_frozen(), "{} did not stay frozen", self.program.name);
        self.is_serving.store(true, Ordering::Relaxed);
        process.thaw()
    }

    fn running(&self) -> Result<&Process> {
        self.process.as_ref().context("it is not running")
    }

    fn escaped(&self, signal: &str) -> String {
        format!(
            "{} still answers after {signal}; its command must stay in the foreground, \
             not start a daemon or a container; for those, use a `commands` fault",
            self.program.name
        )
    }

    /// One to each of its ports that is open.
    fn connections(&self) -> impl Iterator<Item = TcpStream> {
        let connect = |port: &Port| TcpStream::connect(format!("{}:{}", self.host, port.number())).ok();
        self.ports.iter().filter_map(connect)
    }

    /// Why it is not ready.
    fn obstacle(&mut self) -> Result<Option<String>> {
        Ok(match &mut self.probe {
            Probe::PortOpen => {
                (self.connections().count() < self.ports.len()).then(|| "its port is not open".into())
            }
            Probe::Url(client, url) => match client.get(&*url).send() {
                Ok(answer) if answer.status().is_success() => None,
                Ok(answer) => Some(format!("{url} answers {}", answer.status())),
                Err(_) => Some(format!("{url} does not answer: does it listen on $PORT?")),
            },
            Probe::Command(program) => {
                (!program.succeeds_within(self.start_timeout)?).then(|| "`ready` fails".into())
            }
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            process.terminate(GRACE);
        }
    }
}
