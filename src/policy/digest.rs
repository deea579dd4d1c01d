//! What an invalidation aims at. Names are the same on every node and in every build.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};

/// The digest of a key, an HTTP path or a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub u128);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_blake3(blake3::hash(bytes))
    }

    /// The digest of this one and of what `key` gives to a hasher, which may differ between builds.
    pub fn with_hash_of(self, key: &impl Hash) -> Self {
        let mut hasher = Blake3(blake3::Hasher::new());
        (self.0, key).hash(&mut hasher);
        Self::from_blake3(hasher.0.finalize())
    }

    fn from_blake3(hash: blake3::Hash) -> Self {
        Self(u128::from_be_bytes(*hash.as_bytes().first_chunk().expect("32 bytes")))
    }
}

struct Blake3(blake3::Hasher);

impl Hasher for Blake3 {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        Digest::from_blake3(self.0.finalize()).0 as u64
    }
}

/// What a value can be invalidated by: its key or path, one of its tags, or [`ALL`](Self::ALL).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name(pub u64);

impl Name {
    /// The tag that every value has.
    pub const ALL: Self = Self(0);

    /// A value with this tag is invalidated with any tag.
    pub const ANY_TAG: Self = Self(1);

    pub fn of_key(digest: Digest) -> Self {
        Self(digest.0 as u64)
    }

    /// It is the other half of the digest, so that a tag and a path with the same text are two names.
    pub fn of_tag(digest: Digest) -> Self {
        Self((digest.0 >> 64) as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Strength {
    /// The old value is never served again.
    Invalidate,
    /// The old value serves only as stale-if-error.
    Expire,
}

/// One invalidation, as nodes pass it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Change {
    pub name: Name,
    /// A key's values are all in one partition. A tag's may be in any.
    pub is_key: bool,
    pub strength: Strength,
}

impl Change {
    pub fn of_key(digest: Digest, strength: Strength) -> Self {
        Self { name: Name::of_key(digest), is_key: true, strength }
    }

    pub fn of_tag(digest: Digest, strength: Strength) -> Self {
        Self { name: Name::of_tag(digest), is_key: false, strength }
    }

    pub fn of_all(strength: Strength) -> Self {
        Self { name: Name::ALL, is_key: false, strength }
    }

    /// All but the name, as a number below 4, for the log and for write tokens. It is odd for an `expire`.
    pub fn kind(self) -> u8 {
        u8::from(self.is_key) * 2 + self.strength as u8
    }

    pub fn of_kind(kind: u8, name: Name) -> Option<Self> {
        let strength = if kind % 2 == 1 { Strength::Expire } else { Strength::Invalidate };
        (kind < 4).then_some(Self { name, is_key: kind >= 2, strength })
    }
}

/// A cache's name with nothing in it that means something to a Redis key or a header.
pub fn escape(cache: &str) -> String {
    const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(cache, UNSAFE).to_string()
}
