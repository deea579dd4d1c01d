//! Keys and values as bytes, for Redis and snapshots: a byte of flags, then MessagePack with field names.
//!
//! The names let a value's type change between deploys: a field is never read as another, and what no longer comes
//! back as it was is a miss.

use super::{
    codec::{Codec, CodecError},
    shape::shape_of,
};
use crate::policy::Digest;
use bytes::Buf;
use serde::{Serialize, de::DeserializeOwned};
use smallvec::SmallVec;

/// The flag for LZ4, which has the plain size in front.
const COMPRESSED: u8 = 1;

/// The flag for a user's type. Its [shape](super::shape) follows, and it is written in serde's readable forms,
/// which are the only ones that `flatten`, `tag` and `untagged` read back.
const CHECKED: u8 = 2;

const COMPRESS_ABOVE: usize = 1024;

/// A larger value would hold up every other command on its connection, so it stays in memory.
const MAX_BYTES: usize = 16 << 20;

impl<K: Serialize, V: Serialize + DeserializeOwned> Codec<K, V> {
    pub fn new(is_users_type: bool) -> Self {
        Self { pack: if is_users_type { pack_checked } else { pack }, unpack, ..Self::of_keys() }
    }
}

impl<K: Serialize, V> Codec<K, V> {
    /// For a cache whose values stay in memory.
    pub fn of_keys() -> Self {
        Self {
            digest: |key| rmp_serde::to_vec_named(key).ok().map(|bytes| Digest::of(&bytes)),
            pack: |_| Err(CodecError::Unserializable),
            unpack: |_| Err(CodecError::OtherType),
        }
    }
}

fn pack<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
    compress(vec![0], &rmp_serde::to_vec_named(value).or(Err(CodecError::Unserializable))?)
}

pub fn pack_checked<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
    let mut plain = Vec::new();
    let mut serializer = rmp_serde::Serializer::new(&mut plain).with_struct_map().with_human_readable();
    value.serialize(&mut serializer).or(Err(CodecError::Unserializable))?;
    let shape = shape_of(value).ok_or(CodecError::Unserializable)?;
    compress([&[CHECKED][..], &shape.to_be_bytes()].concat(), &plain)
}

/// Adds `plain` to `packed`, which has the flags so far.
fn compress(mut packed: Vec<u8>, plain: &[u8]) -> Result<Vec<u8>, CodecError> {
    if plain.len() > MAX_BYTES {
        return Err(CodecError::TooLarge);
    }
    let compressed = (plain.len() > COMPRESS_ABOVE).then(|| lz4_flex::block::compress_prepend_size(plain));
    let compressed = compressed.filter(|compressed| compressed.len() < plain.len());
    packed[0] |= if compressed.is_some() { COMPRESSED } else { 0 };
    packed.extend_from_slice(compressed.as_deref().unwrap_or(plain));
    Ok(packed)
}

pub fn unpack<T: Serialize + DeserializeOwned>(packed: &[u8]) -> Result<T, CodecError> {
    let mut buffer = Buffer::new();
    let (plain, shape) = decompress(packed, &mut buffer).ok_or(CodecError::Damaged)?;
    let Some(shape) = shape else { return rmp_serde::from_slice(plain).or(Err(CodecError::OtherType)) };
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(plain).with_human_readable();
    let value = T::deserialize(&mut deserializer).or(Err(CodecError::OtherType))?;
    if shape_of(&value) == Some(shape) { Ok(value) } else { Err(CodecError::Changed) }
}

/// Room to decompress into. Most values fit on the stack.
pub type Buffer = SmallVec<u8, { ZEROS.len() }>;
const ZEROS: [u8; 4096] = [0; _];

/// The MessagePack in `packed`, and its shape if it has one.
pub fn decompress<'a>(mut packed: &'a [u8], buffer: &'a mut Buffer) -> Option<(&'a [u8], Option<u64>)> {
    let flags = packed.try_get_u8().ok().filter(|&flags| flags <= COMPRESSED | CHECKED)?;
    let shape = if flags & CHECKED == 0 { None } else { Some(packed.try_get_u64().ok()?) };
    if flags & COMPRESSED == 0 {
        return Some((packed, shape));
    }
    let (size, block) =
        lz4_flex::block::uncompressed_size(packed).ok().filter(|(size, _)| *size <= MAX_BYTES)?;
    match ZEROS.get(..size) {
        Some(zeros) => buffer.extend_from_slice_copy(zeros),
        None => *buffer = vec![0; size].into(),
    }
    let size = lz4_flex::block::decompress_into(block, buffer).ok()?;
    Some((&buffer[..size], shape))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::{
        collection::{hash_map, vec},
        prelude::*,
    };

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_packed_unpacks(value in hash_map(".{0,40}", proptest::option::of(vec(0..4u8, 0..200)), 0..20)) {
            prop_assert_eq!(unpack(&pack(&value).unwrap()), Ok(value.clone()));
            prop_assert_eq!(unpack(&pack_checked(&value).unwrap()), Ok(value));
        }

        #[test]
        fn a_value_comes_back_as_it_was_or_not_at_all(value: Vec<Option<Option<bool>>>) {
            let expected = if value.contains(&Some(None)) { Err(CodecError::Changed) } else { Ok(value.clone()) };
            prop_assert_eq!(unpack(&pack_checked(&value).unwrap()), expected);
        }

        #[test]
        fn a_truncated_value_is_an_error(value in vec(0..4u8, 0..3000), cut: prop::sample::Index) {
            let packed = pack_checked(&value).unwrap();
            prop_assert!(unpack::<Vec<u8>>(&packed[..cut.index(packed.len())]).is_err());
        }

        #[test]
        fn garbage_is_an_error(flags in 0..5u8, garbage in vec(any::<u8>(), 0..64)) {
            prop_assert!(unpack::<(String, String)>(&[vec![flags], garbage].concat()).is_err());
        }
    }
}
