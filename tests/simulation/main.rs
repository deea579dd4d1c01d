//! Several nodes on a real Redis under random requests and faults, with every answer judged against the promises.
//!
//! A seed fixes the layout of Redis, the requests and the faults. Their interleaving is the machine's, so a breach may need several
//! runs to recur; it is printed with the history that led to it. `scripts/simulate` makes a long run.

mod coverage;
mod deployment;
mod faults;
mod hammer;
mod judge;
mod node;
mod pages;
mod requests;
mod source;
mod terms;
mod world;

use std::env;

#[test]
fn a_fleet_keeps_its_promises_on_one_server() {
    world::simulate(1, 20_000, 600);
}

#[test]
fn a_fleet_keeps_its_promises_under_sentinel() {
    world::simulate(2, 20_000, 600);
}

#[test]
fn a_fleet_keeps_its_promises_on_a_cluster() {
    world::simulate(3, 20_000, 600);
}

#[test]
#[ignore = "takes minutes: run scripts/simulate"]
fn long_run() {
    let setting = |name, default| {
        env::var(name)
            .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
    };
    let seed = setting("SIMULATION_SEED", rand::random::<u32>().into());
    world::simulate(seed, setting("SIMULATION_OPERATIONS", 1_000_000), 2000);
}
