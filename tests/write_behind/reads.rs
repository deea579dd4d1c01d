//! Reading what has been written but not flushed.

use crate::support::*;
use parking_lot::Mutex;
use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};
use tower_stampede::{
    Cache,
    write_behind::{Batch, WriteBehind},
};

#[tokio::test(start_paused = true)]
async fn pending_covers_the_batch_in_flight_and_what_came_after() {
    for (merge, expected) in [(None, 2), (Some(u64::saturating_add), 3)] {
        let rig = Rig::new(Sink::Hangs);
        let journal = rig.open_with(|builder| merge.into_iter().fold(builder, |b, merge| b.merge(merge)));
        let journal = journal.await.unwrap();
        write_all(&journal, [(1, 1)]).await;
        pass_millis(1100).await;
        assert_eq!((rig.batches().len(), journal.pending(&1)), (1, Some(1)));
        write_all(&journal, [(1, 2)]).await;
        assert_eq!((journal.pending(&1), journal.pending(&2)), (Some(expected), None));
        rig.set(Sink::Works);
        journal.flush().await.unwrap();
        assert_eq!(journal.pending(&1), None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_and_then_the_cache_always_show_the_last_write() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, database) = (Cache::values("prices").build(), Arc::new(Mutex::new(HashMap::new())));
    let (invalidated, written) = (cache.clone(), database.clone());
    let journal = WriteBehind::builder(folder.path().join("journal"))
        .flush_after(Duration::ZERO)
        .invalidate(move |key| invalidated.invalidate(key))
        .open(move |batch: Batch<u32, u64>| {
            written.lock().extend(batch.writes);
            async { Ok::<_, Infallible>(()) }
        });
    let journal = journal.await.unwrap();

    for price in 0..50 {
        journal.write(&1, &price).await.unwrap();
        while let Some(pending) = journal.pending(&1) {
            assert_eq!(pending, price);
            tokio::task::yield_now().await;
        }
        let database = database.clone();
        let load = async move || Ok::<_, Infallible>(database.lock()[&1]);
        assert_eq!(cache.get_or_load(1, HOUR, load).await.unwrap(), price);
    }
    assert_eq!(journal.stats().writes, 50);
}
