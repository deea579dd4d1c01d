//! The text that carries one invalidation to another node.

use crate::{
    policy::{Change, Name},
    store::migrate,
};
use std::{fmt, str::FromStr};

/// What is left of 28 characters, at four bits each.
const NONCE_BITS: u32 = 36;

/// Proof of a write, for reading your own writes. Its text, at most 28 URL-safe characters, goes in a session store.
///
/// Whoever can make up tokens can invalidate, so keep them on the server or sign them.
///
/// ```
/// # use tower_stampede::{Cache, WriteToken};
/// # #[tokio::main] async fn main() -> Result<(), tower_stampede::ParseTokenError> {
/// # let (cache, on_another_node) = (Cache::http("pages").build(), Cache::http("pages").build());
/// let in_the_session = cache.invalidate("/cart").await.token().to_string();
/// on_another_node.observe(in_the_session.parse::<WriteToken>()?);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WriteToken {
    pub(super) change: Change,
    /// It tells one invalidation of a name from the next.
    pub(super) nonce: u64,
}

/// The text is not that of a [`WriteToken`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("not a write token")]
#[non_exhaustive]
pub struct ParseTokenError;

impl WriteToken {
    pub(super) fn new(change: Change) -> Self {
        Self { change, nonce: rand::random_range(0..1 << NONCE_BITS) }
    }

    fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("w2").filter(|digits| digits.len() == 26)?;
        let number = |range| u64::from_str_radix(digits.get(range)?, 16).ok();
        let change = Change::of_kind(number(0..1)? as u8, Name(number(1..17)?))?;
        Some(Self { change, nonce: number(17..26)? })
    }
}

impl fmt::Display for WriteToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "w2{:x}{:016x}{:09x}", self.change.kind(), self.change.name.0, self.nonce)
    }
}

impl FromStr for WriteToken {
    type Err = ParseTokenError;

    fn from_str(text: &str) -> Result<Self, ParseTokenError> {
        // Each would invalidate everything, so they all count as one.
        let migrated = |change| Self { change, nonce: 0 };
        Self::parse(text.trim()).or_else(|| migrate::token(text.trim()).map(migrated)).ok_or(ParseTokenError)
    }
}
