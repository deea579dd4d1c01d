//! The bound on the memory of one cache's responses that are still being read.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

const BUDGET: usize = 64 << 20;

/// A connection's own buffers are as large, and a flood of large bodies should not keep small ones from being shared.
const FREE: usize = 16 << 10;

#[derive(Clone, Default)]
pub struct BufferBudget(Arc<AtomicUsize>);

/// One body's part of the budget. Dropping it gives that back.
pub struct Reservation {
    budget: BufferBudget,
    bytes: usize,
}

impl BufferBudget {
    pub fn reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    /// False if the budget has no room. A body that is alone always fits, since `max_body` may be above the budget.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes.max(FREE) {
            return true;
        }
        let grow = |used: usize| {
            let others = used - self.bytes;
            Some(others.saturating_add(bytes)).filter(|&total| others == 0 || total <= BUDGET)
        };
        let has_grown = self.budget.0.try_update(Relaxed, Relaxed, grow).is_ok();
        if has_grown {
            self.bytes = bytes;
        }
        has_grown
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.0.fetch_sub(self.bytes, Relaxed);
        }
    }
}
