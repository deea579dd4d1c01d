//! The memory tier. Reads go to a lock-free index. Writes take one lock, which keeps the index and the
//! [eviction policy](super::eviction) in step.

use super::{entry::Entry, eviction::S3Fifo, hash_slots::HashSlots};
use crate::policy::MissReason;
use papaya::Guard;
use parking_lot::Mutex;
use std::{
    borrow::Borrow,
    hash::{BuildHasherDefault, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The index frees what it removes in batches. An entry heavier than this does not wait for its batch to fill.
const HEAVY: u32 = 32 * 1024;

pub type MemoryGuard<'a> = papaya::LocalGuard<'a>;

/// The hasher for keys that are hashes already.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only u64 keys are prehashed")
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// The most weight that values may have, and apart from them absences.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub values: u64,
    pub absences: u64,
}

pub struct Memory<K, V> {
    /// Keyed by the key's seeded hash, so that the key is held once, in its entry.
    index: papaya::HashMap<u64, Arc<Entry<K, V>>, BuildHasherDefault<Prehashed>>,
    /// The entries whose hash another key had first, as when a key's `Hash` covers only part of it.
    collisions: papaya::HashMap<K, Arc<Entry<K, V>>, foldhash::fast::RandomState>,
    /// While this is false, a miss skips `collisions`.
    has_had_collisions: AtomicBool,
    /// Boxed, so that writers do not touch the cache lines that hits read.
    policies: Box<Mutex<Policies<K, V>>>,
    /// Why the entries that left lately did so.
    departures: HashSlots,
}

struct Policies<K, V> {
    values: S3Fifo<K, V>,
    /// These have room of their own, so that they never evict a value.
    absences: S3Fifo<K, V>,
    evictions: u64,
}

impl<K, V> Policies<K, V> {
    fn of(&mut self, entry: &Entry<K, V>) -> &mut S3Fifo<K, V> {
        if entry.has_a_value() { &mut self.values } else { &mut self.absences }
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, V: Send + Sync + 'static> Memory<K, V> {
    pub fn new(capacity: Capacity) -> Self {
        // With one collector, one guard serves both maps.
        let collector = Arc::new(seize::Collector::new());
        let policies = Policies {
            values: S3Fifo::new(capacity.values),
            absences: S3Fifo::new(capacity.absences),
            evictions: 0,
        };
        Self {
            index: papaya::HashMap::builder()
                .shared_collector(collector.clone())
                .hasher(Default::default())
                .build(),
            collisions: papaya::HashMap::builder()
                .shared_collector(collector)
                .hasher(Default::default())
                .build(),
            has_had_collisions: AtomicBool::new(false),
            policies: Box::new(Mutex::new(policies)),
            departures: HashSlots::new(capacity.values),
        }
    }

    /// Keeps whatever is read with it from being freed.
    #[inline]
    pub fn guard(&self) -> MemoryGuard<'_> {
        self.index.guard()
    }

    #[inline(always)]
    pub fn get<'g, Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        hash: u64,
        guard: &'g MemoryGuard<'_>,
    ) -> Option<&'g Arc<Entry<K, V>>>
    where
        K: Borrow<Q>,
    {
        match self.index.get(&hash, guard) {
            Some(entry) if entry.key.borrow() == key => Some(entry),
            _ => self.get_collided(key, guard),
        }
    }

    #[inline]
    fn get_collided<'g, Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        guard: &'g MemoryGuard<'_>,
    ) -> Option<&'g Arc<Entry<K, V>>>
    where
        K: Borrow<Q>,
    {
        if !self.has_had_collisions.load(Relaxed) {
            return None;
        }
        std::hint::cold_path();
        self.collisions.get(key, guard)
    }

    pub fn contains(&self, entry: &Entry<K, V>) -> bool {
        self.get(&entry.key, entry.hash, &self.guard()).is_some_and(|current| std::ptr::eq(&**current, entry))
    }

    /// Stores `entry`, unless the key's present entry is of a later generation or is not `replaceable`.
    pub fn insert(&self, entry: Arc<Entry<K, V>>, replaceable: impl FnOnce(&Entry<K, V>) -> bool) {
        let guard = self.guard();
        let mut policies = self.policies.lock();
        let mut old = self.get(&entry.key, entry.hash, &guard);
        if old.is_some_and(|old| old.stamp.generation() > entry.stamp.generation() || !replaceable(old)) {
            return;
        }
        let fits = policies.of(&entry).fits(&entry);
        if let Some(old) = old.take_if(|old| !fits || old.has_a_value() != entry.has_a_value()) {
            policies.of(old).remove(old);
            self.unindex(old, &guard);
        }
        if !fits {
            policies.evictions += 1;
            self.note_departure(&entry, MissReason::Evicted);
            return;
        }

        self.index(entry.clone(), old, &guard);
        let mut evictions = 0;
        let evict = |evicted: Arc<Entry<K, V>>| {
            evictions += 1;
            self.note_departure(&evicted, MissReason::Evicted);
            self.unindex(&evicted, &guard);
        };
        match old {
            Some(old) => policies.of(old).replace(old, entry, evict),
            None => policies.of(&entry).insert(entry, evict),
        }
        policies.evictions += evictions;
    }

    /// Removes the key's entry, if it is `removable`.
    pub fn remove(&self, key: &K, hash: u64, removable: impl Fn(&Entry<K, V>) -> bool) {
        let guard = self.guard();
        let find = || self.get(key, hash, &guard).filter(|entry| removable(entry));
        if find().is_none() {
            return;
        }
        let mut policies = self.policies.lock();
        if let Some(entry) = find() {
            policies.of(entry).remove(entry);
            self.unindex(entry, &guard);
        }
    }

    fn index(&self, entry: Arc<Entry<K, V>>, old: Option<&Arc<Entry<K, V>>>, guard: &MemoryGuard<'_>) {
        let displaced = match old {
            Some(old) if self.get_collided(&old.key, guard).is_some() => Some(entry),
            Some(_) => {
                self.index.insert(entry.hash, entry, guard);
                None
            }
            None => self.index.try_insert(entry.hash, entry, guard).err().map(|taken| taken.not_inserted),
        };
        if let Some(entry) = displaced {
            self.has_had_collisions.store(true, Relaxed);
            self.collisions.insert(entry.key.clone(), entry, guard);
        }
        old.inspect(|old| free_soon_if_heavy(old, guard));
    }

    fn unindex(&self, entry: &Arc<Entry<K, V>>, guard: &MemoryGuard<'_>) {
        if self.get_collided(&entry.key, guard).is_some() {
            self.collisions.remove(&entry.key, guard);
        } else {
            self.index.remove(&entry.hash, guard);
        }
        free_soon_if_heavy(entry, guard);
    }

    pub fn entries(&self) -> Vec<Arc<Entry<K, V>>> {
        let guard = self.guard();
        self.index.values(&guard).chain(self.collisions.values(&guard)).cloned().collect()
    }

    fn note_departure(&self, entry: &Entry<K, V>, reason: MissReason) {
        self.departures.put(entry.hash, reason as u16);
    }

    /// Why the entry with this `hash` has left, if it did so lately.
    pub fn departure(&self, hash: u64) -> Option<MissReason> {
        MissReason::ALL.get(usize::from(self.departures.get(hash)?)).copied()
    }

    /// Removes the entries for which `why_useless` has a reason, and lets other tasks run in between.
    pub async fn sweep(&self, why_useless: impl Fn(&Entry<K, V>) -> Option<MissReason>) {
        let guard = self.index.owned_guard();
        for entry in self.index.values(&guard).chain(self.collisions.values(&guard)) {
            if let Some(reason) = why_useless(entry) {
                self.note_departure(entry, reason);
                self.remove(&entry.key, entry.hash, |current| std::ptr::eq(current, &**entry));
            }
            tokio::task::consume_budget().await;
        }
    }

    pub fn len(&self) -> u64 {
        (self.index.len() + self.collisions.len()) as u64
    }

    pub fn weight(&self) -> u64 {
        let policies = self.policies.lock();
        policies.values.weight() + policies.absences.weight()
    }

    pub fn evictions(&self) -> u64 {
        self.policies.lock().evictions
    }
}

