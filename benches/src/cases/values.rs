//! A cache with no service: `get_or_load`, batches and invalidation.

use super::OURS;
use std::convert::Infallible;
use tower_stampede::{Cache, Lifetime, Values};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    keys::Keys,
    measure::{Case, Contender, block_on, hitting},
};

pub type Numbers = Cache<Values<u64, u64>>;

/// Reads `key`, whose value is the key itself.
pub async fn get(cache: &Numbers, key: u64, loads: Loads) {
    let load = async move || {
        loads.add();
        Ok::<_, Infallible>(key)
    };
    assert_eq!(cache.get_or_load(key, HOUR, load).await.expect("an answer"), key);
}

fn alone(name: &'static str, ours: Contender) -> Case {
    Case { name, goal: Goal::default(), ours, rivals: Vec::new() }
}

pub fn hit(name: &'static str, keys: Keys) -> Case {
    let ours = |loads| (Cache::values("bench").build(), loads);
    let moka =
        |loads| (moka::future::Cache::builder().max_capacity(10_000).time_to_live(HOUR).build(), loads);
    Case {
        name,
        goal: Goal::default(),
        ours: hitting(OURS, keys, ours, async |(cache, loads), key| get(cache, key as u64, *loads).await),
        rivals: vec![hitting("moka `get_with`", keys, moka, async |(cache, loads), key| {
            cache.get_with(key, async { loads.add() }).await
        })],
    }
}

pub fn absent(name: &'static str, keys: Keys) -> Case {
    let build = |loads| (Cache::values("bench").none_is_absent().build(), loads);
    let get = async |(cache, loads): &mut (Cache<Values<usize, Option<u64>>>, Loads), key| {
        let loads = *loads;
        let load = async move || {
            loads.add();
            Ok::<_, Infallible>(None)
        };
        cache.get_or_load(key, Lifetime::from(HOUR).absent_for(HOUR), load).await.expect("an answer")
    };
    alone(name, hitting(OURS, keys, build, get))
}

/// The time per key of batches of `size` keys, which all hit.
pub fn batch(name: &'static str, size: u64) -> Case {
    let loads = Loads::default();
    let get = async move |cache: &mut Numbers, number: u64| {
        if number.is_multiple_of(size) {
            let load = move |keys: Vec<u64>| loads.yielding(keys.into_iter().map(|key| (key, key)));
            assert!(cache.get_many_or_load(0..size, HOUR, load).await.iter().all(Result::is_ok));
        }
    };
    let mut cache = Cache::values("bench").build();
    block_on(get(&mut cache, 0));
    alone(name, Contender::new(OURS, cache, get).sparing(loads))
}

pub fn invalidate(name: &'static str) -> Case {
    let cache: Numbers = Cache::values("bench").build();
    alone(name, Contender::new(OURS, cache, async |cache, key| cache.invalidate(&key).await))
}
