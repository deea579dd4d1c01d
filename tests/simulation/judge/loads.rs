//! One load at a time for a key: on a node always, and in the fleet while Redis answers in time.
//! The exception is a load that has outlasted the hedge delay, and the attempts that were added for it.

use super::{Breach, Event, health::Health, tally::Tally};
use crate::{
    source::Plan,
    terms::{HASTY, Key, MIN_HEDGE_DELAY, Time},
};

#[derive(Default)]
pub struct Loads {
    running: foldhash::HashMap<Key, Vec<Plan>>,
    /// When each key's last overdue load ended. A request from before then may have added an attempt.
    overdue_until: foldhash::HashMap<Key, Time>,
    /// They wait for both nodes' next probes, which may yet show that Redis was slow.
    overlaps: Vec<Overlap>,
}

struct Overlap {
    key: Key,
    loads: [Plan; 2],
    at: Time,
}

/// Whether a load must have had the lease. Other nodes' troubles are no excuse.
pub fn had_the_lease(load: &Plan, health: &Health) -> bool {
    load.node != HASTY && health.is_calm(load.node, load.requested)
}

/// The hedge delay counts from some time after the load's request began.
fn may_be_overdue(load: &Plan, now: Time) -> bool {
    now.since(load.requested) >= MIN_HEDGE_DELAY
}

impl Loads {
    pub fn judge(
        &mut self,
        event: &Event,
        now: Time,
        health: &Health,
        tally: &mut Tally,
    ) -> Result<(), Breach> {
        match *event {
            Event::LoadBegan { key, plan } => {
                let running = self.running.entry(key).or_default();
                let overdue_until = self.overdue_until.get(&key).copied().unwrap_or_default();
                // An added attempt runs under its flight's lease, which another node's fill may have ended.
                let is_on_overdue_node = |load: &Plan| {
                    running.iter().any(|other| other.node == load.node && may_be_overdue(other, now))
                };
                let is_exclusive = |load: &Plan| {
                    !may_be_overdue(load, now) && !is_on_overdue_node(load) && load.requested > overdue_until
                };
                let conflicts: Vec<_> = running
                    .iter()
                    .copied()
                    .filter(|other| is_exclusive(other) && is_exclusive(&plan))
                    .collect();
                let twice = conflicts.iter().any(|other| other.node == plan.node);
                self.overlaps.extend(conflicts.iter().map(|&other| Overlap {
                    key,
                    loads: [other, plan],
                    at: now,
                }));
                let own_count = running.iter().filter(|other| other.node == plan.node).count();
                tally.add("loads beside another node's", (running.len() > own_count).into());
                tally.add("loads beside an overdue one on their node", (own_count > 0).into());
                tally.add("loads that had to be alone in the fleet", had_the_lease(&plan, health).into());
                running.push(plan);
                if twice {
                    return Err(Breach { key, what: format!("node {} ran two loads at once", plan.node) });
                }
            }
            Event::LoadEnded { key, plan, .. } => {
                let running = self.running.entry(key).or_default();
                let is_ended = |load: &Plan| (load.node, load.requested) == (plan.node, plan.requested);
                running.iter().position(is_ended).map(|index| running.swap_remove(index));
                if may_be_overdue(&plan, now) {
                    self.overdue_until.insert(key, now);
                }
            }
            Event::Probed { .. } => {
                self.overlaps.retain(|overlap| overlap.loads.iter().all(|load| had_the_lease(load, health)));
                let is_proven = |overlap: &&Overlap| {
                    overlap.loads.iter().all(|load| health.is_probed_past(load.node, overlap.at))
                };
                if let Some(&Overlap { key, loads: [first, second], at }) =
                    self.overlaps.iter().find(is_proven)
                {
                    let nodes = [first.node, second.node];
                    let what = format!(
                        "nodes {nodes:?} were both loading at {at:?}, though Redis answered both in time"
                    );
                    return Err(Breach { key, what });
                }
            }
            _ => {}
        }
        Ok(())
    }
}
