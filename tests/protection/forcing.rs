//! Changing a limit and forcing a circuit while the program runs.

use crate::backend::{Backend, HANG, Job::*, Stack, cancel, ms};
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{CircuitBreakerLayer, CircuitMode, CircuitState, ConcurrencyLimitLayer};

#[tokio::test(start_paused = true)]
async fn a_higher_limit_admits_those_who_wait_and_releasing_it_restores_the_setting() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain().max(1), Backend::default());
    let service = limit.layer(backend.clone());
    let calls = [service.start(HANG).await, service.start(HANG).await, service.start(HANG).await];
    limit.force(Some(3));
    sleep(ms(1)).await;
    assert_eq!((backend.in_flight(), limit.state().in_flight, limit.state().forced), (3, 3, true));

    limit.force(None);
    for call in calls {
        cancel(call).await;
    }
    assert_eq!((limit.state().limit, limit.state().in_flight, limit.state().forced), (1, 0, false));
}

#[tokio::test(start_paused = true)]
async fn a_forced_limit_does_not_adapt_until_it_is_released() {
    let (limit, backend) = (ConcurrencyLimitLayer::plain(), Backend::default());
    let service = limit.layer(backend.clone());
    let from_before = service.start(Succeed(5000)).await;
    limit.force(Some(4));
    assert_eq!((service.burst(200, || Succeed(10)).await, backend.peak()), (200, 4));

    limit.force(None);
    assert_eq!(service.burst(500, || Succeed(100)).await, 500);
    assert!(backend.peak() > 32, "{} in flight", backend.peak());
    from_before.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_is_forced_open_stays_open() {
    let (breaker, backend) = (CircuitBreakerLayer::plain(), Backend::default());
    let service = breaker.layer(backend.clone());
    breaker.force(CircuitMode::Open);
    sleep(ms(600_000)).await;
    assert_eq!((service.burst(3, || Succeed(1)).await, breaker.state()), (0, CircuitState::Open));

    breaker.force(CircuitMode::Auto);
    assert_eq!((service.burst(3, || Succeed(1)).await, breaker.state()), (3, CircuitState::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_that_is_forced_closed_lets_every_call_through() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1);
    let service = breaker.layer(Backend::default());
    service.run(Fail(1)).await.unwrap_err();
    breaker.force(CircuitMode::Closed);
    assert_eq!(service.burst(20, || Fail(1)).await + service.burst(20, || Fail(1)).await, 40);

    breaker.force(CircuitMode::Auto);
    assert_eq!(breaker.state(), CircuitState::Open);
}
