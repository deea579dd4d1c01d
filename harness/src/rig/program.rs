//! A command whose output goes to a log file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use testkit::{Process, wait_until};

use crate::interrupt;

const QUOTED_BYTES: u64 = 2000;

pub struct Program {
    pub name: String,
    command: Command,
    log: PathBuf,
}

impl Program {
    pub fn new(name: String, mut command: Command, logs: &Path) -> Result<Self> {
        let log = logs.join(format!("{}.log", name.replace(' ', "-")));
        let file = File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
        command.stdout(file.try_clone()?).stderr(file);
        Ok(Self { name, command, log })
    }

    pub fn spawn(&mut self) -> Result<Process> {
        Process::spawn(&mut self.command)
    }

    /// Runs it to its end, or until `check` fails. What it started in the background lives as long as
    /// the result.
    pub fn run_to_success(&mut self, limit: Duration, check: fn() -> Result<()>) -> Result<Process> {
        let mut process = self.run(limit, check)?;
        let did = match process.exit_status()? {
            Some(status) if status.success() => return Ok(process),
            Some(status) => format!("failed ({status})"),
            None => format!("did not end within {limit:?}"),
        };
        bail!(self.describe(&did)?)
    }

    pub fn succeeds_within(&mut self, limit: Duration) -> Result<bool> {
        Ok(self.run(limit, interrupt::check)?.exit_status()?.is_some_and(|status| status.success()))
    }

    /// Returns when it has ended, or at `limit`.
    fn run(&mut self, limit: Duration, check: fn() -> Result<()>) -> Result<Process> {
        let mut process = self.spawn()?;
        let start = Instant::now();
        wait_until("a command to end", Duration::MAX, || {
            check()?;
            Ok(process.exit_status()?.is_some() || start.elapsed() > limit)
        })?;
        Ok(process)
    }

    /// Says that it `did` something, and quotes the end of its output.
    pub fn describe(&self, did: &str) -> Result<String> {
        let mut file = File::open(&self.log)?;
        let start = file.metadata()?.len().saturating_sub(QUOTED_BYTES);
        file.seek(SeekFrom::Start(start))?;
        let mut tail = Vec::new();
        file.take(QUOTED_BYTES).read_to_end(&mut tail)?;
        Ok(match String::from_utf8_lossy(&tail).trim() {
            "" => format!("{} {did}, and printed nothing", self.name),
            tail => format!("{} {did}; its last output:\n{tail}", self.name),
        })
    }
}
