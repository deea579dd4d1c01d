//! An `invalidate` that hangs or panics.

use crate::support::*;
use parking_lot::Mutex;
use std::{future::pending, sync::Arc};
use tokio::{task::yield_now, time::Instant};
use tower_stampede::{Cache, Invalidation, Values};

/// Flushes the keys 1, 2 and 3, in batches of two. The first `faults` invalidations of key 1 do `fault`.
///
/// Returns the keys that were invalidated, the seconds that it took, and the failures that were counted.
async fn flush_with(fault: Sink, faults: usize) -> (Vec<u32>, u64, u64) {
    let cache = Cache::<Values<u32, u64>>::values("prices").build();
    let (done, mut faults) = (Arc::new(Mutex::new(Vec::new())), std::iter::repeat_n(fault, faults));
    let (invalidated, next_fault) = (done.clone(), Mutex::new(move || faults.next()));
    let invalidate = move |&key: &u32| {
        let fault = if key == 1 { next_fault.lock()() } else { None };
        let (cache, invalidated) = (cache.clone(), invalidated.clone());
        async move {
            yield_now().await;
            match fault {
                Some(Sink::Hangs) => return pending::<Invalidation>().await,
                Some(_) => panic!("the invalidation panics"),
                None => invalidated.lock().push(key),
            }
            cache.invalidate(&key).await
        }
    };

    let (rig, start) = (Rig::new(Sink::Works), Instant::now());
    let journal = rig.open_with(|builder| builder.max_batch(2).invalidate(invalidate)).await.unwrap();
    write_all(&journal, [(1, 1), (2, 2), (3, 3)]).await;
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [vec![(1, 1), (2, 2)], vec![(3, 3)]]);
    let mut keys = done.lock().clone();
    keys.sort();
    (keys, start.elapsed().as_secs(), journal.stats().failures)
}

#[tokio::test(start_paused = true)]
async fn an_invalidation_that_always_fails_blocks_no_other_and_no_later_batch() {
    assert_eq!(flush_with(Sink::Hangs, usize::MAX).await, (vec![2, 3], 60, 1));
    assert_eq!(flush_with(Sink::Panics, usize::MAX).await, (vec![2, 3], 0, 1));
}

#[tokio::test(start_paused = true)]
async fn an_invalidation_that_fails_once_is_made_again_without_the_sink() {
    assert_eq!(flush_with(Sink::Hangs, 1).await, (vec![1, 2, 3], 30, 0));
    assert_eq!(flush_with(Sink::Panics, 1).await, (vec![1, 2, 3], 0, 0));
}
