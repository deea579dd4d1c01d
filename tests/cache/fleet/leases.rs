//! Who loads for the fleet, and what happens when it does not finish.

use super::{Node, PATIENT, keys};
use crate::source::*;
use futures_util::future::join_all;
use testkit::{Link, Proxy, Redis};
use tokio::time::Instant;

async fn hold_the_lease(
    node: &Node,
    source: &Source,
) -> tokio::task::JoinHandle<Result<Option<u64>, tower_stampede::Error>> {
    let read = node.start(1).await;
    eventually("the load has begun", async || source.calls() == 1).await;
    read
}

#[tokio::test]
async fn a_slow_load_keeps_its_lease() {
    let (redis, source) = (Redis::start().unwrap(), Source::taking(secs(3)));
    let nodes = Node::several::<3>(&redis.url(), MINUTE, &source).await;
    assert_eq!((join_all(nodes.iter().map(|node| node.read(1))).await, source.calls()), (vec![1; 3], 1));
}

#[tokio::test]
async fn exactly_one_node_takes_over_from_a_holder_that_has_gone_silent() {
    let (redis, hung, source) =
        (Redis::start().unwrap(), Source::taking(secs(25)), Source::taking(millis(100)));
    let proxy = Proxy::start(redis.addr()).unwrap();
    let (holder, others) =
        (Node::start(&proxy.url(), &hung).await, Node::several::<3>(&redis.url(), MINUTE, &source).await);
    let _hung = hold_the_lease(&holder, &hung).await;
    let reads = join_all(others.iter().map(|node| node.start(1))).await;

    proxy.set(Link::BlackHole);
    let died = Instant::now();
    eventually("another node loads", async || source.calls() > 0).await;
    println!("taken over after {:?}", died.elapsed());
    assert!(died.elapsed() < millis(1500), "taken over after {:?}", died.elapsed());
    assert!(join_all(reads).await.into_iter().all(|read| read.unwrap().unwrap() == Some(1)));
    assert_eq!(source.calls(), 1);
}

#[tokio::test]
async fn a_holder_that_lost_its_lease_neither_frees_nor_overwrites_anothers() {
    let (redis, old, new) = (Redis::start().unwrap(), Source::taking(secs(1)), Source::taking(secs(2)));
    new.write(1, 2);
    let (late, successor) = (Node::start(&redis.url(), &old).await, Node::start(&redis.url(), &new).await);
    let overrun = hold_the_lease(&late, &old).await;
    redis.run::<()>(&["DEL", &keys(&redis, "lease")[0]]).unwrap();
    let read = hold_the_lease(&successor, &new).await;

    overrun.await.unwrap().unwrap();
    late.settle().await;
    assert_eq!((keys(&redis, "entry").len(), keys(&redis, "lease").len()), (0, 1));
    assert_eq!(
        (Node::start(&redis.url(), &old).await.read(1).await, read.await.unwrap().unwrap()),
        (2, Some(2))
    );
}

#[tokio::test]
async fn a_failed_load_hands_over_to_exactly_one_node() {
    for fault in [Fault::Down, Fault::Panic, Fault::Forbidden] {
        let (redis, broken, source) =
            (Redis::start().unwrap(), Source::taking(millis(300)), Source::taking(millis(50)));
        broken.fail(fault);
        let (holder, others) = (
            Node::start(&redis.url(), &broken).await,
            Node::several::<3>(&redis.url(), MINUTE, &source).await,
        );
        let failed = hold_the_lease(&holder, &broken).await;
        assert_eq!(join_all(others.iter().map(|node| node.read(1))).await, [1; 3]);
        assert_eq!((failed.await.unwrap().is_err(), source.calls()), (true, 1));
    }
}

