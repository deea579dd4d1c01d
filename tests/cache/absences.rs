//! Remembering what does not exist, and turning away what cannot.

use crate::source::*;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{convert::Infallible, sync::Arc, time::Duration};
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder};
use tower_stampede::{Cache, Error, NegativeCacheLayer, StampedeLayer, SwrLayer};

/// How many calls an absent key makes if it is read twice now and once after `wait`.
async fn calls_around(wait: Duration, source: &Source, service: impl Reader) -> usize {
    let before = source.calls();
    for wait in [Duration::ZERO, Duration::ZERO, wait] {
        sleep(wait).await;
        assert_eq!(service.try_read(ABSENT).await.unwrap(), None);
    }
    source.calls() - before
}

#[tokio::test(start_paused = true)]
async fn an_absence_lasts_as_long_as_its_own_layer_says() {
    let source = Source::default();
    for (wait, calls) in [(secs(8), 1), (secs(10), 2)] {
        let alone = NegativeCacheLayer::new(&paused(), secs(10)).layer(source.clone());
        assert_eq!(calls_around(wait, &source, alone).await, calls);

        let cache = paused();
        let stacked = ServiceBuilder::new()
            .layer(SwrLayer::new(&cache, MINUTE).stale_while_revalidate(MINUTE))
            .layer(NegativeCacheLayer::new(&cache, secs(10)));
        assert_eq!(calls_around(wait, &source, stacked.service(source.clone())).await, calls);

        for lifetime in [MINUTE, Duration::ZERO] {
            let preset = StampedeLayer::new(&paused(), lifetime).layer(source.clone());
            assert_eq!(calls_around(wait, &source, preset).await, calls);
        }
    }
    let brief = StampedeLayer::new(&paused(), secs(2)).layer(source.clone());
    assert_eq!(calls_around(secs(2), &source, brief).await, 2);
    let none = SwrLayer::new(&paused(), MINUTE).layer(source.clone());
    assert_eq!(calls_around(secs(1), &source, none).await, 3);
}

#[tokio::test(start_paused = true)]
async fn the_negative_layer_stores_no_value() {
    let source = Source::default();
    let service = NegativeCacheLayer::new(&paused(), MINUTE).layer(source.clone());
    assert_eq!((service.read(1).await, service.read(1).await, source.calls()), (1, 1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_created_key_is_visible_at_once() {
    let (cache, source) = (paused(), Source::default());
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    assert_eq!(calls_around(secs(1), &source, service.clone()).await, 1);
    source.write(ABSENT, 1);
    cache.invalidate(&ABSENT).await;
    assert_eq!(service.read(ABSENT).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_shed_or_timed_out_call_is_not_an_absence() {
    let source = Source::taking(secs(3600));
    let service = StampedeLayer::new(&build_with_load_timeout(), MINUTE)
        .limit(|limit| limit.max(1).queue(0))
        .layer(source.clone());
    let hung = service.start(1).await;
    assert!(matches!(service.try_read(2).await, Err(Error::Shed)));
    assert!(matches!(hung.await.unwrap(), Err(Error::Timeout)));
    source.take(Duration::ZERO);
    assert_eq!((service.read(1).await, service.read(2).await), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_error_can_be_an_absence_and_keeps_its_cause() {
    let cache = rows().absent_if_error(|fault: &Fault| *fault == Fault::Forbidden).build();
    let source = Source::default();
    let service = StampedeLayer::new(&cache, MINUTE)
        .breaker(|breaker| breaker.consecutive_failures(1))
        .layer(source.clone());
    source.fail(Fault::Forbidden);
    for key in [1, 1, 2] {
        let error = service.try_read(key).await.unwrap_err();
        assert!(matches!(error, Error::Absent(_)) && error.downcast_ref() == Some(&Fault::Forbidden));
    }
    assert_eq!(source.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_invalid_key_reaches_nothing_and_is_not_stored() {
    let (cache, source) = (rows().valid_if(|&key| key < 100).build(), Source::default());
    let service = NegativeCacheLayer::new(&cache, MINUTE).layer(source.clone());
    assert_eq!((service.try_read(100).await.unwrap(), service.read(99).await), (None, 1));
    assert_eq!((source.calls(), cache.stats().screened, cache.stats().entries), (1, 1, 0));
}

/// Keeps a filter of `keys`, whose scan reads them and then takes a second. Returns the first scan.
pub fn filter(
    cache: &Cache<Rows>,
    keys: &Arc<Mutex<Vec<u64>>>,
    takes: Duration,
) -> impl Future<Output = Result<(), Error>> + use<> {
    let keys = keys.clone();
    cache.filter_keys(0.01, move |scan| {
        keys.lock().iter().for_each(|key| scan.insert(key));
        sleep(takes).map(Ok::<_, Infallible>)
    })
}

#[tokio::test(start_paused = true)]
async fn a_million_absent_keys_hardly_reach_the_backend_and_evict_no_hot_key() {
    let (cache, source) = (rows().max_entries(1000).build(), Source::default());
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    filter(&cache, &Arc::new(Mutex::new((0..100_000).collect())), Duration::ZERO).await.unwrap();
    service.read_all(0..1000).await;

    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..1_000_000 {
        assert_eq!(service.try_read(random.random_range(ABSENT..u64::MAX)).await.unwrap(), None);
    }
    let leaked = source.calls() - 1000;
    println!("{leaked} of a million absent keys reached the backend");
    assert!((1..=15_000).contains(&leaked), "{leaked} reached the backend");
    assert!(cache.stats().entries <= 1100);
    service.read_all(0..1000).await;
    assert_eq!(source.calls(), 1000 + leaked);
}

#[tokio::test(start_paused = true)]
async fn the_filter_never_hides_a_key_created_during_or_after_its_scan() {
    let (cache, source, keys) = (paused(), Source::default(), Arc::new(Mutex::new(vec![1])));
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    let built = filter(&cache, &keys, secs(1));
    sleep(millis(500)).await;
    assert_eq!(service.read(2).await, 1, "until it is built, everything is let through");
    cache.invalidate(&3).await;
    built.await.unwrap();
    cache.invalidate(&4).await;
    assert_eq!((service.read_all([1, 3, 4]).await, service.try_read(5).await.unwrap()), (vec![1; 3], None));
}

#[tokio::test(start_paused = true)]
async fn the_filter_is_rebuilt_as_invalidations_pile_up() {
    let (cache, source, keys) = (paused(), Source::default(), Arc::new(Mutex::new(vec![1])));
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    filter(&cache, &keys, millis(10)).await.unwrap();
    // That is more than a node remembers.
    for key in 0..600_000 {
        keys.lock().push(key);
        drop(cache.invalidate(&key));
    }
    sleep(secs(2)).await;
    for key in ABSENT..ABSENT + 1000 {
        service.try_read(key).await.unwrap();
    }
    assert!(source.calls() < 30, "{} were let through", source.calls());
    assert_eq!(service.read_all(0..2000).await, [1; 2000]);
}

#[tokio::test(start_paused = true)]
async fn a_capacity_in_bytes_does_not_make_room_for_millions_of_absences() {
    let cache =
        Cache::values("rows").tokio_clock().max_weight(256 << 20, |_: &u64, row: &String| row.len()).build();
    for key in 0..101_000 {
        cache.get_or_load(key, secs(60), async || Err::<String, _>(Error::Absent(None))).await.unwrap_err();
    }
    let absences = cache.stats().entries;
    assert!((99_000..=100_000).contains(&absences), "{absences}");
}
