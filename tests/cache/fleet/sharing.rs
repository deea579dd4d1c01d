//! What nodes share while Redis is well.

use super::{Node, PATIENT, keys};
use crate::{batches::Batches, source::*};
use futures_util::{FutureExt, future::join_all};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use testkit::Redis;
use tokio::time::{Instant, sleep, sleep_until};
use tower_stampede::{Cache, Lifetime, RedisLink};

#[tokio::test]
async fn five_hundred_cold_requests_over_four_nodes_make_one_load() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(200)));
    let nodes = Node::several::<4>(&redis.url(), MINUTE, &source).await;
    for (key, version) in [(1, Some(1)), (ABSENT, None)] {
        let replies = join_all((0..500).map(|caller| nodes[caller % 4].try_read(key))).await;
        assert!(replies.into_iter().all(|reply| reply.unwrap() == version));
    }
    assert_eq!(source.calls(), 2);
    assert_eq!(nodes.iter().map(|node| node.cache.stats().redis_hits).sum::<u64>(), 2 * 375);
}

#[tokio::test]
async fn an_invalidation_reaches_every_tier_of_every_node() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let [writer, warm] = Node::several(&redis.url(), MINUTE, &source).await;
    for (version, by) in [(2, "key"), (3, "tag"), (4, "all"), (5, "expire")] {
        warm.fill(1).await;
        source.write(1, version);
        let invalidation = match by {
            "key" => writer.cache.invalidate(&1),
            "tag" => writer.cache.invalidate_tag("odd"),
            "all" => writer.cache.invalidate_all(),
            _ => writer.cache.expire(&1),
        };
        assert!(invalidation.await.in_redis());
        assert_eq!(Node::start(&redis.url(), &source).await.fill(1).await, Some(version), "by {by}");
        warm.comes_to_read(1, version).await;
    }
    assert_eq!(source.calls(), 5);
}

#[tokio::test]
async fn an_invalidation_costs_redis_no_call_from_the_nodes_that_hear_it() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let nodes = Node::several::<8>(&redis.url(), MINUTE, &source).await;
    join_all(nodes.iter().map(|node| node.read(299))).await;
    source.write(299, 2);
    redis.run::<()>(&["CONFIG", "RESETSTAT"]).unwrap();
    let began = Instant::now();
    for key in 0..300 {
        nodes[0].cache.invalidate(&key).await;
        sleep(millis(1)).await;
    }
    let stats: String = redis.run(&["INFO", "commandstats"]).unwrap();
    let syncs: u128 =
        stats.split("cmdstat_evalsha:calls=").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let heartbeats = 8 * (began.elapsed().as_millis() / 250 + 2);
    assert!((300..=300 + heartbeats).contains(&syncs), "{syncs} syncs");
    join_all(nodes.iter().map(|node| node.comes_to_read(299, 2))).await;
}

#[tokio::test]
async fn another_nodes_earlier_load_never_answers_a_later_request() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(300)));
    let [loader, writer] = Node::several(&redis.url(), MINUTE, &source).await;
    let earlier = loader.start(1).await;
    eventually("the load has begun", async || source.calls() == 1).await;
    source.write(1, 2);
    writer.cache.invalidate(&1).await;
    assert_eq!((writer.read(1).await, earlier.await.unwrap().unwrap()), (2, Some(1)));
    assert_eq!((loader.read(1).await, source.calls(), source.peak()), (2, 2, 1));
}

#[tokio::test]
async fn a_key_invalidated_faster_than_it_loads_starves_no_node() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(50)));
    let nodes = Node::several::<3>(&redis.url(), MINUTE, &source).await;
    let mut reads = Vec::new();
    for version in 2..150 {
        let node = &nodes[version as usize % 3];
        source.write(1, version);
        node.cache.invalidate(&1).await;
        reads.push((version, node.start(1).await));
    }
    for (written, read) in reads {
        assert!(read.await.unwrap().unwrap() >= Some(written));
    }
    assert_eq!(source.peak(), 1);
}

