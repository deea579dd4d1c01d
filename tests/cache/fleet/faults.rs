//! Redis is optional at every moment.

use super::{Node, keys};
use crate::{logs::Logs, source::*};
use futures_util::{FutureExt, future::join_all};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::time::Duration;
use testkit::{Link, Proxy, Redis};
use tokio::time::{Instant, sleep, timeout};
use tower_stampede::Lifetime;

const BUDGET: Duration = millis(50);

/// For the scheduler. Anything that waited for the link to time out would take a second.
const SLACK: Duration = millis(300);

#[derive(Clone, Copy, Debug)]
enum Outage {
    Killed,
    Frozen,
    Silent,
    ReadOnly,
}

impl Outage {
    fn set(self, on: bool, redis: &mut Redis, proxy: &Proxy) {
        match (self, on) {
            (Self::Killed, true) => redis.kill(),
            (Self::Killed, false) => redis.restart().unwrap(),
            (Self::Frozen, true) => redis.freeze().unwrap(),
            (Self::Frozen, false) => redis.thaw().unwrap(),
            (Self::Silent, _) => proxy.set(if on { Link::BlackHole } else { Link::Pass }),
            (Self::ReadOnly, true) => {
                redis.run(&["REPLICAOF", "127.0.0.1", &redis.port().to_string()]).unwrap()
            }
            (Self::ReadOnly, false) => redis.run(&["REPLICAOF", "NO", "ONE"]).unwrap(),
        }
    }
}

async fn within_budget<T>(call: impl Future<Output = T>) -> T {
    timeout(BUDGET + SLACK, call).await.expect("it spent more than the budget on Redis")
}

#[tokio::test]
async fn an_outage_costs_the_budget_then_nothing_and_is_logged_once_each_way() {
    for outage in [Outage::Killed, Outage::Frozen, Outage::Silent, Outage::ReadOnly] {
        let ((logs, _guard), mut redis, source) =
            (Logs::capture(), Redis::start().unwrap(), Source::default());
        let proxy = Proxy::start(redis.addr()).unwrap();
        let node = Node::with(rows().redis(proxy.url()).unwrap(), MINUTE, &source).await;
        node.fill(0).await;

        outage.set(true, &mut redis, &proxy);
        assert_eq!(node.read(0).now_or_never(), Some(1), "a hit waits for nothing");
        assert_eq!(within_budget(node.read_all(1..20)).await, [1; 19]);
        source.write(0, 2);
        assert!(!within_budget(node.cache.invalidate(&0)).await.in_redis(), "{outage:?}");
        assert_eq!(within_budget(node.read(0)).await, 2);

        node.wait_for_link(false).await;
        assert_eq!(at_once(node.read(20)).await, Some(1));
        assert!(node.cache.invalidate(&0).now_or_never().is_some());
        assert_eq!(node.redis().pending_invalidations, 1);
        sleep(secs(1)).await;

        outage.set(false, &mut redis, &proxy);
        let returned = Instant::now();
        node.wait_for_link(true).await;
        println!("{outage:?}: in use again after {:?}", returned.elapsed());
        assert!(returned.elapsed() < secs(1), "{outage:?}: in use again after {:?}", returned.elapsed());
        assert_eq!(node.redis().pending_invalidations, 0);
        assert_eq!(
            (logs.lines_with("Redis is down").len(), logs.lines_with("Redis is up").len()),
            (1, 1),
            "{outage:?}"
        );
    }
}

#[tokio::test]
async fn a_redis_that_is_absent_or_silent_at_start_is_used_when_it_comes() {
    for outage in [Outage::Killed, Outage::Frozen] {
        let (mut redis, source) = (Redis::start().unwrap(), Source::default());
        let proxy = Proxy::start(redis.addr()).unwrap();
        outage.set(true, &mut redis, &proxy);
        let cache = rows().redis(proxy.url()).unwrap().build();
        let read = |key| {
            let source = source.clone();
            cache.get_or_load(key, MINUTE, move || source.load(key))
        };
        assert!(within_budget(read(0)).await.is_ok());
        assert!(!cache.ready().await);

        outage.set(false, &mut redis, &proxy);
        eventually("Redis is filled", async || {
            read(rand::random()).await.is_ok() && !keys(&redis, "entry").is_empty()
        })
        .await;
    }
}

