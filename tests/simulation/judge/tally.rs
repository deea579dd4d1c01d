//! What a run did. One that kept its promises by never being put to the test fails.

use super::{Event, Mark, Via};
use crate::faults::Fault;
use std::{collections::BTreeMap, fmt};

pub const UNSYNCED_READS: &str = "invalidations due on a node that has not synced";
pub const VALUES_FROM_BEFORE_A_RESTART: &str = "answers: a value from before a restart";

/// Besides every fault and every kind of read and invalidation, a run must see each of these this often.
const EXPECTED: [(&str, u64); 20] = [
    ("invalidate_at", 10),
    ("write_through", 10),
    ("tokens observed", 50),
    ("loads", 1000),
    ("loads that had to be alone in the fleet", 200),
    ("loads beside an overdue one on their node", 1),
    ("invalidations known to have reached another node", 200),
    ("invalidations due on another node by time alone", 10),
    (UNSYNCED_READS, 1),
    ("reads that had to be hits in Redis", 100),
    ("answers: this node's value", 1000),
    ("answers: another node's value", 1000),
    (VALUES_FROM_BEFORE_A_RESTART, 1),
    ("answers: an absence", 100),
    ("answers: stale, on error", 1),
    ("answers: expired, on error", 1),
    ("answers: a failure", 100),
    ("answers: cancelled", 50),
    ("answers: turned away by the filter", 10),
    ("starts from a snapshot", 1),
];

#[derive(Default)]
pub struct Tally {
    operations: u64,
    counts: BTreeMap<&'static str, u64>,
    faults: BTreeMap<Fault, Exposure>,
}

#[derive(Default)]
struct Exposure {
    times: u64,
    operations: u64,
}

impl Tally {
    pub fn add(&mut self, label: &'static str, count: u64) {
        *self.counts.entry(label).or_default() += count;
    }

    pub fn count_operation(&mut self, label: &'static str, under: impl Iterator<Item = Fault>) {
        self.operations += 1;
        self.add(label, 1);
        under.for_each(|fault| self.faults.entry(fault).or_default().operations += 1);
    }

    pub fn note(&mut self, event: &Event) {
        match event {
            Event::FaultEnded { fault, .. } => self.faults.entry(*fault).or_default().times += 1,
            Event::LoadBegan { .. } => self.add("loads", 1),
            Event::Observed { .. } => self.add("tokens observed", 1),
            Event::Started { warm: true, .. } => self.add("starts from a snapshot", 1),
            Event::Stopping { stats, .. } => {
                self.add("stats: memory hits", stats.memory_hits);
                self.add("stats: Redis hits", stats.redis_hits);
                self.add("stats: stale hits", stats.stale_hits);
                self.add("stats: coalesced", stats.coalesced);
                self.add("stats: failed loads", stats.failed_loads);
                self.add("stats: evictions", stats.evictions);
                let redis = stats.redis.clone().unwrap_or_default();
                self.add("stats: repairs", redis.repairs);
                self.add("stats: gaps", redis.gaps);
                self.add("stats: resets", redis.resets);
                self.add("stats: unusable values", redis.unusable_values);
            }
            _ => {}
        }
    }

    pub fn operations(&self) -> u64 {
        self.operations
    }

    pub fn get_count(&self, label: &str) -> u64 {
        self.counts.get(label).copied().unwrap_or(0)
    }

    pub fn count_operations_under(&self, fault: Fault) -> u64 {
        self.faults.get(&fault).map_or(0, |exposure| exposure.operations)
    }

    /// Whether each of the nodes' faults and of `redis_faults` has ended at least once.
    pub fn has_seen_every_fault(&self, redis_faults: &[Fault]) -> bool {
        let mut faults = redis_faults.iter().chain(&Fault::OF_A_NODE).chain(&[Fault::OverBudget]);
        faults.all(|fault| self.faults.get(fault).is_some_and(|exposure| exposure.times > 0))
    }

    /// The labels whose counts are below their minimum.
    pub fn find_uncovered(&self) -> Vec<&'static str> {
        let expected = Via::LABELS.into_iter().chain(Mark::LABELS).map(|label| (label, 1)).chain(EXPECTED);
        expected.filter(|&(label, minimum)| self.get_count(label) < minimum).map(|(label, _)| label).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>9} operations", self.operations)?;
        for (label, count) in &self.counts {
            writeln!(f, "{count:>9} {label}")?;
        }
        for (fault, Exposure { times, operations }) in &self.faults {
            writeln!(f, "{operations:>9} operations under {fault:?}, in {times} spells")?;
        }
        Ok(())
    }
}
