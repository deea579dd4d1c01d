//! Version 1 of a record.

use crate::{
    policy::{Expiry, Name},
    store::{packing, record::Record},
};
use serde::{Deserialize, de::IgnoredAny};

/// A record was one packed map, whose last field is the value.
pub fn record(packed: &[u8]) -> Option<Record> {
    fn field<T: for<'de> Deserialize<'de>>(bytes: &mut &[u8]) -> Option<T> {
        rmp_serde::from_read::<_, IgnoredAny>(&mut *bytes).and_then(|_name| rmp_serde::from_read(bytes)).ok()
    }
    const MAP_OF_FOUR: &[u8] = b"\x84";
    const NO_FLAGS: &[u8] = b"\0";

    let mut buffer = packing::Buffer::new();
    let (plain, _) = packing::decompress(packed, &mut buffer)?;
    let fields = &mut plain.strip_prefix(MAP_OF_FOUR)?;
    let (expiry, is_absence, tags): (Expiry<i64>, bool, Vec<u32>) =
        (field(fields)?, field(fields)?, field(fields)?);
    Some(Record {
        expiry,
        is_absence,
        tags: tags.first().map(|_| Name::ANY_TAG).into_iter().collect(),
        value: [NO_FLAGS, fields.strip_prefix(b"\xa5value")?].concat().into(),
    })
}
