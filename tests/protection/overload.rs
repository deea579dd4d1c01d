//! More callers than the backend can serve, arriving whether or not the earlier ones were answered.

use crate::backend::{Backend, Job, Stack, ms};
use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{Layer, service_fn};
use tower_stampede::{ConcurrencyLimitLayer, Plain};

struct Outcome {
    successes: f64,
    p99: Duration,
}

/// Offers Poisson arrivals, each with a deadline of 2 s.
async fn offer(service: &impl Stack, per_second: f64, seconds: u64, job: fn(&mut StdRng) -> Job) -> Outcome {
    let (mut rng, mut calls) = (StdRng::seed_from_u64(7), Vec::new());
    let (mut next, end) = (Instant::now(), Instant::now() + Duration::from_secs(seconds));
    while next < end {
        sleep_until(next).await;
        let (call, start) = (timeout(ms(2000), service.run(job(&mut rng))), Instant::now());
        calls.push(tokio::spawn(async move { (matches!(call.await, Ok(Ok(()))), start.elapsed()) }));
        next += Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / per_second);
    }
    let mut calls: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
    calls.sort_by_key(|(_, latency)| *latency);
    let successes = calls.iter().filter(|(succeeded, _)| *succeeded).count() as f64;
    Outcome { successes, p99: calls[calls.len() * 99 / 100].1 }
}

/// A database: slower than in proportion once its pool is crowded, and it finishes calls whose client has left.
fn database(limit: &ConcurrencyLimitLayer<Plain>, pool: usize) -> impl Stack {
    let backend = Backend::default();
    limit.layer(service_fn(move |job| {
        let Job::Succeed(alone) = job else { unreachable!() };
        let crowding = ((backend.in_flight() + 1) as f64 / pool as f64).max(1.0);
        let work = tokio::spawn(backend.work(Job::Succeed((alone as f64 * crowding.powf(1.5)) as u64)));
        async { work.await? }
    }))
}

#[tokio::test(start_paused = true)]
async fn sustained_overload_keeps_the_backend_busy_and_every_answer_quick() {
    let capacity = 5.0 / 0.08;
    for overload in [1.2, 2.0, 5.0, 20.0] {
        let service = ConcurrencyLimitLayer::plain().max(5).layer(Backend::default());
        let Outcome { successes, p99 } = offer(&service, overload * capacity, 15, |_| Job::Succeed(80)).await;
        let share = successes / (capacity * 15.0);
        println!("{overload}x: {share:.2} of capacity, p99 {p99:?}");
        assert!(share >= 0.85 && p99 <= ms(250), "{overload}x: {share:.2} of capacity, p99 {p99:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_adaptive_limit_keeps_up_with_the_best_fixed_one_as_capacity_halves_and_returns() {
    let phase = async |limit: &ConcurrencyLimitLayer<Plain>, pool| {
        offer(&database(limit, pool), 400.0, 20, |rng| Job::Succeed(rng.random_range(70..=90)))
            .await
            .successes
    };
    let adaptive = ConcurrencyLimitLayer::plain();
    for pool in [16, 8, 16] {
        // This database does best with exactly its pool.
        let share =
            phase(&adaptive, pool).await / phase(&ConcurrencyLimitLayer::plain().max(pool), pool).await;
        println!("pool {pool}: {share:.2}");
        assert!(share >= 0.9, "pool {pool}: {share:.2}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_adaptive_limit_holds_through_instant_answers_and_a_pause() {
    let limit = ConcurrencyLimitLayer::plain();
    let service = database(&limit, 64);
    let job = |rng: &mut StdRng| Job::Succeed(if rng.random_bool(0.01) { 1 } else { 300 });
    offer(&service, 400.0, 15, job).await;
    for _ in 0..2 {
        let share = offer(&service, 400.0, 15, job).await.successes / (64.0 / 0.3 * 15.0);
        println!("{share:.2} of capacity, {:?}", limit.state());
        assert!(share >= 0.9, "{share:.2} of capacity, {:?}", limit.state());
        sleep(Duration::from_secs(600)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_adaptive_limit_wakes_from_a_calm_in_either_direction() {
    let job = |rng: &mut StdRng| Job::Succeed(rng.random_range(70..=90));
    for (pool, expected) in [(8, 5..=12), (64, 50..=80)] {
        let limit = ConcurrencyLimitLayer::plain();
        offer(&database(&limit, 64), 100.0, 10, job).await;
        assert_eq!((limit.state().limit, limit.state().shed), (32, 0));
        offer(&database(&limit, pool), 1000.0, 10, job).await;
        assert!(expected.contains(&limit.state().limit), "pool {pool}: {:?}", limit.state());
    }
}
