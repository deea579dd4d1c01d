//! Where entries live, and the invalidations that say whether they may still be served. Nothing here knows a protocol.

pub mod codec;
pub mod entry;
pub mod eviction;
pub mod hash_slots;
pub mod invalidations;
#[cfg(feature = "key-filter")]
pub mod key_filter;
pub mod log;
pub mod memory;
pub mod migrate;
#[cfg(any(feature = "redis", feature = "snapshot"))]
pub mod packing;
pub mod record;
pub mod redis;
pub mod shape;
pub mod snapshot;
#[cfg_attr(not(feature = "snapshot"), path = "no_snapshot_file.rs")]
pub mod snapshot_file;
pub mod table;
pub mod tiers;
pub mod trust;
