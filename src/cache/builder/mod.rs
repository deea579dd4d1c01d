//! The settings that every cache has. Those of each protocol are in the files beside this one.

#[cfg(feature = "config")]
mod config;
#[cfg(feature = "grpc")]
mod grpc;
mod http;
mod keyed;
mod message;

#[cfg(feature = "config")]
pub use config::CacheConfig;

use super::{
    advisor::Advisor,
    attempts::RouteLoads,
    back_off::BackOffs,
    flight::Flights,
    handle::{Cache, CacheParts, CacheSettings, DirectProtection, Filters, Opaque, Validator},
    history::History,
    plans::RefreshPlans,
};
#[cfg(feature = "redis")]
use crate::store::redis::{RedisLink, RedisSettings, RedisStore};
use crate::{
    background::BackgroundTask,
    clock::{Clock, Moment},
    error::{ConfigError, or_panic},
    protocol::caching::Storage,
    store::{
        codec::Codec,
        hash_slots::HashSlots,
        memory::{Capacity, Memory},
        migrate,
        snapshot::wall_clock,
        snapshot_file::SnapshotFile,
        table::InvalidationTable,
        tiers::Store,
        trust::Trust,
    },
    telemetry::{ROUTE_LABELS, Telemetry},
};
#[cfg(any(feature = "redis", feature = "snapshot"))]
use serde::{Serialize, de::DeserializeOwned};
use std::{fmt, sync::Arc, time::Duration};

const MAX_WEIGHED_ABSENCES: u64 = 100_000;
const DEFAULT_STALENESS_BOUND: Duration = Duration::from_secs(30);

/// The settings of a [`Cache`]. A bad one is reported, by name, when the cache is built.
///
/// ```
/// # use {std::time::Duration, tower_stampede::Cache};
/// let builder = Cache::http("catalog").max_bytes(256 << 20).load_timeout(Duration::ZERO);
/// assert_eq!(builder.try_build().unwrap_err().setting(), "load_timeout");
/// ```
#[must_use]
pub struct CacheBuilder<P: Storage> {
    name: String,
    protocol: P,
    problem: Option<ConfigError>,
    capacity: u64,
    weighed: bool,
    absences: Option<u64>,
    slots: u32,
    clock: Clock,
    load_timeout: Option<Duration>,
    hedges: bool,
    again_after: Option<Duration>,
    validator: Option<Validator<P::Key>>,
    codec: Option<Codec<P::Key, P::Value>>,
    snapshot: Option<SnapshotFile<P::Key>>,
    staleness_bound: Option<Duration>,
    pub(crate) direct_protection: Option<Box<Opaque>>,
    #[cfg(feature = "redis")]
    link: Option<RedisLink>,
    shares_entries: bool,
    #[cfg(feature = "redis")]
    budget: Duration,
}

impl<P: Storage> CacheBuilder<P> {
    fn new(name: String, protocol: P) -> Self {
        let has_name = !name.trim().is_empty();
        let builder = Self {
            name,
            protocol,
            problem: None,
            capacity: 10_000,
            weighed: false,
            absences: None,
            slots: migrate::DEFAULT_SLOTS,
            clock: Clock::default(),
            load_timeout: None,
            hedges: true,
            again_after: None,
            validator: None,
            codec: None,
            snapshot: None,
            staleness_bound: None,
            direct_protection: None,
            #[cfg(feature = "redis")]
            link: None,
            shares_entries: false,
            #[cfg(feature = "redis")]
            budget: Duration::from_millis(50),
        };
        builder.check(has_name, "name", "must not be empty")
    }

    fn check(mut self, holds: bool, setting: &'static str, problem: impl ToString) -> Self {
        if !holds {
            self.problem.get_or_insert(ConfigError::new(setting, problem));
        }
        self
    }

    /// Holds at most this many values in memory, whatever their size. The default for `Keyed` is 10,000.
    pub fn max_entries(mut self, entries: u64) -> Self {
        (self.capacity, self.weighed) = (entries, false);
        self
    }

    /// The room for absences, in the unit of the capacity and on top of it. The default is a tenth of it, and
    /// with `max_weight` at most 100,000 absences. In a room that you set, an absence that is an error weighs 1.
    pub fn max_absences(mut self, room: u64) -> Self {
        self.absences = Some(room);
        self
    }