#[tokio::test]
async fn a_slow_redis_costs_the_budget_and_still_spreads_invalidations() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let (slow, other) = (
        Node::with(rows().redis(proxy.url()).unwrap(), MINUTE, &source).await,
        Node::start(&redis.url(), &source).await,
    );
    other.fill(0).await;
    proxy.set(Link::Delay(millis(200)));
    assert_eq!(within_budget(slow.read_all(0..50)).await, [1; 50]);
    source.write(0, 2);
    assert!(!within_budget(slow.cache.invalidate(&0)).await.in_redis());
    other.comes_to_read(0, 2).await;
}

#[tokio::test]
async fn a_full_redis_still_serves_and_spreads_invalidations_and_holds_nobody_up() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(300)));
    let [one, other] = Node::several(&redis.url(), MINUTE, &source).await;
    one.fill(0).await;
    redis.configure(&[("maxmemory-policy", "noeviction"), ("maxmemory", "1")]).unwrap();
    assert_eq!((other.read(0).await, source.calls()), (1, 1));
    assert_eq!((tokio::join!(one.read(1), other.read(1)), source.peak()), ((1, 1), 2));
    assert_eq!((one.redis().errors, one.redis().connected), (1, true));

    source.write(0, 2);
    assert!(one.cache.invalidate(&0).await.in_redis());
    other.comes_to_read(0, 2).await;
}

#[tokio::test]
async fn a_flush_does_not_let_a_stampede_through() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(millis(200)));
    let nodes = Node::several::<4>(&redis.url(), MINUTE, &source).await;
    for (key, wipe) in
        (1..).zip([&["FLUSHALL"][..], &["SCRIPT", "FLUSH"], &["SET", &keys(&redis, "log")[0], "spoiled"]])
    {
        redis.run::<()>(wipe).unwrap();
        assert_eq!(join_all(nodes.iter().map(|node| node.read(key))).await, [1; 4]);
        assert_eq!(source.calls() as u64, key, "{wipe:?}");
    }
}

#[tokio::test]
async fn an_evicting_redis_costs_only_misses_and_says_so() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let node = Node::with(rows().max_entries(0).redis(redis.url()).unwrap(), MINUTE, &source).await;
    node.fill(0).await;
    let room = redis.info("used_memory").unwrap().parse::<u64>().unwrap() + 200_000;
    redis.configure(&[("maxmemory-policy", "allkeys-random"), ("maxmemory", &room.to_string())]).unwrap();
    for key in 0..2000 {
        let (written, version) = (key % 20, key + 2);
        source.write(written, version);
        node.cache.invalidate(&written).await;
        assert_eq!(node.read_all([written, key + 20]).await, [version, 1]);
    }
    eventually("evictions are reported", async || {
        node.redis().evicted_keys > 0 && node.redis().fragmentation > 0.0
    })
    .await;
}

#[tokio::test]
async fn a_wrong_password_is_loud_once_and_requests_are_still_served() {
    let ((logs, _guard), redis) = (Logs::capture(), Redis::start().unwrap());
    redis.run::<()>(&["ACL", "SETUSER", "app", "on", ">right", "~*", "&*", "+@all"]).unwrap();
    redis.run::<()>(&["ACL", "SETUSER", "meek", "on", ">hunter2", "~*", "&*", "+@all", "-mget"]).unwrap();
    for (errors, user) in [(1, "app"), (2, "meek")] {
        let node = Node::start(&format!("redis://{user}:hunter2@{}", redis.addr()), &Source::default()).await;
        assert_eq!(at_once(node.read(1)).await, Some(1));
        sleep(millis(600)).await;
        assert_eq!(logs.lines_with("ERROR").len(), errors, "{:?}", logs.lines_with(""));
    }
    assert_eq!(logs.lines_with("hunter2"), [""; 0]);
}

#[tokio::test]
async fn cancelled_reads_on_a_slow_link_never_shift_replies() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let (proxy, mut random) = (Proxy::start(redis.addr()).unwrap(), StdRng::seed_from_u64(1));
    let cache = rows().max_entries(0).redis(proxy.url()).unwrap().redis_budget(millis(15));
    let node = Node::with(cache, Lifetime::new(MINUTE), &source).await;
    let mut answered = 0;
    while answered < 2000 || node.cache.stats().redis_hits < 200 {
        proxy.set(Link::Delay(millis(random.random_range(0..12))));
        // `read` checks that each row is its own key's.
        let read = |_| timeout(millis(random.random_range(0..30)), node.read(random.random_range(0..100)));
        answered += join_all((0..50).map(read)).await.into_iter().flatten().count();
    }
    assert!(source.calls() >= 100);
}
