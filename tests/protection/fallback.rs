//! A second service for the calls that are turned away.

use crate::backend::{Backend, HANG, Job::*, Stack, ms};
use futures_util::{TryFutureExt, future::try_join_all};
use tokio::time::sleep;
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_stampede::{Cache, CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, Error, StampedeLayer};

fn at_most(calls: usize) -> ConcurrencyLimitLayer<tower_stampede::Plain> {
    ConcurrencyLimitLayer::plain().max(calls).queue(0)
}

#[tokio::test(start_paused = true)]
async fn shed_and_rejected_calls_share_the_fallbacks_own_limit() {
    let (primary, replica) = (Backend::default(), Backend::default());
    let fallback = at_most(3).layer(replica.clone());
    let service = ServiceBuilder::new()
        .layer(CircuitBreakerLayer::plain().consecutive_failures(1).fallback(fallback.clone()))
        .layer(at_most(2).fallback(fallback))
        .service(primary.clone());

    assert_eq!(service.burst(10, || Succeed(10)).await, 5);
    assert_eq!((primary.calls(), replica.calls()), (2, 3));

    // A failure is not a rejection: it is the caller's answer.
    assert!(matches!(service.run(Fail(0)).await, Err(Error::Backend(_))));
    assert_eq!(service.burst(10, || Succeed(10)).await, 3);
    assert_eq!((primary.calls(), replica.calls(), replica.peak()), (3, 6, 3));
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_answer_neither_opens_nor_closes_the_backends_circuit() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1).tokio_clock();
    let limit = at_most(1).fallback(at_most(9).layer(Backend::default()));
    let service = breaker.layer(limit.layer(Backend::default()));
    limit.layer(Backend::default()).start(HANG).await;

    service.run(Fail(10)).await.unwrap_err();
    service.run(Succeed(20_000)).await.unwrap();
    assert_eq!(breaker.state(), CircuitState::Closed);

    breaker.layer(Backend::default()).run(Fail(0)).await.unwrap_err();
    sleep(ms(5000)).await;
    service.run(Succeed(0)).await.unwrap();
    assert_eq!(breaker.state(), CircuitState::HalfOpen);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_uses_a_fallback_is_still_judged_by_its_own_breaker() {
    let database = at_most(1).fallback(at_most(1).layer(Backend::default())).layer(Backend::default());
    database.start(HANG).await;
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1);
    let handler = breaker.layer(service_fn(move |()| database.run(Fail(0))));
    handler.oneshot(()).await.unwrap_err();
    assert_eq!(breaker.state(), CircuitState::Open);
}

/// Answers every key with `name`, except that key 0 hangs and key 1 fails.
fn source(name: &'static str, backend: &Backend) -> BoxCloneSyncService<u64, &'static str, std::io::Error> {
    let backend = backend.clone();
    BoxCloneSyncService::new(service_fn(move |key| {
        let job = match key {
            0 => HANG,
            1 => Fail(0),
            _ => Succeed(10),
        };
        backend.work(job).map_ok(move |()| name)
    }))
}

#[tokio::test(start_paused = true)]
async fn the_preset_shares_a_fallbacks_answer_but_never_stores_it() {
    // First the limit is full, then the circuit is open.
    for trouble in [0, 1] {
        let cache = Cache::keyed("test", |key: &u64| Some(*key)).load_timeout(ms(30_000));
        let (cache, replica) = (cache.tokio_clock().build(), Backend::default());
        let service = StampedeLayer::new(&cache, ms(600_000))
            .fallback(at_most(1).layer(source("replica", &replica)))
            .breaker(|breaker| breaker.consecutive_failures(1))
            .limit(|limit| limit.max(1))
            .layer(source("primary", &Backend::default()));
        tokio::spawn(service.clone().oneshot(trouble));
        sleep(ms(1)).await;

        for round in 1..=2 {
            let answers = try_join_all((0..20).map(|_| service.clone().oneshot(7))).await.unwrap();
            assert_eq!((answers, replica.calls()), (vec!["replica"; 20], round));
        }
        sleep(ms(60_000)).await;
        assert_eq!(service.oneshot(7).await.unwrap(), "primary");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_is_turned_away_leaves_the_fallback_and_the_stale_value_alone() {
    let (cache, replica) =
        (Cache::keyed("test", |key: &u64| Some(*key)).tokio_clock().build(), Backend::default());
    let preset = StampedeLayer::new(&cache, ms(1000))
        .stale_while_revalidate(ms(60_000))
        .limit(|limit| limit.max(1))
        .fallback(at_most(1).layer(source("replica", &replica)));
    let service = preset.layer(source("primary", &Backend::default()));
    service.clone().oneshot(7).await.unwrap();
    tokio::spawn(service.clone().oneshot(0));
    for _ in 0..3 {
        sleep(ms(2000)).await;
        assert_eq!(service.clone().oneshot(7).await.unwrap(), "primary");
    }
    assert_eq!((preset.limit_state().shed, replica.calls()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_key_never_reaches_the_fallback() {
    let cache = Cache::keyed("test", |&key: &u64| (key != 9).then_some(key)).build();
    let service = StampedeLayer::new(&cache, ms(1000))
        .fallback(at_most(1).layer(source("replica", &Backend::default())))
        .breaker(|breaker| breaker.consecutive_failures(1))
        .layer(source("primary", &Backend::default()));
    service.clone().oneshot(1).await.unwrap_err();
    assert_eq!(service.clone().oneshot(7).await.unwrap(), "replica");
    assert!(matches!(service.oneshot(9).await, Err(Error::CircuitOpen { .. })));
}
