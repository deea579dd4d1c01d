//! Faults in Redis and faults in one node. The kinds come independently, so they also come together.

use crate::{
    deployment::Deployment,
    judge::Event,
    node::Order,
    terms::{GRACE, HASTY, LONGEST_REVALIDATE, NODES, Node, between},
    world::World,
};
use rand::{RngExt, rngs::StdRng, seq::SliceRandom};
use std::{ops::Range, sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration};
use testkit::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Killed,
    Frozen,
    ReadOnly,
    Full,
    Flushed,
    Evicting,
    Backup,
    SavedRestart,
    SlotMoved,
    /// Redis restarts from an old snapshot.
    Restored,
    /// The same, with the nodes' connections kept open.
    RolledBack,
    /// To a replica that lags.
    FailedOver,
    SilentLoss,
    Slow,
    /// The hasty node's answers come just too late for it.
    OverBudget,
    Refused,
    Restart,
    Crash,
    /// None of the node's tasks runs, for longer than it may trust its memory.
    Paused,
}

use Fault::*;

impl Fault {
    pub const OF_A_NODE: [Self; 6] = [SilentLoss, Slow, Refused, Restart, Crash, Paused];

    /// Whether entries, and invalidations that Redis has acknowledged, may vanish from it.
    pub fn loses_the_log(self) -> bool {
        self.brings_old_entries_back() || matches!(self, Killed | Flushed | Evicting)
    }

    /// Until a node that knows better reconnects, a new node may be given them.
    pub fn brings_old_entries_back(self) -> bool {
        matches!(self, Restored | RolledBack | FailedOver)
    }
}

/// Deals each of `faults` once in a random order, and again, until the run enters its fault-free phase.
fn deal(world: &World, faults: &mut [Fault], mut rng: StdRng, mut inflict: impl FnMut(Fault, &mut StdRng)) {
    loop {
        faults.shuffle(&mut rng);
        for &fault in &*faults {
            sleep(between(&mut rng, 200..1800));
            if world.is_fault_free.load(Relaxed) {
                return;
            }
            inflict(fault, &mut rng);
        }
    }
}

/// The judge hears of a fault before it begins, and of its end after it has ended and an operation has met it.
pub fn during<T>(world: &World, fault: Fault, node: Option<Node>, inflict: impl FnOnce() -> T) -> T {
    world.judge.record(Event::FaultBegan { fault, node });
    let count_before = world.judge.tally(|tally| tally.count_operations_under(fault));
    let result = inflict();
    world.wait_until(|tally| tally.count_operations_under(fault) > count_before);
    world.judge.record(Event::FaultEnded { fault, node });
    result
}

/// Either too short for a heartbeat to notice, or long enough for that and for a lease to run out.
pub fn blip_or_outage(rng: &mut StdRng) -> Duration {
    let millis = if rng.random() { 100..700 } else { 1100..1600 };
    between(rng, millis)
}

pub fn trouble_nodes(world: &World, rng: StdRng) {
    deal(world, &mut { Fault::OF_A_NODE }, rng, |fault, rng| {
        let (node, lasts) = (rng.random_range(0..NODES), blip_or_outage(rng));
        if fault == Paused {
            let lasts = GRACE + LONGEST_REVALIDATE + lasts / 2;
            return during(world, fault, Some(node), || {
                world.order(node, Order::Pause { lasts });
                sleep(lasts + between(rng, 50..100));
            });
        }
        let delay: Range<u64> = if rng.random() { 5..100 } else { 100..700 };
        let link = match fault {
            Slow => Link::Delay(between(rng, delay)),
            SilentLoss => Link::BlackHole,
            Refused => Link::Refuse,
            // Half of these leave with invalidations unsent, and return before Redis can be reached.
            _ if rng.random() => Link::Refuse,
            _ => Link::Pass,
        };
        during(world, fault, Some(node), || {
            world.set_link(node, link);
            sleep(lasts / 2);
            if matches!(fault, Restart | Crash) {
                let away = between(rng, 0..300);
                world.order(
                    node,
                    if fault == Crash { Order::Crash { away } } else { Order::Restart { away } },
                );
            }
            sleep(lasts / 2);
            world.set_link(node, Link::Pass);
        });
    });
}

/// A node that gives up on a question releases the lease that it may have been granted, and that another may hold.
pub fn trouble_the_hasty_node(world: &World, rng: StdRng) {
    deal(world, &mut [OverBudget], rng, |fault, rng| {
        during(world, fault, Some(HASTY), || {
            world.set_link(HASTY, Link::Delay(between(rng, 50..70)));
            sleep(between(rng, 500..1500));
            world.set_link(HASTY, Link::Pass);
        });
    });
}

pub fn trouble_redis(world: &World, redis: &mut Deployment, rng: StdRng) {
    deal(world, &mut redis.faults(), rng, |fault, rng| redis.inflict(fault, world, rng));
}
