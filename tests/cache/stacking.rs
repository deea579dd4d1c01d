//! What layers tell each other, also when something spawns or buffers between them.

use crate::source::*;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use std::time::Duration;
use tokio::{task::yield_now, time::sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_stampede::{
    Cache, ConcurrencyLimitLayer, Error, Keyed, Lifetime, LoadContext, NegativeCacheLayer, SingleFlightLayer,
    StampedeLayer, SwrLayer, Values,
};

type Numbers = Cache<Values<u64, u64>>;

#[tokio::test(start_paused = true)]
async fn a_fallbacks_answer_is_not_stored_although_a_task_is_spawned_in_between() {
    let (primary, replica) = (Source::taking(secs(1)), Source::default());
    replica.write(2, 99);
    let replica = ConcurrencyLimitLayer::plain().layer(replica);
    let limited = ConcurrencyLimitLayer::plain().max(1).queue(0).fallback(replica).layer(primary);
    let spawning = service_fn(move |key| tokio::spawn(limited.clone().oneshot(key)).map(Result::unwrap));
    let service = SwrLayer::new(&paused(), MINUTE).layer(spawning);

    let busy = service.start(1).await;
    assert_eq!(service.read(2).await, 99);
    busy.await.unwrap().unwrap();
    assert_eq!(service.read(2).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_routes_own_lifetime_wins_over_an_outer_layers() {
    for (own, outer, calls) in [(millis(100), MINUTE, 2), (MINUTE, millis(100), 1)] {
        let (cache, source) = (paused(), Source::default());
        let route = StampedeLayer::new(&cache, own).layer(source.clone());
        let app = ServiceBuilder::new().layer(StampedeLayer::new(&cache, outer)).buffer(1).service(route);
        for _ in 0..2 {
            app.read_all([1, 1]).await;
            assert_eq!(app.try_read(ABSENT).await.unwrap(), None);
            sleep(millis(100)).await;
        }
        assert_eq!(source.calls(), 2 * calls, "{own:?} under {outer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_hit_beneath_a_buffer_is_not_stored_as_new() {
    let (cache, source) = (paused(), Source::default());
    let swr = SwrLayer::new(&cache, MINUTE).stale_while_revalidate(secs(10)).jitter(0.0);
    let service = ServiceBuilder::new().layer(swr.clone()).buffer(1).layer(swr).service(source.clone());
    service.read(1).await;
    source.write(1, 2);
    sleep(MINUTE).await;
    assert_eq!(service.read(1).await, 1);
    sleep(secs(10)).await;
    assert_eq!(service.read(1).await, 2);
}

#[tokio::test(start_paused = true)]
async fn the_swr_layer_alone_remembers_an_absence_only_if_its_lifetime_says_so() {
    for (lifetime, calls) in [(Lifetime::new(MINUTE), 2), (Lifetime::new(MINUTE).absent_for(secs(5)), 1)] {
        let source = Source::default();
        let service = SwrLayer::new(&paused(), lifetime).layer(source.clone());
        assert_eq!(
            [service.try_read(ABSENT).await, service.try_read(ABSENT).await].map(Result::unwrap),
            [None; 2]
        );
        assert_eq!(source.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn refreshing_ahead_goes_on_after_an_invalidation() {
    for next_key in [1, 2] {
        let (cache, source) = (paused(), Source::taking(millis(10)));
        let service = SwrLayer::new(&cache, MINUTE).refresh_ahead(1).jitter(0.0).layer(source.clone());
        let read_for = async |key, time: Duration| {
            for _ in 0..time.as_secs() {
                service.read(key).await;
                sleep(secs(1)).await;
            }
        };
        read_for(1, secs(5)).await;
        cache.invalidate(&1).await;
        read_for(next_key, secs(5)).await;
        assert_eq!(source.calls(), 2);
        sleep(secs(53)).await;
        assert_eq!(source.calls(), 3, "key {next_key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_answer_is_not_stored_beyond_another_layer_and_a_task_with_the_context() {
    let (primary, replica) = (Source::taking(secs(1)), Source::default());
    replica.write(2, 99);
    let replica = ConcurrencyLimitLayer::plain().layer(replica);
    let limited = ConcurrencyLimitLayer::plain().max(1).queue(0).fallback(replica).layer(primary);
    let coalesced = SingleFlightLayer::new(&paused()).layer(limited);
    let spawning = service_fn(move |key| {
        tokio::spawn(LoadContext::current().scope(coalesced.clone().oneshot(key))).map(Result::unwrap)
    });
    let service = SwrLayer::new(&paused(), MINUTE).layer(spawning);

    let busy = service.start(1).await;
    assert_eq!(service.read(2).await, 99);
    busy.await.unwrap().unwrap();
    assert_eq!(service.read(2).await, 1);
}

fn numbers() -> Numbers {
    Cache::values("numbers").tokio_clock().build()
}

/// Key 0 is the only one that exists.
async fn only_zero(key: u64) -> Result<u64, Error> {
    yield_now().await;
    if key == 0 { Ok(0) } else { Err(Error::Absent(None)) }
}

#[tokio::test(start_paused = true)]
async fn an_absence_passes_through_two_caches() {
    let inner = StampedeLayer::new(&numbers(), MINUTE).layer(service_fn(only_zero));
    // The second outer cache finds the absences stored in the inner one.
    for outer in [numbers(), numbers()] {
        let both = StampedeLayer::new(&outer, MINUTE).layer(inner.clone());
        for key in 1..100 {
            let reply = both.clone().oneshot(key).await;
            assert!(matches!(reply, Err(Error::Absent(None))), "{reply:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn other_keys_absences_are_failures_that_leave_the_circuit_closed() {
    let users = StampedeLayer::new(&numbers(), MINUTE).layer(service_fn(only_zero));
    let orders = StampedeLayer::new(&numbers(), MINUTE).layer(users.map_request(|order: u64| order + 1));
    for order in 0..100 {
        let reply = orders.clone().oneshot(order).await;
        assert!(matches!(reply, Err(Error::Backend(_))), "{reply:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn loads_nest_deeply_through_three_layers() {
    fn count_down(cache: Numbers, key: u64) -> BoxFuture<'static, Result<u64, Error>> {
        ServiceBuilder::new()
            .layer(SwrLayer::new(&cache, MINUTE))
            .layer(NegativeCacheLayer::new(&cache, MINUTE))
            .layer(SingleFlightLayer::new(&cache))
            .service_fn(move |key| match key {
                0 => only_zero(0).boxed(),
                _ => count_down(cache.clone(), key - 1).map_ok(|count| count + 1).boxed(),
            })
            .oneshot(key)
            .boxed()
    }
    assert_eq!(count_down(numbers(), 50).await.unwrap(), 50);
}

#[tokio::test(start_paused = true)]
async fn a_busy_fallback_elsewhere_does_not_keep_a_cache_from_storing() {
    let _picky = Cache::<Keyed<u64, u64, u64>>::keyed("picky", |&id| Some(1001 / (id - 1001))).build();
    let replica = ConcurrencyLimitLayer::plain().layer(Source::default());
    let elsewhere =
        ConcurrencyLimitLayer::plain().max(1).queue(0).fallback(replica).layer(Source::taking(MINUTE));
    let _busy = elsewhere.start(1000).await;

    let source = Source::taking(secs(1));
    let service = SwrLayer::new(&paused(), MINUTE).layer(source.clone());
    let mut loads = Vec::new();
    // No other test's fallback announces these keys.
    for key in 7001..=7020 {
        loads.push(service.start(key).await);
    }
    elsewhere.read_all(1001..6000).await;
    futures_util::future::join_all(loads).await;
    futures_util::future::join_all((7001..=7020).map(|key| service.read(key))).await;
    assert_eq!(source.calls(), 20);
}
