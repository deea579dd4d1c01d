//! The backoff of keys whose loads fail, or whose backend has sent `Retry-After`.
//!
//! After a failure a key is paused for half of the time that it has been failing. A caller with a stale entry gets that
//! entry during the pause. Returning the last failure to other callers at once would end their retries and lengthen a
//! brief outage, so for the first second their load is only delayed.

use super::flight::SharedEntry;
use crate::{
    clock::{AtomicMoment, Moment},
    error::Error,
    protocol::caching::Storage,
    store::{entry::Stamp, tiers::Store},
};
use moka::{policy::EvictionPolicy, sync::Cache as BoundedMap};
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Until a key has failed more often than this, a caller without a stale entry loads it at once.
const IMMEDIATE_RETRIES: u32 = 3;

/// Once a key has been failing for this long, a caller without a stale entry gets the last failure.
const REJECT_AFTER: Duration = Duration::from_secs(1);

/// A backend may fail for one kind of client, such as a bot. Only after this many kinds does a pause hold for all.
const KINDS_FOR_EVERYONE: usize = 3;

/// A failure this long after the end of the key's last pause counts as its first.
const FORGET_AFTER: Duration = Duration::from_secs(10);

/// In bytes. A key weighs at least [`MIN_WEIGHT`], so the table holds up to 16,384.
const CAPACITY: u64 = 16 << 20;
const MIN_WEIGHT: usize = 1024;

/// A key's last failure.
pub struct Failure<P: Storage> {
    pub error: Error,
    /// The backend's own response, if that can be shared.
    pub response: Option<SharedEntry<P>>,
    /// The entry that the load was to replace. Memory may have evicted it, and Redis is not read during a pause.
    pub previous: Option<SharedEntry<P>>,
    /// The load's stamp. An invalidation ends the pause, since the write may have repaired the key.
    pub stamp: Stamp,
    pub client_kind: u64,
    pub retry_after: Option<Duration>,
}

/// What a pause means for a caller without a stale entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PauseEffect {
    /// Its load starts at once.
    None,
    /// Its load starts when the pause ends.
    Delay,
    /// It gets the last failure.
    Reject,
}

pub struct BackOff<P: Storage> {
    pub failure: Failure<P>,
    pub effect: PauseEffect,
    pub until: Moment,
    first_failure: Moment,
    failure_count: u32,
    /// The kinds of client whose requests have failed, up to [`KINDS_FOR_EVERYONE`].
    client_kinds: Vec<u64>,
    weight: u32,
}

impl<P: Storage> BackOff<P> {
    pub fn holds_for(&self, client_kind: u64) -> bool {
        self.client_kinds.len() == KINDS_FOR_EVERYONE || self.client_kinds.contains(&client_kind)
    }

    /// The backoff after `failure`, given the key's `last` one. Its weight is not set.
    fn new(mut failure: Failure<P>, last: Option<&Self>, now: Moment) -> Self {
        let mut client_kinds = last.map(|last| last.client_kinds.clone()).unwrap_or_default();
        if last.is_none_or(|last| !last.holds_for(failure.client_kind)) {
            client_kinds.push(failure.client_kind);
        }
        let first_failure = last.map_or(now, |last| last.first_failure);
        let failure_count = last.map_or(0, |last| last.failure_count).saturating_add(1);
        let failing_for = now.since(first_failure);
        let pause = (failing_for / 2).clamp(MIN_PAUSE, MAX_PAUSE);
        let (mut effect, mut until) = match failure.retry_after {
            Some(retry_after) => (PauseEffect::Reject, now + retry_after.min(MAX_RETRY_AFTER)),
            None if failure_count <= IMMEDIATE_RETRIES => (PauseEffect::None, now + pause),
            None if failing_for < REJECT_AFTER => (PauseEffect::Delay, now + pause),
            None => (PauseEffect::Reject, now + pause),
        };
        // Another kind of client has failed during a pause, which must not end sooner for that.
        if let Some(last) = last.filter(|last| last.effect == PauseEffect::Reject && now < last.until) {
            (effect, until) = (PauseEffect::Reject, until.max(last.until));
        }
        failure.response.take_if(|_| effect != PauseEffect::Reject);
        Self { failure, effect, until, first_failure, failure_count, client_kinds, weight: 0 }
    }
}

pub struct BackOffs<P: Storage> {
    keys: OnceLock<BoundedMap<P::Key, Arc<BackOff<P>>>>,
    /// From then on no key's record matters, so a healthy cache does not look for one.
    all_forgotten_at: AtomicMoment,
}

impl<P: Storage> BackOffs<P> {
    pub fn new() -> Self {
        Self { keys: OnceLock::new(), all_forgotten_at: AtomicMoment::new(Moment::MIN) }
    }

    /// The key's backoff, if it is paused.
    #[inline]
    pub fn get(&self, key: &P::Key, now: Moment) -> Option<Arc<BackOff<P>>> {
        self.keys_in_use(now)?.get(key).filter(|back_off| now < back_off.until)
    }

    /// Returns the end of the key's pause.
    pub fn record_failure(
        &self,
        key: &P::Key,
        failure: Failure<P>,
        protocol: &P,
        store: &Store<P::Key, P::Value>,
        now: Moment,
    ) -> Moment {
        let keys = self.keys.get_or_init(|| {
            let keys = BoundedMap::builder().max_capacity(CAPACITY).eviction_policy(EvictionPolicy::lru());
            keys.weigher(|_, back_off: &Arc<BackOff<P>>| back_off.weight).build()
        });
        // It is removed and not replaced, since moka miscounts a replacement that has another weight.
        let last = keys.remove(key).filter(|last| {
            now < last.until + FORGET_AFTER && !store.is_invalidated(&last.failure.stamp, store.hash(key))
        });
        let mut back_off = BackOff::new(failure, last.as_deref(), now);
        let weigh = |entry: &Option<SharedEntry<P>>| {
            protocol.weigh(key, entry.as_ref().and_then(|entry| entry.value.as_ref()))
        };
        let response_weight = weigh(&back_off.failure.response);
        let previous_weight = back_off.failure.previous.is_some().then(|| weigh(&back_off.failure.previous));
        let weight = response_weight.saturating_add(previous_weight.unwrap_or(0)).max(MIN_WEIGHT);
        back_off.weight = weight.try_into().unwrap_or(u32::MAX);
        let until = back_off.until;
        keys.insert(key.clone(), Arc::new(back_off));
        self.all_forgotten_at.raise(until + FORGET_AFTER);
        until
    }

    #[inline]
    pub fn record_success(&self, key: &P::Key, now: Moment) {
        if let Some(keys) = self.keys_in_use(now).filter(|keys| keys.contains_key(key)) {
            keys.invalidate(key);
        }
    }

    #[inline]
    fn keys_in_use(&self, now: Moment) -> Option<&BoundedMap<P::Key, Arc<BackOff<P>>>> {
        self.keys.get().filter(|_| now < self.all_forgotten_at.get())
    }
}