#[tokio::test]
async fn moving_between_tiers_never_restarts_a_lifetime() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let [first, late] = Node::several(&redis.url(), Lifetime::new(secs(3)).jitter(0.0), &source).await;
    first.fill(1).await;
    let expiry = Instant::now() + secs(3);
    source.write(1, 2);
    sleep(secs(1)).await;
    assert_eq!(late.read(1).await, 1);
    sleep_until(expiry).await;
    assert_eq!(late.read(1).await, 2);
}

#[tokio::test]
async fn every_key_has_a_ttl_whatever_the_lifetime() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    for (key, lifetime) in (0..).zip([Duration::ZERO, Duration::from_micros(500), Duration::MAX]) {
        let [node] =
            Node::several(&redis.url(), Lifetime::new(lifetime).stale_if_error(lifetime), &source).await;
        node.cache.invalidate_at(&key, 1).await;
        assert_eq!(node.fill(key).await, Some(1));
    }
    sleep(millis(5)).await;
    assert_eq!(keys(&redis, "entry").len(), 1);
    for key in keys(&redis, "") {
        assert!((1..=2 * 365 * 86_400).contains(&redis.run::<i64>(&["TTL", &key]).unwrap()), "{key}");
    }
}

#[tokio::test]
async fn a_cold_node_serves_a_stale_copy_from_redis_as_the_windows_allow() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let brief = Lifetime::new(millis(50));
    for (key, lifetime) in [(1, brief.stale_while_revalidate(MINUTE)), (2, brief.stale_if_error(MINUTE))] {
        let [first, cold] = Node::several(&redis.url(), lifetime, &source).await;
        source.fail(None);
        first.fill(key).await;
        sleep(millis(50)).await;
        source.fail(Fault::Down);
        assert_eq!((cold.read_all([key; 5]).await, cold.cache.stats().stale_hits), (vec![1; 5], 5));
        cold.settle().await;
    }
    assert_eq!((source.calls(), keys(&redis, "entry").len()), (4, 2));
}

#[tokio::test]
async fn a_soft_timeout_serves_a_stale_copy_from_redis() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let lifetime = Lifetime::new(millis(50)).stale_if_error(MINUTE).soft_timeout(millis(500));
    let [first, cold] = Node::several(&redis.url(), lifetime, &source).await;
    first.fill(1).await;
    source.write(1, 2);
    source.take(secs(20));
    sleep(millis(50)).await;
    assert_eq!(cold.read_all([1, 1]).await, [1, 1]);
}

#[tokio::test]
async fn a_definite_answer_removes_the_copy_in_redis() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let [node] = Node::several(&redis.url(), Lifetime::new(millis(20)).stale_if_error(MINUTE), &source).await;
    node.fill(1).await;
    source.fail(Fault::Forbidden);
    sleep(millis(20)).await;
    assert!(node.try_read(1).await.is_err());
    node.settle().await;
    assert_eq!(keys(&redis, "entry"), [""; 0]);
}

#[tokio::test]
async fn a_floor_holds_on_every_node() {
    let (redis, replica) = (Redis::start().unwrap(), Source::default());
    let [writer, reader] = Node::several(&redis.url(), MINUTE, &replica).await;
    writer.cache.invalidate_at(&1, u64::MAX).await;
    writer.cache.invalidate_at(&2, 10).await;
    reader.cache.invalidate_at(&2, 9).await;
    for (key, version, stored) in [(1, u64::MAX - 1, 0), (2, 9, 0), (2, 10, 1)] {
        replica.write(key, version);
        assert_eq!((reader.fill(key).await, keys(&redis, "entry").len()), (Some(version), stored));
    }
}

