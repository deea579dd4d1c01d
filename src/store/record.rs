//! An entry as Redis and snapshots hold it. Its deadlines and tags can be read without knowing its value's type.

use crate::policy::{Expiry, Name};
use bytes::{Buf, BufMut, Bytes, TryGetError};

#[derive(Debug, PartialEq)]
pub struct Record {
    /// On a wall clock: Redis's, or for a snapshot this machine's.
    pub expiry: Expiry<i64>,
    pub is_absence: bool,
    pub tags: Box<[Name]>,
    /// As the [codec](super::codec::Codec) packs it.
    pub value: Bytes,
}

impl Record {
    pub fn write_to(&self, bytes: &mut Vec<u8>) {
        let Expiry { dated, fresh_until, revalidate_until, error_until, kept_until, load_micros } =
            self.expiry;
        bytes.reserve(51 + 8 * self.tags.len() + self.value.len());
        for deadline in [dated, fresh_until, revalidate_until, error_until, kept_until] {
            bytes.put_i64(deadline);
        }
        bytes.put_u32(load_micros);
        bytes.put_u8(self.is_absence.into());
        bytes.put_u16(self.tags.len() as u16);
        self.tags.iter().for_each(|tag| bytes.put_u64(tag.0));
        bytes.put_u32(self.value.len() as u32);
        bytes.put_slice(&self.value);
    }

    /// Leaves in `bytes` what follows the record.
    pub fn read_from(bytes: &mut Bytes) -> Result<Self, TryGetError> {
        let expiry = Expiry {
            dated: bytes.try_get_i64()?,
            fresh_until: bytes.try_get_i64()?,
            revalidate_until: bytes.try_get_i64()?,
            error_until: bytes.try_get_i64()?,
            kept_until: bytes.try_get_i64()?,
            load_micros: bytes.try_get_u32()?,
        };
        let is_absence = bytes.try_get_u8()? != 0;
        let tags =
            (0..bytes.try_get_u16()?).map(|_| bytes.try_get_u64().map(Name)).collect::<Result<_, _>>()?;
        let (requested, available) = (bytes.try_get_u32()? as usize, bytes.len());
        if requested > available {
            return Err(TryGetError { requested, available });
        }
        Ok(Self { expiry, is_absence, tags, value: bytes.split_to(requested) })
    }
}
