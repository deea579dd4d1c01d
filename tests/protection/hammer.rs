//! Several threads at once, dropping calls at random points.

use crate::backend::{Backend, Job, Stack, ms};
use futures_util::FutureExt;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{sync::Barrier, thread, time::Duration};
use tokio::{runtime::Runtime, task::yield_now, time::timeout};
use tower::{Layer, Service, service_fn};
use tower_stampede::{CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer};

const THREADS: u64 = 4;

/// Each thread makes its calls in turn, and drops a third of them after a few polls.
fn hammer(runtime: &Runtime, service: &impl Stack, failure_share: f64) {
    let caller = async |seed| {
        let mut rng = StdRng::seed_from_u64(seed);
        for _ in 0..5000 {
            let mut call =
                service.run(if rng.random_bool(failure_share) { Job::Fail(0) } else { Job::Succeed(0) });
            if rng.random_ratio(1, 3) {
                let _finished = (0..rng.random_range(0..4)).any(|_| (&mut call).now_or_never().is_some());
            } else {
                let _answer = timeout(Duration::from_secs(30), call).await.expect("a lost wake-up");
            }
        }
    };
    thread::scope(|scope| {
        for seed in 0..THREADS {
            scope.spawn(move || runtime.block_on(caller(seed)));
        }
    });
}

/// Keeps each call in flight across a few polls.
fn lingering(
    backend: Backend,
) -> impl Service<Job, Response = (), Error = std::io::Error, Future: Send> + Clone {
    service_fn(move |job| {
        let work = backend.work(job);
        yield_now().then(|()| work)
    })
}

#[test]
fn the_limit_is_never_passed_and_no_permit_or_wake_up_is_lost() {
    let patient = || ConcurrencyLimitLayer::plain().max_wait(Duration::MAX).overload_wait(Duration::MAX);
    let runtime = Runtime::new().unwrap();
    for (limit, most) in [
        (patient().max(1), 1),
        (patient().max(2).queue(1), 2),
        (patient().adaptive(1..=3), 3),
        (patient().max(2).rate(50_000, ms(1000)), 2),
        (patient().max(1).max_wait(Duration::from_micros(20)), 1),
    ] {
        let backend = Backend::default();
        hammer(&runtime, &limit.layer(lingering(backend.clone())), 0.1);
        assert!((1..=most).contains(&backend.peak()), "peak {} in {limit:?}", backend.peak());
        assert_eq!((limit.state().in_flight, limit.state().queued), (0, 0), "{limit:?}");
    }
}

#[test]
fn a_flapping_breaker_loses_no_probe() {
    let runtime = Runtime::new().unwrap();
    let breaker =
        CircuitBreakerLayer::plain().consecutive_failures(2).probes(2).cooldown(Duration::from_micros(20));
    let service = breaker.layer(lingering(Backend::default()));
    hammer(&runtime, &service, 0.4);

    thread::sleep(ms(1));
    for _ in 0..2 {
        runtime.block_on(service.run(Job::Succeed(0))).unwrap();
    }
    assert_eq!(breaker.state(), CircuitState::Closed);
}

#[test]
fn threads_racing_at_the_end_of_the_cooldown_send_one_probe() {
    for _ in 0..200 {
        let (backend, start) = (Backend::default(), Barrier::new(THREADS as usize));
        let breaker = CircuitBreakerLayer::plain().consecutive_failures(1).cooldown(Duration::from_nanos(1));
        let service = breaker.layer(backend.clone());
        service.run(Job::Fail(0)).now_or_never().unwrap().unwrap_err();
        let race = || {
            start.wait();
            service.clone().call(Job::Succeed(0))
        };
        let _held: Vec<_> = thread::scope(|scope| {
            let racers: Vec<_> = (0..THREADS).map(|_| scope.spawn(race)).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(backend.calls(), 2);
    }
}

#[test]
fn a_success_on_one_thread_ends_a_run_of_failures_on_another() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(2);
    let service = breaker.layer(Backend::default());
    for _ in 0..10 {
        service.run(Job::Fail(0)).now_or_never().unwrap().unwrap_err();
        let success = service.run(Job::Succeed(0));
        thread::spawn(|| success.now_or_never()).join().unwrap().unwrap().unwrap();
    }
    assert_eq!(breaker.state(), CircuitState::Closed);
}
