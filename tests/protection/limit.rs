//! Permits, the queue and the rate cap.

use crate::backend::{Backend, HANG, Job::*, Stack, cancel, ms};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_stampede::{ConcurrencyLimitLayer, Error};

#[tokio::test(start_paused = true)]
async fn a_thousand_clones_half_dropped_peak_at_the_limit_and_return_to_zero() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().max(10), Backend::default());
    let mut calls = Vec::new();
    for _ in 0..1000 {
        calls.push(limit.clone().layer(backend.clone()).start(Succeed(10)).await);
    }
    assert_eq!((limit.state().in_flight, limit.state().queued), (10, 990));

    calls.iter().step_by(2).for_each(|call| call.abort());
    for call in calls.into_iter().skip(1).step_by(2) {
        // Paused time moves only when no task is runnable, so a waiter that spun would hang here.
        call.await.unwrap().unwrap();
    }
    let state = limit.state();
    assert_eq!((backend.peak(), state.in_flight, state.queued, state.shed), (10, 0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_ready_clone_holds_no_capacity() {
    let service = ConcurrencyLimitLayer::plain().max(1).queue(0).layer(Backend::default());
    let _idle = service.clone().ready_oneshot().await.unwrap();
    service.run(Succeed(0)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_way_of_ending_frees_the_permit() {
    let limit = ConcurrencyLimitLayer::plain().max(1).queue(0);
    let mut service = limit.layer(Backend::default());
    drop(service.call(HANG));
    cancel(service.start(HANG).await).await;
    assert!(service.start(Panic).await.await.unwrap_err().is_panic());
    assert!(matches!(service.run(Fail(0)).await, Err(Error::Backend(_))));

    let mut finished = Box::pin(service.call(Succeed(0)));
    finished.as_mut().await.unwrap();
    assert_eq!((limit.state().in_flight, limit.state().shed), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_dropped_just_as_it_is_admitted_passes_the_permit_on() {
    let mut service = ConcurrencyLimitLayer::plain().max(1).layer(Backend::default());
    let holder = service.call(HANG);
    let mut admitted = service.run(HANG);
    assert!(futures_util::FutureExt::now_or_never(&mut admitted).is_none());
    let next = service.start(Succeed(0)).await;
    drop((holder, admitted));
    next.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_overtake_a_waiter() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().max(1), Backend::default());
    let mut service = limit.layer(backend.clone());
    let holder = service.call(HANG);
    let waiter = service.start(Succeed(10)).await;
    drop(holder);
    service.run(Succeed(0)).await.unwrap();
    assert!(waiter.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_drains_is_served_whole() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().max(5), Backend::default());
    assert_eq!(limit.layer(backend.clone()).burst(60, || Succeed(80)).await, 60);
    assert_eq!(backend.peak(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_draining_queue_still_ends_at_the_longest_wait() {
    let (service, start) = (ConcurrencyLimitLayer::plain().max(1).layer(Backend::default()), Instant::now());
    assert_eq!(service.burst(100, || Succeed(30)).await, 34);
    assert_eq!(start.elapsed(), ms(34 * 30));
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_sheds_at_once() {
    let limit = ConcurrencyLimitLayer::plain().max(2).queue(3);
    let (service, start) = (limit.layer(Backend::default()), Instant::now());
    for _ in 0..5 {
        service.start(HANG).await;
    }
    assert!(matches!(service.run(HANG).await, Err(Error::Shed)));
    assert_eq!((start.elapsed(), limit.state().shed), (Duration::ZERO, 1));
}

#[tokio::test(start_paused = true)]
async fn a_growing_queue_sheds_quickly_until_it_has_stopped_growing_for_a_while() {
    let service = ConcurrencyLimitLayer::plain().max(1).layer(Backend::default());
    let wait_of_a_shed_call = async || {
        let start = Instant::now();
        assert!(matches!(service.run(HANG).await, Err(Error::Shed)));
        start.elapsed()
    };
    service.run(Succeed(10)).await.unwrap();
    for _ in 0..25 {
        service.start(HANG).await;
        sleep(ms(10)).await;
    }
    assert_eq!(wait_of_a_shed_call().await, ms(50));
    sleep(ms(1000)).await;
    assert_eq!(wait_of_a_shed_call().await, ms(1000));
}

#[tokio::test(start_paused = true)]
async fn one_call_more_than_a_fixed_limit_waits_however_long_calls_take() {
    for time in [5, 200, 900] {
        let service = ConcurrencyLimitLayer::plain().max(16).layer(Backend::default());
        for _cold_and_warm in 0..2 {
            assert_eq!(service.burst(17, || Succeed(time)).await, 17);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_do_not_overflow() {
    let limit = ConcurrencyLimitLayer::plain().max_wait(Duration::MAX).overload_wait(Duration::MAX);
    let limit = limit.queue(usize::MAX).rate(u32::MAX, Duration::from_nanos(1));
    for max in [1, usize::MAX] {
        assert_eq!(limit.clone().max(max).layer(Backend::default()).burst(3, || Succeed(5000)).await, 3);
    }
    let once = ConcurrencyLimitLayer::plain().rate(1, Duration::MAX);
    assert_eq!(once.layer(Backend::default()).burst(3, || Succeed(0)).await, 1);
}

#[tokio::test(start_paused = true)]
async fn all_clones_share_the_rate() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().rate(100, ms(1000)), Backend::default());
    for _ in 0..10_000 {
        limit.clone().layer(backend.clone()).start(Succeed(0)).await;
        sleep(ms(1)).await;
    }
    assert!((1000..=1011).contains(&backend.calls()), "{}", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_spread_out_by_the_rate_even_if_the_first_waiter_leaves() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().rate(100, ms(1000)), Backend::default());
    let (service, start) = (limit.layer(backend.clone()), Instant::now());
    assert_eq!(service.burst(11, || Succeed(0)).await, 11);
    assert_eq!(start.elapsed(), Duration::ZERO);

    let first = service.start(HANG).await;
    let (served, ()) = tokio::join!(service.burst(50, || Succeed(0)), async {
        sleep(ms(5)).await;
        cancel(first).await;
    });
    assert_eq!((served, start.elapsed()), (50, ms(500)));
}

#[tokio::test(start_paused = true)]
async fn a_fixed_number_of_clients_is_no_overload_although_some_give_up() {
    let limit = ConcurrencyLimitLayer::plain().max(16);
    let service = limit.layer(Backend::default());
    let client = async |number: u64| {
        for round in 0..64 {
            let patience = if round == number { 100 } else { 10_000 };
            let _ = tokio::time::timeout(ms(patience), service.run(Succeed(200))).await;
        }
    };
    futures_util::future::join_all((0..64).map(client)).await;
    assert_eq!(limit.state().shed, 0);
}
