//! An estimate of the memory that MessagePack takes once it is decoded.
//!
//! It assumes a tree like `serde_json::Value`, the most wasteful of the usual types. It looks only at the bytes, so it is
//! the same in every build. A [`Plan`](super::plan::Plan) depends on that: other numbers here need a new journal format.

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use std::fmt;

/// Any value, apart from what it points to.
const VALUE: usize = 32;

/// A number in a list is most often part of a `Vec<u8>` or the like, where it takes far less than a [`VALUE`].
const NUMBER_IN_A_LIST: usize = 8;

/// The first node of a `BTreeMap`, which has room for eleven entries.
const MAP: usize = 640;

pub fn decoded_size(bytes: &[u8]) -> Result<usize, rmp_serde::decode::Error> {
    rmp_serde::from_slice(bytes).map(|DecodedSize(size)| size)
}

struct DecodedSize(usize);

impl<'de> Deserialize<'de> for DecodedSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HeapSize).map(|heap| Self(VALUE + heap))
    }
}

struct HeapSize;

macro_rules! nothing_on_the_heap {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<usize, E> {
            Ok(0)
        })*
    };
}

impl<'de> Visitor<'de> for HeapSize {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    nothing_on_the_heap!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E>(self, text: &str) -> Result<usize, E> {
        Ok(text.len())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<usize, E> {
        Ok(bytes.len())
    }

    /// An extension type of MessagePack.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<usize, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<usize, A::Error> {
        let mut size = 0;
        while let Some(DecodedSize(item)) = items.next_element()? {
            size += if item == VALUE { NUMBER_IN_A_LIST } else { item };
        }
        Ok(size)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<usize, A::Error> {
        let mut size = MAP;
        while let Some((DecodedSize(key), DecodedSize(value))) = entries.next_entry()? {
            size += key + value;
        }
        Ok(size)
    }
}
