//! The readiness contract, over services that panic or hang if it is broken.

use crate::backend::{Backend, HANG, Job, Stack, ms};
use futures_util::FutureExt;
use std::{
    future::Pending,
    io,
    task::{Context, Poll},
};
use tokio::time::timeout;
use tower::{Layer, Service, ServiceExt, buffer::Buffer, limit::ConcurrencyLimit};
use tower_stampede::{CircuitBreakerLayer, ConcurrencyLimitLayer, Error};

/// Answers `poll_ready` with its function, and must never be called.
#[derive(Clone)]
struct Unready(fn() -> Poll<io::Result<()>>);

impl Service<Job> for Unready {
    type Response = ();
    type Error = io::Error;
    type Future = Pending<io::Result<()>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0()
    }

    fn call(&mut self, _: Job) -> Self::Future {
        panic!("called while not ready")
    }
}

async fn serves_everyone(mut service: impl Stack) {
    assert_eq!(service.burst(20, || Job::Succeed(1)).await, 20);
    // Again through one handle that outlives its calls, and so must not be left holding the only slot.
    let calls: Vec<_> = (0..20).map(|_| service.call(Job::Succeed(1))).collect();
    futures_util::future::try_join_all(calls).await.unwrap();
    service.run(Job::Succeed(1)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn services_with_one_slot_serve_everyone() {
    let (breaker, limit) = (CircuitBreakerLayer::plain(), ConcurrencyLimitLayer::plain().max(3));
    serves_everyone(breaker.layer(Buffer::new(Backend::default(), 1))).await;
    serves_everyone(limit.layer(Buffer::new(Backend::default(), 1))).await;
    serves_everyone(breaker.layer(ConcurrencyLimit::new(Backend::default(), 1))).await;
    serves_everyone(limit.layer(ConcurrencyLimit::new(Backend::default(), 1))).await;
}

#[tokio::test(start_paused = true)]
async fn rejections_do_not_wait_for_a_service_that_is_never_ready() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1).tokio_clock();
    let limit = ConcurrencyLimitLayer::plain().max(1).queue(0);
    let service = breaker.layer(limit.layer(Unready(|| Poll::Pending)));

    let stuck = tokio::spawn(timeout(ms(10_000), service.run(HANG)));
    tokio::task::yield_now().await;
    assert!(matches!(service.run(HANG).now_or_never(), Some(Err(Error::Shed))));
    stuck.await.unwrap().unwrap_err();
    assert!(matches!(service.run(HANG).now_or_never(), Some(Err(Error::CircuitOpen { .. }))));
}

#[tokio::test(start_paused = true)]
async fn a_readiness_error_is_the_calls_failure() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1);
    let mut service = breaker.layer(Unready(|| Poll::Ready(Err(io::Error::other("gone")))));
    assert!(matches!(service.ready().await.unwrap().call(HANG).await, Err(Error::Backend(_))));
    assert!(matches!(service.ready().await.unwrap().call(HANG).await, Err(Error::CircuitOpen { .. })));
}
