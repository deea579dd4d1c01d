//! What a loader can see and do: task-locals, nested loads, circles, and the errors that it passes on.

use crate::source::*;
use anyhow::Context;
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    error::Error as _,
    hash::{Hash, Hasher},
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{
    task::{JoinSet, yield_now},
    time::{Instant, sleep},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{
    Cache, Error, Lifetime, LoadContext, NegativeCacheLayer, SingleFlightLayer, SwrLayer, Values,
};

type Numbers = Cache<Values<u64, u64>>;

fn numbers() -> Numbers {
    Cache::values("numbers").tokio_clock().build()
}

tokio::task_local! {
    static TENANT: u64;
}

/// How often the tenant could be seen, before the first await and after it.
async fn sightings(_: u64) -> Result<u64, Fault> {
    let before = TENANT.try_with(|_| 1).unwrap_or(0);
    yield_now().await;
    Ok(before + TENANT.try_with(|_| 1).unwrap_or(0))
}

#[tokio::test(start_paused = true)]
async fn a_loader_never_sees_its_callers_task_locals() {
    let (cache, backend) = (numbers(), service_fn(sightings));
    let load_many = async |keys: Vec<u64>| Ok::<_, Fault>([(keys[0], sightings(0).await?)]);
    let reads = async {
        [
            cache.get_or_load(1, MINUTE, || sightings(1)).await,
            cache.get_many_or_load([2], MINUTE, load_many).await.remove(0),
            SwrLayer::new(&cache, MINUTE).layer(backend).oneshot(3).await,
            SingleFlightLayer::new(&cache).layer(backend).oneshot(4).await,
            NegativeCacheLayer::new(&cache, MINUTE).layer(backend).oneshot(5).await,
        ]
    };
    assert_eq!(TENANT.scope(7, reads).await.map(Result::unwrap), [0; 5]);
}

/// The value of a key is one more than that of the key which `next` names, or 0 if it names none.
fn chain(cache: &Numbers, key: u64, next: fn(u64) -> Option<u64>) -> BoxFuture<'static, Result<u64, Error>> {
    let (cache, same_cache) = (cache.clone(), cache.clone());
    let load = async move || {
        sleep(millis(1)).await;
        let Some(next_key) = next(key) else { return Ok(0) };
        Ok::<_, Error>(chain(&same_cache, next_key, next).await? + 1)
    };
    async move { cache.get_or_load(key, MINUTE, load).await }.boxed()
}

#[tokio::test]
async fn loaders_nest_deeply_even_if_they_never_wait() {
    fn count_down(cache: Numbers, key: u64) -> BoxFuture<'static, Result<u64, Error>> {
        let same_cache = cache.clone();
        let load = async move || {
            if key == 0 { Ok::<_, Error>(0) } else { Ok(count_down(same_cache, key - 1).await? + 1) }
        };
        async move { cache.get_or_load(key, MINUTE, load).await }.boxed()
    }
    assert_eq!(count_down(numbers(), 500).await.unwrap(), 500);
}

