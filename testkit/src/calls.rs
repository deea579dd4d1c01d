//! The counts that a mock backend keeps.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

/// Counts a backend's calls. Its clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct CallCounter(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    calls: AtomicUsize,
    in_flight: AtomicUsize,
    peak: AtomicUsize,
}

/// A call, which is in flight until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Call {
    counts: Arc<Counts>,
    number: usize,
}

impl CallCounter {
    /// Counts a call that begins now.
    pub fn begin(&self) -> Call {
        let number = self.0.calls.fetch_add(1, SeqCst) + 1;
        self.0.peak.fetch_max(self.0.in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
        Call { counts: self.0.clone(), number }
    }

    /// The calls that have begun.
    pub fn calls(&self) -> usize {
        self.0.calls.load(SeqCst)
    }

    /// The calls that have begun and not ended.
    pub fn in_flight(&self) -> usize {
        self.0.in_flight.load(SeqCst)
    }

    /// The most calls that were in flight at once.
    pub fn peak(&self) -> usize {
        self.0.peak.load(SeqCst)
    }
}

impl Call {
    /// The call's number, from 1. No two calls of one counter have the same number.
    pub fn number(&self) -> usize {
        self.number
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.counts.in_flight.fetch_sub(1, SeqCst);
    }
}
