//! How a breaker or a limit learns that a call it admitted is not at the backend, whatever layers lie in between.
//! It also tells a limit whether the load that it has admitted is still needed.
//!
//! A poll runs down the whole stack on one thread, so a note left in a thread-local is there when it returns.

use std::{any::TypeId, cell::Cell, mem::DropGuard, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    /// The call waits in a limit's queue.
    Queue,
    /// The call waits for more of its client's body.
    Upload,
    /// A fallback has a request of this type. The type tells the call itself from those that its handler makes.
    Fallback(TypeId),
}

thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static LATEST: Cell<Signal> = const { Cell::new(Signal::Queue) };
    static LOAD_INTEREST: Cell<LoadInterest> = const { Cell::new(LoadInterest::Needed) };
}

/// Whether the result of a load is still needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadInterest {
    Needed,
    /// Its callers have all left, after waiting for `caller_timeout`.
    Abandoned {
        caller_timeout: Duration,
    },
    /// Another attempt has replaced it or has served its callers.
    Superseded,
}

impl LoadInterest {
    /// The interest in the load that is being polled or dropped.
    pub fn current() -> Self {
        LOAD_INTEREST.get()
    }

    /// Runs `action`, which polls or drops a load in which there is this interest.
    pub fn scope<T>(self, action: impl FnOnce() -> T) -> T {
        let _restore = DropGuard::new(LOAD_INTEREST.replace(self), |outer| LOAD_INTEREST.set(outer));
        action()
    }
}

impl Signal {
    /// Tells the layers above the future that is being polled.
    pub fn report(self) {
        COUNT.set(COUNT.get() + 1);
        LATEST.set(self);
    }
}

/// Notices what is reported after it was made.
pub struct SignalWatch(u64);

impl SignalWatch {
    #[inline]
    pub fn new() -> Self {
        Self(COUNT.get())
    }

    #[inline]
    pub fn seen(self) -> Option<Signal> {
        (COUNT.get() != self.0).then(|| LATEST.get())
    }
}
