//! Writes that are acknowledged once they are on this node's disk, and reach the backend later in batches.
//!
//! ```
//! # use tower_stampede::write_behind::{Batch, WriteBehind};
//! # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("views.journal");
//! async fn add_views(batch: Batch<u32, u64>) -> std::io::Result<()> {
//!     // In one transaction: record `batch.id` and, unless it was there already, apply `batch.writes`.
//!     Ok(())
//! }
//!
//! let views = WriteBehind::builder(path).merge(u64::saturating_add).open(add_views).await?;
//! views.write(&7, &1).await?;
//! views.write(&7, &1).await?;
//! views.shutdown(std::time::Duration::from_secs(10)).await?;
//! # Ok(()) }
//! ```

mod backlog;
mod batch;
mod builder;
mod capacity;
mod committer;
mod decoded_size;
mod error;
mod file;
mod group;
mod journal;
mod plan;
mod record;
mod records;
mod shared;
mod sink;
mod storage;
mod tables;
mod worker;

pub use batch::{Batch, BatchId};
pub use builder::Builder;
pub use error::Error;
pub use shared::Stats;

use crate::clock::Moment;
use record::{Data, JournalRecord};
use shared::JournalState;
use std::{fmt, hash::Hash, marker::PhantomData, path::PathBuf, sync::Arc, time::Duration};
use tokio::sync::{mpsc, oneshot};
use worker::Command;

/// A cheap handle on one journal of writes, and on the task that flushes it. The [module](self) has an example.
///
/// Dropping the last handle stops the flushing. What is left stays in the journal until it is next opened.
pub struct WriteBehind<K, V> {
    shared: Arc<JournalState<V>>,
    /// Bounded by the room that each write takes before it is sent.
    commands: mpsc::UnboundedSender<Command>,
    key: PhantomData<fn(&K)>,
}

impl<K: Data + Hash + Eq, V: Data> WriteBehind<K, V> {
    /// The settings of the journal in the file `path`. One process at a time can have it open.
    ///
    /// Keys and values are `Clone + Send + Sync + Serialize + DeserializeOwned`.
    pub fn builder(path: impl Into<PathBuf>) -> Builder<K, V> {
        Builder::new(path.into())
    }

    /// Returns once the write is on disk. While the journal is full, it waits for room.
    ///
    /// If this future is dropped, the write may or may not be kept.
    ///
    /// # Errors
    /// After [`Error::Journal`] the write may or may not have been kept. After any other error it was not.
    pub async fn write(&self, key: &K, value: &V) -> Result<(), Error> {
        let record = JournalRecord::encode(key, value)?;
        let Some(place) = self.shared.capacity.take(record.cost()).await? else { return Err(self.stopped()) };
        let (ack, acked) = oneshot::channel();
        self.commands.send(Command::Write { record, ack }).map_err(|_| self.stopped())?;
        place.forget();
        acked.await.unwrap_or_else(|_| Err(self.stopped()))
    }

    /// What has been acknowledged for `key` and not yet flushed: the last value, or all of them merged.
    ///
    /// A write stays here until the sink has it and its key is [invalidated](Builder::invalidate), so ask here
    /// first and the cache second. For that moment it is in both places, and a sum of the two counts it twice.
    ///
    /// ```
    /// # use {std::time::Duration, tower_stampede::write_behind::{Batch, WriteBehind}};
    /// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("prices.journal");
    /// # let save = async |_: Batch<u32, u64>| std::io::Result::Ok(());
    /// let prices = WriteBehind::builder(path).flush_after(Duration::from_secs(60)).open(save).await?;
    /// prices.write(&7, &150).await?;
    /// assert_eq!(prices.pending(&7), Some(150));
    /// prices.flush().await?;
    /// assert_eq!(prices.pending(&7), None);
    /// # Ok(()) }
    /// ```
    pub fn pending(&self, key: &K) -> Option<V> {
        let backlog = self.shared.backlog.lock();
        let records: Vec<_> = backlog.records().of_key(key, 0).map(|(_, record)| record.clone()).collect();
        drop(backlog);
        let values = records.iter().filter_map(|record| record.decode::<K, V>().ok()).map(|(_, value)| value);
        values.reduce(|older, newer| match &self.shared.merge {
            Some(merge) => merge(older, newer),
            None => newer,
        })
    }

    /// Flushes now, and waits until the sink has every write acknowledged so far, however many retries that takes.
    ///
    /// # Errors
    /// If the journal is shut down first. A failure of the disk does not stop a flush.
    pub async fn flush(&self) -> Result<(), Error> {
        let end = self.shared.backlog.lock().end();
        let _ = self.commands.send(Command::Flush { end });
        let mut flushed = self.shared.flushed.subscribe();
        tokio::select! {
            biased;
            _ = flushed.wait_for(|&flushed| flushed >= end) => Ok(()),
            ending = self.shared.ending.wait() => ending.clone(),
        }
    }

    /// Refuses new writes on every handle, flushes for at most `timeout`, and closes the journal.
    ///
    /// # Errors
    /// [`Error::Unflushed`] if writes are left for the sink, or [`Error::Journal`] if its task has ended.
    pub async fn shutdown(&self, timeout: Duration) -> Result<(), Error> {
        let _ = self.commands.send(Command::Close { by: Moment::now() + timeout });
        self.shared.ending.wait().await.clone()
    }

    /// The size of the backlog, and the counts so far.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    fn stopped(&self) -> Error {
        match self.shared.ending.get() {
            Some(Err(failure @ Error::Journal { .. })) => failure.clone(),
            _ => Error::Closed,
        }
    }
}

impl<K, V> Clone for WriteBehind<K, V> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), commands: self.commands.clone(), key: PhantomData }
    }
}

impl<K, V> fmt::Debug for WriteBehind<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteBehind").field(&self.shared.path).finish()
    }
}
