//! A flight is a load that other callers may wait for. These are the ways in which it ends.

use super::{attempts::Attempts, call::Mode, context::LoadContext};
use crate::{
    error::Error,
    protocol::caching::Storage,
    single_flight::{Flight, LeaderGuard, Role, SingleFlight},
    store::entry::Entry,
};
use parking_lot::Mutex;
use std::sync::{Arc, atomic::AtomicBool};
use tokio::sync::SetOnce;

pub type SharedEntry<P> = Arc<Entry<<P as Storage>::Key, <P as Storage>::Value>>;
pub type LoadFlight<P> = Flight<<P as Storage>::Key, LoadResult<P>, LoadStatus<P>>;
pub type LoadGuard<P> = LeaderGuard<<P as Storage>::Key, LoadResult<P>, LoadStatus<P>>;
pub type LoadRole<P> = Role<<P as Storage>::Key, LoadResult<P>, LoadStatus<P>>;
type FlightTable<P> = SingleFlight<<P as Storage>::Key, LoadResult<P>, LoadStatus<P>>;

#[derive(Clone)]
pub enum LoadResult<P: Storage> {
    Loaded {
        entry: SharedEntry<P>,
        source: Source,
    },
    /// The answer was not for others, so each follower loads its own.
    Unshared,
    /// The answer says nothing about the key, as a 429 does. The followers start again, but only a few times.
    Declined,
    /// The load was cancelled or not made, as when the limit sheds a refresh. The followers start again.
    Abandoned,
    Failed {
        error: Error,
        /// The backend's own answer, if that can be shared.
        answer: Option<SharedEntry<P>>,
        /// The copy that the load was to replace.
        previous: Option<SharedEntry<P>>,
    },
}

/// Where a loaded entry came from, and whether it was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Redis,
    /// The backend gave it, and it was stored.
    Stored,
    /// The backend gave it. It was not stored, but it ends the value before it.
    NotStored,
    /// A layer beneath had it stored already.
    InnerLayer,
    /// It is from a fallback or below the key's minimum version, so it changes nothing.
    DoNotStore,
}

impl<P: Storage> LoadResult<P> {
    pub fn failed(error: Error) -> Self {
        Self::Failed { error, answer: None, previous: None }
    }
}

/// What followers can see of a load while it runs.
pub struct LoadStatus<P: Storage> {
    pub context: LoadContext,
    /// The copy that a refresh is to replace, or a stale one that Redis had. It is here too because memory may have no room for it.
    pub stale_copy: SetOnce<SharedEntry<P>>,
    /// A fallback has [announced](super::do_not_store::announce) this key.
    pub do_not_store: AtomicBool,
    pub attempts: Mutex<Attempts<P>>,
}

impl<P: Storage> LoadStatus<P> {
    pub fn new(context: LoadContext) -> Self {
        let attempts = Mutex::new(Attempts::new());
        Self { context, stale_copy: SetOnce::new(), do_not_store: false.into(), attempts }
    }
}

/// Two tables, so that a coalescing layer outside a storing one does not wait for itself.
pub struct Flights<P: Storage> {
    storing: FlightTable<P>,
    coalescing: FlightTable<P>,
}

impl<P: Storage> Flights<P> {
    pub fn new() -> Self {
        Self { storing: SingleFlight::new(), coalescing: SingleFlight::new() }
    }

    pub fn of(&self, mode: Mode) -> &FlightTable<P> {
        if mode.stores_values { &self.storing } else { &self.coalescing }
    }

    pub fn len(&self) -> u64 {
        self.storing.len() + self.coalescing.len()
    }
}
