//! What can be asked for on the command line.

use crate::{
    Options,
    cases::{flight, http, interfaces, keyed, miss, protection, snapshot, traces, wide},
    endurance::{frozen, soak},
    remote::{fleet, hit, loopback},
};
use anyhow::{Result, bail};
use clap::ValueEnum;
use std::{env, process::Command};
use yardstick::measure::{block_on, race};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// Every suite from `keyed` to `memory`
    Targets,
    /// A `Keyed` hit through the preset
    Keyed,
    /// An HTTP hit, and a gRPC hit
    Http,
    /// A miss, a batch of misses, a stale hit, and a hit while Redis is down
    Miss,
    /// A closed breaker and a limit with room
    Protection,
    /// Single-flight, alone and with 500 waiters
    Flight,
    /// Hits over loopback, against Axum, nginx and Varnish
    Loopback,
    /// A hit in Redis
    Redis,
    /// How soon another node's waiter wakes and an invalidation arrives
    Fleet,
    /// Allocations per hit and bytes per entry
    Memory,
    /// Backend calls on each --trace, against LRU
    Traces,
    /// Other keys, headers, bodies and calls
    Wide,
    /// Borrowed keys, routes and reqwest, each beside the plain interface
    Interfaces,
    /// Writing and restoring up to a million entries
    Snapshot,
    /// Fleets of 2 to 128 nodes, and what they cost Redis
    Nodes,
    /// 2,000 requests a second while Redis is frozen for 30 s
    Frozen,
    /// Churn and Redis faults for --duration, and what is left afterwards
    Soak,
}

impl Suite {
    /// Gives each suite a process of its own, so that none inherits another's heap, tasks or recorder. Says whether
    /// every target was met.
    pub fn run_apart(suites: &[Self]) -> Result<bool> {
        suites.iter().flat_map(Self::parts).try_fold(true, |all_met, suite| {
            let name = suite.to_possible_value().expect("no suite is hidden");
            let mut child = Command::new(env::current_exe()?);
            child.args(["--here", name.get_name()]).args(env::args_os().skip(1));
            Ok(verdict(&mut child)? && all_met)
        })
    }

    fn parts(&self) -> &[Self] {
        use Suite::*;
        match self {
            Targets => &[Keyed, Http, Miss, Protection, Flight, Loopback, Redis, Fleet, Memory],
            one => std::slice::from_ref(one),
        }
    }

    pub fn run(self, options: &Options) -> Result<bool> {
        use Suite::*;
        let timing = &options.timing;
        match self {
            Targets => bail!("`targets` is several suites"),
            Keyed => Ok(race(keyed::cases(&timing.only), timing)),
            Http => Ok(race(http::cases(&timing.only), timing)),
            Miss => Ok(race(miss::cases()?, timing)),
            Traces => traces::run(&options.trace),
            Protection => Ok(race(protection::cases(), timing)),
            Flight => Ok(race(flight::cases(), timing) & flight::waiters()),
            Loopback => loopback::run(),
            Redis => hit::run(),
            Fleet => fleet::latencies(&[2]),
            // Counting allocations in this program would slow the contenders that allocate.
            Memory => verdict(&mut Command::new(env::current_exe()?.with_file_name("footprint"))),
            Wide => Ok(race(wide::cases(&timing.only), timing)),
            Interfaces => Ok(race(interfaces::cases(), timing)),
            Snapshot => block_on(snapshot::run()),
            Nodes => Ok(fleet::latencies(&[2, 4, 8, 16])? & fleet::costs(&[2, 4, 8, 16, 128])?),
            Frozen => frozen::run(),
            Soak => soak::run(options.duration),
        }
    }
}

/// Runs a program that exits with 1 if a target is missed.
fn verdict(program: &mut Command) -> Result<bool> {
    let status = program.status()?;
    match status.code() {
        Some(code @ (0 | 1)) => Ok(code == 0),
        _ => bail!("a suite broke off ({status})"),
    }
}
