//! Many keys, one call.

use crate::source::*;
use futures_util::{TryFutureExt, future::try_join_all};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{Cache, Error, Lifetime, SwrLayer};

#[derive(Clone, Default)]
pub struct Batches {
    pub source: Source,
    calls: Arc<Mutex<Vec<Vec<u64>>>>,
}

impl Batches {
    pub fn over(source: &Source) -> Self {
        Self { source: source.clone(), ..Self::default() }
    }

    pub async fn try_read(
        &self,
        cache: &Cache<Rows>,
        keys: impl IntoIterator<Item = u64>,
    ) -> Vec<Result<Option<Row>, Error>> {
        let this = self.clone();
        let load = move |mut keys: Vec<u64>| {
            keys.sort();
            let rows = try_join_all(keys.iter().map(|&key| this.source.load(key)));
            this.calls.lock().push(keys);
            async { Ok::<_, Fault>(rows.await?.into_iter().flatten().map(|row| (row.key, Some(row)))) }
        };
        let lifetime = Lifetime::new(MINUTE).stale_while_revalidate(MINUTE).refresh_ahead(10);
        cache.get_many_or_load(keys, lifetime, load).await
    }

    /// The keys of the rows that came back, in order.
    pub async fn read(&self, cache: &Cache<Rows>, keys: impl IntoIterator<Item = u64>) -> Vec<Option<u64>> {
        self.try_read(cache, keys).await.into_iter().map(|row| row.unwrap().map(|row| row.key)).collect()
    }

    pub fn calls(&self) -> Vec<Vec<u64>> {
        self.calls.lock().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn only_keys_that_nobody_has_or_is_loading_go_in_the_one_call() {
    let (cache, source) = (paused(), Source::taking(millis(100)));
    let (batches, service) = (Batches::over(&source), SwrLayer::new(&cache, MINUTE).layer(source.clone()));
    service.read(1).await;
    let _under_way = service.start(2).await;
    for _ in 0..4 {
        let found = batches.read(&cache, [4, 1, ABSENT, 2, 3, 4]).await;
        assert_eq!(found, [Some(4), Some(1), None, Some(2), Some(3), Some(4)]);
    }
    assert_eq!((batches.calls(), source.calls()), (vec![vec![3, 4, ABSENT]], 5));
}

#[tokio::test(start_paused = true)]
async fn overlapping_batches_share_their_flights() {
    let (cache, batches) = (paused(), Batches::over(&Source::taking(millis(100))));
    tokio::join!(batches.read(&cache, [1, 2, 3]), batches.read(&cache, [4, 3, 2]), batches.read(&cache, []));
    assert_eq!(batches.calls(), [vec![1, 2, 3], vec![4]]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_fails_only_the_keys_that_needed_it() {
    for fault in [Fault::Down, Fault::Panic] {
        let (cache, batches) = (paused(), Batches::default());
        batches.read(&cache, [1]).await;
        batches.source.fail(fault);
        let replies = batches.try_read(&cache, [1, 2, 3]).await;
        assert_eq!(replies.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false, false]);
        batches.source.fail(None);
        assert_eq!(batches.read(&cache, [2, 3]).await, [Some(2), Some(3)]);
    }
}

#[tokio::test(start_paused = true)]
async fn stale_keys_are_refreshed_together_and_so_are_invalidated_ones() {
    let (cache, batches) = (paused(), Batches::over(&Source::taking(millis(100))));
    batches.read(&cache, 1..4).await;
    sleep(MINUTE).await;
    batches.read(&cache, 1..4).await;
    sleep(millis(10)).await;
    cache.invalidate_all().await;
    batches.read(&cache, 1..4).await;
    assert_eq!(batches.calls(), vec![vec![1, 2, 3]; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_long_list_goes_a_thousand_at_a_time() {
    let (cache, batches) = (paused(), Batches::default());
    assert_eq!(batches.read(&cache, 0..2500).await, (0..2500).map(Some).collect::<Vec<_>>());
    assert_eq!(batches.calls().iter().map(Vec::len).collect::<Vec<_>>(), [1000, 1000, 500]);
}

#[tokio::test(start_paused = true)]
async fn a_loader_may_go_through_a_service_of_the_same_cache() {
    let (cache, source) = (paused(), Source::taking(millis(10)));
    let service =
        tower_stampede::StampedeLayer::new(&cache, MINUTE).limit(|limit| limit.max(2)).layer(source.clone());
    let load = move |keys: Vec<u64>| {
        let row = |key| tower::ServiceExt::oneshot(service.clone(), key).map_ok(move |row| (key, row));
        try_join_all(keys.into_iter().map(row))
    };
    assert!(cache.get_many_or_load(0..4, MINUTE, load).await.iter().all(Result::is_ok));
    assert_eq!((source.calls(), source.peak()), (4, 2));
}
