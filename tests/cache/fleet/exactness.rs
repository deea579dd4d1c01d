//! An invalidation costs its own names, and a bounded amount of Redis's memory.

use super::{Node, PATIENT, keys};
use crate::source::*;
use std::ops::Range;
use testkit::{Link, Proxy, Redis};
use tokio::time::{MissedTickBehavior, interval};
use tower_stampede::Lifetime;

async fn invalidate_keys(node: &Node, keys: Range<u64>) {
    for first in keys.step_by(10_000) {
        (first..first + 10_000).for_each(|key| drop(node.cache.invalidate(&key)));
        eventually("they are sent", async || node.redis().pending_invalidations == 0).await;
    }
}

#[tokio::test]
async fn ten_thousand_unrelated_invalidations_a_second_cost_no_value_in_memory_or_in_redis() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(20)));
    let start = async || {
        let tags = |row: &Option<Row>| {
            row.iter().flat_map(|row| (0..10).map(|tag| format!("{}/{tag}", row.key))).collect::<Vec<_>>()
        };
        let cache = rows().tags_of(tags).redis(redis.url()).unwrap().redis_budget(PATIENT);
        Node::with(cache, Lifetime::new(secs(600)).stale_if_error(secs(600)).soft_timeout(MINUTE), &source)
            .await
    };
    let (writer, warm) = (start().await, start().await);
    let invalidate = async {
        let mut ticks = interval(millis(10));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // They fit in the log, however long the reads take.
        for name in ABSENT..ABSENT + 40_000 {
            if name % 50 == 0 {
                ticks.tick().await;
            }
            drop((writer.cache.invalidate(&name), writer.cache.invalidate_tag(name.to_string())));
        }
        std::future::pending().await
    };
    let read = async {
        for first in (0..1000).step_by(20) {
            tokio::join!(warm.read_all(first..first + 10), writer.read_all(first + 10..first + 20));
        }
        tokio::join!(warm.settle(), writer.settle());
        warm.cache.expire(&0).await;
        source.fail(Fault::Down);
        for node in [&warm, &start().await] {
            assert_eq!(node.read_all(0..1000).await, [1; 1000]);
        }
    };
    tokio::select! { () = invalidate => {}, () = read => {} }
    assert_eq!((source.calls(), warm.cache.stats().memory_hits), (1002, 499));
}

async fn logs_take_under_five_megabytes(url: &str, primaries: &[&Redis]) {
    let node = Node::start(url, &Source::default()).await;
    invalidate_keys(&node, 0..150_000).await;
    let bytes_of_logs = |redis: &&Redis| -> u64 {
        keys(redis, "")
            .iter()
            .map(|key| redis.run::<u64>(&["MEMORY", "USAGE", key, "SAMPLES", "0"]).unwrap())
            .sum()
    };
    let bytes: u64 = primaries.iter().map(bytes_of_logs).sum();
    println!("{bytes} bytes");
    assert!((1_000_000..5_000_000).contains(&bytes), "{bytes} bytes");
}

#[tokio::test]
async fn the_log_is_small() {
    let redis = Redis::start().unwrap();
    logs_take_under_five_megabytes(&redis.url(), &[&redis]).await;
}

#[cfg(feature = "cluster")]
#[tokio::test]
async fn the_logs_of_a_cluster_are_no_larger_together() {
    let cluster = testkit::Cluster::start().unwrap();
    let primaries: Vec<_> = cluster.servers.iter().filter(|server| server.is_primary()).collect();
    logs_take_under_five_megabytes(&cluster.url(), &primaries).await;
}

#[tokio::test]
async fn a_node_that_falls_off_the_log_confirms_its_memory_in_redis_and_costs_nobody_a_load() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let (proxy, writer) = (Proxy::start(redis.addr()).unwrap(), Node::start(&redis.url(), &source).await);
    let cache = rows().redis(proxy.url()).unwrap().redis_budget(PATIENT).fresh_while_cut_off(millis(1));
    let away = Node::with(cache, secs(600), &source).await;
    away.read_all(0..100).await;
    away.settle().await;
    proxy.set(Link::Refuse);
    source.write(0, 2);
    writer.cache.invalidate(&0).await;
    invalidate_keys(&writer, ABSENT..ABSENT + 110_000).await;

    proxy.set(Link::Pass);
    away.wait_for_link(true).await;
    assert_eq!((away.read(0).await, away.read_all(1..100).await, source.calls()), (2, vec![1; 99], 101));
    assert_eq!((away.redis().gaps, away.redis().resets, writer.redis().gaps), (1, 0, 0));
}

#[tokio::test]
async fn too_many_invalidations_for_a_redis_that_is_down_become_one_of_everything() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let (writer, other) =
        (Node::start(&proxy.url(), &source).await, Node::start(&redis.url(), &source).await);
    other.fill(0).await;
    proxy.set(Link::Refuse);
    writer.wait_for_link(false).await;
    source.write(0, 2);
    (0..270_000).for_each(|key| drop(writer.cache.invalidate(&key)));
    assert!(writer.redis().overflows == 1 && writer.redis().pending_invalidations < 10_000);
    proxy.set(Link::Pass);
    other.comes_to_read(0, 2).await;
}
