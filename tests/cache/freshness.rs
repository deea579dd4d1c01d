//! Age is bounded, stale values are served only as asked, and refreshes are supervised.

use crate::source::*;
use futures_util::FutureExt;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_stampede::{Cached, Lifetime, StampedeLayer, SwrLayer};

fn exact(fresh: Duration) -> Lifetime {
    Lifetime::new(fresh).jitter(0.0).early_refresh(0.0)
}

/// Version 1 of key 1 has just been loaded, and the source now has version 2.
async fn loaded(lifetime: Lifetime) -> (Source, Cached<Rows, Source>) {
    let source = Source::taking(millis(100));
    let service = SwrLayer::new(&paused(), lifetime).layer(source.clone());
    service.read(1).await;
    source.write(1, 2);
    (source, service)
}

#[tokio::test(start_paused = true)]
async fn nothing_is_served_stale_until_asked() {
    let source = Source::default();
    let service = StampedeLayer::new(&paused(), exact(MINUTE)).layer(source.clone());
    service.read(1).await;
    source.fail(Fault::Down);
    sleep(MINUTE - millis(1)).await;
    assert_eq!((service.read(1).await, service.read(1).await), (1, 1));
    sleep(millis(1)).await;
    assert!(service.try_read(1).await.is_err());
}

