//! One key's write, as bytes: a MessagePack array of key and value, with field names.
//!
//! It stays encoded while it waits, because a decoded value can be a hundred times larger.

use super::{Error, decoded_size::decoded_size};
use crate::{clock::Moment, store::shape::shape_of};
use rmp_serde::decode;
use serde::{Serialize, de::DeserializeOwned};
use std::{
    hash::{BuildHasher, Hash, RandomState},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
};

/// What a record is charged for its bookkeeping.
const OVERHEAD: usize = 128;

/// A key or a value.
pub trait Data: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {}

impl<T: Clone + Send + Sync + Serialize + DeserializeOwned + 'static> Data for T {}

pub type Merge<V> = Box<dyn Fn(V, V) -> V + Send + Sync>;

#[derive(Clone)]
pub struct JournalRecord {
    pub bytes: Arc<[u8]>,
    pub key_hash: u64,
    pub decoded_size: usize,
    /// When the first of the writes that it stands for was made.
    pub since: Moment,
}

impl JournalRecord {
    /// Refuses a write that does not come back from its bytes as it was: the sink would get something else, or the
    /// journal would not open again.
    pub fn encode<K: Data + Hash + Eq, V: Data>(key: &K, value: &V) -> Result<Self, Error> {
        let bytes = rmp_serde::to_vec_named(&(key, value)).map_err(Error::invalid)?;
        let (record, decoded) = Self::read::<K, V>(&bytes)
            .map_err(|error| Error::invalid(format!("it does not decode as it was encoded: {error}")))?;
        let is_same = decoded.0 == *key
            && shape_of(&decoded.1) == shape_of(value)
            && rmp_serde::to_vec_named(&decoded).is_ok_and(|again| same_in_any_order(&again, &bytes));
        if !is_same {
            return Err(Error::invalid("it does not come back as it was written, as with `Some(None)`"));
        }
        Ok(record)
    }

    /// The record of these bytes, and the write that they stand for.
    pub fn read<K: Data + Hash, V: Data>(bytes: &[u8]) -> Result<(Self, (K, V)), decode::Error> {
        let (key, value) = rmp_serde::from_slice(bytes)?;
        let record = Self {
            bytes: bytes.into(),
            key_hash: hash_of(&key),
            decoded_size: decoded_size(bytes)?,
            since: Moment::now(),
        };
        Ok((record, (key, value)))
    }

    pub fn decode<K: Data, V: Data>(&self) -> Result<(K, V), decode::Error> {
        rmp_serde::from_slice(&self.bytes)
    }

    /// The key alone, which follows the array's one-byte header.
    pub fn key<K: Data>(&self) -> Result<K, decode::Error> {
        rmp_serde::from_slice(&self.bytes[1..])
    }

    /// The room that it takes.
    pub fn cost(&self) -> usize {
        self.bytes.len() + OVERHEAD
    }

    pub fn merged<K: Data + Hash + Eq, V: Data>(
        &self,
        newer: &Self,
        merge: &Merge<V>,
    ) -> Result<Self, Error> {
        let (key, older) = self.decode::<K, V>().map_err(Error::invalid)?;
        let (_, newer) = newer.decode::<K, V>().map_err(Error::invalid)?;
        catch_unwind(AssertUnwindSafe(|| Self::encode(&key, &merge(older, newer))))
            .unwrap_or_else(|_| Err(Error::invalid("the merge function panicked")))
    }
}

pub fn hash_of(key: &impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(key)
}

/// The order cannot count, since a `HashMap` comes back in another.
fn same_in_any_order(one: &[u8], other: &[u8]) -> bool {
    let counts = |bytes: &[u8]| {
        let mut counts = [0_usize; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        counts
    };
    one == other || counts(one) == counts(other)
}
