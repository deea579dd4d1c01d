//! Finds the processes that a child has started, also those that left its process group.

use anyhow::Result;
use nix::unistd;
use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

pub(crate) struct Member {
    pub pid: Pid,
    pub is_stopped: bool,
}

/// The living members of `group` but its leader, and all their descendants.
pub(crate) fn of_group(group: Pid) -> Result<Vec<Member>> {
    let mut system = System::new()?;
    let only_parents = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, only_parents);
    let pid_of = |process: &sysinfo::Process| Pid::from_raw(process.pid().as_u32().try_into().ok()?);
    let group_of = |pid: Pid| unistd::getpgid(Some(unistd::Pid::from_raw(pid.as_raw_pid()))).ok();
    let is_in_group =
        |process| pid_of(process).and_then(group_of).is_some_and(|its| its.as_raw() == group.as_raw_pid());
    let descends = |process| {
        let lineage =
            std::iter::successors(Some(process), |child: &&sysinfo::Process| system.process(child.parent()?));
        // Bounded, as processes that were read at different moments could form a circle.
        lineage.take(system.processes().len()).any(is_in_group)
    };
    let living = (system.processes().values())
        .filter(|process| !matches!(process.status(), ProcessStatus::Zombie | ProcessStatus::Dead));
    let members = living.filter(|process| descends(*process)).filter_map(|process| {
        let is_stopped = matches!(process.status(), ProcessStatus::Stop | ProcessStatus::Tracing);
        Some(Member { pid: pid_of(process)?, is_stopped })
    });
    Ok(members.filter(|member| member.pid != group).collect())
}