#[tokio::test]
async fn an_entry_that_does_not_decode_is_a_miss_and_is_overwritten() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Renamed {
        id: u64,
        revision: u64,
    }

    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let fill = async || Node::start(&redis.url(), &source).await.fill(1).await;
    fill().await;
    let key = &keys(&redis, "entry")[0];
    let truncate = "redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, ARGV[1]))";
    let spoilers: [&[&str]; 6] = [
        &["SET", key, "garbage that is longer than any header of ours"],
        &["EVAL", truncate, "1", key, "-3"],
        &["EVAL", truncate, "1", key, "37"],
        &["SETRANGE", key, "0", "\x03"],
        &["EVAL", "redis.call('DEL', KEYS[1]) redis.call('LPUSH', KEYS[1], 'x')", "1", key],
        &[
            "EVAL",
            "redis.call('DEL', KEYS[1]) redis.call('HSET', KEYS[2], 'x', 'y')",
            "2",
            key,
            &key.replace("entry", "lease"),
        ],
    ];
    for (spoiled, spoiler) in (1..).zip(spoilers) {
        redis.run::<()>(spoiler).unwrap();
        assert_eq!(
            (fill().await, fill().await, source.calls()),
            (Some(1), Some(1), 1 + spoiled),
            "{spoiler:?}"
        );
    }

    let next_deploy = Cache::values("rows").redis(redis.url()).unwrap().redis_budget(PATIENT).build();
    let renamed =
        next_deploy.get_or_load(1u64, MINUTE, async || Ok::<_, Fault>(Some(Renamed { id: 1, revision: 7 })));
    assert_eq!(renamed.await.unwrap().unwrap().revision, 7);
}

#[tokio::test]
async fn a_value_that_serializes_as_nothing_never_becomes_an_absence() {
    let redis = Redis::start().unwrap();
    for _node in 0..2 {
        let exists = Cache::values("exists")
            .none_is_absent()
            .redis(redis.url())
            .unwrap()
            .redis_budget(PATIENT)
            .build();
        assert_eq!(exists.get_or_load(1, MINUTE, async || Ok::<_, Fault>(Some(()))).await.unwrap(), Some(()));
        eventually("it is stored", async || keys(&redis, "entry").len() == 1).await;
    }
}

#[tokio::test]
async fn caches_on_one_link_share_a_connection_and_nothing_else() {
    let redis = Redis::start().unwrap();
    let link = RedisLink::new(redis.url()).unwrap();
    let mut caches = Vec::new();
    for name in ["a", "a}:b {", "a%7D%3Ab%20%7B"] {
        let cache = Cache::values(name).redis_link(&link).redis_budget(PATIENT).build();
        assert_eq!(
            cache.get_or_load(1, MINUTE, async move || Ok::<_, Fault>(name.to_owned())).await.unwrap(),
            name
        );
        eventually("it is stored", async || keys(&redis, "entry").len() == caches.len() + 1).await;
        caches.push(cache);
    }
    let subscribers = || redis.run::<String>(&["CLIENT", "LIST", "TYPE", "pubsub"]).unwrap().lines().count();
    assert_eq!(subscribers(), 1);
    drop((caches, link));
    eventually("the connection is closed", async || subscribers() == 0).await;
}

#[tokio::test]
async fn batches_on_two_nodes_load_each_key_once() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(200)));
    let ([one, other, late], batches) =
        (Node::several(&redis.url(), MINUTE, &source).await, Batches::over(&source));
    let (up, down) =
        tokio::join!(batches.read(&one.cache, 0..200), batches.read(&other.cache, (100..300).rev()));
    assert_eq!((up, down), ((0..200).map(Some).collect(), (100..300).rev().map(Some).collect()));
    assert_eq!((batches.calls().len(), source.calls()), (2, 300));

    tokio::join!(one.settle(), other.settle());
    batches.read(&late.cache, 0..302).await;
    assert_eq!(batches.calls()[2..], [[300, 301]]);
}

#[tokio::test]
async fn refresh_ahead_keeps_a_key_fresh_on_four_nodes_through_twenty_lifetimes() {
    let (redis, source, lifetime) = (Redis::start().unwrap(), Source::taking(millis(60)), secs(1));
    let nodes = Node::several::<4>(&redis.url(), Lifetime::new(lifetime).refresh_ahead(10), &source).await;
    join_all(nodes.iter().map(|node| node.read(1))).await;
    let end = Instant::now() + lifetime * 20;
    while Instant::now() < end {
        assert!(nodes.iter().all(|node| node.read(1).now_or_never().is_some()), "a read waited");
        sleep(millis(100)).await;
    }
    println!("{} loads", source.calls());
    assert!((20..=30).contains(&source.calls()), "{} loads", source.calls());
    assert!(nodes.iter().all(|node| node.cache.stats().stale_hits == 0));
}