    /// Fails a load with [`Error::Timeout`](crate::Error::Timeout) after this long, and likewise a wait for another
    /// node's load.
    ///
    /// By default a caller waits for as long as it would without the cache. Only a load whose own caller has left is
    /// cancelled, at an age of 30 s, and its waiters then try again.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.load_timeout = Some(timeout);
        self.check(!timeout.is_zero(), "load_timeout", "must not be zero")
    }

    /// Whether a caller who waits for an unusually slow load starts another attempt, so that one hung call does not
    /// fail every caller of its key. The default is `true`. With `false`, a key never has two loads at once.
    pub fn hedge(mut self, is_enabled: bool) -> Self {
        self.hedges = is_enabled;
        self
    }

    /// Repeats every invalidation after `delay`, to drop what a lagging replica answered in between.
    pub fn invalidate_again_after(mut self, delay: Duration) -> Self {
        self.again_after = Some(delay);
        self.check(!delay.is_zero(), "invalidate_again_after", "must not be zero")
    }

    /// The number of slots that this cache had in 0.1, by which the entries that 0.1 left in Redis are found.
    /// It has no other effect.
    pub fn slots(mut self, slots: u32) -> Self {
        self.slots = slots;
        self.check((16..=1 << 26).contains(&slots), "slots", "must be from 16 to 67,108,864")
    }

    /// Reads tokio's clock on every hit, so that a test with paused time sees entries expire. Hits are slower.
    pub fn tokio_clock(mut self) -> Self {
        self.clock = Clock::Tokio;
        self
    }

    /// Has [`Cache::shutdown`] write memory to `path`, and the next process read it and delete it.
    ///
    /// ```no_run
    /// # use tower_stampede::Cache;
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// let cache = Cache::http("catalog").snapshot("/var/lib/shop/catalog.snapshot").build();
    /// // Serve requests, and then:
    /// cache.shutdown().await
    /// # }
    /// ```
    #[cfg(feature = "snapshot")]
    pub fn snapshot(mut self, path: impl Into<std::path::PathBuf>) -> Self
    where
        P::Key: Serialize + DeserializeOwned,
        P::Value: Serialize + DeserializeOwned,
    {
        let path = path.into();
        let is_file = path.file_name().is_some() && !path.is_dir();
        (self.codec, self.snapshot) =
            (Some(Codec::new(P::IS_KEYED)), Some(SnapshotFile::new(&self.name, path)));
        self.check(is_file, "snapshot", "must be the path of a file")
    }

    /// How long memory stays fresh on a node that may be missing invalidations: one that is cut off from Redis, whose
    /// Redis has lost them, or that has restored a snapshot without Redis. Each entry gets from half of this to all of
    /// it.
    ///
    /// A bound that you set is strict. By default it is 30 s, and with Redis an entry that is past it but within its TTL is
    /// *unconfirmed*: it is reloaded if the backend has spare capacity, and is served if not.
    pub fn fresh_while_cut_off(mut self, bound: Duration) -> Self {
        self.staleness_bound = Some(bound);
        self
    }

    /// Builds the cache.
    ///
    /// # Panics
    /// If [`try_build`](Self::try_build) would fail.
    #[track_caller]
    pub fn build(self) -> Cache<P> {
        or_panic(self.try_build())
    }

    /// Builds the cache, and starts connecting to Redis without waiting for it.
    ///
    /// # Errors
    /// If a setting is bad, or if a cache with Redis or a snapshot is built outside a tokio runtime.
    pub fn try_build(self) -> Result<Cache<P>, ConfigError> {
        if let Some(problem) = self.problem {
            return Err(problem);
        }
        self.protocol.check()?;
        let in_runtime = tokio::runtime::Handle::try_current().is_ok();
        if self.codec.is_some() && !in_runtime {
            let setting = if self.snapshot.is_some() { "snapshot" } else { "redis" };
            return Err(ConfigError::new(setting, "the cache must be built inside a tokio runtime"));
        }
        let snapshot = self.snapshot.as_ref().and_then(|file| file.take());
        let snapshot = snapshot.map(|snapshot| (wall_clock().to_local(snapshot.checked_at), snapshot));
        let table = Arc::<InvalidationTable>::default();
        let trust = Arc::new(Trust::new(self.staleness_bound.unwrap_or(DEFAULT_STALENESS_BOUND)));
        #[cfg(not(feature = "redis"))]
        let redis = None;
        #[cfg(feature = "redis")]
        let redis = self.link.map(|link| {
            let settings = RedisSettings {
                cache: self.name.clone(),
                budget: self.budget,
                slots_of_version_1: (P::IS_KEYED && self.shares_entries).then_some(self.slots),
                shares_entries: self.shares_entries,
            };
            let resume = snapshot.as_ref().map(|(checked_at, snapshot)| (snapshot, *checked_at));
            RedisStore::start(&link, settings, (&table, &trust), resume)
        });
        if let (None, Some((checked_at, _))) = (&redis, &snapshot) {
            trust.add_gap(*checked_at);
        }
        let absences = self.absences.unwrap_or(self.capacity.div_ceil(10));
        // A weigher's unit may be a byte, and an absence that is an error has no value to be weighed.
        let is_in_unknown_units = P::IS_KEYED && self.weighed && self.absences.is_none();
        let min_absence_weight =
            if is_in_unknown_units { absences.div_ceil(MAX_WEIGHED_ABSENCES) } else { 1 };
        let memory = Memory::new(Capacity { values: self.capacity, absences });
        let cache = Cache(Arc::new(CacheParts {
            store: Store {
                hasher: Default::default(),
                clock: self.clock,
                memory,
                table,
                trust,
                codec: self.codec,
                serves_unconfirmed: redis.is_some() && self.staleness_bound.is_none(),
                redis,
                shares_entries: self.shares_entries,
            },
            is_off: false.into(),
            stored_keys: HashSlots::new(self.capacity),
            flights: Flights::new(),
            refreshes: RefreshPlans::new(),
            back_offs: BackOffs::new(),
            history: History::new(self.capacity),
            route_loads: (0..if P::IS_KEYED { 1 } else { ROUTE_LABELS }).map(|_| RouteLoads::new()).collect(),
            direct_protection: DirectProtection {
                given: self.direct_protection,
                complete: Default::default(),
            },
            invalidations: Default::default(),
            filters: Filters {
                validator: self.validator,
                #[cfg(feature = "key-filter")]
                known_keys: Default::default(),
                scanner: Default::default(),
            },
            snapshot: self.snapshot,
            telemetry: Telemetry::new(&self.name, !P::IS_KEYED),
            advisor: Advisor::new(&self.name),
            settings: CacheSettings {
                load_timeout: self.load_timeout,
                hedges: self.hedges,
                min_absence_weight,
                invalidate_again_after: self.again_after,
                is_weighed: self.weighed,
            },
            maintenance: BackgroundTask::new(),
            name: self.name,
            protocol: self.protocol,
        }));
        super::do_not_store::watch_fallbacks(&cache.0);
        cache.start_maintenance(Moment::now());
        cache.0.telemetry.publish(cache.stats());
        if let Some((checked_at, snapshot)) = snapshot {
            tokio::spawn(cache.clone().restore(snapshot, checked_at));
        }
        Ok(cache)
    }
}