fn free_soon_if_heavy<K, V>(entry: &Entry<K, V>, guard: &MemoryGuard<'_>) {
    if entry.weight > HEAVY {
        guard.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::{super::entry::EntryKind::*, *};
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    fn memory(values: u64) -> Memory<u64, u64> {
        Memory::new(Capacity { values, absences: values / 10 })
    }

    fn value(memory: &Memory<u64, u64>, key: u64) -> Option<u64> {
        memory.get(&key, Entry::for_test(key, Value, 1, 0).hash, &memory.guard())?.value
    }

    #[test]
    fn an_older_result_never_replaces_a_newer_one() {
        let memory = memory(100);
        memory.insert(Entry::for_test(1, Value, 1, 5), |_| true);
        memory.insert(Entry::for_test(1, Value, 1, 4), |_| true);
        assert_eq!(value(&memory, 1), Some(5));
    }

    #[test]
    fn keys_with_the_same_hash_have_their_own_entries() {
        let (memory, first) = (memory(100), Entry::for_test(1, Value, 1, 1));
        memory.insert(first.clone(), |_| true);
        memory.insert(Entry::for_test(1_000_001, Value, 1, 2), |_| true);
        assert_eq!([1, 1_000_001, 2_000_001].map(|key| value(&memory, key)), [Some(1), Some(2), None]);

        memory.remove(&1, first.hash, |_| true);
        memory.insert(Entry::for_test(1_000_001, Value, 1, 3), |_| true);
        assert_eq!(([1, 1_000_001].map(|key| value(&memory, key)), memory.len()), ([None, Some(3)], 1));
    }

    #[test]
    fn an_entry_that_does_not_fit_still_ends_the_old_one() {
        let memory = memory(10);
        memory.insert(Entry::for_test(1, Value, 10, 0), |_| true);
        memory.insert(Entry::for_test(1, Value, 11, 1), |_| true);
        assert_eq!((memory.len(), memory.weight(), memory.evictions()), (0, 0, 1));
    }

    #[test]
    fn the_index_and_the_policies_agree_after_many_threads_have_used_them() {
        let memory = memory(2000);
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (memory, mut rng) = (&memory, StdRng::seed_from_u64(seed));
                scope.spawn(move || {
                    for _ in 0..10_000 {
                        let key = rng.random_range(0..250) + rng.random_range(0..2) * 1_000_000;
                        let kind = if rng.random_ratio(1, 5) { Absence } else { Value };
                        let entry = Entry::for_test(key, kind, rng.random_range(10..13), 0);
                        match rng.random_range(0..10) {
                            0 => memory.remove(&key, entry.hash, |_| true),
                            1..5 => memory.insert(entry, |_| true),
                            _ => {
                                _ = memory
                                    .get(&key, entry.hash, &memory.guard())
                                    .inspect(|entry| crate::store::eviction::count_hit(entry))
                            }
                        }
                    }
                });
            }
        });
        let entries = memory.entries();
        assert!(!entries.is_empty() && memory.weight() <= 2200, "weight {}", memory.weight());
        assert_eq!(entries.iter().map(|entry| u64::from(entry.weight)).sum::<u64>(), memory.weight());
        assert!(entries.iter().all(|entry| memory.contains(entry)));
    }
}
