//! Which loads wait for which, so that a wait that would close a circle is refused.

use super::{Frame, LoadContext, permits::PermitId};
use std::{collections::HashSet, sync::Arc};

/// One chain's wait for another's load. Dropping it ends the wait.
pub struct Wait<'a> {
    waiter: &'a LoadContext,
    other: &'a LoadContext,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Some(other) = &self.other.frame else { return };
        if !self.waiter.permits.is_empty() {
            let mut permits = other.waiters_permits.lock();
            if let Some(index) = permits.iter().position(|permits| *permits == self.waiter.permits) {
                permits.swap_remove(index);
            }
        }
        for frame in self.waiter.frames() {
            let mut loads = frame.waits_for.lock();
            if let Some(index) = loads.iter().position(|load| Arc::ptr_eq(load, other)) {
                loads.swap_remove(index);
            }
        }
    }
}

impl LoadContext {
    /// A permit of `id`'s limit whose call waits for the current code: it has made this call, or follows this load.
    pub(crate) fn lender_for(&self, id: PermitId) -> Option<PermitId> {
        let of_a_waiter = |frame: &Arc<Frame>| {
            frame.waiters_permits.lock().iter().rev().find_map(|held| held.of_same_limit(id))
        };
        // This load's follower comes first, since it may be what has borrowed the permit around this load.
        let mut waiters = self.frames().map(of_a_waiter);
        waiters
            .next()
            .flatten()
            .or_else(|| self.permits.of_same_limit(id))
            .or_else(|| waiters.flatten().next())
    }

    /// Notes that this chain waits for the load `other`. `None` if that load already waits for this chain.
    pub(crate) fn wait_for<'a>(&'a self, other: &'a LoadContext) -> Option<Wait<'a>> {
        let wait = Wait { waiter: self, other };
        if let Some(other) = other.frame.as_ref().filter(|_| !self.permits.is_empty()) {
            other.waiters_permits.lock().push(self.permits.clone());
        }
        let (Some(_), Some(other)) = (&self.frame, &other.frame) else { return Some(wait) };
        // Of two loads that close a circle at once, each adds its edge before it looks, so one of them sees both.
        self.frames().for_each(|frame| frame.waits_for.lock().push(other.clone()));
        let (mut unvisited, mut seen) = (vec![other.clone()], HashSet::new());
        while let Some(load) = unvisited.pop() {
            if self.frames().any(|own| Arc::ptr_eq(own, &load)) {
                return None;
            }
            if seen.insert(Arc::as_ptr(&load)) {
                unvisited.extend(load.waits_for.lock().iter().cloned());
            }
        }
        Some(wait)
    }
}
