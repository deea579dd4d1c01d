//! Back-pressure: a write takes room before it is journalled, and the room returns when it is flushed or replaced.

use super::Error;
use parking_lot::Mutex;
use std::time::Duration;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

pub struct BufferCapacity {
    free: Semaphore,
    /// Room in use that was never taken: records found at start, or grown by a merge. It is repaid first.
    debt: Mutex<usize>,
    /// The most that one write may take. So if a write has to wait, over half is in use, which starts a flush.
    half: usize,
    max_wait: Duration,
}

impl BufferCapacity {
    pub fn new(bytes: usize, max_wait: Duration) -> Self {
        Self { free: Semaphore::new(bytes), debt: Mutex::new(0), half: bytes / 2, max_wait }
    }

    /// Waits in order of arrival. `None` once closed.
    pub async fn take(&self, cost: usize) -> Result<Option<SemaphorePermit<'_>>, Error> {
        let too_large = || Error::invalid(format!("it takes {cost} bytes, over half of `max_bytes`"));
        let permits = u32::try_from(cost).ok().filter(|_| cost <= self.half).ok_or_else(too_large)?;
        // Unconstrained, or a task that has used up its turn would find no room in an empty journal.
        let turn = tokio::task::coop::unconstrained(self.free.acquire_many(permits));
        timeout(self.max_wait, turn).await.map(Result::ok).map_err(|_| Error::Full)
    }

    /// What took `before` now takes `after`.
    pub fn resize(&self, before: usize, after: usize) {
        let mut debt = self.debt.lock();
        let owed = *debt + after;
        self.free.add_permits(before.saturating_sub(owed));
        *debt = owed.saturating_sub(before);
        *debt -= self.free.forget_permits(*debt);
    }

    pub fn is_short(&self, used: usize) -> bool {
        used > self.half
    }

    pub fn close(&self) {
        self.free.close();
    }
}
