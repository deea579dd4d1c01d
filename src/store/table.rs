//! The names that have been invalidated on this node, each marked with the generation in which that happened.
//! An invalidation deletes nothing and cancels nothing.

use super::entry::Stamp;
use crate::policy::{Change, Name, Strength};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    sync::{
        OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

/// Past this the oldest names are forgotten, and a value that has not been checked since their time is invalid.
pub const MAX_NAMES: u64 = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validity {
    Valid,
    Expired,
    Invalid,
}

/// The generation in which a name was last invalidated, and in which it was last expired.
#[derive(Default)]
struct Marks([AtomicU64; 2]);

impl Marks {
    fn get(&self, strength: Strength) -> u64 {
        self.0[strength as usize].load(Relaxed)
    }

    fn set(&self, strength: Strength, generation: u64) {
        self.0[strength as usize].store(generation, Relaxed);
    }

    fn latest(&self) -> u64 {
        self.get(Strength::Invalidate).max(self.get(Strength::Expire))
    }

    fn validity_since(&self, generation: u64) -> Validity {
        if self.get(Strength::Invalidate) > generation {
            Validity::Invalid
        } else if self.get(Strength::Expire) > generation {
            Validity::Expired
        } else {
            Validity::Valid
        }
    }
}

/// Reading it takes no lock.
#[derive(Default)]
pub struct InvalidationTable {
    generation: AtomicU64,
    /// The latest generation of any name that has been forgotten.
    forgotten: AtomicU64,
    all: Marks,
    any_tag: Marks,
    names: OnceLock<papaya::HashMap<Name, Marks, foldhash::fast::RandomState>>,
    /// Each of `names` once, with the generation in which it joined this queue. Writers hold the lock, so that
    /// whoever reads a generation also sees every mark up to it.
    oldest_first: Mutex<VecDeque<(Name, u64)>>,
}

impl InvalidationTable {
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub fn invalidate(&self, changes: impl IntoIterator<Item = Change>) {
        let mut oldest_first = self.oldest_first.lock();
        for Change { name, is_key, strength } in changes {
            let generation = self.generation.load(Relaxed) + 1;
            if name == Name::ALL {
                self.all.set(strength, generation);
            } else {
                self.mark(name, strength, generation, &mut oldest_first);
            }
            if !is_key {
                self.any_tag.set(strength, generation);
            }
            self.generation.store(generation, Release);
        }
    }

    fn mark(&self, name: Name, strength: Strength, generation: u64, queue: &mut VecDeque<(Name, u64)>) {
        let names = self.names.get_or_init(Default::default).pin();
        if let Some(marks) = names.get(&name) {
            return marks.set(strength, generation);
        }
        // A name keeps its place only for a recent mark. Many have a second one from soon after their first.
        let recent = queue.get(MAX_NAMES as usize / 2).map_or(0, |&(_, queued_in)| queued_in);
        while queue.len() as u64 >= MAX_NAMES
            && let Some((oldest, queued_in)) = queue.pop_front()
        {
            let latest = names.get(&oldest).map_or(queued_in, Marks::latest);
            if latest > queued_in.max(recent) {
                queue.push_back((oldest, generation - 1));
            } else {
                self.forgotten.fetch_max(latest, Release);
                names.remove(&oldest);
            }
        }
        names.get_or_insert_with(name, Marks::default).set(strength, generation);
        queue.push_back((name, generation));
    }

    /// About how many names have joined the table since `generation`.
    pub fn names_since(&self, generation: u64) -> u64 {
        let oldest_first = self.oldest_first.lock();
        (oldest_first.len() - oldest_first.partition_point(|&(_, queued_in)| queued_in <= generation)) as u64
    }

    /// Checks the stamp of a key whose hash on this node is `hash`. The stamp keeps the result, so that the next
    /// check needs only the marks that are made after this one.
    #[inline]
    pub fn validity(&self, stamp: &Stamp, hash: u64) -> Validity {
        let (generation, last_check) = (self.generation(), stamp.last_check.load(Relaxed));
        if last_check == generation * 2 { Validity::Valid } else { self.check(stamp, hash, generation) }
    }

    #[inline(never)]
    fn check(&self, stamp: &Stamp, hash: u64, generation: u64) -> Validity {
        let last_check = stamp.last_check.load(Relaxed);
        let names = [stamp.name, Self::alias(hash)].into_iter().chain(stamp.tags.as_slice().iter().copied());
        let before = if last_check % 2 == 1 { Validity::Expired } else { Validity::Valid };
        let validity = self.validity_since(last_check / 2, names).max(before);
        if validity != Validity::Invalid && last_check / 2 < generation {
            stamp.last_check.fetch_max(generation * 2 + u64::from(validity == Validity::Expired), Relaxed);
        }
        validity
    }

    /// The validity of a value that has `names` and ALL, and was valid in `generation`.
    pub fn validity_since(&self, generation: u64, names: impl IntoIterator<Item = Name>) -> Validity {
        let all = self.all.validity_since(generation);
        all.max(self.validity_by(generation, names))
    }

    /// As [`validity_since`](Self::validity_since), by `names` alone.
    pub fn validity_by(&self, generation: u64, names: impl IntoIterator<Item = Name>) -> Validity {
        if self.generation() <= generation {
            return Validity::Valid;
        }
        let marked = self.names.get().map(|marked| marked.pin());
        let marks = names.into_iter().filter_map(|name| match name {
            Name::ALL => Some(&self.all),
            Name::ANY_TAG => Some(&self.any_tag),
            _ => marked.as_ref()?.get(&name),
        });
        let validity = marks.map(|marks| marks.validity_since(generation)).max().unwrap_or(Validity::Valid);
        // This comes last, since a name may have been forgotten during the lookups.
        if self.forgotten.load(Acquire) > generation { Validity::Invalid } else { validity }
    }

    /// A key's second name, which only this node knows. Equal keys have the same one, even if they serialize
    /// differently and so have different names in Redis.
    #[inline]
    pub fn alias(hash: u64) -> Name {
        Name(hash | 1 << 63)
    }

    /// The strength with which `alias` has been invalidated since `name` last was.
    pub fn missed_by(&self, name: Name, alias: Name) -> Option<Strength> {
        let names = self.names.get()?.pin();
        let (alias, name) = (names.get(&alias)?, names.get(&name));
        if alias.get(Strength::Invalidate) > name.map_or(0, |name| name.get(Strength::Invalidate)) {
            Some(Strength::Invalidate)
        } else {
            (alias.get(Strength::Expire) > name.map_or(0, Marks::latest)).then_some(Strength::Expire)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Validity::*, *};
    use crate::{clock::Moment, policy::Digest};

    fn invalidate(table: &InvalidationTable, keys: impl IntoIterator<Item = u64>, strength: Strength) {
        table.invalidate(keys.into_iter().map(|key| Change::of_key(Digest(key.into()), strength)));
    }

    #[test]
    fn a_value_that_is_checked_now_and_then_outlives_any_number_of_other_names() {
        let table = InvalidationTable::default();
        let [valid, expired, unchecked, invalid] =
            [2, 3, 4, 5].map(|key| Stamp::new(Name(key), 0, Moment::now()));
        invalidate(&table, [3], Strength::Expire);
        invalidate(&table, [5], Strength::Invalidate);
        for half in 1..=3 {
            invalidate(&table, half * MAX_NAMES..half * MAX_NAMES + MAX_NAMES / 2, Strength::Invalidate);
            let checked = [&valid, &expired, &invalid].map(|stamp| table.validity(stamp, 0));
            assert_eq!(checked, [Valid, Expired, Invalid]);
        }
        assert_eq!(table.validity(&unchecked, 0), Invalid);
        assert_eq!(table.names.get().unwrap().len() as u64, MAX_NAMES);
    }

    #[test]
    fn the_oldest_names_are_forgotten_first_also_if_most_are_marked_twice() {
        let table = InvalidationTable::default();
        let mostly_twice = |keys: std::ops::Range<u64>| {
            keys.flat_map(|key| std::iter::repeat_n(key, if key % 100 == 0 { 1 } else { 2 }))
        };
        invalidate(&table, mostly_twice(100..MAX_NAMES), Strength::Invalidate);
        let stamp = Stamp::new(Name(2), table.generation(), Moment::now());
        invalidate(&table, mostly_twice(MAX_NAMES..MAX_NAMES * 3 / 2), Strength::Invalidate);
        assert_eq!(table.validity(&stamp, 0), Valid);
    }

    #[test]
    fn one_name_takes_one_place_however_often_it_is_invalidated() {
        let (table, other) = (InvalidationTable::default(), Stamp::new(Name(2), 0, Moment::now()));
        invalidate(&table, (0..=MAX_NAMES).map(|_| 3), Strength::Invalidate);
        assert_eq!(table.validity(&other, 0), Valid);
    }
}
