//! The settings of a journal.

use super::{
    Batch, Error, JournalState, WriteBehind,
    capacity::BufferCapacity,
    committer::blocking,
    journal::Journal,
    plan::BatchLimits,
    record::{Data, Merge},
    sink::{Invalidate, Sink},
    worker::Worker,
};
use crate::{ConfigError, Invalidation, error::require, telemetry};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use std::{fmt, hash::Hash, marker::PhantomData, path::PathBuf, sync::Arc, time::Duration};
use tokio::sync::{Semaphore, SetOnce, mpsc, watch};
use tower::BoxError;

const DEFAULT_BATCH_BYTES: usize = 1 << 20;

/// However small `max_bytes` is, a decoded batch may take this much memory.
const MIN_DECODED_BATCH: usize = 1 << 20;

/// The settings of a [`WriteBehind`]. A bad one is reported, by name, when it is opened.
#[must_use]
pub struct Builder<K, V> {
    path: PathBuf,
    merge: Option<Merge<V>>,
    flush_after: Duration,
    max_batch: usize,
    max_batch_bytes: Option<usize>,
    max_bytes: usize,
    max_wait: Duration,
    sink_timeout: Duration,
    invalidations: Vec<Invalidate<K>>,
}

impl<K: Data + Hash + Eq, V: Data> Builder<K, V> {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            merge: None,
            flush_after: Duration::from_secs(1),
            max_batch: 1000,
            max_batch_bytes: None,
            max_bytes: 64 << 20,
            max_wait: Duration::from_secs(10),
            sink_timeout: Duration::from_secs(30),
            invalidations: Vec::new(),
        }
    }

    /// Coalesces two writes to a key into `merge(older, newer)`, as counters need. By default the newer one wins.
    ///
    /// Applying the merged value must do what applying the two in turn would.
    pub fn merge(mut self, merge: impl Fn(V, V) -> V + Send + Sync + 'static) -> Self {
        self.merge = Some(Box::new(merge));
        self
    }

    /// Makes a batch once a write has waited this long. The default is 1 s.
    pub fn flush_after(mut self, wait: Duration) -> Self {
        self.flush_after = wait;
        self
    }

    /// The most writes in a batch. A full one goes at once. The default is 1,000.
    pub fn max_batch(mut self, writes: usize) -> Self {
        self.max_batch = writes;
        self
    }

    /// The most bytes in a batch, as they are encoded in the journal. The default is 1 MiB.
    ///
    /// A write that is larger goes in a batch of its own, and [`merge`](Self::merge) does not grow a value beyond it.
    /// Above the default, it also lifts the bound that [`max_bytes`](Self::max_bytes) puts on a decoded batch.
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        self.max_batch_bytes = Some(bytes);
        self
    }

    /// Bounds the backlog, which is held in memory too. The default is 64 MiB.
    ///
    /// A write counts as its encoded size plus 128 bytes, and may take half at most. Over half, batches go at once.
    /// A batch is decoded only for the sink, and is kept to about an eighth of this in memory.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// How long a write waits for room before it fails with [`Error::Full`]. The default is 10 s.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.max_wait = wait;
        self
    }

    /// Drops a call of the sink, or an [invalidation](Self::invalidate), after this long, and tries again. The default is 30 s.
    pub fn sink_timeout(mut self, timeout: Duration) -> Self {
        self.sink_timeout = timeout;
        self
    }

    /// Calls `invalidate`, such as `move |key| cache.invalidate(key)`, for each key of a batch that the sink has taken.
    ///
    /// The batch leaves the journal only afterwards, so a crash in between repeats both. Use it once for each cache.
    /// A call that panics or outlasts [`sink_timeout`](Self::sink_timeout) is made once more. If that fails too, it is
    /// logged and skipped, and the cache may keep the old value for its lifetime.
    ///
    /// ```
    /// # use tower_stampede::{Cache, Values, write_behind::{Batch, WriteBehind}};
    /// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("prices.journal");
    /// # let save = async |_: Batch<u32, u64>| std::io::Result::Ok(());
    /// let cache: Cache<Values<u32, u64>> = Cache::values("prices").build();
    /// let prices = WriteBehind::builder(path).invalidate(move |id: &u32| cache.invalidate(id)).open(save).await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate<Fut>(mut self, invalidate: impl Fn(&K) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Invalidation> + Send + 'static,
    {
        self.invalidations.push(Box::new(move |key| invalidate(key).boxed()));
        self
    }

    /// Opens the journal, or creates it, and starts flushing it to `sink`, beginning with what it already holds.
    ///
    /// `sink` gets one batch at a time. After an error, a timeout or a panic it gets the same batch again, without
    /// end, at intervals that double from 250 ms to 10 s. So it must itself set aside a write that can never succeed.
    ///
    /// # Errors
    /// If a setting is bad, or the file cannot be used. A damaged file is never replaced.
    pub async fn open<F, Fut, E>(self, sink: F) -> Result<WriteBehind<K, V>, Error>
    where
        F: Fn(Batch<K, V>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.check()?;
        let path = self.path.clone();
        let limits = BatchLimits {
            writes: self.max_batch as u64,
            bytes: self.max_batch_bytes.unwrap_or(DEFAULT_BATCH_BYTES) as u64,
            decoded_size: match self.max_batch_bytes {
                Some(bytes) if bytes > DEFAULT_BATCH_BYTES => u64::MAX,
                _ => MIN_DECODED_BATCH.max(self.max_bytes / 8) as u64,
            },
        };
        let opened = blocking(move || {
            let mut journal = Journal::open(&path)?;
            Ok((journal.backlog::<K, V>(limits)?, journal))
        });
        let (backlog, journal) = opened.await.map_err(|cause| Error::journal(&self.path, cause))?;
        let capacity = BufferCapacity::new(self.max_bytes.min(Semaphore::MAX_PERMITS), self.max_wait);
        capacity.resize(0, backlog.records().cost());
        let shared = Arc::new(JournalState {
            path: self.path,
            merge: self.merge,
            limits,
            capacity,
            backlog: Mutex::new(backlog),
            counts: Mutex::default(),
            flushed: watch::Sender::new(0),
            ending: SetOnce::new(),
        });
        telemetry::describe();
        shared.publish();
        let sink = Sink {
            apply: Box::new(move |batch| sink(batch).err_into().boxed()),
            timeout: self.sink_timeout,
            invalidations: self.invalidations,
        };
        let (commands, inbox) = mpsc::unbounded_channel();
        tokio::spawn(Worker::new(shared.clone(), inbox, journal, sink, self.flush_after).run());
        Ok(WriteBehind { shared, commands, key: PhantomData })
    }

    fn check(&self) -> Result<(), ConfigError> {
        require(self.path.file_name().is_some(), "path", "must be the path of a file")?;
        require(self.max_batch > 0, "max_batch", "must not be zero")?;
        require(self.max_batch_bytes != Some(0), "max_batch_bytes", "must not be zero")?;
        require(self.max_bytes >= 1024, "max_bytes", "must be at least 1,024")?;
        require(!self.sink_timeout.is_zero(), "sink_timeout", "must not be zero")
    }
}

impl<K, V> fmt::Debug for Builder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.path).finish()
    }
}
