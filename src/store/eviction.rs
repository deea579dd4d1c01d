//! S3-FIFO (Yang et al., 2023) decides which entries stay in memory.
//!
//! A new entry waits in a small queue. If it has had a hit when it reaches the front, it moves to the main queue;
//! otherwise it is evicted and its hash is remembered, so that it goes straight to the main queue if it soon comes
//! back. The main queue gives an entry one more round for each hit, up to three.
//!
//! The policy is written here because a hit must take no lock: it only raises a counter in the entry. foyer's S3-FIFO
//! locks a shard for each read, and moka's TinyLFU misses more often than LRU on real traces.

use super::entry::Entry;
use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

const MAX_FREQUENCY: u8 = 3;

/// The paper's small queue has a tenth. A fifth stays further below LRU on traces where recent keys matter most.
const SMALL_QUEUE_SHARE: u64 = 5;

#[inline]
pub fn count_hit<K, V>(entry: &Entry<K, V>) {
    // A lost update does no harm, and a hot entry's counter is not written at all.
    let frequency = entry.activity.frequency.load(Relaxed);
    if frequency < MAX_FREQUENCY {
        entry.activity.frequency.store(frequency + 1, Relaxed);
    }
}

pub struct S3Fifo<K, V> {
    capacity: u64,
    small: Fifo<K, V>,
    main: Fifo<K, V>,
    ghosts: Ghosts,
}

impl<K, V> S3Fifo<K, V> {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, small: Fifo::new(false), main: Fifo::new(true), ghosts: Ghosts::default() }
    }

    pub fn weight(&self) -> u64 {
        self.small.weight + self.main.weight
    }

    pub fn fits(&self, entry: &Entry<K, V>) -> bool {
        u64::from(entry.weight) <= self.capacity
    }

    /// Adds an entry that [fits](Self::fits), and calls `evict` with each one that must go to make room.
    pub fn insert(&mut self, entry: Arc<Entry<K, V>>, evict: impl FnMut(Arc<Entry<K, V>>)) {
        let was_here_lately = self.ghosts.take(entry.hash);
        self.shrink_to(self.capacity - u64::from(entry.weight), evict);
        if was_here_lately { self.main.push(entry) } else { self.small.push(entry) }
    }

    /// Gives `new` the place and the hits of `old`, and one more hit for the request that loaded it.
    pub fn replace(&mut self, old: &Entry<K, V>, new: Arc<Entry<K, V>>, evict: impl FnMut(Arc<Entry<K, V>>)) {
        new.activity.frequency.store(old.activity.frequency.load(Relaxed), Relaxed);
        count_hit(&new);
        self.queue_of(old).replace(old, new);
        self.shrink_to(self.capacity, evict);
    }

    pub fn remove(&mut self, entry: &Entry<K, V>) {
        self.queue_of(entry).remove(entry);
    }

    fn queue_of(&mut self, entry: &Entry<K, V>) -> &mut Fifo<K, V> {
        if entry.activity.is_in_main_queue.load(Relaxed) { &mut self.main } else { &mut self.small }
    }

    fn shrink_to(&mut self, weight: u64, mut evict: impl FnMut(Arc<Entry<K, V>>)) {
        // Other threads go on raising the counters, so the second chances need a bound.
        let mut chances = (self.small.len + self.main.len) * usize::from(MAX_FREQUENCY + 1);
        while self.weight() > weight {
            let is_from_small = self.main.len == 0 || self.small.weight > self.capacity / SMALL_QUEUE_SHARE;
            let queue = if is_from_small { &mut self.small } else { &mut self.main };
            let entry = queue.pop().expect("a queue that has weight has an entry");
            let frequency = entry.activity.frequency.load(Relaxed);
            if frequency > 0 && chances > 0 {
                chances -= 1;
                entry.activity.frequency.store(if is_from_small { 0 } else { frequency - 1 }, Relaxed);
                self.main.push(entry);
                continue;
            }
            if is_from_small {
                self.ghosts.add(entry.hash, self.small.len + self.main.len + 1);
            }
            evict(entry);
        }
    }
}

/// A queue in which each entry knows its position, so that it can be replaced or removed without a search.
struct Fifo<K, V> {
    /// A removed entry leaves a gap.
    places: VecDeque<Option<Arc<Entry<K, V>>>>,
    /// The position of the first place. Positions wrap around.
    front: u32,
    len: usize,
    weight: u64,
    is_main: bool,
}

impl<K, V> Fifo<K, V> {
    fn new(is_main: bool) -> Self {
        Self { places: VecDeque::new(), front: 0, len: 0, weight: 0, is_main }
    }

