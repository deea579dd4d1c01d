//! A slow or hung load: further attempts, stale entries, abandoned loads and timeouts.

use crate::source::*;
use futures_util::future::join_all;
use std::time::Duration;
use testkit::CallCounter;
use tokio::{
    task::JoinHandle,
    time::{Instant, error::Elapsed, sleep, timeout},
};
use tower::Layer;
use tower_stampede::{Cache, ConcurrencyLimitLayer, Error, StampedeLayer, SwrLayer};

const HANG: Duration = secs(1_000_000);
const USUAL: Duration = millis(10);

/// Gives the cache a history of loads that take [`USUAL`], so that its hedge delay is 250 ms.
async fn warm_up(service: &impl Reader, source: &Source) {
    source.take(USUAL);
    service.read(1000).await;
}

/// Starts a read of key 1 whose call hangs. Later calls take [`USUAL`].
async fn start_hung_read(service: &impl Reader, source: &Source) -> JoinHandle<Result<Option<u64>, Error>> {
    source.take(HANG);
    let read = service.start(1).await;
    source.take(USUAL);
    read
}

/// Reads key 1 every 10 ms for `duration`, with a `deadline` for each read. Returns how many failed.
async fn count_failures(service: &impl Reader, duration: Duration, deadline: Duration) -> usize {
    let (end, mut reads) = (Instant::now() + duration, Vec::new());
    while Instant::now() < end {
        reads.push(tokio::spawn(timeout(deadline, service.try_read(1))));
        sleep(millis(10)).await;
    }
    count_failed(reads).await
}

async fn count_failed<T>(reads: Vec<JoinHandle<Result<Result<T, Error>, Elapsed>>>) -> usize {
    join_all(reads).await.into_iter().filter(|read| !matches!(read, Ok(Ok(Ok(_))))).count()
}

async fn load(cache: &Cache<Rows>, source: &Source, key: u64) -> Result<Option<Row>, Error> {
    let source = source.clone();
    cache.get_or_load(key, MINUTE, move || source.load(key)).await
}