#[tokio::test]
async fn shutdown_releases_leases_and_sends_pending_invalidations() {
    let (redis, hung) = (Redis::start().unwrap(), Source::taking(secs(25)));
    let (proxy, source) = (Proxy::start(redis.addr()).unwrap(), Source::default());
    let (leaving, staying) =
        (Node::start(&proxy.url(), &hung).await, Node::start(&redis.url(), &source).await);
    staying.fill(2).await;
    let _hung = hold_the_lease(&leaving, &hung).await;

    proxy.set(Link::Delay(millis(50)));
    source.write(2, 2);
    drop(leaving.cache.invalidate(&2));
    leaving.cache.shutdown().await.unwrap();
    proxy.set(Link::Refuse);
    assert_eq!(keys(&redis, "lease"), [""; 0]);
    staying.comes_to_read(2, 2).await;
}

#[tokio::test]
async fn a_lease_granted_too_late_is_given_back() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let node =
        Node::with(rows().redis(proxy.url()).unwrap().redis_budget(millis(300)), MINUTE, &source).await;

    // Each exchange takes most of the budget, so the read is answered in time and the question for the lease is not.
    proxy.set(Link::Delay(millis(200)));
    let read = node.start(1).await;
    eventually("the lease is granted", async || keys(&redis, "lease").len() == 1).await;
    let granted = Instant::now();
    read.await.unwrap().unwrap();
    eventually("it is given back", async || keys(&redis, "lease").is_empty()).await;
    assert!(granted.elapsed() < millis(900), "it expired by itself");
    node.settle().await;
    assert_eq!((keys(&redis, "entry").len(), node.redis().missed_budgets), (0, 1));
}

/// A node whose hedge delay is 250 ms, as it has loaded `key` from `source`.
async fn start_with_history(redis: &Redis, source: &Source, key: u64) -> Node {
    let cache = rows().redis(redis.url()).unwrap().redis_budget(PATIENT);
    let node = Node::from_cache(cache.build(), MINUTE, source).await;
    node.fill(key).await;
    node
}

#[tokio::test]
async fn one_node_joins_the_lease_of_a_node_whose_call_hangs_and_every_node_is_served() {
    let (redis, hung, healthy) = (Redis::start().unwrap(), Source::default(), Source::default());
    let holder = start_with_history(&redis, &hung, 100).await;
    let others = join_all((101..104).map(|key| start_with_history(&redis, &healthy, key))).await;
    hung.take(secs(3600));
    let hung_read = holder.start(1).await;
    eventually("the load has begun", async || hung.in_flight() == 1).await;

    assert_eq!(
        (join_all(others.iter().map(|node| node.read(1))).await, healthy.calls()),
        (vec![1; 3], 3 + 1)
    );
    // A waiter's attempt finds the value in Redis, and so serves the caller of the hung call too.
    assert_eq!((holder.read(1).await, hung_read.await.unwrap().unwrap()), (1, Some(1)));
    eventually("the hung call is cancelled", async || hung.in_flight() == 0).await;
    holder.settle().await;
    assert_eq!((hung.calls(), keys(&redis, "lease").len(), holder.redis().errors), (2, 0, 0));
}

#[tokio::test]
async fn a_slow_holder_still_stores_its_value_after_another_node_has_joined() {
    for joiner_fault in [None, Some(Fault::Down)] {
        let (redis, joiner_source) = (Redis::start().unwrap(), Source::default());
        let (holder, joiner) = (
            Node::start(&redis.url(), &Source::default()).await,
            start_with_history(&redis, &joiner_source, 100).await,
        );
        joiner_source.take(if joiner_fault.is_some() { millis(1) } else { secs(3600) });
        joiner_source.fail(joiner_fault);
        let (finish, finished) = tokio::sync::oneshot::channel::<()>();
        let slow_load = holder
            .cache
            .get_or_load(1, MINUTE, async || finished.await.map(|()| Some(Row { key: 1, version: 7 })));
        let join_and_finish = async {
            eventually("the lease is held", async || keys(&redis, "lease").len() == 1).await;
            let _read = joiner.start(1).await;
            eventually("the other node has joined", async || joiner_source.calls() == 2).await;
            if joiner_fault.is_some() {
                joiner.settle().await;
            }
            finish.send(()).unwrap();
        };
        tokio::join!(slow_load, join_and_finish).0.unwrap();
        holder.settle().await;
        assert_eq!(Node::start(&redis.url(), &Source::default()).await.read(1).await, 7);
    }
}
