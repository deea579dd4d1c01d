//! Every order of the five layers keeps the promises that do not depend on the order.

use crate::source::*;
use futures_util::{FutureExt, future::join_all};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, util::BoxCloneSyncService};
use tower_stampede::{
    Cache, CircuitBreakerLayer, ConcurrencyLimitLayer, Error, NegativeCacheLayer, SingleFlightLayer, SwrLayer,
};

const LIMIT: usize = 3;

type Stack = BoxCloneSyncService<u64, Option<Row>, Error>;

/// Two services made from the same five layer values, innermost first.
fn stacks(order: &[usize], cache: &Cache<Rows>, source: &Source) -> [Stack; 2] {
    let swr = SwrLayer::new(cache, MINUTE).stale_if_error(MINUTE);
    let (negative, single_flight) = (NegativeCacheLayer::new(cache, secs(10)), SingleFlightLayer::new(cache));
    let (breaker, limit) =
        (CircuitBreakerLayer::for_cache(cache), ConcurrencyLimitLayer::for_cache(cache).max(LIMIT));
    let backend = || Stack::new(source.clone().map_err(|fault| Error::Backend(std::sync::Arc::new(fault))));
    [backend(), backend()].map(|backend| {
        order.iter().fold(backend, |inner, layer| match layer {
            0 => Stack::new(swr.layer(inner)),
            1 => Stack::new(negative.layer(inner)),
            2 => Stack::new(single_flight.layer(inner)),
            3 => Stack::new(breaker.layer(inner)),
            _ => Stack::new(limit.layer(inner)),
        })
    })
}

#[tokio::test(start_paused = true)]
async fn all_120_orders_keep_the_promises() {
    let orders: Vec<_> = itertools::Itertools::permutations(0..5, 5).collect();
    assert_eq!(orders.len(), 120);
    for order in orders {
        println!("innermost first: {order:?}");
        let (cache, source) = (rows().tokio_clock().build(), Source::taking(millis(10)));
        let [one, other] = stacks(&order, &cache, &source);

        // One load, shared by both services, which outlives its leader.
        assert!(one.read(1).now_or_never().is_none());
        assert_eq!((other.read_all([1; 10]).await, source.calls()), (vec![1; 10], 1));

        // One limit.
        join_all((10..22).map(|key| [&one, &other][key as usize % 2].read(key))).await;
        assert_eq!(source.peak(), LIMIT);

        // Invalidation wins, over a value and over an absence.
        for key in [2, ABSENT] {
            let earlier = one.start(key).await;
            source.write(key, 2);
            cache.invalidate(&key).await;
            assert_eq!((other.read(key).await, one.read(key).await), (2, 2));
            assert_ne!(earlier.await.unwrap().unwrap(), Some(2));
        }

        // An absence is stored once, and no layer restarts its lifetime.
        let before = source.calls();
        for _ in 0..8 {
            assert_eq!(one.try_read(ABSENT + 1).await.unwrap(), None);
            source.write(ABSENT + 1, 1);
            sleep(secs(1)).await;
        }
        assert_eq!(source.calls(), before + 1);
        sleep(secs(2)).await;
        assert_eq!(one.read(ABSENT + 1).await, 1);

        // A failure is not stored and replaces nothing; a stale value lasts to the end of its window and no further.
        source.fail(Fault::Down);
        assert_eq!(one.try_read(3).await.unwrap_err().downcast_ref(), Some(&Fault::Down));
        sleep(MINUTE).await;
        assert_eq!(one.read(1).await, 1);
        sleep(MINUTE).await;
        assert!(one.try_read(1).await.is_err());

        // A panic strands nobody.
        source.fail(Fault::Panic);
        assert!(
            join_all([one.try_read(3), other.try_read(3)])
                .await
                .iter()
                .all(|reply| matches!(reply, Err(Error::Panicked)))
        );
        source.fail(None);
        assert_eq!((one.read(3).await, cache.stats().flights, source.in_flight()), (1, 0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_flight_hands_nobody_a_hit_that_ran_out_before_they_came() {
    let (cache, source) = (paused(), Source::default());
    let swr = SwrLayer::new(&cache, MINUTE).jitter(0.0).layer(source.clone());
    swr.read_all([1, 1]).await;
    source.write(1, 2);
    let slow_to_return = swr.then(|row| sleep(secs(20)).map(|()| row));
    let service =
        SingleFlightLayer::new(&cache).layer(NegativeCacheLayer::new(&cache, MINUTE).layer(slow_to_return));

    sleep(secs(50)).await;
    let (leader, in_time) = (service.start(1).await, service.start(1).await);
    sleep(secs(10)).await;
    assert_eq!(service.read(1).await, 2);
    assert_eq!((leader.await.unwrap().unwrap(), in_time.await.unwrap().unwrap()), (Some(1), Some(1)));
}
