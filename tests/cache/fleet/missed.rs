//! Invalidations that a node, or Redis itself, was not there for.

use super::{Node, PATIENT, runtime};
use crate::{absences::filter, logs::Logs, source::*};
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use testkit::{Link, Proxy, Redis};
use tokio::time::sleep;

#[tokio::test]
async fn a_node_whose_link_went_silent_catches_up_and_keeps_the_rest() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let (writer, silent) =
        (Node::start(&redis.url(), &source).await, Node::start(&proxy.url(), &source).await);
    silent.read_all([0, 1]).await;
    proxy.set(Link::BlackHole);
    source.write(0, 2);
    // More than one page of the log, with the one that matters last.
    (ABSENT..ABSENT + 10_000).for_each(|key| drop(writer.cache.invalidate(&key)));
    eventually("they are sent", async || writer.redis().pending_invalidations == 0).await;
    assert!(writer.cache.invalidate(&0).await.in_redis());
    silent.wait_for_link(false).await;

    proxy.set(Link::Pass);
    silent.wait_for_link(true).await;
    assert_eq!((silent.read(0).await, silent.read(1).now_or_never()), (2, Some(1)));
}

#[tokio::test]
async fn an_old_snapshot_of_redis_brings_no_value_back() {
    let (mut redis, source) = (Redis::start().unwrap(), Source::default());
    let [writer, warm] = Node::several(&redis.url(), MINUTE, &source).await;
    warm.read_all([0, 1]).await;
    warm.settle().await;
    redis.save().unwrap();
    (0..2).for_each(|key| source.write(key, 2));
    writer.cache.invalidate(&0).await;
    redis.kill();
    writer.wait_for_link(false).await;
    writer.cache.invalidate(&1).await;

    redis.restart_from_snapshot().unwrap();
    eventually("the writer has repaired it", async || {
        writer.redis().repairs == 1 && writer.cache.ready().await
    })
    .await;
    assert_eq!(Node::start(&redis.url(), &source).await.read_all([0, 1]).await, [2, 2]);
    warm.comes_to_read(1, 2).await;
    assert_eq!((warm.read(0).await, writer.read_all([0, 1]).await), (2, vec![2, 2]));
}

#[tokio::test]
async fn a_node_that_only_heard_of_an_invalidation_repairs_a_rollback_and_only_lost_names_reload() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let [writer, hearer] = Node::several(&redis.url(), MINUTE, &source).await;
    (0..10).for_each(|key| drop(writer.cache.invalidate(&key)));
    writer.read_all(0..100).await;
    writer.settle().await;
    hearer.read_all(0..50).await;
    redis.save().unwrap();
    source.write(0, 2);
    source.write(99, 2);
    tokio::join!(writer.cache.invalidate(&99), writer.cache.invalidate(&0));
    hearer.comes_to_read(0, 2).await;
    drop(writer);

    // The hearer's connections outlive the rollback, as behind a proxy, and its next read is the first to notice.
    redis.roll_back().unwrap();
    assert_eq!(hearer.read(99).await, 2);
    eventually("it is repaired", async || hearer.redis().repairs == 1 && hearer.cache.ready().await).await;
    let (calls, newcomer) = (source.calls(), Node::start(&redis.url(), &source).await);
    let versions: Vec<_> = (0..100).map(|key| if key % 99 == 0 { 2 } else { 1 }).collect();
    assert_eq!(
        (newcomer.read_all(0..100).await, hearer.read_all(0..100).await),
        (versions.clone(), versions)
    );
    assert!(source.calls() - calls <= 2, "{} were loaded again", source.calls() - calls);
    assert_eq!((hearer.redis().gaps, hearer.redis().resets), (0, 0));
}

#[tokio::test]
async fn a_rollback_to_before_a_node_began_disowns_every_entry_and_keeps_memory() {
    let ((logs, _guard), mut redis, source) = (Logs::capture(), Redis::start().unwrap(), Source::default());
    Node::start(&redis.url(), &source).await.fill(0).await;
    redis.save().unwrap();
    source.write(0, 2);
    assert!(Node::start(&redis.url(), &source).await.cache.invalidate(&0).await.in_redis());
    let late = Node::start(&redis.url(), &source).await;
    late.fill(1).await;

    redis.restart_from_snapshot().unwrap();
    eventually("it is reset", async || late.redis().resets == 1 && late.cache.ready().await).await;
    assert_eq!(
        (Node::start(&redis.url(), &source).await.read(0).await, late.read(1).now_or_never()),
        (2, Some(1))
    );
    assert_eq!(logs.lines_with("rolled back too far").len(), 1);
}

#[tokio::test]
async fn a_node_that_began_without_redis_hears_what_was_invalidated_meanwhile_and_keeps_the_rest() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    proxy.set(Link::Refuse);
    let writer = Node::start(&redis.url(), &source).await;
    writer.cache.invalidate_all().await;
    sleep(secs(3)).await;
    let late = Node::start(&proxy.url(), &source).await;
    late.read_all([0, 1]).await;
    source.write(0, 2);
    tokio::join!(writer.cache.invalidate(&0), writer.cache.invalidate(&2));
    proxy.set(Link::Pass);
    late.wait_for_link(true).await;
    assert_eq!((late.read(0).await, late.read(1).now_or_never()), (2, Some(1)));
}

