//! A small table that remembers 16 bits for each of the latest hashes. A newer hash overwrites an older one.

use std::sync::{
    OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

/// It takes no lock, and no memory until it is first written. One lookup in 65,536 finds another hash's value.
pub struct HashSlots {
    slots: OnceLock<Box<[AtomicU32]>>,
    len: usize,
}

impl HashSlots {
    /// It takes about two bytes for each entry of a cache of this `capacity`, and at most 64 KiB.
    pub fn new(capacity: u64) -> Self {
        Self { slots: OnceLock::new(), len: (capacity / 2).clamp(256, 16_384) as usize }
    }

    #[inline]
    pub fn put(&self, hash: u64, value: u16) {
        let slots = self.slots.get_or_init(|| (0..self.len).map(|_| AtomicU32::new(0)).collect());
        slots[self.index(hash)].store(fingerprint(hash) << 16 | u32::from(value), Relaxed);
    }

    pub fn get(&self, hash: u64) -> Option<u16> {
        let slot = self.slots.get()?[self.index(hash)].load(Relaxed);
        (slot >> 16 == fingerprint(hash)).then_some(slot as u16)
    }

    #[inline]
    fn index(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.len as u64) >> 32) as usize
    }
}

/// Never zero, which an empty slot has.
#[inline]
fn fingerprint(hash: u64) -> u32 {
    ((hash >> 48) as u32).max(1)
}
