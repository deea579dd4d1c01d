//! What a load asks Redis, what it is answered, and what it tells Redis at its end.

use crate::{
    clock::Moment,
    policy::{Anchor, Digest},
    store::{entry::CopyId, record::Record},
};

#[derive(Clone, Copy)]
pub struct EntryKey {
    /// What Redis knows the entry by.
    pub entry: Digest,
    /// The digest of the name that invalidates it.
    pub name: Digest,
}

/// `L` is the type of a lease.
pub enum RedisAnswer<L> {
    /// Unless that is all that the load needs, it asks again.
    Found(RedisEntry),
    Acquired(L),
    /// Another node has the lease.
    Held,
    /// No lease can be had: Redis is down, slow or full, or the key's last answer was private.
    NoLease,
}

pub struct RedisEntry {
    pub copy: CopyId,
    pub record: Record,
    /// It errs towards an earlier expiry, and needs no agreement between clocks.
    pub anchor: Anchor,
    pub is_expired: bool,
    /// The generation and the time as of which it is known to be valid.
    pub generation: u64,
    pub checked_at: Moment,
}

/// How a lease ends, unless it is only dropped.
pub enum Release {
    /// Stores the record of a load that began in `generation`.
    Fill { record: Record, generation: u64 },
    /// The answer cannot be stored, but it ends the old one.
    Remove,
    /// As `Remove`, and the waiters each load their own.
    Private,
}
