//! Direct loads have a breaker, a limit and a back-off, and their loaders may nest.

use crate::source::*;
use futures_util::future::{BoxFuture, FutureExt, join_all};
use std::io;
use tokio::time::{Instant, sleep};
use tower_stampede::{
    Cache, CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, Error, LoadContext, Values,
};

async fn load(cache: &Cache<Rows>, source: &Source, key: u64) -> Result<Option<Row>, Error> {
    let source = source.clone();
    cache.get_or_load(key, MINUTE, move || source.load(key)).await
}

#[tokio::test(start_paused = true)]
async fn caches_share_a_limit_and_their_loads_wait_until_served() {
    let (limit, source) = (ConcurrencyLimitLayer::plain().max(10), Source::taking(millis(50)));
    let caches = [(); 2].map(|()| rows().limit(limit.clone()).tokio_clock().build());
    let answers = join_all((0..4000).map(|key| load(&caches[key as usize % 2], &source, key))).await;
    assert_eq!((answers.iter().flatten().count(), source.peak()), (4000, 10));
    assert_eq!(caches[0].limit_state(), limit.state());
}

#[tokio::test(start_paused = true)]
async fn refused_connections_open_the_circuit_for_every_kind_of_direct_load() {
    let breaker = CircuitBreakerLayer::plain();
    let [cache, other] =
        [(); 2].map(|()| Cache::<Values<u64, u64>>::values("numbers").breaker(breaker.clone()).build());
    fn refused() -> io::Error {
        io::ErrorKind::ConnectionRefused.into()
    }
    for key in 0..5 {
        cache.get_or_load(key, MINUTE, async move || Err(refused())).await.unwrap_err();
        cache.get_many_or_load([key, 10], MINUTE, async move |_| Err::<[_; 0], _>(refused())).await;
    }
    assert_eq!(other.circuit_state(), CircuitState::Open);

    let never = async || -> io::Result<u64> { panic!("the circuit is open") };
    assert!(matches!(other.get_or_load(20, MINUTE, never).await, Err(Error::CircuitOpen { .. })));
    let batch = other.get_many_or_load([21], MINUTE, async |_| io::Result::Ok([(21, 1)])).await;
    assert!(matches!(batch[..], [Err(Error::CircuitOpen { .. })]));
    other.write_through(22, MINUTE, async { io::Result::Ok(()) }, never).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn errors_open_the_circuit_only_for_keys_that_have_worked() {
    let (cache, source) = (paused(), Source::default());
    join_all((0..20).map(|key| load(&cache, &source, key))).await;
    sleep(MINUTE).await;
    source.fail(Fault::Down);
    for (keys, expected) in [(100..300, CircuitState::Closed), (0..11, CircuitState::Open)] {
        for key in keys {
            sleep(millis(100)).await;
            assert!(!load(&cache, &source, key).await.unwrap_err().is_rejection());
        }
        assert_eq!(cache.circuit_state(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn three_failures_delay_nobody_and_a_success_forgets_them() {
    let (cache, source) = (paused(), Source::default());
    for _ in 0..3 {
        let start = Instant::now();
        source.fail(Fault::Down);
        for _ in 0..3 {
            load(&cache, &source, 1).await.unwrap_err();
        }
        source.fail(None);
        load(&cache, &source, 1).await.unwrap();
        assert_eq!(start.elapsed(), secs(0));
        sleep(MINUTE).await;
    }
    source.fail(Fault::Down);
    for _ in 0..100 {
        assert_eq!(load(&cache, &source, 1).await.unwrap_err().downcast_ref(), Some(&Fault::Down));
    }
    assert_eq!(source.calls(), 12 + 10);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_spoils_its_batch_backs_off_no_other() {
    let (cache, source) = (paused(), Source::default());
    for _ in 0..5 {
        cache.get_many_or_load([1, 13], MINUTE, async |_| Err::<[_; 0], _>(Fault::Down)).await;
    }
    load(&cache, &source, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn loaders_that_nest_need_one_permit_also_across_a_spawn() {
    fn count_down(cache: Cache<Values<u64, u64>>, key: u64) -> BoxFuture<'static, Result<u64, Error>> {
        let inner = cache.clone();
        let load = async move || match key {
            0 => Ok(0),
            _ if key.is_multiple_of(2) => count_down(inner, key - 1).await,
            _ => tokio::spawn(LoadContext::current().scope(count_down(inner, key - 1))).await.unwrap(),
        };
        async move { cache.get_or_load(key, MINUTE, load).await }.boxed()
    }
    let cache = Cache::values("numbers").limit(ConcurrencyLimitLayer::plain().max(1)).build();
    assert_eq!((count_down(cache.clone(), 20).await.unwrap(), cache.limit_state().in_flight), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_loader_lends_its_permit_to_a_queued_load_that_it_waits_for() {
    let (limit, source) = (ConcurrencyLimitLayer::plain().max(1), Source::taking(millis(10)));
    let [users, teams] = [(); 2].map(|()| rows().limit(limit.clone()).tokio_clock().build());
    let (own_teams, own_source, start) = (teams.clone(), source.clone(), Instant::now());
    let user = users.get_or_load(1, MINUTE, async move || {
        sleep(millis(10)).await;
        load(&own_teams, &own_source, 7).await
    });
    let (user, team) = tokio::join!(biased; user, load(&teams, &source, 7));
    assert!(user.is_ok() && team.is_ok() && start.elapsed() < millis(100), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_probe_whose_loader_makes_another_load_closes_the_circuit() {
    let breaker = CircuitBreakerLayer::plain().consecutive_failures(1);
    let (cache, source) = (rows().breaker(breaker).tokio_clock().build(), Source::default());
    source.fail(Fault::Down);
    load(&cache, &source, 1).await.unwrap_err();
    source.fail(None);
    sleep(secs(5)).await;
    let inner = cache.clone();
    cache.get_or_load(2, MINUTE, async move || load(&inner, &source, 3).await).await.unwrap();
    assert_eq!(cache.circuit_state(), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn overlapping_probes_whose_loaders_make_other_loads_close_the_circuit() {
    let (cache, source) = (paused(), Source::default());
    for key in 0..12 {
        let refuse = async || Err(io::Error::from(io::ErrorKind::ConnectionRefused));
        cache.get_or_load(key, MINUTE, refuse).await.unwrap_err();
        sleep(millis(100)).await;
    }
    assert_ne!(cache.circuit_state(), CircuitState::Closed);
    for key in 100..400 {
        let (outer, inner, source) = (cache.clone(), cache.clone(), source.clone());
        let load_nested = async move || {
            sleep(secs(1)).await;
            load(&inner, &source, key + 1000).await
        };
        tokio::spawn(async move { outer.get_or_load(key, MINUTE, load_nested).await });
        sleep(millis(5)).await;
    }
    assert_eq!(cache.circuit_state(), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_second_burst_sheds_none_of_the_first() {
    let (cache, source) =
        (rows().limit(ConcurrencyLimitLayer::plain().max(10)).build(), Source::taking(millis(50)));
    let arrivals = [0; 2000].into_iter().chain([2000; 600]).chain((0..100).map(|trickle| trickle * 50));
    let later = async |(key, delay)| {
        sleep(millis(delay)).await;
        load(&cache, &source, key).await
    };
    assert!(join_all((0..).zip(arrivals).map(later)).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn nested_loads_keep_to_the_rate() {
    let cache = rows().limit(ConcurrencyLimitLayer::plain().rate(10, secs(1))).build();
    let (inner, start) = (cache.clone(), Instant::now());
    let many = async move || {
        for key in 1..=50 {
            load(&inner, &Source::default(), key).await?;
        }
        Ok::<_, Error>(None)
    };
    cache.get_or_load(0, MINUTE, many).await.unwrap();
    load(&cache, &Source::default(), 100).await.unwrap();
    assert_eq!(start.elapsed(), secs(5));
}

#[tokio::test(start_paused = true)]
async fn nested_loads_that_wait_for_each_other_need_one_permit() {
    let cache = rows().limit(ConcurrencyLimitLayer::plain().max(1)).tokio_clock().build();
    let (inner, innermost, start) = (cache.clone(), cache.clone(), Instant::now());
    let both = async move || {
        let source = Source::taking(millis(10));
        let own_source = source.clone();
        let first = inner.get_or_load(1, MINUTE, async move || {
            sleep(millis(10)).await;
            load(&innermost, &own_source, 2).await
        });
        let (first, second) = tokio::join!(biased; first, load(&inner, &source, 2));
        first.and(second)
    };
    cache.get_or_load(0, MINUTE, both).await.unwrap();
    assert!(start.elapsed() < millis(100), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_has_failed_lets_none_of_its_loads_later_calls_through() {
    let (breaker, source) = (CircuitBreakerLayer::plain().consecutive_failures(1), Source::default());
    let client = tower::Layer::layer(&breaker, source.clone());
    source.fail(Fault::Down);
    client.try_read(1).await.unwrap_err();
    sleep(secs(5)).await;
    let retry = async move || {
        for _ in 0..10 {
            client.try_read(1).await.unwrap_err();
        }
        Ok::<_, Error>(None)
    };
    paused().get_or_load(1, MINUTE, retry).await.unwrap();
    assert_eq!(source.calls(), 2);
}
