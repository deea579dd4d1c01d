//! Lifetimes, names and outcomes: the words that protocols and stores share.

mod digest;
mod expiry;
mod lifetime;
mod outcome;
mod suspect;
mod tags;

pub use digest::{Change, Digest, Name, Strength, escape};
pub use expiry::{Anchor, Expiry, Freshness};
pub use lifetime::Lifetime;
pub(crate) use lifetime::lifetime_setters;
pub use outcome::{BypassReason, CacheDirectives, MissReason, Outcome, Served};
pub use suspect::Suspect;
pub use tags::{Tags, mistake_in_tag, split_tags};
