//! The journal's contents, in memory.
//!
//! Records are numbered in order of arrival. The oldest are *sealed* into batches, and never change again. The rest are
//! *open*: a later write to the same key takes the record's place and number.

use super::{
    BatchId,
    plan::Plan,
    record::{Data, JournalRecord},
    records::Records,
};
use std::collections::VecDeque;

/// Every record numbered below `end` is in the batch `id`, unless it is in an earlier one.
#[derive(Clone, Copy)]
pub struct Seal {
    pub id: BatchId,
    pub end: u64,
}

#[derive(Default)]
pub struct Backlog {
    records: Records,
    /// Oldest first. There are several only after a restart or a failure of the disk.
    seals: VecDeque<Seal>,
    end: u64,
}

impl Backlog {
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn seals(&self) -> &VecDeque<Seal> {
        &self.seals
    }

    pub fn oldest(&self) -> Option<&JournalRecord> {
        self.records.get(self.start())
    }

    /// The sink has every record numbered below this.
    pub fn start(&self) -> u64 {
        self.records.range(..).next().map_or(self.end, |(number, _)| number)
    }

    /// Records are open from this number on.
    pub fn open_start(&self) -> u64 {
        self.seals.back().map_or_else(|| self.start(), |seal| seal.end)
    }

    /// The number of the next new record.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn put(&mut self, number: u64, record: JournalRecord) {
        self.end = self.end.max(number + 1);
        self.records.put(number, record);
    }

    pub fn seal(&mut self, seal: Seal) {
        self.seals.push_back(seal);
    }

    /// Seals every open record.
    pub fn follow<K: Data + Eq>(&mut self, plan: Plan) {
        for sequence in 1.. {
            let Some(end) = plan.limits.end_of_batch::<K>(&self.records, self.open_start()) else { return };
            self.seal(Seal { id: plan.id(sequence), end });
        }
    }

    /// The oldest batch.
    pub fn batch(&self) -> Option<(BatchId, Vec<JournalRecord>)> {
        let Seal { id, end } = *self.seals.front()?;
        Some((id, self.records.range(..end).map(|(_, record)| record.clone()).collect()))
    }

    /// Forgets the oldest batch, and returns the room that it took.
    pub fn remove_batch(&mut self) -> usize {
        self.seals.pop_front().map_or(0, |seal| self.records.remove_below(seal.end))
    }
}
