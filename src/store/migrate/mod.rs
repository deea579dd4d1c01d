//! Reading what 0.1 stored: version 1 of records, snapshots, write tokens and entries in Redis.
//!
//! Version 1 hashed names to *slots*, and a slot does not tell its name. So a migrated value with tags is invalidated
//! with any tag, and a migrated invalidation is one of everything.

#[cfg(any(feature = "redis", feature = "snapshot"))]
mod record;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "snapshot")]
pub mod snapshot;

use crate::policy::{Change, Strength};

pub const DEFAULT_SLOTS: u32 = 1 << 18;

/// Version 1 wrote an invalidation as twice its slot, and one more for an `expire`.
fn change(mark: u32) -> Change {
    Change::of_all(if mark % 2 == 1 { Strength::Expire } else { Strength::Invalidate })
}

pub fn token(text: &str) -> Option<Change> {
    let (mark, nonce) = text.strip_prefix("w1-")?.split_once('-')?;
    u64::from_str_radix(nonce, 16).and(u32::from_str_radix(mark, 16)).ok().map(change)
}
