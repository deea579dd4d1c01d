//! Where one batch ends and the next begins.

use super::{BatchId, record::Data, records::Records};

/// The most that a batch holds. Its first record goes in whatever its size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BatchLimits {
    pub writes: u64,
    pub bytes: u64,
    pub decoded_size: u64,
}

impl BatchLimits {
    /// The end of the batch that begins at the number `start`, if there are records for one.
    pub fn end_of_batch<K: Data + Eq>(self, records: &Records, start: u64) -> Option<u64> {
        let (mut writes, mut bytes, mut decoded_size) = (0, 0, 0);
        let batch = records.range(start..).take_while(|&(number, record)| {
            writes += 1;
            bytes += record.bytes.len() as u64;
            decoded_size += record.decoded_size as u64;
            let fits = writes <= self.writes && bytes <= self.bytes && decoded_size <= self.decoded_size;
            writes == 1 || (fits && !records.repeats_key::<K>(start, number))
        });
        batch.last().map(|(number, _)| number + 1)
    }
}

/// How to make batches of a commit's open records if no other commit follows it.
///
/// Each commit stores a new plan. So after the disk fails, and after any restart, the same records go out in the same
/// batches with the same ids, and nothing has to be written first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Plan {
    pub run: u64,
    pub limits: BatchLimits,
}

impl Plan {
    pub fn new(limits: BatchLimits) -> Self {
        Self::with_run(rand::random(), limits)
    }

    pub fn with_run(random: u64, limits: BatchLimits) -> Self {
        // A run must fit a signed column.
        Self { run: random >> 1, limits }
    }

    pub fn id(self, sequence: u64) -> BatchId {
        BatchId { run: self.run, sequence }
    }
}
