//! What a cache knows and a breaker beneath it cannot see: which keys have worked, and which routes have hits.

use crate::store::hash_slots::HashSlots;
use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
};

/// Routes that hash to the same slot are taken for one.
pub const ROUTE_SLOTS: usize = 128;

/// Hits are noted for this many maintenance intervals after a breaker has asked about them.
const WATCH_INTERVALS: u8 = 30;

pub fn route_slot(route: Option<&str>) -> usize {
    route.map_or(0, |route| foldhash::fast::FixedState::default().hash_one(route) as usize % ROUTE_SLOTS)
}

pub struct History {
    /// The keys whose load has succeeded, each with its [`check_bits`].
    succeeded: HashSlots,
    watch_intervals_left: AtomicU8,
    has_had_a_hit: Box<[AtomicBool]>,
}

impl History {
    /// It takes about a byte for each entry of a cache of this `capacity`.
    pub fn new(capacity: u64) -> Self {
        Self {
            succeeded: HashSlots::new(capacity / 2),
            watch_intervals_left: AtomicU8::new(0),
            has_had_a_hit: (0..ROUTE_SLOTS).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    #[inline]
    pub fn note_success(&self, hash: u64) {
        self.succeeded.put(hash, check_bits(hash));
    }

    pub fn has_succeeded(&self, hash: u64) -> bool {
        self.succeeded.get(hash) == Some(check_bits(hash))
    }

    /// False while no call fails, so that hits need not work out their route.
    #[inline]
    pub fn wants_hits(&self) -> bool {
        self.watch_intervals_left.load(Relaxed) > 0
    }

    #[cold]
    pub fn note_hit(&self, route: Option<&str>) {
        let has_had_a_hit = &self.has_had_a_hit[route_slot(route)];
        if !has_had_a_hit.load(Relaxed) {
            has_had_a_hit.store(true, Relaxed);
        }
    }

    /// Whether `route` has had a hit since this was last asked.
    pub fn take_hit(&self, route: Option<&str>) -> bool {
        self.watch_intervals_left.store(WATCH_INTERVALS, Relaxed);
        self.has_had_a_hit[route_slot(route)].swap(false, Relaxed)
    }

    pub fn end_interval(&self) {
        let _ = self.watch_intervals_left.try_update(Relaxed, Relaxed, |left| left.checked_sub(1));
    }
}

/// The bits of a hash that [`HashSlots`] does not look at. With them, 32 bits tell the keys of a slot apart.
#[inline]
fn check_bits(hash: u64) -> u16 {
    (hash >> 32) as u16
}