#[tokio::test(start_paused = true)]
async fn loads_without_an_end_fail_promptly() {
    let circles: [fn(u64) -> Option<u64>; _] =
        [Some, |key| Some(1 - key), |key| Some((key + 1) % 5), |key| Some(key + 1)];
    for next in circles {
        for first_keys in [&[0][..], &[0, 1]] {
            let (cache, began) = (numbers(), Instant::now());
            for reply in
                futures_util::future::join_all(first_keys.iter().map(|&key| chain(&cache, key, next))).await
            {
                let error = reply.unwrap_err();
                assert!(
                    error.source().is_some_and(|cause| cause.to_string().contains("without end")),
                    "{error:?}"
                );
            }
            assert!(began.elapsed() < secs(3), "{:?}", began.elapsed());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_callers_whose_loaders_need_each_others_key_get_their_values() {
    let cache = numbers();
    let with_the_other = |key: u64| {
        let same_cache = cache.clone();
        cache.get_or_load(key, MINUTE, async move || {
            sleep(millis(1)).await;
            same_cache.get_or_load(1 - key, MINUTE, async || Ok::<_, Fault>(7)).await
        })
    };
    let began = Instant::now();
    let (one, other) = tokio::join!(with_the_other(0), with_the_other(1));
    assert_eq!((one.unwrap(), other.unwrap(), began.elapsed()), (7, 7, millis(1)));
}

#[tokio::test(start_paused = true)]
async fn a_batch_loader_can_fan_out_through_its_own_cache_with_the_context() {
    let (cache, began) = (numbers(), Instant::now());
    let same_cache = cache.clone();
    let fan_out = move |keys: Vec<u64>| {
        let one = |key| {
            let cache = same_cache.clone();
            let read = async move {
                Ok((key, cache.get_or_load(key, MINUTE, async move || Ok::<_, Fault>(key * 2)).await?))
            };
            LoadContext::current().scope(read)
        };
        let tasks: JoinSet<Result<_, Error>> = keys.into_iter().map(one).collect();
        tasks.join_all().map(Result::<Vec<_>, _>::from_iter)
    };
    let replies = cache.get_many_or_load(1..4, MINUTE, fan_out).await;
    assert_eq!((replies.into_iter().flatten().collect(), began.elapsed()), (vec![2, 4, 6], Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_batch_loader_gets_hits_for_other_keys_of_its_cache() {
    let (cache, source) = (paused(), Source::taking(millis(10)));
    let service = SwrLayer::new(&cache, MINUTE).layer(source.clone());
    service.read(100).await;
    for key in 1..4 {
        let service = service.clone();
        let load = move |keys: Vec<u64>| {
            service.clone().oneshot(100).map(move |row| row.map(|row| [(keys[0], row)]))
        };
        assert!(cache.get_many_or_load([key], MINUTE, load).await[0].is_ok());
    }
    assert_eq!(source.calls(), 1);
}

#[derive(Clone, PartialEq, Eq)]
struct HalfHashed(u64, u64);

impl Hash for HalfHashed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_hash_alike_share_neither_a_flight_nor_an_entry() {
    let (cache, source) = (Cache::values("half").tokio_clock().build(), Source::taking(millis(10)));
    let read = |second: u64| {
        let source = source.clone();
        cache.get_or_load(HalfHashed(1, second), MINUTE, async move || {
            source.load(second).await?;
            if second == 0 { Err(Fault::Down) } else { Ok(second) }
        })
    };
    let (failed, one, two) = tokio::join!(read(0), read(1), read(2));
    assert_eq!((failed.is_err(), one.unwrap(), two.unwrap()), (true, 1, 2));
    assert_eq!((read(1).await.unwrap(), read(2).await.unwrap(), source.calls()), (1, 2, 3));
}

#[tokio::test(start_paused = true)]
async fn another_keys_absence_that_a_loader_passes_on_is_a_failure() {
    let is_absent = |fault: &Fault| *fault == Fault::Forbidden;
    let build = || Cache::values("numbers").absent_if_error(is_absent).tokio_clock().build();
    let (orders, users): (Numbers, Numbers) = (build(), build());
    // The second round of each finds the absence stored.
    for (inner, through_anyhow) in [(&users, false), (&users, true), (&orders, false), (&orders, true)] {
        let inner = inner.clone();
        let user = async move { inner.get_or_load(404, MINUTE, async || Err(Fault::Forbidden)).await };
        let order = match through_anyhow {
            true => orders.get_or_load(1, MINUTE, async || user.await.context("finding the buyer")).await,
            false => orders.get_or_load(1, MINUTE, || user).await,
        };
        assert!(matches!(order, Err(Error::Backend(_))), "{order:?}");
        sleep(secs(1)).await;
    }
    // The key is backed off, but not for as long as an absence is kept.
    sleep(secs(1)).await;
    assert_eq!(orders.get_or_load(1, MINUTE, async || Ok::<_, Fault>(7)).await.unwrap(), 7);

    orders.get_or_load(2, MINUTE, async || Err(Error::Absent(None))).await.unwrap_err();
    let own_absence = orders.get_or_load(2, MINUTE, async || Ok::<_, Fault>(7)).await;
    assert!(matches!(own_absence, Err(Error::Absent(None))), "{own_absence:?}");
}

#[tokio::test(start_paused = true)]
async fn an_error_can_be_found_inside_anyhow_and_outside_it_and_is_printed_once() {
    let cache: Numbers =
        Cache::values("numbers").absent_if_error(|fault: &Fault| *fault == Fault::Forbidden).build();
    let fail = async |key, error: anyhow::Error| {
        cache.get_or_load(key, MINUTE, async || Err(error)).await.unwrap_err()
    };

    assert!(matches!(fail(1, Fault::Forbidden.into()).await, Error::Absent(_)));
    assert!(matches!(
        fail(2, anyhow::Error::new(Fault::Forbidden).context("reading")).await,
        Error::Absent(_)
    ));

    let error = fail(3, anyhow::Error::new(Fault::Down).context("reading row 3")).await;
    assert_eq!(error.downcast_ref(), Some(&Fault::Down));
    let passed_on = anyhow::Error::new(error);
    assert!(passed_on.chain().any(|cause| cause.is::<Fault>()));
    assert_eq!(format!("{passed_on:#}"), "the backend failed: reading row 3: the source is down");
}

#[tokio::test(start_paused = true)]
async fn a_loader_may_read_another_key_with_the_same_hash() {
    let cache = Cache::values("halves").tokio_clock().build();
    for (first, inner_reply) in [(1, Ok(1)), (2, Err(Error::Absent(None)))] {
        let same_cache = cache.clone();
        let inner = async move || {
            same_cache.get_or_load(HalfHashed(first, 2), secs(3600), async || inner_reply).await
        };
        let outer = cache.get_or_load(HalfHashed(first, 1), secs(1), inner).await;
        assert!(matches!((first, &outer), (1, Ok(1)) | (2, Err(Error::Backend(_)))), "{outer:?}");
    }
    sleep(secs(600)).await;
    let again = cache.get_or_load(HalfHashed(1, 1), secs(1), async || Ok::<_, Error>(2)).await;
    assert_eq!(again.unwrap(), 2);
}

/// Loads each key as itself through `get_many_or_load`, and records the size of each batch.
#[derive(Clone, Default)]
struct BatchSizes(Arc<Mutex<Vec<usize>>>);

impl BatchSizes {
    async fn read(&self, cache: &Numbers, keys: Vec<u64>, lifetime: Lifetime) -> Vec<(u64, u64)> {
        let sizes = self.0.clone();
        let load = move |keys: Vec<u64>| {
            sizes.lock().unwrap().push(keys.len());
            sleep(millis(1)).map(|()| Ok::<_, Error>(keys.into_iter().map(|key| (key, key))))
        };
        let values = cache.get_many_or_load(keys.clone(), lifetime, load).await;
        keys.into_iter().zip(values.into_iter().map(Result::unwrap)).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_are_due_together_are_refreshed_ahead_together() {
    let (cache, sizes) = (numbers(), BatchSizes::default());
    for _ in 0..3 {
        sizes.read(&cache, (0..100).collect(), Lifetime::new(MINUTE).refresh_ahead(100).jitter(0.0)).await;
    }
    sleep(secs(61)).await;
    assert_eq!(*sizes.0.lock().unwrap(), [100, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_inside_a_batch_of_the_same_keys_is_one_call() {
    let (cache, sizes) = (numbers(), BatchSizes::default());
    let inner = (cache.clone(), sizes.clone());
    let load = move |keys| {
        let (cache, sizes) = inner.clone();
        async move { Ok::<_, Error>(sizes.read(&cache, keys, MINUTE.into()).await) }
    };
    let values = cache.get_many_or_load(0..100, MINUTE, load).await;
    assert!(values.into_iter().map(Result::unwrap).eq(0..100));
    assert_eq!(*sizes.0.lock().unwrap(), [100]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_shed_inside_a_refresh_is_not_tried_again() {
    let (outer, inner) = (numbers(), numbers());
    let lifetime = Lifetime::new(secs(1)).stale_while_revalidate(MINUTE);
    outer.get_or_load(1, lifetime, async || Ok::<_, Error>(1)).await.unwrap();
    sleep(secs(2)).await;

    let (send, reply) = tokio::sync::oneshot::channel();
    let refresh = async move || {
        let shed = |_| sleep(millis(10)).map(|()| Err::<[(u64, u64); 0], _>(Error::Shed));
        send.send(inner.get_many_or_load([5], MINUTE, shed).await.remove(0)).unwrap();
        Ok::<_, Error>(2)
    };
    outer.get_or_load(1, lifetime, refresh).await.unwrap();
    let reply = tokio::time::timeout(millis(15), reply).await;
    assert!(matches!(reply, Ok(Ok(Err(Error::Shed)))), "{reply:?}");
}

#[tokio::test(start_paused = true)]
async fn refreshes_go_on_after_a_rule_has_panicked_in_one() {
    let tags = |value: &u64| {
        assert_ne!(*value, 13);
        None::<&'static str>
    };
    let cache: Numbers = Cache::values("numbers").tags_of(tags).tokio_clock().build();
    let lifetime = Lifetime::new(secs(1)).stale_while_revalidate(secs(3600));
    let mut served = Vec::new();
    for value in [1, 13, 2, 2] {
        let load = move |keys: Vec<u64>| async move {
            Ok::<_, Error>(keys.into_iter().map(move |key| (key, value)))
        };
        served = cache.get_many_or_load([1, 2], lifetime, load).await;
        sleep(MINUTE).await;
    }
    assert!(served.into_iter().map(Result::unwrap).eq([2, 2]));
}
