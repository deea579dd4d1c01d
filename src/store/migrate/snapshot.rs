//! Version 1 of a snapshot.

use super::{change, record::record};
use crate::store::snapshot::Snapshot;
use bytes::Bytes;
use rmp_serde::decode::Error as DecodeError;
use serde::Deserialize;

/// Its place in the log of version 1 is of no use, so its entries count as those of a node that was cut off.
pub fn snapshot(body: &[u8]) -> Result<Snapshot, DecodeError> {
    #[derive(Deserialize)]
    struct Version1 {
        cache: String,
        checked_at: i64,
        bookmarks: Vec<Pending>,
        entries: Vec<(Bytes, Bytes)>,
    }

    #[derive(Deserialize)]
    struct Pending {
        pending: Vec<u32>,
    }

    let Version1 { cache, checked_at, bookmarks, entries } = rmp_serde::from_slice(body)?;
    let entries = entries.into_iter().filter_map(|(key, packed)| {
        let mut bytes = Vec::new();
        record(&packed)?.write_to(&mut bytes);
        Some((key, bytes.into()))
    });
    Ok(Snapshot {
        cache,
        checked_at,
        bookmarks: Vec::new(),
        unsent: bookmarks.into_iter().flat_map(|bookmark| bookmark.pending).map(change).collect(),
        entries: entries.collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Change, Strength};

    #[test]
    fn what_a_snapshot_had_yet_to_send_is_sent_as_an_invalidation_of_everything() {
        let body = b"\x85\xa5cache\xa4rows\xa5slots\x10\xaachecked_at\x07\xa9bookmarks\x91\
            \x82\xa8position\x82\xa5epoch\x05\xa6cursor\x03\xa7pending\x92\x0c\x0f\xa7entries\x90";
        let unsent = snapshot(body).unwrap().unsent;
        assert_eq!(unsent, [Strength::Invalidate, Strength::Expire].map(Change::of_all));
    }
}