#[tokio::test]
async fn the_coarse_clock_never_serves_past_the_lifetime() {
    let (lifetime, source) = (millis(300), Source::default());
    let service = SwrLayer::new(&rows().build(), exact(lifetime)).layer(source.clone());
    service.read(1).await;
    let expired = Instant::now() + lifetime;
    source.write(1, 2);
    while Instant::now() < expired {
        service.read(1).await;
    }
    assert_eq!(service.read(1).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_is_served_at_once_while_one_refresh_runs() {
    let (source, service) = loaded(exact(MINUTE).stale_while_revalidate(secs(30))).await;
    sleep(MINUTE).await;
    assert!((0..100).all(|_| service.read(1).now_or_never() == Some(1)));
    sleep(millis(101)).await;
    assert_eq!((service.read(1).now_or_never(), source.calls()), (Some(2), 2));
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_that_is_evicted_during_its_refresh_is_still_served() {
    let (cache, source) = (rows().max_entries(1).tokio_clock().build(), Source::default());
    let service = SwrLayer::new(&cache, exact(MINUTE).stale_while_revalidate(MINUTE)).layer(source.clone());
    service.read(1).await;
    sleep(MINUTE).await;
    source.take(secs(20));
    service.start(1).await;
    source.take(Duration::ZERO);
    eventually("it is evicted", async || {
        service.read(2).await;
        cache.stats();
        let calls = source.calls();
        service.read(2).await;
        source.calls() == calls
    })
    .await;
    assert_eq!((cache.stats().entries, service.read(1).now_or_never()), (1, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_hangs_past_every_window_leaves_no_old_value() {
    let (source, service) =
        loaded(exact(MINUTE).stale_while_revalidate(secs(5)).stale_if_error(secs(10))).await;
    source.take(secs(3600));
    sleep(MINUTE).await;
    assert_eq!(service.read(1).await, 1);
    sleep(secs(6)).await;
    assert_eq!(service.read(1).await, 1);
    sleep(secs(4)).await;
    source.take(millis(100));
    assert_eq!(service.read(1).await, 2);
    sleep(millis(1)).await;
    assert_eq!((source.calls(), source.in_flight()), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_failing_backend_is_called_on_the_backoff_and_never_replaces_a_good_value() {
    for lifetime in [exact(MINUTE).stale_while_revalidate(secs(40)), exact(MINUTE).stale_if_error(secs(40))] {
        let (source, service) = loaded(lifetime).await;
        source.take(Duration::ZERO);
        source.fail(Fault::Down);
        sleep(MINUTE).await;
        for _ in 0..39_000 {
            assert_eq!(service.read(1).await, 1);
            sleep(millis(1)).await;
        }
        // At 0, 0.1 and 0.2 s, then at 1.5 times the previous time up to 11.5 s, and then every 5 s.
        assert_eq!(source.calls(), 1 + 18);
        sleep(secs(1)).await;
        assert!(service.try_read(1).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_soft_timeout_serves_the_stale_copy_and_the_load_goes_on() {
    let (source, service) = loaded(exact(MINUTE).stale_if_error(MINUTE).soft_timeout(millis(200))).await;
    source.take(secs(5));
    sleep(MINUTE).await;
    let began = Instant::now();
    assert_eq!((service.read_all([1, 1, 1]).await, began.elapsed()), (vec![1; 3], millis(200)));
    sleep(secs(5)).await;
    assert_eq!((service.read(1).await, source.calls()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_definite_answer_removes_the_old_value() {
    for refuses in [true, false] {
        let (source, service) = loaded(exact(MINUTE).stale_if_error(secs(600))).await;
        source.write(1, None);
        source.fail(refuses.then_some(Fault::Forbidden));
        sleep(MINUTE).await;
        assert_eq!(service.try_read(1).await.ok(), (!refuses).then_some(None));
        source.fail(Fault::Down);
        assert_eq!(service.try_read(1).await.unwrap_err().downcast_ref(), Some(&Fault::Down));
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_a_failure_is_not_stored() {
    let cache = rows().failure_if(|row| row.as_ref().is_some_and(|row| row.version == 1)).build();
    let source = Source::taking(millis(10));
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    assert_eq!(service.read_all([1, 1]).await, [1, 1]);
    source.write(1, 2);
    assert_eq!((service.read_all([1, 1]).await, source.calls()), (vec![2, 2], 2));
}

#[tokio::test(start_paused = true)]
async fn early_refresh_spares_a_busy_key_any_wait() {
    let (source, service) = loaded(Lifetime::new(secs(10))).await;
    for _ in 0..30_000 {
        assert!(service.read(1).now_or_never().is_some());
        sleep(millis(1)).await;
    }
    assert_eq!(source.calls(), 4);
}

#[tokio::test(start_paused = true)]
async fn jitter_spreads_expiry_over_the_last_tenth() {
    let source = Source::default();
    let service = SwrLayer::new(&paused(), secs(100)).layer(source.clone());
    let mut reloaded = Vec::new();
    for wait in [0, 90, 5, 5] {
        sleep(secs(wait)).await;
        service.read_all(0..1000).await;
        reloaded.push(source.calls() - 1000);
    }
    assert!(matches!(reloaded[..], [0, 0, 350..650, 1000]), "{reloaded:?}");
}

#[tokio::test(start_paused = true)]
async fn extreme_lifetimes_neither_panic_nor_last_for_ever() {
    let forever =
        Lifetime::new(Duration::MAX).stale_while_revalidate(Duration::MAX).stale_if_error(Duration::MAX);
    for (lifetime, lasts) in
        [(Duration::ZERO.into(), 0), (Duration::from_micros(500).into(), 1), (forever, 2 * 365 * 86_400_000)]
    {
        let (_, service) = loaded(lifetime.soft_timeout(Duration::MAX)).await;
        tokio::time::advance(millis(lasts)).await;
        assert_eq!(service.read(1).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_can_state_its_own_lifetime() {
    let cache = rows()
        .lifetime_of(|row| row.as_ref().filter(|row| row.key == 1).map(|_| secs(5)))
        .tokio_clock()
        .build();
    let source = Source::default();
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    service.read_all([1, 2]).await;
    (1..=2).for_each(|key| source.write(key, 2));
    sleep(secs(5)).await;
    assert_eq!(service.read_all([1, 2]).await, [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn refresh_ahead_needs_no_request_in_the_window_and_stops_for_a_cold_key() {
    let (source, service) = loaded(exact(MINUTE).refresh_ahead(10)).await;
    service.read_all([1, 1]).await;
    sleep(MINUTE + secs(1)).await;
    assert_eq!((source.calls(), service.read(1).now_or_never()), (2, Some(2)));
    sleep(MINUTE * 5).await;
    assert_eq!(source.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn refresh_ahead_is_bounded() {
    let source = Source::default();
    let service = SwrLayer::new(&paused(), exact(MINUTE).refresh_ahead(10)).layer(source.clone());
    for _ in 0..3 {
        service.read_all(0..100).await;
    }
    sleep(MINUTE).await;
    assert_eq!(source.calls(), 100 + 10);
}

#[tokio::test(start_paused = true)]
async fn refreshes_are_bounded() {
    let source = Source::taking(secs(1));
    let service =
        SwrLayer::new(&paused(), exact(MINUTE).stale_while_revalidate(MINUTE)).layer(source.clone());
    service.read_all(0..2000).await;
    sleep(MINUTE).await;
    service.read_all(0..2000).await;
    sleep(millis(1)).await;
    assert_eq!(source.in_flight(), 1024);
}
