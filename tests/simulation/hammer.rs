//! The flight and the memory tier under real threads, with callers who leave at random.

use crate::terms::ms;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{
    io,
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};
use testkit::CallCounter;
use tokio::{
    task::{JoinSet, yield_now},
    time::{sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, CacheBuilder, Error, Keyed, Lifetime, SingleFlightLayer, SwrLayer};

const CALLERS: u64 = 32;
const CALLS_EACH: usize = 1000;
const LOAD_TIMEOUT: Duration = ms(20);

/// Shorter than the default load timeout, which would otherwise come to the rescue.
const STRANDED_AFTER: Duration = Duration::from_secs(25);

#[derive(Clone, Copy)]
struct Request {
    key: usize,
    /// How often its load lets other tasks run.
    yields: u32,
    fate: Fate,
}

#[derive(Clone, Copy)]
enum Fate {
    Answers,
    Fails,
    Panics,
    Hangs,
}

struct Value {
    key: usize,
    version: u64,
    weight: usize,
}

type Hammered = Keyed<Request, usize, Arc<Value>>;

#[derive(Default)]
struct Record {
    version: AtomicU64,
    /// The highest version whose invalidation has returned.
    announced: AtomicU64,
    loads: CallCounter,
}

struct Backend {
    records: Vec<Record>,
    /// The loads of all keys.
    loads: CallCounter,
}

impl Backend {
    async fn load(self: Arc<Self>, Request { key, yields, fate }: Request) -> io::Result<Arc<Value>> {
        let record = &self.records[key];
        let _in_flight = record.loads.begin();
        let version = record.version.load(SeqCst);
        let weight = 1 + (self.loads.begin().number() - 1) % 20;
        pass_time(yields).await;
        match fate {
            Fate::Answers => Ok(Arc::new(Value { key, version, weight })),
            Fate::Fails => Err(io::Error::other("as planned")),
            Fate::Panics => resume_unwind(Box::new("as planned")),
            Fate::Hangs => std::future::pending().await,
        }
    }
}

async fn pass_time(yields: u32) {
    for _ in 0..yields {
        yield_now().await;
    }
}

#[derive(Clone, Copy)]
enum Through {
    /// `get_or_load`, batches and `SwrLayer`, which share their flights.
    Store(Lifetime),
    /// The same with loads that hang. It has no batches, whose task drops a load just after its flight times out.
    StoreWithHangs(Lifetime),
    SingleFlight,
}

#[derive(Clone)]
struct Caller {
    cache: Cache<Hammered>,
    backend: Arc<Backend>,
    through: Through,
}

#[derive(Default, Debug)]
struct Counts {
    answered: AtomicU64,
    cancelled: AtomicU64,
}

impl Caller {
    async fn run(self, mut rng: StdRng, counts: Arc<Counts>) {
        for _ in 0..CALLS_EACH {
            let key = rng.random_range(0..self.backend.records.len());
            let record = &self.backend.records[key];
            if rng.random_ratio(1, 5) {
                let version = record.version.fetch_add(1, SeqCst) + 1;
                self.cache.invalidate(&key).await;
                record.announced.fetch_max(version, SeqCst);
            }
            let fate = match rng.random_range(0..2000) {
                0..2 if !matches!(self.through, Through::Store(_)) => Fate::Hangs,
                2..60 => Fate::Panics,
                60..200 => Fate::Fails,
                _ => Fate::Answers,
            };
            let (request, owed) =
                (Request { key, yields: rng.random_range(0..4), fate }, record.announced.load(SeqCst));
            let (leaves, patience) = (rng.random_ratio(1, 4), rng.random_range(0..3));
            tokio::select! {
                biased;
                reply = timeout(STRANDED_AFTER, self.call(request, rng.random_range(0..3))) => {
                    if let Ok(value) = reply.expect("a caller was stranded") {
                        assert_eq!(value.key, key);
                        assert!(value.version >= owed, "version {} after {owed} was announced", value.version);
                        counts.answered.fetch_add(1, SeqCst);
                    }
                }
                () = pass_time(patience), if leaves => drop(counts.cancelled.fetch_add(1, SeqCst)),
            }
        }
    }

    async fn call(&self, request: Request, way: u8) -> Result<Arc<Value>, Error> {
        let (cache, key, backend) = (&self.cache, request.key, self.backend.clone());
        let service = service_fn(move |request| backend.clone().load(request));
        match (self.through, way) {
            (Through::SingleFlight, _) => SingleFlightLayer::new(cache).layer(service).oneshot(request).await,
            (Through::Store(lifetime) | Through::StoreWithHangs(lifetime), 0) => {
                SwrLayer::new(cache, lifetime).layer(service).oneshot(request).await
            }
            (Through::Store(lifetime), 1) | (Through::StoreWithHangs(lifetime), _) => {
                cache.get_or_load(key, lifetime, move || service.oneshot(request)).await
            }
            (Through::Store(lifetime), _) => {
                let load = move |_| {
                    let loaded = service.clone().oneshot(request);
                    async move { loaded.await.map(|value| [(key, value)]) }
                };
                cache.get_many_or_load([key], lifetime, load).await.remove(0)
            }
        }
    }
}

/// With hedging, a stall of the machine would let two loads of a key overlap.
fn builder() -> CacheBuilder<Hammered> {
    Cache::keyed("hammered", |request: &Request| Some(request.key)).hedge(false)
}

fn fleeting() -> Lifetime {
    Lifetime::new(ms(2)).stale_while_revalidate(ms(2)).stale_if_error(ms(10))
}

/// Asserts all that holds of any cache: one load at a time, invalidation wins, nobody stranded, and no flight left.
async fn hammer(cache: &Cache<Hammered>, keys: usize, through: Through) {
    let records = (0..keys).map(|_| Record::default()).collect();
    let backend = Arc::new(Backend { records, loads: CallCounter::default() });
    let (caller, counts) =
        (Caller { cache: cache.clone(), backend: backend.clone(), through }, Arc::<Counts>::default());
    let callers = (0..CALLERS).map(|seed| caller.clone().run(StdRng::seed_from_u64(seed), counts.clone()));
    JoinSet::from_iter(callers).join_all().await;

    let landed = async {
        while cache.stats().flights > 0 {
            sleep(ms(5)).await;
        }
    };
    timeout(STRANDED_AFTER, landed).await.expect("a flight was left behind");
    assert!(backend.records.iter().all(|record| record.loads.peak() <= 1), "loads of one key overlapped");
    let seen = [counts.answered.load(SeqCst), counts.cancelled.load(SeqCst), backend.loads.calls() as u64];
    assert!(seen.iter().all(|&count| count > 500), "too few answers, cancellations or loads: {seen:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_few_hot_keys_load_one_at_a_time_and_strand_nobody() {
    hammer(&builder().build(), 3, Through::Store(fleeting())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_load_that_times_out_frees_its_key_and_its_waiters() {
    hammer(&builder().load_timeout(LOAD_TIMEOUT).build(), 3, Through::StoreWithHangs(fleeting())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn single_flight_loads_one_at_a_time_and_stores_nothing() {
    let cache = builder().load_timeout(LOAD_TIMEOUT).build();
    hammer(&cache, 3, Through::SingleFlight).await;
    assert_eq!(cache.stats().entries, 0);
}

/// Weighs what can still be served, and does not take the cache's word for it.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn memory_holds_its_capacity_while_weights_change() {
    const KEYS: usize = 300;
    const CAPACITY: u64 = 500;
    let (cache, lifetime) =
        (builder().max_weight(CAPACITY, |_, value| value.weight).build(), Lifetime::new(ms(600_000)));
    hammer(&cache, KEYS, Through::Store(lifetime)).await;

    let (stats, mut held) = (cache.stats(), 0);
    for key in 0..KEYS {
        let miss = || async { Err(io::Error::other("not in memory")) };
        held += cache.get_or_load(key, lifetime, miss).await.map_or(0, |value| value.weight as u64);
    }
    assert!(stats.evictions > 1000 && stats.entries <= stats.weight, "{stats:?}");
    assert!(0 < held && held <= stats.weight && stats.weight <= CAPACITY, "{held} is held: {stats:?}");
}