#[cfg(feature = "redis")]
impl<P: Storage> CacheBuilder<P> {
    /// Shares entries, loads and invalidations with every cache of the same name on the Redis at `url`.
    ///
    /// [`RedisLink`] lists the forms of URL. Invalidations reach other nodes by how a key serializes, and nodes
    /// share an entry only if its key also hashes alike on them.
    ///
    /// # Errors
    /// If the URL is malformed. An unreachable Redis is not an error.
    ///
    /// ```no_run
    /// # use tower_stampede::{Cache, ConfigError};
    /// # #[tokio::main] async fn main() -> Result<(), ConfigError> {
    /// let cache = Cache::http("catalog").redis("redis://127.0.0.1:6379")?.build();
    /// # Ok(()) }
    /// ```
    pub fn redis(self, url: impl AsRef<str>) -> Result<Self, ConfigError>
    where
        P::Key: Serialize,
        P::Value: Serialize + DeserializeOwned,
    {
        RedisLink::new(url).map(|link| self.redis_link(&link))
    }

    /// As [`redis`](Self::redis), over a link that other caches may share.
    pub fn redis_link(mut self, link: &RedisLink) -> Self
    where
        P::Key: Serialize,
        P::Value: Serialize + DeserializeOwned,
    {
        (self.codec, self.link) = (Some(Codec::new(P::IS_KEYED)), Some(link.clone()));
        self.shares_entries = true;
        self
    }

    /// Shares only invalidations with the caches of the same name on `link`, for values that cannot be serialized.
    /// Each node loads its own values, and Redis never sees one.
    ///
    /// ```no_run
    /// # use {std::sync::Arc, tower_stampede::{Cache, RedisLink, Values}};
    /// # #[tokio::main] async fn main() -> Result<(), tower_stampede::ConfigError> {
    /// struct TenantClient; // It holds sockets.
    ///
    /// let link = RedisLink::new("redis://127.0.0.1")?;
    /// let clients: Cache<Values<u64, Arc<TenantClient>>> = Cache::values("clients").invalidations_via(&link).build();
    /// clients.invalidate(&7).await; // on every node
    /// # Ok(()) }
    /// ```
    pub fn invalidations_via(mut self, link: &RedisLink) -> Self
    where
        P::Key: Serialize,
    {
        self.codec.get_or_insert_with(Codec::of_keys);
        (self.link, self.shares_entries) = (Some(link.clone()), false);
        self
    }

    /// The most that a request or an invalidation waits for a Redis that is silent or slower than usual. The default
    /// is 50 ms. The usual round trip, up to 250 ms, and the time for transfers come on top, up to 1 s in all.
    pub fn redis_budget(mut self, budget: Duration) -> Self {
        self.budget = budget;
        self.check(!budget.is_zero(), "redis_budget", "must not be zero")
    }
}

impl<P: Storage> fmt::Debug for CacheBuilder<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CacheBuilder").field(&self.name).finish()
    }
}
