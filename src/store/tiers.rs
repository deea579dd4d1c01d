//! Memory and Redis together, and the one place that says whether an entry may be served.

use super::{
    codec::{Codec, CodecError},
    entry::{Entry, EntryKind, Stamp, TagNames},
    eviction,
    invalidations::LocalChange,
    memory::Memory,
    record::Record,
    redis::RedisStore,
    table::{InvalidationTable, Validity},
    trust::Trust,
};
use crate::{
    clock::{Clock, Moment},
    policy::{Anchor, Change, Expiry, Freshness, MissReason, Served},
};
use futures_util::{FutureExt, future::OptionFuture};
use std::{
    hash::{BuildHasher, Hash},
    sync::Arc,
};

pub struct Store<K, V> {
    pub hasher: foldhash::fast::RandomState,
    pub clock: Clock,
    pub memory: Memory<K, V>,
    pub table: Arc<InvalidationTable>,
    pub trust: Arc<Trust>,
    pub codec: Option<Codec<K, V>>,
    pub redis: Option<RedisStore>,
    /// False if Redis carries only invalidations.
    pub shares_entries: bool,
    /// False without Redis, or if the user has set `fresh_while_cut_off`, which is then a strict bound.
    pub serves_unconfirmed: bool,
}

/// What an entry is good for now.
pub enum EntryState {
    /// It answers the request, fresh or stale.
    Hit {
        served: Served,
        now: Moment,
    },
    /// The key's answers cannot be shared.
    Uncacheable,
    /// It is too old to serve, but a load can revalidate it or fall back on it.
    Expired,
    Gone,
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, V: Send + Sync + 'static> Store<K, V> {
    #[inline]
    pub fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        self.hasher.hash_one(key)
    }

    /// Redis, if it holds this cache's entries and leases.
    pub fn shared_tier(&self) -> Option<&RedisStore> {
        self.redis.as_ref().filter(|_| self.shares_entries)
    }

    /// It takes no lock and waits for nothing, also while Redis is down.
    #[inline(always)]
    pub fn state_of(&self, entry: &Entry<K, V>) -> EntryState {
        eviction::count_hit(entry);
        // The cheap clock will do unless a deadline is near.
        let now = self.clock.roughly();
        if entry.kind.is_an_answer() && !self.is_invalidated(&entry.stamp, entry.hash) {
            let expiry = entry.expiry.capped(self.trust.cap(entry.stamp.checked_at, entry.hash));
            let latest = now + Clock::ERROR;
            if latest < expiry.fresh_until {
                return EntryState::Hit { served: Served::Memory, now };
            }
            if now >= expiry.fresh_until && latest < expiry.revalidate_until {
                return EntryState::Hit { served: Served::Stale, now };
            }
        }
        self.state_by_the_exact_clock(entry)
    }

    #[cold]
    fn state_by_the_exact_clock(&self, entry: &Entry<K, V>) -> EntryState {
        let now = Moment::now();
        let Some(expiry) = self.expiry(entry).filter(|expiry| now < expiry.kept_until) else {
            return EntryState::Gone;
        };
        let served = match (entry.kind, expiry.freshness(now)) {
            (EntryKind::Uncacheable | EntryKind::Refused, _) => return EntryState::Uncacheable,
            (_, Freshness::Fresh) => Served::Memory,
            (EntryKind::Value, Freshness::StaleWhileRevalidate) => Served::Stale,
            (kind, _) => match self.classify_fallback(entry, now) {
                Some(served) if entry.activity.is_backing_off(now) => served,
                None if kind == EntryKind::Absence => return EntryState::Gone,
                _ => return EntryState::Expired,
            },
        };
        EntryState::Hit { served, now }
    }

    /// How `entry` is served in place of a load that fails, is rejected or is slow. `None` if it may not be.
    pub fn classify_fallback(&self, entry: &Entry<K, V>, now: Moment) -> Option<Served> {
        if self.is_unconfirmed(entry, now) {
            return Some(Served::Unconfirmed);
        }
        (entry.kind == EntryKind::Value && self.freshness(entry, now) != Freshness::Gone)
            .then_some(Served::StaleIfError)
    }

    /// Whether `entry` is within its TTL and not known to be invalidated, but past the staleness bound.
    pub fn is_unconfirmed(&self, entry: &Entry<K, V>, now: Moment) -> bool {
        self.serves_unconfirmed
            && entry.kind.is_an_answer()
            && (self.trust.cap(entry.stamp.checked_at, entry.hash)..entry.expiry.fresh_until).contains(&now)
            && !self.is_invalidated(&entry.stamp, entry.hash)
    }

    /// An entry's deadlines, given the invalidations and the link to Redis. `None` if it has been invalidated.
    pub fn expiry(&self, entry: &Entry<K, V>) -> Option<Expiry> {
        self.expiry_under(self.trust.cap(entry.stamp.checked_at, entry.hash), entry)
    }

    /// As [`expiry`](Self::expiry), for a node that goes on to catch up with Redis.
    pub fn lasting_expiry(&self, entry: &Entry<K, V>) -> Option<Expiry> {
        self.expiry_under(self.trust.lasting_cap(entry.stamp.checked_at, entry.hash), entry)
    }

    fn expiry_under(&self, cap: Moment, entry: &Entry<K, V>) -> Option<Expiry> {
        let expiry = entry.expiry.capped(cap);
        match self.table.validity(&entry.stamp, entry.hash) {
            Validity::Valid => Some(expiry),
            Validity::Expired => Some(expiry.expired()),
            Validity::Invalid => None,
        }
    }

    pub fn freshness(&self, entry: &Entry<K, V>, now: Moment) -> Freshness {
        self.expiry(entry).map_or(Freshness::Gone, |expiry| expiry.freshness(now))
    }

    /// Frees the entries that nothing can use any more. It checks the others, so that the table may forget old names.
    pub async fn sweep(&self) {
        let now = Moment::now();
        let is_useless = |entry: &_| self.expiry(entry).is_none_or(|expiry| expiry.kept_until <= now);
        self.memory.sweep(|entry| is_useless(entry).then(|| self.why_not_served(entry))).await;
    }

    /// Why `entry` is no hit.
    pub fn why_not_served(&self, entry: &Entry<K, V>) -> MissReason {
        match entry.kind {
            EntryKind::Uncacheable | EntryKind::Refused => MissReason::Uncacheable,
            _ if self.is_invalidated(&entry.stamp, entry.hash) => MissReason::Invalidated,
            _ => MissReason::Expired,
        }
    }

    /// Waits until the first attempt to reach Redis has ended. True if Redis is in use.
    pub async fn caught_up(&self) -> bool {
        match &self.redis {
            Some(redis) => redis.ready().await,
            None => false,
        }
    }

    /// It holds on this node at once. The future says whether Redis has it.
    pub fn invalidate(
        &self,
        LocalChange { change, alias }: LocalChange,
        min_version: Option<u64>,
    ) -> impl Future<Output = bool> + use<K, V> {
        let mark =
            || self.table.invalidate(alias.map(|name| Change { name, ..change }).into_iter().chain([change]));
        // A load that is under way must see the mark before the cursor can pass this change's record.
        mark();
        let sent = self.redis.as_ref().map(|redis| {
            let sent = redis.send(change, min_version);
            // A read that began before it was queued did not know that Redis may lack it.
            mark();
            sent
        });
        OptionFuture::from(sent).map(|in_redis| in_redis == Some(true))
    }

    /// `entry` with `expiry` on the wall clock of `anchor`.
    pub fn encode(&self, entry: &Entry<K, V>, expiry: Expiry, anchor: Anchor) -> Result<Record, CodecError> {
        let (codec, value) =
            self.codec.as_ref().zip(entry.value.as_ref()).ok_or(CodecError::Unserializable)?;
        Ok(Record {
            expiry: expiry.map(|deadline| anchor.to_wall(deadline)),
            is_absence: entry.kind == EntryKind::Absence,
            tags: entry.stamp.tags.as_slice().into(),
            value: (codec.pack)(value)?.into(),
        })
    }

    /// The opposite of [`encode`](Self::encode).
    pub fn decode(&self, record: Record, anchor: Anchor) -> Result<Decoded<V>, CodecError> {
        Ok(Decoded {
            kind: if record.is_absence { EntryKind::Absence } else { EntryKind::Value },
            value: (self.codec.as_ref().ok_or(CodecError::OtherType)?.unpack)(&record.value)?,
            tags: TagNames::new(record.tags),
            expiry: record.expiry.map(|deadline| anchor.to_local(deadline)),
        })
    }

    /// Whether a later load than `stamp`'s, of a key with this `hash`, could see something newer.
    #[inline]
    pub fn is_invalidated(&self, stamp: &Stamp, hash: u64) -> bool {
        self.table.validity(stamp, hash) != Validity::Valid
    }
}

/// A record from Redis or a snapshot, on this node's clock.
pub struct Decoded<V> {
    pub kind: EntryKind,
    pub value: V,
    pub tags: TagNames,
    pub expiry: Expiry,
}
