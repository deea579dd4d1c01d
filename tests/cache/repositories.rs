//! `get`, borrowed keys, `invalidate_many`, and the switch.

use crate::{logs::Logs, source::*};
use std::{
    borrow::Borrow,
    future::pending,
    io,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{
    Cache, ConcurrencyLimitLayer, Error, KeyState, Lifetime, MissReason, StampedeLayer, Values,
};

#[tokio::test(start_paused = true)]
async fn get_gives_only_a_fresh_value_and_loads_nothing() {
    let (cache, source) = (paused(), Source::taking(millis(10)));
    let service = StampedeLayer::new(&cache, MINUTE).stale_while_revalidate(MINUTE).layer(source.clone());
    assert_eq!(cache.get(&1).await, None);
    service.read_all([1, 2]).await;
    service.try_read(ABSENT).await.unwrap();
    assert_eq!(
        (cache.get(&1).await, cache.get(&ABSENT).await),
        (Some(Some(Row { key: 1, version: 1 })), Some(None))
    );

    cache.invalidate(&1).await;
    assert_eq!(cache.get(&1).await, None);
    sleep(MINUTE).await;
    assert_eq!((cache.get(&2).await, source.calls()), (None, 3));
}

#[tokio::test(start_paused = true)]
async fn a_hit_on_a_borrowed_key_does_not_copy_it() {
    static COPIES: AtomicUsize = AtomicUsize::new(0);

    #[derive(PartialEq, Eq, Hash)]
    struct Owned(Borrowed);

    #[derive(PartialEq, Eq, Hash)]
    struct Borrowed(u8);

    impl Clone for Owned {
        fn clone(&self) -> Self {
            self.0.to_owned()
        }
    }

    impl Borrow<Borrowed> for Owned {
        fn borrow(&self) -> &Borrowed {
            &self.0
        }
    }

    impl ToOwned for Borrowed {
        type Owned = Owned;

        fn to_owned(&self) -> Owned {
            COPIES.fetch_add(1, SeqCst);
            Owned(Self(self.0))
        }
    }

    let cache: Cache<Values<Owned, u8>> = Cache::values("doubles").tokio_clock().build();
    let lifetime = Lifetime::new(MINUTE).stale_while_revalidate(MINUTE);
    let read = |factor| {
        cache
            .get_or_load_ref(&Borrowed(4), lifetime, async move |key: Owned| io::Result::Ok(key.0.0 * factor))
    };
    assert_eq!(read(2).await.unwrap(), 8);
    let copies = COPIES.load(SeqCst);
    assert_eq!(
        (read(3).await.unwrap(), cache.get(&Borrowed(4)).await, COPIES.load(SeqCst)),
        (8, Some(8), copies)
    );

    sleep(MINUTE).await;
    assert_eq!(read(3).await.unwrap(), 8, "the stale value, while its refresh gets the key");
    sleep(millis(1)).await;
    assert_eq!(read(5).await.unwrap(), 12);
}

#[tokio::test(start_paused = true)]
async fn invalidate_many_costs_exactly_its_keys() {
    let (cache, source) = (paused(), Source::taking(millis(1)));
    let service = StampedeLayer::new(&cache, MINUTE).layer(source.clone());
    service.read_all(0..5).await;
    (0..5).for_each(|key| source.write(key, 2));

    let nothing = cache.invalidate_many(&[] as &[u64]).await;
    cache.observe(nothing.token());
    cache.invalidate_many(&vec![1, 3]).await;
    assert_eq!((service.read_all(0..5).await, cache.stats().invalidations), (vec![1, 2, 1, 2, 1], 2));
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_off_sends_every_read_through_the_limit_and_misses_no_invalidation() {
    let cache = rows().tokio_clock().limit(ConcurrencyLimitLayer::plain().max(2)).build();
    let source = Source::taking(millis(10));
    let read = async |key| {
        let source = source.clone();
        cache.get_or_load(key, MINUTE, move || source.load(key)).await.unwrap().unwrap().version
    };
    assert_eq!([read(1).await, read(2).await], [1, 1]);
    [1, 2].into_iter().for_each(|key| source.write(key, 2));

    cache.set_enabled(false);
    assert_eq!(futures_util::future::join_all([1; 6].map(&read)).await, [2; 6]);
    assert_eq!((source.calls(), source.peak(), cache.get(&1).await), (8, 2, None));
    let load = async |keys: Vec<u64>| {
        io::Result::Ok(keys.into_iter().map(|key| (key, Some(Row { key, version: 9 }))))
    };
    let batch = cache.get_many_or_load([1, 2], MINUTE, load).await;
    assert!(batch.into_iter().all(|row| row.unwrap().unwrap().version == 9));
    assert_eq!((cache.stats().bypasses, cache.stats().enabled), (8, false));

    cache.invalidate(&1).await;
    cache.set_enabled(true);
    assert_eq!([read(1).await, read(2).await], [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_miss_has_its_reason_in_a_debug_event_and_in_explain() {
    let (logs, _guard) = Logs::capture();
    let cache = paused();
    let service = StampedeLayer::new(&cache, MINUTE).stale_if_error(MINUTE).layer(Source::taking(millis(1)));
    service.read(1).await;
    assert!(matches!(cache.explain(&1).state, KeyState::Fresh { is_absence: false, .. }));
    sleep(MINUTE).await;
    assert!(matches!(
        cache.explain(&1).state,
        KeyState::Miss { reason: MissReason::Expired, serves_on_error: true, .. }
    ));
    service.read(1).await;

    let events = logs.lines_with("missed in memory");
    assert!(
        events.len() == 2
            && events[0].contains(r#"reason="cold""#)
            && events[1].contains(r#"reason="expired""#),
        "{events:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_off_still_ends_a_load_that_hangs_or_panics() {
    let (cache, source) = (build_with_load_timeout(), Source::default());
    cache.set_enabled(false);
    source.fail(Fault::Panic);
    assert!(matches!(cache.get_or_load(1, MINUTE, move || source.load(1)).await, Err(Error::Panicked)));
    assert!(matches!(cache.get_or_load(1, MINUTE, pending::<io::Result<_>>).await, Err(Error::Timeout)));
    let batch = cache.get_many_or_load([1], MINUTE, |_| pending::<io::Result<Vec<_>>>()).await;
    assert!(matches!(batch[..], [Err(Error::Timeout)]));
}