async fn load_many(cache: &Cache<Rows>, source: &Source, keys: std::ops::Range<u64>) -> usize {
    let source = source.clone();
    let load = move |keys: Vec<u64>| {
        let call = source.load(keys[0]);
        async move { call.await.map(|_| keys.into_iter().map(|key| (key, Some(Row { key, version: 1 })))) }
    };
    cache.get_many_or_load(keys, MINUTE, load).await.iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn one_hung_call_fails_no_caller_of_a_hot_key() {
    let (cache, source) = (paused(), Source::default());
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    warm_up(&service, &source).await;
    let hung_read = start_hung_read(&service, &source).await;

    assert_eq!(count_failures(&service, secs(30), millis(270)).await, 0);
    assert_eq!(hung_read.await.unwrap().unwrap(), Some(1));
    assert_eq!((source.calls(), source.in_flight(), cache.stats().flights), (3, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_hedge_delay_follows_the_routes_and_the_keys_load_time() {
    // The route's load time, the key's last one, and the expected delay.
    for (route_millis, key_millis, expected_millis) in
        [(None, None, 5000), (Some(10), None, 250), (Some(500), None, 2000), (Some(10), Some(1500), 3000)]
    {
        let (cache, source) = (paused(), Source::default());
        let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
        for (key, load_millis) in [(2, route_millis), (1, key_millis)] {
            if let Some(load_millis) = load_millis {
                source.take(millis(load_millis));
                service.read(key).await;
            }
        }
        cache.expire(&1).await;
        let (start, _hung_read) = (Instant::now(), start_hung_read(&service, &source).await);
        service.read(1).await;
        assert_eq!(start.elapsed(), millis(expected_millis) + USUAL);
    }
}

#[tokio::test(start_paused = true)]
async fn at_most_three_attempts_run_and_a_recovered_backend_is_found_within_eight_delays() {
    let (cache, source) = (paused(), Source::default());
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    warm_up(&service, &source).await;
    source.take(HANG);
    assert_eq!(count_failures(&service, secs(20), millis(100)).await, 2000);
    // They start after 0, 0.25, 0.75 and 1.75 s, and then every 2 s.
    assert_eq!((source.calls() - 1, source.in_flight()), (13, 3));

    source.take(USUAL);
    assert!(count_failures(&service, secs(5), millis(100)).await <= 200);
    assert_eq!(source.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn three_hung_calls_whose_callers_stay_block_their_key_for_30_seconds_at_most() {
    let (cache, source) = (paused(), Source::default());
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    warm_up(&service, &source).await;
    source.take(HANG);
    let recover = async {
        sleep(secs(1)).await;
        source.take(USUAL);
    };
    let (failure_count, ()) = tokio::join!(count_failures(&service, secs(1), secs(35)), recover);
    assert_eq!((failure_count, source.calls() - 1), (0, 4));
}

/// Reads keys 0 to 99 with a loader that takes 400 ms and fails its first `failure_count` calls. Returns how many were served.
async fn load_many_with_failures(cache: &Cache<Rows>, failure_count: usize) -> usize {
    let calls = CallCounter::default();
    let load = move |keys: Vec<u64>| {
        let fails = calls.begin().number() <= failure_count;
        async move {
            sleep(millis(400)).await;
            if fails { Err(Fault::Down) } else { Ok(keys.into_iter().map(|key| (key, None))) }
        }
    };
    let replies = timeout(secs(5), cache.get_many_or_load(0..100, MINUTE, load)).await;
    replies.expect("the batch ends").iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn a_batch_whose_call_fails_tries_once_more_beside_another_callers_hung_attempt() {
    for (failure_count, expected_count) in [(1, 100), (usize::MAX, 0)] {
        let (cache, source) = (paused(), Source::taking(USUAL));
        load_many(&cache, &source, 100..101).await;
        source.take(HANG);
        let add_hung_attempt = timeout(secs(6), async {
            sleep(millis(300)).await;
            load_many(&cache, &source, 0..100).await
        });
        let (served_count, _) =
            tokio::join!(load_many_with_failures(&cache, failure_count), add_hung_attempt);
        assert_eq!(served_count, expected_count);
    }
}

#[tokio::test(start_paused = true)]
async fn superseded_attempts_do_not_make_a_slower_backend_look_congested() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    let mut reads = Vec::new();
    for key in 0..600 {
        if key == 100 {
            source.take(secs(2));
        }
        // The callers who add attempts are served by the first one, so that the added ones are dropped.
        reads.extend([(); 4].map(|()| tokio::spawn(timeout(secs(6), service.try_read(key)))));
        sleep(millis(200)).await;
    }
    assert_eq!(count_failed(reads).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_failed_attempt_leaves_the_other_callers_waiting_for_a_slow_one() {
    let (cache, source) = (paused(), Source::default());
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    warm_up(&service, &source).await;
    source.take(millis(400));
    let slow_read = service.start(1).await;
    source.take(USUAL);
    source.fail(Fault::Down);
    let results = join_all((0..10).map(|_| service.try_read(1))).await;
    assert_eq!((results.iter().flatten().count(), slow_read.await.unwrap().is_ok()), (9, true));
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_adds_an_attempt_after_an_invalidation_never_gets_the_older_result() {
    let (cache, source) = (paused(), Source::default());
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    warm_up(&service, &source).await;
    source.take(millis(300));
    let old_read = service.start(1).await;
    source.write(1, 2);
    cache.invalidate(&1).await;
    assert_eq!(service.read_all([1; 5]).await, [2; 5]);
    assert_eq!((old_read.await.unwrap().unwrap(), service.read(1).await), (Some(1), 2));
}

#[tokio::test(start_paused = true)]
async fn no_attempt_is_added_with_hedging_off_or_while_the_route_queues() {
    for (hedges, permit_count) in [(false, 10), (true, 1)] {
        let (cache, source) = (rows().tokio_clock().hedge(hedges).build(), Source::default());
        let limit = |limit: ConcurrencyLimitLayer<_>| limit.max(permit_count).max_wait(MINUTE);
        let layer = StampedeLayer::new(&cache, MINUTE).limit(limit);
        let service = layer.layer(source.clone());
        warm_up(&service, &source).await;
        source.take(secs(2));
        service.read_all([1, 2].into_iter().chain([1; 20])).await;
        assert_eq!(source.calls() - 1, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_waits_for_a_hung_batch_adds_one_call_for_all_its_keys() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    load_many(&cache, &source, 100..101).await;
    source.take(HANG);
    let second_batch = async {
        sleep(millis(1)).await;
        source.take(USUAL);
        load_many(&cache, &source, 0..50).await
    };
    assert_eq!(tokio::join!(load_many(&cache, &source, 0..50), second_batch), (50, 50));
    sleep(millis(1)).await;
    assert_eq!((source.calls(), source.in_flight()), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stale_entry_is_served_within_the_hedge_delay_while_the_backend_waits_for_a_connection() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    let service = StampedeLayer::new(&cache, secs(5)).stale_if_error(secs(600)).layer(source.clone());
    service.read(1).await;
    sleep(secs(5)).await;
    source.take(secs(30));
    source.fail(Fault::Down);
    assert_eq!(count_failures(&service, secs(100), millis(251)).await, 0);
    assert_eq!(source.peak(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_load_whose_callers_got_a_stale_entry_keeps_its_position_in_the_queue() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    let layer = StampedeLayer::new(&cache, secs(5)).stale_if_error(MINUTE).limit(|limit| limit.max(1));
    let service = layer.layer(source.clone());
    service.read(1).await;
    sleep(secs(5)).await;
    source.write(1, 2);
    source.take(millis(400));
    let _holds_the_permit = service.start(2).await;
    assert_eq!(service.read(1).await, 1);
    sleep(secs(1)).await;
    assert_eq!((service.read(1).await, source.calls()), (2, 3));
}

#[tokio::test(start_paused = true)]
async fn abandoned_loads_leave_the_queue_and_at_most_64_run_on() {
    for (permit_count, expected_count) in [(10, 10), (1000, 64)] {
        let (cache, source) = (paused(), Source::taking(secs(1)));
        let layer = StampedeLayer::new(&cache, MINUTE).limit(|limit| limit.max(permit_count));
        assert!(timeout(millis(100), layer.layer(source.clone()).read_all(0..500)).await.is_err());
        sleep(millis(1)).await;
        assert_eq!((source.in_flight(), layer.limit_state().queued), (expected_count, 0));
        sleep(secs(1)).await;
        assert_eq!((cache.stats().entries, cache.stats().flights), (expected_count as u64, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_load_does_not_make_a_stale_entry_stand_in() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    let service = StampedeLayer::new(&cache, secs(5)).stale_if_error(MINUTE).layer(source.clone());
    service.read(1).await;
    sleep(secs(5)).await;
    source.write(1, 2);
    assert!(futures_util::FutureExt::now_or_never(service.read(1)).is_none());
    sleep(millis(1)).await;
    assert_eq!((source.calls(), service.read(1).await), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn callers_who_stay_outlast_the_default_timeout() {
    let (cache, source) = (paused(), Source::taking(secs(35)));
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    assert_eq!((service.read(1).await, load_many(&cache, &source, 2..5).await), (1, 3));
    cache.set_enabled(false);
    assert_eq!((service.read(1).await, source.calls()), (1, 3));
}

#[tokio::test(start_paused = true)]
async fn seven_thousand_joined_loads_on_a_pool_of_ten_are_served() {
    let (cache, pool) = (paused(), std::sync::Arc::new(tokio::sync::Semaphore::new(10)));
    let query = |key| {
        let pool = pool.clone();
        cache.get_or_load(key, MINUTE, async move || {
            let _connection = pool.acquire().await;
            sleep(millis(50)).await;
            Ok::<_, Fault>(Some(Row { key, version: 1 }))
        })
    };
    assert_eq!(join_all((0..7000).map(query)).await.iter().flatten().count(), 7000);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_without_its_caller_ends_after_30_seconds_and_its_waiters_try_again() {
    let (cache, source) = (rows().tokio_clock().hedge(false).build(), Source::taking(HANG));
    let start = Instant::now();
    assert!(timeout(secs(1), load(&cache, &source, 1)).await.is_err());
    source.take(USUAL);
    load(&cache, &source, 1).await.unwrap();
    assert_eq!((start.elapsed(), source.calls(), source.peak()), (secs(30) + USUAL, 2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_hundred_thousand_callers_wait_for_one_key() {
    let (cache, source) = (paused(), Source::taking(secs(1)));
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    let results = join_all((0..100_000).map(|_| tokio::spawn(service.try_read(1)))).await;
    assert_eq!((results.into_iter().flatten().flatten().count(), source.calls()), (100_000, 1));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_ends_after_the_flight_does_not_overwrite_the_newer_value() {
    let (cache, source) = (paused(), Source::taking(USUAL));
    load(&cache, &source, 100).await.unwrap();
    source.take(secs(2));
    let hedge = async {
        sleep(millis(1)).await;
        source.take(USUAL);
        source.write(1, 2);
        load(&cache, &source, 1).await.unwrap();
    };
    tokio::join!(load_many(&cache, &source, 1..3), hedge);
    assert_eq!(cache.get(&1).await, Some(Some(Row { key: 1, version: 2 })));
}

#[tokio::test(start_paused = true)]
async fn batches_that_keep_arriving_do_not_extend_the_load_timeout_for_ever() {
    let (cache, source) = (rows().tokio_clock().load_timeout(secs(5)).build(), Source::taking(USUAL));
    load(&cache, &source, 100).await.unwrap();
    source.take(HANG);
    let keep_arriving = async {
        loop {
            sleep(millis(100)).await;
            let _ = timeout(secs(3), load_many(&cache, &source, 1..2)).await;
        }
    };
    tokio::select! {
        served_count = timeout(secs(10), load_many(&cache, &source, 1..2)) => assert_eq!(served_count, Ok(0)),
        () = keep_arriving => {}
    }
}
