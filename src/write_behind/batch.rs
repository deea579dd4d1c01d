//! The writes that a sink gets at once, and the id that it drops a repeat by.

use std::fmt;

/// Writes for the sink to apply together. A repeat, after a failure or a restart, has the same id and the same writes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch<K, V> {
    /// What the sink drops a repeat by.
    pub id: BatchId,
    /// At least one, each key once, oldest first.
    pub writes: Vec<(K, V)>,
}

/// Names one batch among those of all journals.
///
/// A run's batches come one at a time and in order, so a sink need only keep the highest `sequence` of each `run`.
/// Both fit a signed 64-bit column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchId {
    /// Random, and new after each start or failure of the disk, so that a copy of a journal gives no id a second meaning.
    pub run: u64,
    /// Counts the run's batches from 1.
    pub sequence: u64,
}

/// For use as an idempotency key.
impl fmt::Display for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.run, self.sequence)
    }
}
