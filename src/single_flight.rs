//! One piece of work at a time for each key. The first caller leads it, and the others follow and get its result.

use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::SetOnce;

const SHARDS: usize = 64;

/// The flights under way. `T` is a flight's result, and `S` is what followers can see of it while it runs.
pub struct SingleFlight<K, T, S> {
    shards: Box<[Arc<Shard<K, T, S>>]>,
}

type Shard<K, T, S> = CachePadded<Mutex<HashTable<Arc<Flight<K, T, S>>>>>;

pub struct Flight<K, T, S> {
    key: K,
    hash: u64,
    pub status: S,
    result: SetOnce<Option<T>>,
}

pub enum Role<K, T, S> {
    Leader(LeaderGuard<K, T, S>),
    Follower(Arc<Flight<K, T, S>>),
}

impl<K: Eq + Clone, T, S> SingleFlight<K, T, S> {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| Arc::default()).collect() }
    }

    /// `status` is called only for a new flight.
    pub fn join(&self, key: &K, hash: u64, status: impl FnOnce() -> S) -> Role<K, T, S> {
        let shard = self.shard(hash);
        let mut flights = shard.lock();
        match flights.find(hash, |flight| flight.key == *key) {
            Some(flight) => Role::Follower(flight.clone()),
            None => {
                let flight =
                    Arc::new(Flight { key: key.clone(), hash, status: status(), result: SetOnce::new() });
                flights.insert_unique(hash, flight.clone(), |flight| flight.hash);
                Role::Leader(LeaderGuard { shard: shard.clone(), flight, is_complete: false })
            }
        }
    }

    pub fn find(&self, key: &K, hash: u64) -> Option<Arc<Flight<K, T, S>>> {
        self.shard(hash).lock().find(hash, |flight| flight.key == *key).cloned()
    }

    fn shard(&self, hash: u64) -> &Arc<Shard<K, T, S>> {
        // The table itself uses the lowest bits and the highest.
        &self.shards[(hash >> 32) as usize % SHARDS]
    }

    pub fn len(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().len() as u64).sum()
    }
}

impl<K, T, S> Flight<K, T, S> {
    /// `None` if the leader's guard was dropped without a result, as in a panic.
    pub async fn result(&self) -> Option<&T> {
        self.result.wait().await.as_ref()
    }
}

/// The right to do a key's work. Dropping it ends the flight and wakes the followers.
pub struct LeaderGuard<K, T, S> {
    shard: Arc<Shard<K, T, S>>,
    flight: Arc<Flight<K, T, S>>,
    is_complete: bool,
}

impl<K, T, S> LeaderGuard<K, T, S> {
    pub fn flight(&self) -> &Arc<Flight<K, T, S>> {
        &self.flight
    }

    /// `result` is called only if somebody waits for it.
    pub fn complete(mut self, result: impl FnOnce() -> T) {
        self.end(|| Some(result()));
    }

    fn end(&mut self, result: impl FnOnce() -> Option<T>) {
        if let Ok(own) =
            self.shard.lock().find_entry(self.flight.hash, |flight| Arc::ptr_eq(flight, &self.flight))
        {
            own.remove();
        }
        // Nobody can join any more, so a count of one means that nobody waits.
        if Arc::strong_count(&self.flight) > 1 {
            let _ = self.flight.result.set(result());
        }
        self.is_complete = true;
    }
}

impl<K, T, S> Drop for LeaderGuard<K, T, S> {
    fn drop(&mut self) {
        if !self.is_complete {
            self.end(|| None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Flights = SingleFlight<&'static str, u8, ()>;

    fn lead(flights: &Flights, key: &'static str) -> LeaderGuard<&'static str, u8, ()> {
        let Role::Leader(guard) = flights.join(&key, 7, || ()) else { panic!("{key} is taken") };
        guard
    }

    fn follow(flights: &Flights, key: &'static str) -> Arc<Flight<&'static str, u8, ()>> {
        let Role::Follower(flight) = flights.join(&key, 7, || ()) else { panic!("{key} has no leader") };
        flight
    }

    #[tokio::test]
    async fn keys_with_the_same_hash_have_their_own_results() {
        let flights = Flights::new();
        let (one, other) = (lead(&flights, "one"), lead(&flights, "other"));
        let followers = [follow(&flights, "one"), follow(&flights, "other")];
        other.complete(|| 2);
        one.complete(|| 1);
        assert_eq!(
            (followers[0].result().await, followers[1].result().await, flights.len()),
            (Some(&1), Some(&2), 0)
        );
    }

    #[tokio::test]
    async fn a_dropped_guard_wakes_its_followers_and_frees_the_key() {
        let flights = Flights::new();
        let (guard, follower) = (lead(&flights, "key"), follow(&flights, "key"));
        drop(guard);
        assert_eq!(follower.result().await, None);
        lead(&flights, "key");
    }
}
