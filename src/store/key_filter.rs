//! A Bloom filter of the keys that exist, so that the others reach neither Redis nor the backend.

use super::{
    table::{InvalidationTable, MAX_NAMES, Validity},
    trust::Trust,
};
use crate::{clock::Moment, policy::Name};
use fastbloom::BloomFilter;
use std::time::Duration;

/// A filter is rebuilt at least this often, to learn of keys that were created without an invalidation.
const MAX_AGE: Duration = Duration::from_secs(600);

/// It is stamped like an entry, with the moment at which its scan began.
pub struct KeyFilter {
    keys: BloomFilter,
    generation: u64,
    began: Moment,
}

impl KeyFilter {
    pub fn new(names: &[Name], false_positives: f64, generation: u64, began: Moment) -> Self {
        let mut keys =
            BloomFilter::with_false_pos(false_positives).seed(&0).expected_items(names.len().max(1));
        for name in names {
            keys.insert_hash(name.0);
        }
        Self { keys, generation, began }
    }

    /// True only if the scan did not find the key by its `local_name`, and nobody can have created it since.
    pub fn rules_out(
        &self,
        local_name: Name,
        name: impl FnOnce() -> Name,
        table: &InvalidationTable,
        trust: &Trust,
    ) -> bool {
        let now = Moment::now();
        !self.keys.contains_hash(local_name.0)
            && now.since(self.began) < MAX_AGE * 2
            && trust.is_informed(self.began, now)
            && table.validity_since(self.generation, [local_name, name()]) == Validity::Valid
    }

    /// A filter is of no use once the table has forgotten a name that was invalidated after its scan.
    pub fn is_outdated(&self, table: &InvalidationTable, trust: &Trust) -> bool {
        self.began.elapsed() > MAX_AGE
            || !trust.is_whole_since(self.began)
            || table.names_since(self.generation) > MAX_NAMES / 2
            || table.validity_since(self.generation, []) != Validity::Valid
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Change, Digest, Strength};

    #[test]
    fn an_unknown_key_passes_once_it_is_invalidated_or_the_node_is_cut_off() {
        let (table, trust) = (InvalidationTable::default(), Trust::new(Duration::ZERO));
        let digests @ [known, created, _] = [b"a", b"b", b"c"].map(|key| Digest::of(key));
        let filter = KeyFilter::new(&[Name::of_key(known)], 0.0001, table.generation(), Moment::now());
        let ruled_out =
            || digests.map(Name::of_key).map(|name| filter.rules_out(name, || name, &table, &trust));
        assert_eq!(ruled_out(), [false, true, true]);

        table.invalidate([Change::of_key(created, Strength::Invalidate)]);
        assert_eq!(ruled_out(), [false, false, true]);
        trust.cut_off(0, Moment::now());
        assert_eq!((ruled_out(), filter.is_outdated(&table, &trust)), ([false; 3], true));
    }
}
