//! Child processes that cannot outlive us.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::descendants::{self, Member};
use crate::wait_until;

/// Reads a pipe that only we hold open, then kills its own process group and the processes on the
/// last line. The kernel closes the pipe however we die, which covers what `Drop` cannot: SIGKILL,
/// abort and `process::exit`.
const WATCHDOG: &str =
    "trap '' HUP INT TERM; frozen=; while read -r line; do frozen=$line; done; kill -s KILL $frozen 0";
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// A child and its descendants, killed when this is dropped or when the current process dies.
///
/// They run in a process group of their own, so Ctrl-C in the terminal reaches only us. One that
/// leaves the group, as PostgreSQL's backends do, is found through its parent. A daemon, which
/// also leaves its parent, is out of reach.
#[derive(Debug)]
pub struct Process {
    child: Child,
    /// Leads the group. It is reaped last, so the group's id cannot be reused while we signal it.
    watchdog: Child,
}

impl Process {
    /// Starts `command`, with nothing on its standard input.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start /bin/sh")?;
        let group = Pid::from_child(&watchdog).as_raw_pid();
        match command.stdin(Stdio::null()).process_group(group).spawn() {
            Ok(child) => Ok(Self { child, watchdog }),
            Err(error) => {
                // Waiting closes the pipe first, which ends the watchdog.
                watchdog.wait()?;
                Err(error).context(format!("cannot start {}", command.get_program().display()))
            }
        }
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// How the child ended, if it has.
    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Stops every process with SIGSTOP. Their sockets stay open and say nothing.
    pub fn freeze(&self) -> Result<()> {
        // A process that is still running may start another, so this looks until it finds none.
        wait_until("every process to stop", STOP_TIMEOUT, || {
            let members = descendants::of_group(self.group())?;
            // A frozen process would not notice that its parent has died.
            self.tell_watchdog(&members)?;
            signal(&members, Signal::STOP);
            Ok(members.iter().all(|member| member.is_stopped))
        })
    }

    /// Whether there is a process, and every one is stopped.
    pub fn is_frozen(&self) -> bool {
        let members = descendants::of_group(self.group()).unwrap_or_default();
        !members.is_empty() && members.iter().all(|member| member.is_stopped)
    }

    /// Resumes after [`freeze`](Self::freeze).
    pub fn thaw(&self) -> Result<()> {
        signal(&descendants::of_group(self.group())?, Signal::CONT);
        self.tell_watchdog(&[])
    }

    /// Sends SIGTERM, gives the child `grace` to clean up, and kills whatever is left.
    pub fn terminate(mut self, grace: Duration) {
        // Whichever step fails, the drop that follows kills the group.
        let _ = self.thaw();
        // Before their parents end, by which they are found.
        let members = descendants::of_group(self.group()).unwrap_or_default();
        let _ = kill_process_group(self.group(), Signal::TERM);
        let _ = wait_until("an exit", grace, || Ok(self.exit_status()?.is_some()));
        signal(&members, Signal::KILL);
    }

    fn group(&self) -> Pid {
        Pid::from_child(&self.watchdog)
    }

    fn tell_watchdog(&self, frozen: &[Member]) -> Result<()> {
        let ids: Vec<_> = frozen.iter().map(|member| member.pid.as_raw_pid().to_string()).collect();
        let mut pipe = self.watchdog.stdin.as_ref().context("the watchdog has no pipe")?;
        Ok(writeln!(pipe, "{}", ids.join(" "))?)
    }
}

fn signal(members: &[Member], signal: Signal) {
    for member in members {
        // Fails for a process that has just ended, or that belongs to another user.
        let _ = kill_process(member.pid, signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Before their parents die, by which they are found.
        let members = descendants::of_group(self.group()).unwrap_or_default();
        // These fail only for processes that are already gone.
        let _ = kill_process_group(self.group(), Signal::KILL);
        signal(&members, Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.watchdog.wait();
    }
}