#[tokio::test]
async fn a_paused_node_trusts_its_memory_no_longer_than_one_that_is_cut_off() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let node =
        Node::with(rows().redis(redis.url()).unwrap().fresh_while_cut_off(secs(2)), MINUTE, &source).await;
    node.read_all([0, 1]).await;
    node.settle().await;
    source.write(0, 2);
    let url = redis.url();
    let write = async move { rows().redis(url).unwrap().redis_budget(PATIENT).build().invalidate(&0).await };
    // This blocks the node's only thread, so none of its tasks runs.
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(runtime().block_on(write).in_redis()));
        std::thread::sleep(millis(2200));
    });
    assert_eq!((node.read_all([0, 1]).await, source.calls()), (vec![2, 1], 3));
}

#[tokio::test]
async fn an_invalidation_that_a_flush_erased_is_sent_again() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let (writer, away) = (Node::start(&redis.url(), &source).await, Node::start(&proxy.url(), &source).await);
    away.fill(0).await;
    proxy.set(Link::Refuse);
    away.wait_for_link(false).await;
    source.write(0, 2);
    assert!(writer.cache.invalidate(&0).await.in_redis());
    redis.run::<()>(&["FLUSHALL"]).unwrap();
    eventually("it is sent again", async || writer.redis().resets == 1 && writer.cache.ready().await).await;
    proxy.set(Link::Pass);
    let began = tokio::time::Instant::now();
    away.comes_to_read(0, 2).await;
    assert!(began.elapsed() < secs(10), "only the cap on a cut-off node's memory ended it");
}

#[tokio::test]
async fn memory_stays_fresh_only_for_a_while_after_a_cut_or_a_lost_log() {
    for flush in [false, true] {
        let (mut redis, source) = (Redis::start().unwrap(), Source::default());
        let cache = rows().redis(redis.url()).unwrap().redis_budget(PATIENT).fresh_while_cut_off(secs(2));
        let node = Node::with(cache, MINUTE, &source).await;
        node.fill(0).await;
        source.write(0, 2);
        sleep(secs(2)).await;
        if flush {
            redis.run::<()>(&["FLUSHALL"]).unwrap();
        } else {
            redis.kill();
        }
        assert_eq!(node.read(0).await, 1);
        sleep(secs(2)).await;
        assert_eq!(node.read(0).await, 2);
    }
}

#[tokio::test]
async fn a_token_carries_a_write_past_a_dead_redis_and_past_its_old_entry() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let proxy = Proxy::start(redis.addr()).unwrap();
    let [writer, cut_off] = Node::several(&proxy.url(), MINUTE, &source).await;
    let connected = Node::start(&redis.url(), &source).await;
    cut_off.fill(0).await;
    proxy.set(Link::Refuse);
    writer.wait_for_link(false).await;
    source.write(0, 2);
    let token = writer.cache.invalidate(&0).await.token();
    for node in [&cut_off, &connected] {
        assert_eq!(node.read(0).await, 1);
        node.cache.observe(token);
        assert_eq!(node.read(0).await, 2);
    }
    assert!(writer.cache.shutdown().await.is_err(), "its invalidation was never sent");
}

#[tokio::test]
async fn the_filter_hears_of_keys_created_elsewhere_and_stands_aside_when_it_cannot() {
    let (mut redis, source) = (Redis::start().unwrap(), Source::default());
    let [writer, reader] = Node::several(&redis.url(), MINUTE, &source).await;
    filter(&reader.cache, &Arc::new(Mutex::new(vec![0])), Duration::ZERO).await.unwrap();
    assert_eq!(reader.try_read(1).now_or_never().unwrap().unwrap(), None);
    writer.cache.invalidate(&1).await;
    reader.comes_to_read(1, 1).await;

    redis.kill();
    reader.wait_for_link(false).await;
    assert_eq!(reader.read(2).await, 1);
    redis.restart().unwrap();
    eventually("it is rebuilt", async || {
        reader.try_read(rand::random_range(10..ABSENT)).await.unwrap().is_none()
    })
    .await;
}

#[tokio::test]
async fn a_restarted_node_catches_up_before_it_trusts_its_snapshot() {
    let (redis, source, folder) = (Redis::start().unwrap(), Source::default(), tempfile::tempdir().unwrap());
    let (proxy, writer) = (Proxy::start(redis.addr()).unwrap(), Node::start(&redis.url(), &source).await);
    let start = async || {
        let cache = rows().redis(proxy.url()).unwrap().redis_budget(PATIENT).fresh_while_cut_off(secs(4));
        Node::with(cache.snapshot(folder.path().join("rows")), MINUTE, &source).await
    };
    let node = start().await;
    node.cache.invalidate(&0).await;
    node.read_all(0..4).await;
    writer.fill(3).await;
    (0..4).for_each(|key| source.write(key, 2));
    proxy.set(Link::Refuse);
    node.wait_for_link(false).await;
    node.cache.invalidate(&3).await;
    node.cache.shutdown().await.unwrap();
    writer.cache.invalidate(&1).await;

    proxy.set(Link::Pass);
    let node = start().await;
    assert_eq!((node.read(0).now_or_never(), node.read(1).await), (Some(1), 2));
    writer.comes_to_read(3, 2).await;
    node.cache.shutdown().await.unwrap();

    proxy.set(Link::Refuse);
    let node = start().await;
    assert_eq!(node.read(2).await, 1, "with Redis down it is fresh for a while");
    sleep(secs(4)).await;
    assert_eq!(node.read(2).await, 2);
}
