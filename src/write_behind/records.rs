//! Records by number, with an index that finds them by key without a copy of it.

use super::record::{Data, JournalRecord, hash_of};
use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    ops::RangeBounds,
};

#[derive(Default)]
pub struct Records {
    by_number: BTreeMap<u64, JournalRecord>,
    /// The hash of each record's key, and its number.
    by_key: BTreeSet<(u64, u64)>,
    cost: usize,
}

impl Records {
    pub fn len(&self) -> usize {
        self.by_number.len()
    }

    pub fn cost(&self) -> usize {
        self.cost
    }

    pub fn get(&self, number: u64) -> Option<&JournalRecord> {
        self.by_number.get(&number)
    }

    pub fn range(&self, numbers: impl RangeBounds<u64>) -> impl Iterator<Item = (u64, &JournalRecord)> {
        self.by_number.range(numbers).map(|(&number, record)| (number, record))
    }

    /// The records of `key` from the number `start` on, oldest first.
    pub fn of_key<K: Data + Hash + Eq>(
        &self,
        key: &K,
        start: u64,
    ) -> impl DoubleEndedIterator<Item = (u64, &JournalRecord)> {
        let hash = hash_of(key);
        self.by_key
            .range((hash, start)..=(hash, u64::MAX))
            .map(|&(_, number)| (number, &self.by_number[&number]))
            .filter(move |(_, record)| record.key::<K>().is_ok_and(|found| found == *key))
    }

    /// Whether the record `number` has the key of an earlier one, from `start` on.
    pub fn repeats_key<K: Data + Eq>(&self, start: u64, number: u64) -> bool {
        let key_of = |number| self.by_number[&number].key::<K>().ok();
        let hash = self.by_number[&number].key_hash;
        self.by_key
            .range((hash, start)..(hash, number))
            .any(|&(_, earlier)| key_of(earlier) == key_of(number))
    }

    /// If it replaces a record, the two must have the same key.
    pub fn put(&mut self, number: u64, record: JournalRecord) {
        self.by_key.insert((record.key_hash, number));
        self.cost += record.cost();
        self.cost -= self.by_number.insert(number, record).map_or(0, |replaced| replaced.cost());
    }

    /// Returns the room that they took.
    pub fn remove_below(&mut self, end: u64) -> usize {
        let mut freed = 0;
        for (number, record) in self.by_number.extract_if(..end, |_, _| true) {
            self.by_key.remove(&(record.key_hash, number));
            freed += record.cost();
        }
        self.cost -= freed;
        freed
    }
}
