//! Giving a batch to the backend until it is taken, and then invalidating its keys.

use super::{
    Batch, BatchId,
    record::{Data, JournalRecord},
    shared::JournalState,
};
use crate::Invalidation;
use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, join_all},
};
use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};
use tower::BoxError;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

pub type Apply<K, V> = Box<dyn Fn(Batch<K, V>) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;
pub type Invalidate<K> = Box<dyn Fn(&K) -> BoxFuture<'static, Invalidation> + Send + Sync>;

pub struct Sink<K, V> {
    pub apply: Apply<K, V>,
    pub timeout: Duration,
    pub invalidations: Vec<Invalidate<K>>,
}

impl<K: Data, V: Data> Sink<K, V> {
    pub async fn deliver(
        self: Arc<Self>,
        id: BatchId,
        records: Vec<JournalRecord>,
        shared: Arc<JournalState<V>>,
    ) {
        self.apply_until_taken(id, &records, &shared).await;
        self.invalidate_keys(id, &records, &shared).await;
    }

    /// Never gives up: the batch was acknowledged, and later ones must not overtake it.
    async fn apply_until_taken(&self, id: BatchId, records: &[JournalRecord], shared: &JournalState<V>) {
        let attempt = || async {
            let writes = records.iter().map(JournalRecord::decode).collect::<Result<_, _>>()?;
            (self.apply)(Batch { id, writes }).await
        };
        let mut retries = 0_u32;
        while let Err(error) = self.guarded(attempt()).await {
            tracing::warn!(journal = shared.name(), batch = %id, %error, "the write-behind sink failed");
            shared.count_failure();
            let backoff = (FIRST_BACKOFF * (1 << retries.min(16))).min(MAX_BACKOFF);
            sleep(backoff.mul_f64(rand::random_range(0.5..=1.0))).await;
            retries = retries.saturating_add(1);
        }
    }

    async fn invalidate_keys(&self, id: BatchId, records: &[JournalRecord], shared: &JournalState<V>) {
        let mut calls = Vec::new();
        for record in records {
            calls.extend(self.invalidations.iter().map(|invalidate| self.invalidate_key(invalidate, record)));
        }
        let errors: Vec<_> = join_all(calls).await.into_iter().filter_map(Result::err).collect();
        if let Some(error) = errors.first() {
            let (journal, skipped) = (shared.name(), errors.len());
            tracing::error!(journal, batch = %id, skipped, %error, "write-behind could not invalidate flushed keys");
            shared.count_failure();
        }
    }

    /// It tries only twice: a stale value ends with its lifetime, but a blocked journal stops every write.
    async fn invalidate_key(
        &self,
        invalidate: &Invalidate<K>,
        record: &JournalRecord,
    ) -> Result<(), BoxError> {
        let attempt = || async {
            let key = record.key()?;
            invalidate(&key).await;
            Ok(())
        };
        self.guarded(attempt()).or_else(|_| self.guarded(attempt())).await
    }

    /// Runs the user's code, and makes an error of a timeout or a panic.
    async fn guarded(&self, call: impl Future<Output = Result<(), BoxError>>) -> Result<(), BoxError> {
        let call = timeout(self.timeout, AssertUnwindSafe(call).catch_unwind());
        call.await?.unwrap_or_else(|_| Err("it panicked".into()))
    }
}
