//! No needless reloads. A kept key is never invalidated and never expires, and no node holds it in memory. So once
//! Redis has it, only a fault that loses data gives a calm node a reason to load it.

use super::{Answer, Breach, Event, health::Health, loads::had_the_lease, tally::Tally};
use crate::{
    source::{Kind, Plan},
    terms::{KEPT, Key, Time, ms},
};
use std::time::Duration;

/// A value that is older than this did not come from a load that the request waited for.
const SURELY_STORED: Duration = ms(500);

#[derive(Default)]
pub struct Reloads {
    /// When Redis was first seen to have each key, since it last lost anything.
    stored: foldhash::HashMap<Key, Time>,
    /// They wait for their nodes' next probes, which may yet show that Redis was slow.
    suspects: Vec<(Key, Plan, Time)>,
}

impl Reloads {
    pub fn judge(
        &mut self,
        event: &Event,
        now: Time,
        health: &Health,
        tally: &mut Tally,
    ) -> Result<(), Breach> {
        match *event {
            Event::FaultBegan { fault, .. } if fault.loses_the_log() => self.stored.clear(),
            Event::Read { ref read, answer: Answer::Row(row) } if KEPT.contains(&read.key) => {
                let is_from_redis = row.kind == Kind::Value && row.loader != read.node;
                if is_from_redis
                    && row.ended + SURELY_STORED < read.started
                    && health.is_repaired(read.started)
                {
                    let is_known = *self.stored.entry(read.key).or_insert(now) < read.started;
                    tally.add("reads that had to be hits in Redis", is_known.into());
                }
            }
            Event::LoadBegan { key, plan }
                if self.stored.get(&key).is_some_and(|&at| at < plan.requested) =>
            {
                self.suspects.push((key, plan, now));
            }
            Event::Probed { .. } => {
                self.suspects.retain(|(_, load, _)| had_the_lease(load, health));
                let proven =
                    self.suspects.iter().find(|&&(_, load, at)| health.is_probed_past(load.node, at));
                if let Some(&(key, Plan { node, .. }, at)) = proven {
                    let what =
                        format!("node {node} loaded it at {at:?}, though Redis had it and had lost nothing");
                    return Err(Breach { key, what });
                }
            }
            _ => {}
        }
        Ok(())
    }
}
