//! The cache that layers share: its parts, and the task that maintains them.

use super::{
    advisor::Advisor, attempts::RouteLoads, back_off::BackOffs, context::OfCache, flight::Flights,
    history::History, plans::RefreshPlans,
};
use crate::{
    background::BackgroundTask,
    clock::Moment,
    policy::{Anchor, Digest, Expiry, Name},
    protocol::caching::Storage,
    store::{
        codec::CodecError,
        entry::{Activity, CopyId, Entry, EntryKind, Stamp},
        hash_slots::HashSlots,
        invalidations::Invalidations,
        record::Record,
        snapshot_file::SnapshotFile,
        table::{InvalidationTable, MAX_NAMES},
        tiers::{Decoded, Store},
    },
    telemetry::{Stats, Telemetry},
};
use parking_lot::Mutex;
use std::{
    any::Any,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::task::AbortHandle;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// A larger cache is swept less often, so that sweeping takes the same small share of a core.
const ENTRIES_SWEPT_IN_AN_INTERVAL: u64 = 10_000;

/// A cheap handle on one cache: its protocol, its memory, optionally Redis, and its invalidations.
///
/// Layers made from the same cache agree on keys, and one [`invalidate`](Self::invalidate) reaches them all.
/// Start from [`Cache::http`], [`Cache::keyed`], [`Cache::values`] or, with the `grpc` feature, `Cache::grpc`.
///
/// ```
/// # use {std::time::Duration, tower_stampede::{Cache, StampedeLayer}};
/// let cache = Cache::http("catalog").build();
/// let layer = StampedeLayer::new(&cache, Duration::from_secs(60));
/// assert_eq!(cache.stats().entries, 0);
/// ```
pub struct Cache<P: Storage>(pub(crate) Arc<CacheParts<P>>);

pub struct CacheParts<P: Storage> {
    pub name: String,
    pub protocol: P,
    pub store: Store<P::Key, P::Value>,
    pub(super) is_off: AtomicBool,
    /// For each [resource](Storage::resource), a part of the hash of the key that was stored last.
    pub(super) stored_keys: HashSlots,
    pub(super) flights: Flights<P>,
    pub(super) refreshes: RefreshPlans<P::Key, P::Value>,
    pub(super) back_offs: BackOffs<P>,
    pub(super) history: History,
    /// Indexed by [`RouteLabel`](crate::telemetry::RouteLabel).
    pub(super) route_loads: Box<[RouteLoads]>,
    pub direct_protection: DirectProtection,
    pub(super) invalidations: Invalidations,
    pub(super) filters: Filters<P::Key>,
    pub(super) snapshot: Option<SnapshotFile<P::Key>>,
    pub(super) telemetry: Telemetry,
    pub(super) advisor: Advisor,
    pub(super) settings: CacheSettings,
    pub(super) maintenance: BackgroundTask,
}

impl<P: Storage> OfCache for CacheParts<P> {
    fn history(&self) -> &History {
        &self.history
    }
}

pub type Opaque = dyn Any + Send + Sync;

/// The breaker and the limit of direct loads. Their types belong to the layers, which a cache knows nothing of.
pub struct DirectProtection {
    pub(super) given: Option<Box<Opaque>>,
    pub(super) complete: OnceLock<Box<Opaque>>,
}

impl DirectProtection {
    /// `complete` adds the defaults to what the builder was given.
    #[inline]
    pub fn get_or_init(&self, complete: impl FnOnce(Option<&Opaque>) -> Box<Opaque>) -> &Opaque {
        &**self.complete.get_or_init(|| complete(self.given.as_deref()))
    }
}

#[derive(Clone, Copy)]
pub(super) struct CacheSettings {
    pub load_timeout: Option<Duration>,
    pub hedges: bool,
    pub invalidate_again_after: Option<Duration>,
    /// Whether entries weigh anything but 1.
    pub is_weighed: bool,
    /// It also holds for the mark of an uncacheable key, which shares their room.
    pub min_absence_weight: u64,
}

pub(super) type Validator<K> = Box<dyn Fn(&K) -> bool + Send + Sync>;

/// The two checks that a key can exist.
pub(super) struct Filters<K> {
    pub validator: Option<Validator<K>>,
    #[cfg(feature = "key-filter")]
    pub known_keys: arc_swap::ArcSwapOption<crate::store::key_filter::KeyFilter>,
    /// The task that rebuilds `known_keys`.
    pub scanner: Mutex<Option<AbortHandle>>,
}

impl<P: Storage> Cache<P> {
    /// Waits until the first attempt to reach Redis has ended and any snapshot is restored. True if Redis is in use.
    ///
    /// Requests are served before then too, so only a readiness probe or a test needs this.
    pub async fn ready(&self) -> bool {
        if let Some(snapshot) = &self.0.snapshot {
            snapshot.restored().await;
        }
        self.0.store.caught_up().await
    }

    /// Switches the cache off or on again, on this node.
    ///
    /// While it is off, every read goes to the backend, through the breaker and the limit. Nothing is coalesced or
    /// stored. Writes and invalidations still count, so what it serves once it is on again is as right as ever.
    pub fn set_enabled(&self, is_enabled: bool) {
        if self.0.is_off.swap(!is_enabled, Relaxed) == is_enabled {
            tracing::warn!(
                cache = self.0.name,
                "the cache is switched {}",
                if is_enabled { "on" } else { "off" }
            );
        }
    }

    /// The cache's counts, size and link.
    pub fn stats(&self) -> Stats {
        let CacheParts { store, flights, telemetry, .. } = &*self.0;
        Stats {
            enabled: !self.0.is_off(),
            flights: flights.len(),
            entries: store.memory.len(),
            weight: store.memory.weight(),
            evictions: store.memory.evictions(),
            redis: store.redis.as_ref().map(|redis| redis.stats()),
            ..telemetry.stats()
        }
    }

    /// Keeps the task running that frees dead entries and publishes metrics. It ends with the cache.
    pub(super) fn start_maintenance(&self, now: Moment) {
        self.0.maintenance.keep_running(now, || maintain(Arc::downgrade(&self.0)));
    }
}

async fn maintain<P: Storage>(parts: Weak<CacheParts<P>>) {
    let (mut intervals_since_sweep, mut swept_in) = (0, 0);
    loop {
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        let Some(cache) = parts.upgrade().map(Cache) else { return };
        let CacheParts { store, refreshes, telemetry, .. } = &*cache.0;
        cache.0.history.end_interval();
        intervals_since_sweep += 1;
        // An entry must be checked before the table forgets a name that is younger than its last check.
        let generation = store.table.generation();
        if intervals_since_sweep * ENTRIES_SWEPT_IN_AN_INTERVAL > store.memory.len()
            || store.table.names_since(swept_in) > MAX_NAMES / 4
        {
            store.sweep().await;
            refreshes.cancel_unless(|entry| store.memory.contains(entry));
            (intervals_since_sweep, swept_in) = (0, generation);
        }
        telemetry.publish(cache.stats());
    }
}

impl<P: Storage> CacheParts<P> {
    #[inline(always)]
    pub(super) fn is_off(&self) -> bool {
        self.is_off.load(Relaxed)
    }

    /// The digest of what invalidates `key`. Only a key that can be serialized has one that other builds agree on.
    pub(super) fn name_digest(&self, key: &P::Key) -> Digest {
        let portable = self.protocol.name(key).or_else(|| self.serialized_digest(key));
        portable.unwrap_or_else(|| Digest(BuildHasherDefault::<DefaultHasher>::new().hash_one(key).into()))
    }

    /// What Redis knows `key`'s entry by. A user's keys may differ in a part that is not serialized.
    pub(super) fn entry_digest(&self, key: &P::Key) -> Option<Digest> {
        self.serialized_digest(key).map(|digest| if P::IS_KEYED { digest.with_hash_of(key) } else { digest })
    }

    fn serialized_digest(&self, key: &P::Key) -> Option<Digest> {
        (self.store.codec.as_ref()?.digest)(key)
    }

    /// The alias of a key with this `hash`, if an equal key may have another name.
    pub(super) fn alias(&self, hash: u64) -> Option<Name> {
        (P::IS_KEYED && self.store.codec.is_some()).then(|| InvalidationTable::alias(hash))
    }

    /// A name that all equal keys have on this node.
    pub(super) fn local_name(&self, key: &P::Key) -> Name {
        self.alias(self.store.hash(key)).unwrap_or_else(|| Name::of_key(self.name_digest(key)))
    }

    /// Whether the validator or the key filter says that `key` cannot exist.
    pub(super) fn rules_out(&self, key: &P::Key) -> bool {
        #[cfg(feature = "key-filter")]
        if self.filter_rules_out(key) {
            return true;
        }
        self.filters.validator.as_ref().is_some_and(|is_valid| !is_valid(key))
    }

    pub(super) fn new_entry(
        &self,
        (key, hash): (P::Key, u64),
        kind: EntryKind,
        value: Option<P::Value>,
        (stamp, copy): (Stamp, Option<CopyId>),
        expiry: Expiry,
    ) -> Arc<Entry<P::Key, P::Value>> {
        let weight = if self.settings.is_weighed { self.protocol.weigh(&key, value.as_ref()) } else { 1 };
        let (route, activity) = (0.into(), Activity::default());
        let mut entry = Entry { key, hash, kind, route, copy, value, stamp, expiry, weight: 0, activity };
        let least = if entry.has_a_value() { 1 } else { self.settings.min_absence_weight.max(1) };
        entry.weight = (weight as u64).max(least).try_into().unwrap_or(u32::MAX);
        Arc::new(entry)
    }

    /// A record from Redis or a snapshot, if this build reads it as it was meant.
    pub(super) fn decode(&self, record: Record, anchor: Anchor) -> Result<Decoded<P::Value>, CodecError> {
        let decoded = self.store.decode(record, anchor)?;
        match self.protocol.is_absence(&decoded.value) {
            Some(is_absence) if is_absence != (decoded.kind == EntryKind::Absence) => {
                Err(CodecError::Changed)
            }
            _ => Ok(decoded),
        }
    }
}

impl<P: Storage> Clone for Cache<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Storage> fmt::Debug for Cache<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.0.name).finish()
    }
}
