//! One load at a time; it outlives its callers; and memory is bounded.

use crate::source::*;
use futures_util::{FutureExt, future::join_all};
use std::iter::repeat_n;
use tokio::time::{Instant, sleep, timeout};
use tower::Layer;
use tower_stampede::{Cache, Cached, Error, SingleFlightLayer, SwrLayer};

/// Both of the layers that coalesce.
fn coalescers() -> [(Cache<Rows>, Source, Cached<Rows, Source>); 2] {
    build_coalescers(paused)
}

fn build_coalescers(build_cache: fn() -> Cache<Rows>) -> [(Cache<Rows>, Source, Cached<Rows, Source>); 2] {
    [true, false].map(|stores| {
        let (cache, source) = (build_cache(), Source::taking(millis(100)));
        let service = match stores {
            true => SwrLayer::new(&cache, MINUTE).layer(source.clone()),
            false => SingleFlightLayer::new(&cache).layer(source.clone()),
        };
        (cache, source, service)
    })
}

#[tokio::test(start_paused = true)]
async fn five_hundred_callers_make_one_load_for_each_key() {
    for (cache, source, service) in coalescers() {
        assert_eq!(service.read_all((0..500).map(|caller| caller % 2)).await, [1; 500]);
        assert_eq!((source.calls(), cache.stats().coalesced, cache.stats().flights), (2, 498, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn single_flight_stores_nothing() {
    let [_, (cache, source, service)] = coalescers();
    service.read(1).await;
    service.read(1).await;
    assert_eq!((source.calls(), cache.stats().entries), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn waiters_are_answered_when_the_leader_is_dropped_or_parked() {
    for (_, source, service) in coalescers() {
        assert!(service.read(1).now_or_never().is_none());
        let mut parked = service.read(2);
        assert!((&mut parked).now_or_never().is_none());

        assert_eq!(service.read_all(repeat_n(1, 50).chain(repeat_n(2, 50))).await, [1; 100]);
        assert_eq!((parked.await, source.calls()), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn the_cache_fills_though_every_caller_has_given_up() {
    let [(cache, source, service), _] = coalescers();
    assert!(timeout(millis(10), service.read_all(repeat_n(1, 50))).await.is_err());
    sleep(millis(100)).await;
    assert_eq!((service.read(1).now_or_never(), source.calls(), cache.stats().flights), (Some(1), 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_panic_strands_nobody() {
    for (cache, source, service) in coalescers() {
        for delay in [millis(100), millis(0)] {
            source.take(delay);
            source.fail(Fault::Panic);
            let replies = join_all((0..50).map(|_| service.try_read(1))).await;
            assert!(replies.iter().all(|reply| matches!(reply, Err(Error::Panicked))));
        }
        source.fail(None);
        assert_eq!((service.read(1).await, cache.stats().flights), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn every_attempt_ends_at_the_load_timeout_that_the_user_has_set() {
    for (_, source, service) in build_coalescers(build_with_load_timeout) {
        source.take(secs(3600));
        let began = Instant::now();
        let replies = join_all((0..5).map(|_| service.try_read(1))).await;
        assert!(replies.iter().all(|reply| matches!(reply, Err(Error::Timeout))));
        assert_eq!((began.elapsed(), source.calls(), source.in_flight()), (secs(30), 3, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn everyone_gets_the_cause_of_a_failure_and_it_is_not_stored() {
    for (_, source, service) in coalescers() {
        source.fail(Fault::Down);
        for reply in join_all((0..20).map(|_| service.try_read(1))).await {
            assert_eq!(reply.unwrap_err().downcast_ref(), Some(&Fault::Down));
        }
        source.fail(None);
        assert_eq!((service.read(1).await, source.calls()), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_miss_just_before_the_flight_ends_makes_no_second_load() {
    let [(_, source, service), _] = coalescers();
    let _leader = service.start(1).await;
    let missed_but_not_polled = tower::Service::call(&mut service.clone(), 1);
    sleep(millis(100)).await;
    assert!(missed_but_not_polled.await.is_ok());
    assert_eq!(source.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn memory_is_bounded_by_count_or_by_weight() {
    for (builder, most) in
        [(rows().max_entries(100), 100), (rows().max_weight(1000, |_, _| 50), 20), (rows().max_entries(0), 0)]
    {
        let cache = builder.build();
        let service = SwrLayer::new(&cache, MINUTE).layer(Source::default());
        assert_eq!(service.read_all(0..1000).await, [1; 1000]);
        assert_eq!(cache.stats().entries, most);
    }
}

#[tokio::test(start_paused = true)]
async fn expired_and_invalidated_entries_are_freed_without_a_request() {
    let cache = paused();
    SwrLayer::new(&cache, MINUTE).layer(Source::default()).read_all(0..1000).await;
    cache.invalidate_tag("odd").await;
    sleep(secs(2)).await;
    assert_eq!(cache.stats().entries, 500);
    sleep(MINUTE).await;
    assert_eq!((cache.stats().entries, cache.stats().evictions), (0, 0));
}
