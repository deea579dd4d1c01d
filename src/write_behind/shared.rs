//! The state of one open journal.

use super::{backlog::Backlog, capacity::BufferCapacity, error::Error, plan::BatchLimits, record::Merge};
use parking_lot::Mutex;
use std::{path::PathBuf, time::Duration};
use tokio::sync::{SetOnce, watch};

/// What the handles and the worker share.
pub struct JournalState<V> {
    pub path: PathBuf,
    pub merge: Option<Merge<V>>,
    pub limits: BatchLimits,
    pub capacity: BufferCapacity,
    pub backlog: Mutex<Backlog>,
    pub counts: Mutex<Stats>,
    /// The sink has every record numbered below this.
    pub flushed: watch::Sender<u64>,
    /// Set once the journal is closed.
    pub ending: SetOnce<Result<(), Error>>,
}

impl<V> JournalState<V> {
    /// The journal's label in logs and metrics.
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn stats(&self) -> Stats {
        let counts = *self.counts.lock();
        let backlog = self.backlog.lock();
        let lag = backlog.oldest().map_or(Duration::ZERO, |record| record.since.elapsed());
        Stats { pending: backlog.records().len(), bytes: backlog.records().cost(), lag, ..counts }
    }

    /// Tells the metrics, and those who wait for a flush, what the backlog holds.
    pub fn publish(&self) {
        metrics::gauge!("stampede_write_behind_pending", "journal" => self.name())
            .set(self.stats().pending as f64);
        // An alert on an increase misses the first failure, unless the series was there before it.
        self.failure_counter().increment(0);
        let start = self.backlog.lock().start();
        self.flushed.send_replace(start);
    }

    pub fn count_failure(&self) {
        self.failure_counter().increment(1);
        self.counts.lock().failures += 1;
    }

    fn failure_counter(&self) -> metrics::Counter {
        metrics::counter!("stampede_write_behind_failures_total", "journal" => self.name())
    }
}

/// What a [`WriteBehind`](super::WriteBehind) holds, and what it has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Writes in the journal, after coalescing.
    pub pending: usize,
    /// The room that they take, of [`max_bytes`](super::Builder::max_bytes).
    pub bytes: usize,
    /// How long the oldest of them has waited in this process.
    pub lag: Duration,
    /// Writes acknowledged.
    pub writes: u64,
    /// Transactions on the journal. Concurrent writes share one.
    pub commits: u64,
    /// Batches that the sink took.
    pub batches: u64,
    /// Calls of the sink that failed, timed out or panicked; batches with a key left uninvalidated; and failed commits.
    pub failures: u64,
}
