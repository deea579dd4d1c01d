//! Invalidation wins, in each of its forms.

use crate::source::*;
use futures_util::{FutureExt, future::join_all};
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{Cache, Cached, Lifetime, SwrLayer, WriteToken};

fn lenient(cache: &Cache<Rows>) -> (Source, Cached<Rows, Source>) {
    let source = Source::taking(millis(100));
    let lifetime = Lifetime::new(MINUTE).stale_while_revalidate(MINUTE).stale_if_error(secs(600));
    (source.clone(), SwrLayer::new(cache, lifetime).layer(source))
}

#[tokio::test(start_paused = true)]
async fn a_load_or_refresh_that_began_earlier_never_answers_a_later_request() {
    for (by, refreshing) in ["key", "tag", "all"].into_iter().flat_map(|by| [(by, false), (by, true)]) {
        let cache = paused();
        let (source, service) = lenient(&cache);
        if refreshing {
            service.read(1).await;
            sleep(MINUTE).await;
        }
        let earlier = service.start(1).await;
        source.write(1, 2);
        match by {
            "key" => cache.invalidate(&1).await,
            "tag" => cache.invalidate_tag("odd").await,
            _ => cache.invalidate_all().await,
        };
        assert_eq!((service.read(1).await, service.read(1).await), (2, 2), "by {by}");
        assert_eq!((earlier.await.unwrap().unwrap(), source.peak()), (Some(1), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalidation_reaches_only_its_key_or_tag_and_needs_no_await() {
    let cache = paused();
    let (source, service) = lenient(&cache);
    service.read_all((0..4).chain(0..4)).await;
    service.read_all(0..4).await;
    (0..4).for_each(|key| source.write(key, 2));
    drop(cache.invalidate(&0));
    assert_eq!(service.read_all(0..4).await, [2, 1, 1, 1]);
    assert!(!cache.invalidate_tag("odd").await.in_redis());
    assert_eq!(service.read_all(0..4).await, [2, 2, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_key_invalidated_faster_than_it_loads_still_has_one_load_at_a_time() {
    let cache = paused();
    let (source, service) = lenient(&cache);
    let mut reads = Vec::new();
    for version in 2..500 {
        source.write(1, version);
        cache.invalidate(&1).await;
        reads.push((version, service.start(1).await));
    }
    for (written, read) in reads {
        assert!(read.await.unwrap().unwrap() >= Some(written));
    }
    assert_eq!(source.peak(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_invalidated_value_is_not_served_on_error() {
    let cache = paused();
    let (source, service) = lenient(&cache);
    service.read(1).await;
    source.fail(Fault::Down);
    sleep(MINUTE * 3).await;
    let waiting = service.start(1).await;
    cache.invalidate(&1).await;
    assert!(waiting.await.unwrap().is_err() && service.try_read(1).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn an_expired_value_is_served_only_on_error() {
    let cache = paused();
    let (source, service) = lenient(&cache);
    service.read_all(0..3).await;
    (0..3).for_each(|key| source.write(key, 2));
    join_all([cache.expire(&0), cache.expire_tag("odd")]).await;
    assert_eq!(service.read_all(0..3).await, [2, 2, 1]);

    source.fail(Fault::Down);
    cache.expire_all().await;
    assert_eq!((service.read_all(0..3).await, source.calls()), (vec![2, 2, 1], 3 + 2 + 3));
}

#[tokio::test(start_paused = true)]
async fn a_second_invalidation_drops_what_a_lagging_replica_answered() {
    let cache = rows().invalidate_again_after(secs(1)).tokio_clock().build();
    let (replica, service) = lenient(&cache);
    cache.invalidate(&1).await;
    sleep(millis(700)).await;
    cache.invalidate(&1).await;
    sleep(millis(500)).await;
    assert_eq!(service.read(1).await, 1);
    replica.write(1, 2);
    assert_eq!(service.read(1).await, 1);
    sleep(millis(401)).await;
    assert_eq!(service.read(1).await, 2);
    sleep(secs(5)).await;
    assert_eq!(service.read(1).now_or_never(), Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_version_below_the_floor_is_answered_but_not_stored() {
    let cache = paused();
    let (replica, service) = lenient(&cache);
    join_all([cache.invalidate_at(&1, 3), cache.invalidate_at(&1, 2), cache.invalidate_at(&2, 9)]).await;
    for version in [1, 2, 3] {
        replica.write(1, version);
        assert_eq!(service.read_all([1, 1]).await, [version; 2]);
    }
    assert_eq!((service.read(1).now_or_never(), replica.calls()), (Some(3), 3));

    sleep(MINUTE).await;
    service.read(2).await;
    assert_eq!(service.read(2).now_or_never(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_token_makes_another_node_reflect_a_write_once() {
    let (writer, reader) = (paused(), paused());
    let (source, service) = lenient(&reader);
    service.read(1).await;
    source.write(1, 2);
    let session = writer.invalidate(&1).await.token().to_string();
    for _ in 0..3 {
        reader.observe(session.parse().unwrap());
        assert_eq!(service.read(1).await, 2);
    }
    assert_eq!(source.calls(), 2);
    assert!(["", "w1-", "w1-x-y", "w2-1-1"].iter().all(|text| text.parse::<WriteToken>().is_err()));
}

#[tokio::test(start_paused = true)]
async fn concurrent_writers_leave_the_later_commit_cached() {
    let (cache, source) = (paused(), Source::taking(millis(100)));
    let write = async |version, commits_after, returns_after| {
        let commit = async {
            sleep(millis(commits_after)).await;
            source.write(1, version);
            sleep(millis(returns_after)).await;
            Ok::<_, Fault>(version)
        };
        let source = source.clone();
        cache.write_through(1, MINUTE, commit, move || source.load(1)).await.unwrap().0
    };
    assert_eq!(tokio::join!(write(2, 0, 500), write(3, 10, 0)), (2, 3));
    let cached = cache.get_or_load(1, MINUTE, async || Err(Fault::Down)).await;
    assert_eq!(cached.unwrap(), Some(Row { key: 1, version: 3 }));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_dropped_midway_still_invalidates() {
    let cache = paused();
    let (source, service) = lenient(&cache);
    service.read(1).await;
    let commit = async {
        source.write(1, 2);
        std::future::pending::<Result<(), Fault>>().await
    };
    assert!(cache.write_through(1, MINUTE, commit, async || Err(Fault::Down)).now_or_never().is_none());
    assert_eq!(service.read(1).await, 2);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_unrelated_invalidations_a_second_cost_no_value_however_long_they_go_on() {
    let (cache, source) = (paused(), Source::default());
    let lifetime = tower_stampede::Lifetime::new(secs(600)).stale_if_error(secs(600));
    let service = SwrLayer::new(&cache, lifetime).layer(source.clone());
    service.read_all(0..1000).await;
    cache.expire(&0).await;
    for second in 0..60 {
        for name in ABSENT + second * 5000..ABSENT + (second + 1) * 5000 {
            drop((cache.invalidate(&name), cache.invalidate_tag(name.to_string())));
        }
        sleep(secs(1)).await;
    }
    source.fail(Fault::Down);
    assert_eq!((service.read_all(0..1000).await, source.calls()), (vec![1; 1000], 1001));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_write_that_commits_after_the_next_load_is_still_seen() {
    let cache = tower_stampede::Cache::values("prices").tokio_clock().build();
    let price = |stored: u64| async move || Ok::<_, std::io::Error>(stored);
    let write = cache.write_through(7, secs(60), std::future::pending::<std::io::Result<()>>(), price(0));
    tokio::time::timeout(secs(1), write).await.unwrap_err();
    assert_eq!(cache.get_or_load(7, secs(60), price(100)).await.unwrap(), 100);
    sleep(secs(2)).await;
    assert_eq!(cache.get_or_load(7, secs(60), price(250)).await.unwrap(), 250);
}
