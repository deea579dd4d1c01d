//! Redis as the second tier. [`RedisStore`] is all that the cache sees of it; `docs/architecture.md` has the protocol.
//!
//! A cache has one or more partitions. Each has a `session`, which keeps it connected and has `sync` trade
//! invalidations with its log. A load's `lookup` has `read` fetch its entry, and otherwise takes the key's `lease`.

mod answer;

pub use answer::{EntryKey, RedisAnswer, RedisEntry, Release};

#[cfg(feature = "redis")]
mod budget;
#[cfg(feature = "redis")]
mod clock;
#[cfg(feature = "redis")]
mod connect;
#[cfg(feature = "redis")]
mod envelope;
#[cfg(feature = "redis")]
mod keys;
#[cfg(feature = "redis")]
mod lease;
#[cfg(feature = "redis")]
mod log_state;
#[cfg(feature = "redis")]
mod lookup;
#[cfg(feature = "redis")]
mod outbox;
#[cfg(feature = "redis")]
mod pace;
#[cfg(feature = "redis")]
mod partition;
#[cfg(feature = "redis")]
mod problems;
#[cfg(feature = "redis")]
mod read;
#[cfg(feature = "redis")]
mod scripts;
#[cfg(feature = "redis")]
mod session;
#[cfg(feature = "redis")]
mod store;
#[cfg(feature = "redis")]
mod sync;
#[cfg(feature = "redis")]
mod window;

#[cfg(feature = "redis")]
pub use self::{
    connect::{RedisLink, RedisLinkBuilder},
    lease::Lease,
    lookup::RedisLookup,
    store::{RedisSettings, RedisStore},
};

#[cfg(not(feature = "redis"))]
mod disabled;
#[cfg(not(feature = "redis"))]
pub use disabled::{Lease, RedisLookup, RedisStore};
