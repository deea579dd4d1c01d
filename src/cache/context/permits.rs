//! The permits that the current code runs under, so that a call inside a permitted call can borrow one.

use std::{cell::Cell, sync::Arc};

/// A limit's id in the upper half and the number of a call in the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PermitId(u64);

/// Calls that nest deeper within one task are not seen.
const MAX_DEPTH: usize = 8;

thread_local! {
    /// The permits of the calls that this thread is polling, outermost first, and how many those are.
    static POLLING: [Cell<PermitId>; MAX_DEPTH] = const { [const { Cell::new(PermitId(0)) }; _] };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

impl PermitId {
    #[inline]
    pub fn new(limit: u32, call: u32) -> Self {
        Self(u64::from(limit) << 32 | u64::from(call))
    }

    /// Runs one poll of this permit's call.
    #[inline]
    pub fn hold_during<T>(self, poll: impl FnOnce() -> T) -> T {
        struct Restore(usize);

        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                DEPTH.set(self.0);
            }
        }

        let depth = Restore(DEPTH.get());
        POLLING.with(|polling| polling.get(depth.0).map(|place| place.set(self)));
        DEPTH.set(depth.0 + 1);
        poll()
    }

    fn is_of_same_limit(self, other: Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }
}

/// Whether this thread is polling a call that a limit has admitted.
pub fn is_in_a_permitted_call() -> bool {
    DEPTH.get() > 0
}

/// The innermost permit of each limit.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct HeldPermits(Option<Arc<Vec<PermitId>>>);

impl HeldPermits {
    /// Adds the permits of the calls that this thread is polling.
    #[inline]
    pub fn add_current(&mut self) {
        for depth in 0..DEPTH.get().min(MAX_DEPTH) {
            let id = POLLING.with(|polling| polling[depth].get());
            let held = Arc::make_mut(self.0.get_or_insert_default());
            held.retain(|outer| !outer.is_of_same_limit(id));
            held.push(id);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn of_same_limit(&self, id: PermitId) -> Option<PermitId> {
        self.0.as_ref()?.iter().copied().find(|held| held.is_of_same_limit(id))
    }
}
