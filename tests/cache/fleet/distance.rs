//! A healthy Redis gives hits with the default budget, also when it is far away or has much to send.

use super::{Node, PATIENT, keys};
use crate::{logs::Logs, source::*};
use bytes::Bytes;
use futures_util::future::join_all;
use rand::{Rng, SeedableRng, rngs::StdRng};
use testkit::{Link, Proxy, Redis};
use tokio::time::sleep;
use tower_stampede::Cache;

#[tokio::test]
async fn a_cold_node_reads_large_values_together() {
    let redis = Redis::start_with(&["--client-output-buffer-limit", "pubsub", "1mb", "0", "0"]).unwrap();
    let mut value = vec![0; 1 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut value);
    let (value, builder) = (Bytes::from(value), || Cache::values("large").redis(redis.url()).unwrap());
    let (warm, cold) = (builder().redis_budget(PATIENT).build(), builder().build());
    for key in 0..64 {
        let value = value.clone();
        warm.get_or_load(key, secs(600), async || Ok::<_, Fault>(value)).await.unwrap();
        eventually("it is stored", async || keys(&redis, "entry").len() > key).await;
    }
    let reads =
        join_all((0..64usize).map(|key| cold.get_or_load(key, secs(600), async || Err(Fault::Down)))).await;
    assert!(reads.into_iter().all(|read| read.is_ok_and(|read: Bytes| read == value)), "{:?}", cold.stats());
}

#[tokio::test]
async fn a_cold_node_reads_thousands_of_values_at_once() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let warm = Node::start(&redis.url(), &source).await;
    for first in (0..5000).step_by(500) {
        warm.read_all(first..first + 500).await;
    }
    warm.settle().await;
    let cold = Node::with(rows().redis(redis.url()).unwrap(), MINUTE, &source).await;
    cold.read_all(0..5000).await;
    assert_eq!((cold.cache.stats().redis_hits, source.calls()), (5000, 5000));
}

#[tokio::test]
async fn a_distant_node_fills_hits_and_invalidates() {
    for (distance, invalidates) in [(60, false), (30, true), (60, true)] {
        let (redis, source) = (Redis::start().unwrap(), Source::default());
        let proxy = Proxy::start(redis.addr()).unwrap();
        proxy.set(Link::Delay(millis(distance)));
        let node = Node::with(rows().max_entries(0).redis(proxy.url()).unwrap(), MINUTE, &source).await;
        let invalidate = async {
            for key in ABSENT..u64::MAX {
                drop(invalidates.then(|| node.cache.invalidate(&key)));
                sleep(millis(10)).await;
            }
        };
        let read = async {
            node.read_all(0..20).await;
            node.settle().await;
            for key in 0..20 {
                node.read(key).await;
            }
            assert!(node.cache.invalidate(&0).await.in_redis());
        };
        tokio::select! { () = invalidate => {}, () = read => {} }
        assert_eq!((node.cache.stats().redis_hits, source.calls()), (20, 20), "{distance} ms");
    }
}

#[tokio::test]
async fn a_redis_that_is_too_far_away_does_not_count_as_connected_and_the_log_says_why() {
    let ((logs, _guard), redis) = (Logs::capture(), Redis::start().unwrap());
    let proxy = Proxy::start(redis.addr()).unwrap();
    proxy.set(Link::Delay(millis(350)));
    let node = Node::with(rows().redis(proxy.url()).unwrap(), MINUTE, &Source::default()).await;
    node.read_all(0..10).await;
    node.wait_for_link(false).await;
    assert_eq!((node.redis().missed_budgets, logs.lines_with("raise `redis_budget`").len()), (10, 1));
}
