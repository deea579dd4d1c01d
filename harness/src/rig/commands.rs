//! A fault made of the user's own commands, for what the harness did not start.

use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use testkit::{Process, wait_until};

use super::launcher::Launcher;
use super::program::Program;
use crate::interrupt;
use crate::scenario::Commands;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const PROBE_EVERY: Duration = Duration::from_millis(250);

/// Something that has been broken. If the run ends early, it is healed on drop.
pub struct Broken {
    heal: Option<Program>,
    watch: Option<Watch>,
    /// What `break` has left running, such as the holder of a lock.
    background: Option<Process>,
}

/// Runs the probe again and again, to see that it never succeeds. One that hangs is left hanging.
struct Watch {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Result<Program>>,
}

impl Broken {
    pub fn new(commands: &Commands, launcher: &Launcher) -> Result<Self> {
        let program = |name: &str, script| launcher.script(format!("the {name} command"), script);
        // First, as a command that fails may have done half of its work.
        let mut broken = Self { heal: Some(program("heal", &commands.heal)?), watch: None, background: None };
        let mut breaker = program("break", &commands.r#break)?;
        broken.background = Some(breaker.run_to_success(COMMAND_TIMEOUT, interrupt::check)?);
        let probe = commands.probe.as_ref().map(|script| program("probe", script));
        broken.watch = probe.transpose()?.map(Watch::start);
        Ok(broken)
    }

    /// Returns what `heal` has left running, such as a server that it started again.
    pub fn heal(mut self) -> Result<Option<Process>> {
        let probe = self.watch.take().map(Watch::finish).transpose()?;
        let background = self.run_heal()?;
        self.background = None;
        if let Some(mut probe) = probe {
            wait_until("it to succeed", COMMAND_TIMEOUT, || probe.succeeds_within(COMMAND_TIMEOUT))
                .context("`probe` still fails after `heal`")?;
        }
        Ok(background)
    }

    /// Not even Ctrl-C stops it.
    fn run_heal(&mut self) -> Result<Option<Process>> {
        self.heal.take().map(|mut heal| heal.run_to_success(COMMAND_TIMEOUT, || Ok(()))).transpose()
    }
}

impl Drop for Broken {
    fn drop(&mut self) {
        if let Err(error) = self.run_heal() {
            eprintln!("error: {error:#}");
        }
    }
}

impl Watch {
    fn start(mut probe: Program) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            loop {
                let mut process = probe.spawn()?;
                let is_stopped = || stopped.try_recv() == Err(TryRecvError::Disconnected);
                wait_until("the probe", Duration::MAX, || {
                    Ok(is_stopped() || process.exit_status()?.is_some())
                })?;
                let succeeded = process.exit_status()?.is_some_and(|status| status.success());
                ensure!(
                    !succeeded,
                    "`probe` succeeded before `heal`, so the fault did not take or did not last"
                );
                if stopped.recv_timeout(PROBE_EVERY) == Err(RecvTimeoutError::Disconnected) {
                    return Ok(probe);
                }
            }
        });
        Self { stop, thread }
    }

    fn finish(self) -> Result<Program> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the probe's thread panicked"))?
    }
}
