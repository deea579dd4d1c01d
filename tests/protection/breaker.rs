//! When a circuit opens, and how it closes again.

use crate::backend::{Backend, HANG, Job::*, Stack, cancel, ms};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_stampede::{CircuitBreakerLayer, CircuitState::*, ConcurrencyLimitLayer, Error, Plain};

const COOLDOWN: Duration = Duration::from_secs(5);
const SLOW: Duration = Duration::from_secs(10);

fn touchy() -> CircuitBreakerLayer<Plain> {
    CircuitBreakerLayer::plain().consecutive_failures(1).tokio_clock()
}

/// A backend that has had one call, behind a breaker whose cooldown has just ended.
async fn half_open(breaker: &CircuitBreakerLayer<Plain>) -> (Backend, impl Stack) {
    let backend = Backend::default();
    let service = breaker.layer(backend.clone());
    service.run(Fail(0)).await.unwrap_err();
    sleep(COOLDOWN).await;
    assert_eq!(breaker.state(), HalfOpen);
    (backend, service)
}

#[tokio::test(start_paused = true)]
async fn ten_failures_in_a_row_open_it_for_the_cooldown() {
    let (breaker, backend) = (CircuitBreakerLayer::plain(), Backend::default());
    let service = breaker.layer(backend.clone());
    service.burst(9, || Fail(0)).await;
    service.run(Succeed(0)).await.unwrap();
    service.burst(9, || Fail(0)).await;
    assert_eq!(breaker.state(), Closed);

    let failure = service.run(Fail(0)).await.unwrap_err();
    assert!(failure.downcast_ref::<std::io::Error>().is_some());
    sleep(ms(2000)).await;
    let rejection = breaker.clone().layer(backend.clone()).run(Succeed(0)).await;
    assert!(matches!(rejection, Err(Error::CircuitOpen { retry_after }) if retry_after == ms(3000)));
    assert_eq!((breaker.state(), backend.calls()), (Open, 20));
}

#[tokio::test(start_paused = true)]
async fn half_of_the_last_hundred_calls_failing_opens_it_whatever_came_before() {
    let breaker = CircuitBreakerLayer::plain();
    let service = breaker.layer(Backend::default());
    for _recovery in 0..2 {
        service.burst(5000, || Succeed(0)).await;
        for _ in 0..50 {
            assert_eq!(breaker.state(), Closed);
            service.run(Succeed(0)).await.unwrap();
            service.run(Fail(0)).await.unwrap_err();
        }
        assert_eq!(breaker.state(), Open);
        sleep(COOLDOWN).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_rate_below_the_threshold_never_opens_it() {
    let service = CircuitBreakerLayer::plain().layer(Backend::default());
    for call in 0..3000 {
        let answer = service.run(if call % 5 < 2 { Fail(0) } else { Succeed(0) }).await;
        assert!(!answer.is_err_and(|error| error.is_rejection()), "call {call}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_success_is_no_failure_by_default_and_nor_is_a_call_that_is_dropped_as_soon() {
    let breaker = touchy();
    let (_, service) = half_open(&breaker).await;
    // The first probe is given up for hung, and shows how long to wait for the next.
    for _ in 0..2 {
        service.run(Succeed(60_000)).await.unwrap();
    }
    timeout(6 * SLOW, service.run(HANG)).await.unwrap_err();
    assert_eq!(breaker.state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn a_success_after_slow_call_is_delivered_and_counts_as_a_failure() {
    let breaker = touchy().slow_call(SLOW);
    let service = breaker.layer(Backend::default());
    service.run(Succeed(9_999)).await.unwrap();
    assert_eq!(breaker.state(), Closed);
    service.run(Succeed(10_000)).await.unwrap();
    assert_eq!(breaker.state(), Open);
}

#[tokio::test]
async fn the_default_clock_notices_slow_calls() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1).slow_call(ms(1000));
    breaker.layer(Backend::default()).run(Succeed(1100)).await.unwrap();
    assert_eq!(breaker.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_is_a_failure_only_if_it_was_slow() {
    let breaker = touchy();
    let service = breaker.layer(Backend::default());
    timeout(SLOW / 2, service.run(HANG)).await.unwrap_err();
    assert_eq!(breaker.state(), Closed);
    timeout(SLOW, service.run(HANG)).await.unwrap_err();
    assert_eq!(breaker.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_failure() {
    let breaker = touchy();
    assert!(breaker.layer(Backend::default()).start(Panic).await.await.unwrap_err().is_panic());
    assert_eq!(breaker.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn only_the_probes_pass_when_the_cooldown_ends() {
    for probes in [1, 3] {
        let breaker = touchy().probes(probes);
        let (_, service) = half_open(&breaker).await;
        assert_eq!(service.burst(100, || Fail(10)).await, probes as usize);
        assert_eq!(breaker.state(), Open);

        sleep(COOLDOWN).await;
        assert_eq!(service.burst(100, || Succeed(10)).await, probes as usize);
        assert_eq!(service.burst(100, || Succeed(10)).await, 100);
    }
}

#[tokio::test(start_paused = true)]
async fn probes_that_come_far_apart_still_add_up() {
    let breaker = touchy().probes(3);
    let (_, service) = half_open(&breaker).await;
    for _ in 0..3 {
        assert_eq!(breaker.state(), HalfOpen);
        service.run(Succeed(0)).await.unwrap();
        sleep(SLOW * 6).await;
    }
    assert_eq!(breaker.state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_probe_makes_way_for_one_other() {
    let (backend, service) = half_open(&touchy()).await;
    cancel(service.start(HANG).await).await;
    assert_eq!(service.burst(100, || Succeed(10)).await, 1);
    assert_eq!(backend.calls(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_hanging_probe_is_replaced_and_then_changes_nothing() {
    for (slow_call, patience) in [(SLOW, SLOW), (Duration::MAX, Duration::from_secs(300))] {
        let breaker = touchy().slow_call(slow_call);
        let (_, service) = half_open(&breaker).await;
        let hanging = service.start(HANG).await;
        assert_eq!(service.burst(100, || Succeed(10)).await, 0);

        sleep(patience).await;
        assert_eq!(service.burst(100, || Succeed(10)).await, 1);
        cancel(hanging).await;
        assert_eq!(breaker.state(), Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn results_from_before_the_trip_change_nothing() {
    let breaker = touchy();
    let service = breaker.layer(Backend::default());
    let mut late = Vec::new();
    for job in [Succeed(1000), Succeed(6000), Fail(7000), Fail(9000)] {
        late.push(service.start(job).await);
    }
    service.run(Fail(0)).await.unwrap_err();

    for (call, state) in late.into_iter().zip([Open, HalfOpen, HalfOpen, Closed]) {
        if state == Closed {
            service.run(Succeed(0)).await.unwrap();
        }
        let _ = call.await.unwrap();
        assert_eq!(breaker.state(), state);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_in_the_limits_queue_and_being_shed_do_not_open_it() {
    let breaker = touchy().slow_call(ms(100));
    let limit = ConcurrencyLimitLayer::plain().max(1).overload_wait(ms(1000));
    let service = breaker.layer(limit.layer(Backend::default()));
    assert_eq!(service.burst(100, || Succeed(90)).await, 12);

    let holder = limit.layer(Backend::default()).start(Succeed(900)).await;
    timeout(ms(500), service.run(Succeed(0))).await.unwrap_err();
    assert_eq!(breaker.state(), Closed);

    // The time at the backend still counts.
    service.run(Succeed(100)).await.unwrap();
    assert_eq!(breaker.state(), Open);
    holder.await.unwrap().unwrap();
}
