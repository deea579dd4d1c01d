//! What a miss costs, and the hits that must stay nearly as cheap as a plain one. The backend yields once.

use super::{OURS, calling, http, values::Numbers};
use anyhow::Result;
use std::{convert::Infallible, future::pending, time::Duration};
use tower::{Layer, service_fn};
use tower_stampede::{Cache, Lifetime, StampedeLayer};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    measure::{Case, Contender, block_on, one_thread_runtime},
};

const CAPACITY: u64 = 10_000;

/// A hit may take 1.5 times as long as a plain one.
const NEARLY_AS_FAST: Goal = Goal::lead(1.0 / 1.5);

pub fn cases() -> Result<Vec<Case>> {
    let batch = |name, size| Case {
        name,
        goal: Goal::lead(1.0),
        ours: batches(size),
        rivals: vec![preset("a single miss", CAPACITY)],
    };
    Ok(vec![
        Case { goal: Goal::lead(2.0), ..keyed("`Keyed` miss, full at 10,000", CAPACITY) },
        http::miss("HTTP miss, 1 KiB, full"),
        batch("batch of 16 misses, per key", 16),
        batch("batch of 1,000 misses, per key", 1000),
        Case { name: "stale hit", goal: NEARLY_AS_FAST, ours: stale_hit(), rivals: vec![plain_hit()] },
        Case {
            name: "hit while Redis is down",
            goal: NEARLY_AS_FAST,
            ours: hit_without_redis()?,
            rivals: vec![plain_hit()],
        },
    ])
}

/// Every key is new, and the cache is full.
pub fn keyed(name: &'static str, capacity: u64) -> Case {
    Case { name, goal: Goal::default(), ours: preset(OURS, capacity), rivals: vec![moka(capacity)] }
}

fn full_cache(capacity: u64) -> Numbers {
    let cache = Cache::values("bench").max_entries(capacity).build();
    let load = async |keys: Vec<u64>| Ok::<_, Infallible>(keys.into_iter().map(|key| (key, key)));
    block_on(cache.get_many_or_load((0..capacity).map(|key| !key), HOUR, load));
    cache
}

fn preset(name: &'static str, capacity: u64) -> Contender {
    let loads = Loads::default();
    let backend = service_fn(move |key: u64| loads.yielding(key));
    calling(name, StampedeLayer::new(&full_cache(capacity), HOUR).layer(backend)).spawning()
}

/// The task makes its load outlive the caller, as ours does.
fn moka(capacity: u64) -> Contender {
    let (cache, loads) =
        (moka::future::Cache::builder().max_capacity(capacity).time_to_live(HOUR).build(), Loads::default());
    one_thread_runtime().block_on(async {
        for key in 0..capacity {
            cache.insert(!key, key).await;
        }
    });
    let get = async move |cache: &mut moka::future::Cache<u64, u64>, key| {
        let cache = cache.clone();
        tokio::spawn(async move { cache.try_get_with(key, loads.yielding(key)).await })
            .await
            .expect("no panic")
    };
    Contender::new("moka `try_get_with` in a task", cache, get).spawning()
}

fn batches(size: u64) -> Contender {
    let loads = Loads::default();
    let get = async move |cache: &mut Numbers, first: u64| {
        if first.is_multiple_of(size) {
            let load = move |keys: Vec<u64>| loads.yielding(keys.into_iter().map(|key| (key, key)));
            assert!(cache.get_many_or_load(first..first + size, HOUR, load).await.iter().all(Result::is_ok));
        }
    };
    Contender::new(OURS, full_cache(CAPACITY), get).spawning()
}

/// Times hits on a key that is loaded once. No later load ends.
fn hits(name: &'static str, cache: Numbers, lifetime: Lifetime, then: impl FnOnce(&Numbers)) -> Contender {
    block_on(cache.get_or_load(0, lifetime, async || Ok::<_, Infallible>(0))).expect("an answer");
    then(&cache);
    let get = async move |cache: &mut Numbers, _| {
        cache.get_or_load(0, lifetime, pending::<Result<_, Infallible>>).await.expect("a hit")
    };
    Contender::new(name, cache, get)
}

fn plain_hit() -> Contender {
    hits("a plain hit", Cache::values("bench").build(), HOUR.into(), |_| {})
}

fn stale_hit() -> Contender {
    let lifetime = Lifetime::new(Duration::from_millis(1)).stale_while_revalidate(HOUR);
    let cache = Cache::values("bench").load_timeout(HOUR).build();
    hits(OURS, cache, lifetime, |_| std::thread::sleep(Duration::from_millis(50)))
}

fn hit_without_redis() -> Result<Contender> {
    let redis = crate::remote::redis(&[])?;
    let cache: Numbers = Cache::values("bench").redis(redis.url())?.fresh_while_cut_off(HOUR / 2).build();
    anyhow::ensure!(block_on(cache.ready()), "Redis did not answer");
    Ok(hits(OURS, cache, HOUR.into(), |cache| {
        drop(redis);
        while cache.stats().redis.is_some_and(|redis| redis.connected) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }))
}
