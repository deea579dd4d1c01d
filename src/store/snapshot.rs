//! What carries memory across a restart.

use super::log::Bookmark;
use crate::{
    clock::Moment,
    policy::{Anchor, Change},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub cache: String,
    /// The wall time at which every entry was last known to be current.
    pub checked_at: i64,
    /// One for each partition; none without Redis.
    pub bookmarks: Vec<Bookmark>,
    /// The invalidations that Redis did not have yet.
    pub unsent: Vec<Change>,
    /// Packed keys and their records.
    pub entries: Vec<(Bytes, Bytes)>,
}

pub fn wall_clock() -> Anchor {
    let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
    Anchor { moment: Moment::now(), micros }
}
