//! The last phase of a run produces the situations that random faults leave to chance.
//!
//! Some checks apply only while no fault is active and Redis has lost nothing, and others need one exact fault. Each
//! wait here is bounded by a number of operations and not by time, so the result does not depend on the machine's speed.

use crate::{
    faults::{Fault, during},
    judge::{Tally, UNSYNCED_READS, VALUES_FROM_BEFORE_A_RESTART},
    node::Order,
    terms::READER,
    world::World,
};
use std::time::Duration;
use testkit::Link;

/// A situation that has not occurred after this many operations never will, and the run fails.
const MAX_OPERATIONS: u64 = 100_000;

/// Enough for a node to load some values, or to serve some of them again.
const OPERATIONS_PER_RESTART: u64 = 1000;

pub fn complete_coverage(world: &World) {
    let is_seen = |label| move |tally: &Tally| tally.get_count(label) > 0;

    if !world.judge.tally(is_seen(UNSYNCED_READS)) {
        during(world, Fault::Refused, Some(READER), || {
            world.set_link(READER, Link::Refuse);
            run_until(world, MAX_OPERATIONS, is_seen(UNSYNCED_READS));
            world.set_link(READER, Link::Pass);
        });
    }

    for _ in 0..MAX_OPERATIONS / OPERATIONS_PER_RESTART {
        if run_until(world, OPERATIONS_PER_RESTART, is_seen(VALUES_FROM_BEFORE_A_RESTART)) {
            break;
        }
        during(world, Fault::Restart, Some(READER), || {
            world.order(READER, Order::Restart { away: Duration::ZERO })
        });
    }

    run_until(world, MAX_OPERATIONS, |tally| tally.find_uncovered().is_empty());
}

/// Returns whether `is_done` holds within `operation_count` further operations.
fn run_until(world: &World, operation_count: u64, is_done: impl Fn(&Tally) -> bool) -> bool {
    let last_operation = world.judge.tally(Tally::operations) + operation_count;
    world.wait_until(|tally| is_done(tally) || tally.operations() >= last_operation);
    world.judge.tally(is_done)
}