    fn push(&mut self, entry: Arc<Entry<K, V>>) {
        self.places.push_back(None);
        self.fill(self.places.len() - 1, entry);
    }

    fn pop(&mut self) -> Option<Arc<Entry<K, V>>> {
        loop {
            let entry = self.take(0);
            self.places.pop_front()?;
            self.front = self.front.wrapping_add(1);
            if entry.is_some() {
                self.release_spare_memory();
                return entry;
            }
        }
    }

    fn replace(&mut self, old: &Entry<K, V>, new: Arc<Entry<K, V>>) {
        self.take(self.index_of(old));
        self.fill(self.index_of(old), new);
    }

    fn remove(&mut self, entry: &Entry<K, V>) {
        self.take(self.index_of(entry));
        if self.places.len() > 2 * self.len {
            let places = std::mem::replace(self, Self::new(self.is_main)).places;
            places.into_iter().flatten().for_each(|entry| self.push(entry));
        }
    }

    /// The small queue holds every entry while the cache first fills, and a fifth of them later.
    fn release_spare_memory(&mut self) {
        if self.places.capacity() > 4 * self.places.len().max(16) {
            self.places.shrink_to(2 * self.places.len());
        }
    }

    fn index_of(&self, entry: &Entry<K, V>) -> usize {
        entry.activity.position.load(Relaxed).wrapping_sub(self.front) as usize
    }

    fn fill(&mut self, index: usize, entry: Arc<Entry<K, V>>) {
        entry.activity.position.store(self.front.wrapping_add(index as u32), Relaxed);
        entry.activity.is_in_main_queue.store(self.is_main, Relaxed);
        self.len += 1;
        self.weight += u64::from(entry.weight);
        self.places[index] = Some(entry);
    }

    fn take(&mut self, index: usize) -> Option<Arc<Entry<K, V>>> {
        let entry = self.places.get_mut(index)?.take()?;
        self.len -= 1;
        self.weight -= u64::from(entry.weight);
        Some(entry)
    }
}

/// Half of the hash of each entry that the small queue has lately evicted. A newer one overwrites an older one, so a
/// table with a place for each entry in memory remembers about as many evictions.
#[derive(Default)]
struct Ghosts(Vec<u32>);

impl Ghosts {
    fn add(&mut self, hash: u64, entries: usize) {
        if self.0.len() * 2 <= entries {
            self.0 = vec![0; entries];
        }
        let index = self.index(hash);
        self.0[index] = hash as u32;
    }

    fn take(&mut self, hash: u64) -> bool {
        let index = self.index(hash);
        self.0.get_mut(index).filter(|ghost| **ghost == hash as u32).map(std::mem::take).is_some()
    }

    fn index(&self, hash: u64) -> usize {
        (((hash >> 32) * self.0.len() as u64) >> 32) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::entry::EntryKind;

    fn entry(key: u64) -> Arc<Entry<u64, u64>> {
        Entry::for_test(key, EntryKind::Value, 1, 0)
    }

    /// The keys that are evicted while `keys` are inserted.
    fn insert(policy: &mut S3Fifo<u64, u64>, keys: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut evicted = Vec::new();
        keys.into_iter().for_each(|key| policy.insert(entry(key), |entry| evicted.push(entry.key)));
        evicted
    }

    #[test]
    fn one_hit_lets_an_entry_outlast_a_scan_and_so_it_does_its_replacement() {
        let (mut policy, hot, reloaded) = (S3Fifo::new(10), entry(1), entry(2));
        policy.insert(hot.clone(), drop);
        policy.insert(reloaded.clone(), drop);
        count_hit(&hot);
        policy.replace(&reloaded, entry(2), drop);
        assert_eq!((insert(&mut policy, 3..1000), policy.weight()), ((3..992).collect(), 10));
    }

    #[test]
    fn a_key_that_soon_comes_back_outlasts_a_scan() {
        let mut policy = S3Fifo::new(10);
        assert_eq!(insert(&mut policy, 1..=11), [1]);
        assert!(!insert(&mut policy, [1].into_iter().chain(100..1000)).contains(&1));
    }

    #[test]
    fn removed_entries_leave_no_growing_trail() {
        let mut policy = S3Fifo::new(10);
        insert(&mut policy, [1]);
        for passing in (2..1000).map(entry) {
            policy.insert(passing.clone(), drop);
            policy.remove(&passing);
        }
        assert!(policy.small.places.len() <= 3);
        assert_eq!(insert(&mut policy, 2000..2010), [1]);
    }
}
