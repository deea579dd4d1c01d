//! What is done to a healthy Redis loses nothing, and so costs next to no load.

use super::{Node, PATIENT};
use crate::source::*;
use std::sync::{Arc, Mutex};
use testkit::{Redis, wait_until};
use tokio::task::spawn_blocking;
use tower_stampede::{RedisLink, RedisLinkBuilder};

const KEYS: u64 = 6000;

/// Runs `upkeep` under a trickle of reads from Redis. Then a warm node and a cold one read every key.
async fn reloads_under_two_percent(
    link: impl Fn() -> RedisLinkBuilder,
    upkeep: impl FnOnce() + Send + 'static,
) {
    let source = Source::default();
    let start = async |entries| {
        let cache = rows().max_entries(entries).redis_link(&link().build().unwrap()).redis_budget(PATIENT);
        Node::with(cache, secs(600), &source).await
    };
    let (warm, forgetful) = (start(2 * KEYS).await, start(0).await);
    for first in (0..KEYS).step_by(500) {
        warm.read_all(first..first + 500).await;
    }
    warm.settle().await;

    let (upkeep, mut key) = (spawn_blocking(upkeep), 0);
    while !upkeep.is_finished() {
        key += 1;
        assert_eq!(forgetful.read(key % KEYS).await, 1);
        tokio::time::sleep(millis(50)).await;
    }
    upkeep.await.unwrap();
    for node in [&warm, &forgetful] {
        eventually("it is in use again", async || node.cache.invalidate_tag("other").await.in_redis()).await;
        let stats = node.redis();
        assert_eq!((stats.repairs, stats.gaps, stats.resets), (0, 0, 0), "memory is distrusted");
    }
    for node in [warm, start(0).await] {
        for first in (0..KEYS).step_by(500) {
            assert_eq!(node.read_all(first..first + 500).await, [1; 500]);
        }
    }
    let reloads = source.calls() as u64 - KEYS;
    println!("{reloads} of {KEYS} were loaded again");
    assert!(reloads < KEYS / 50, "{reloads} were loaded again");
}

fn link_to(url: &str) -> impl Fn() -> RedisLinkBuilder {
    move || RedisLink::builder(url).unwrap()
}

#[tokio::test]
async fn a_backup() {
    let redis = Arc::new(Redis::start().unwrap());
    let server = redis.clone();
    reloads_under_two_percent(link_to(&redis.url()), move || {
        let id = server.info("master_replid").unwrap();
        server.back_up().unwrap();
        assert_ne!(server.info("master_replid").unwrap(), id, "it was not taken for a replica");
    })
    .await;
}

#[tokio::test]
async fn a_saved_restart() {
    let redis = Arc::new(Mutex::new(Redis::start().unwrap()));
    let (url, server) = (redis.lock().unwrap().url(), redis.clone());
    reloads_under_two_percent(link_to(&url), move || {
        let mut server = server.lock().unwrap();
        server.save().unwrap();
        server.restart_from_snapshot().unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_lossless_failover_behind_one_name() {
    let primary = Redis::start().unwrap();
    let servers = Arc::new((Redis::replica_of(&primary).unwrap(), primary));
    let address = Arc::new(Mutex::new(servers.1.addr()));
    let link = || {
        let address = address.clone();
        let link = RedisLink::builder("redis://cache.invalid").unwrap();
        link.resolver(move |_, _| std::future::ready(Ok(vec![*address.lock().unwrap()])))
    };
    let (both, name) = (servers.clone(), address.clone());
    reloads_under_two_percent(link, move || {
        let (replica, primary) = &*both;
        primary.run::<()>(&["FAILOVER"]).unwrap();
        wait_until("the failover", secs(30), || Ok(replica.is_primary())).unwrap();
        *name.lock().unwrap() = replica.addr();
    })
    .await;
}

#[cfg(feature = "sentinel")]
#[tokio::test]
async fn a_failover_by_sentinels_that_loses_nothing() {
    let sentinel = Arc::new(Mutex::new(testkit::Sentinel::start().unwrap()));
    let (url, servers) = (sentinel.lock().unwrap().url(), sentinel.clone());
    reloads_under_two_percent(link_to(&url), move || {
        let mut sentinel = servers.lock().unwrap();
        let primary = sentinel.primary().unwrap();
        primary.wait_for_replica().unwrap();
        primary.kill();
        sentinel.wait_for_primary().unwrap();
    })
    .await;
}

#[cfg(feature = "cluster")]
#[tokio::test]
async fn moved_hash_slots() {
    let cluster = Arc::new(testkit::Cluster::start().unwrap());
    let servers = cluster.clone();
    reloads_under_two_percent(link_to(&cluster.url()), move || {
        (0..4).for_each(|index| servers.move_slot_of(&format!("{{rows:v2:{index}/16}}")).unwrap());
    })
    .await;
}
