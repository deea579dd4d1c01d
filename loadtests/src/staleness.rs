//! Compares the version that a read returned with the writes acknowledged before it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use tokio::time::Instant;

use crate::Staleness;

/// Beyond this many writes to a path through one node, the older half is kept in less detail.
const MAX_WRITES: usize = 1024;

/// A version of one path.
#[derive(Clone, Copy)]
pub(crate) struct Seen {
    pub version: u64,
    /// When a write was acknowledged, or when a read was sent.
    pub at: Instant,
}

/// The acknowledged writes to each path, by node and in order of version.
#[derive(Default)]
pub(crate) struct Writes(Mutex<HashMap<String, BTreeMap<usize, Vec<Seen>>>>);

impl Writes {
    pub fn record(&self, path: &str, node: usize, write: Seen) {
        let mut paths = self.0.lock().expect("no holder panics");
        let writes = paths.entry(path.to_owned()).or_default().entry(node).or_default();
        let place = writes.partition_point(|other| other.version <= write.version);
        writes.insert(place, write);
        if writes.len() == MAX_WRITES {
            // The newer version with the earlier time can overstate staleness, but never hide it.
            let merge = |pair: &[Seen; 2]| Seen { version: pair[1].version, at: pair[0].at.min(pair[1].at) };
            let merged: Vec<_> = writes[..MAX_WRITES / 2].as_chunks().0.iter().map(merge).collect();
            writes.splice(..MAX_WRITES / 2, merged);
        }
    }

    /// `None` for a path that was never written, as such a read shows nothing about invalidation.
    pub fn staleness(&self, path: &str, node: usize, read: Seen) -> Option<Staleness> {
        let paths = self.0.lock().expect("no holder panics");
        let by_node = paths.get(path)?;
        let behind = |writes: &Vec<Seen>| {
            let missed = &writes[writes.partition_point(|write| write.version <= read.version)..];
            missed.iter().map(|write| read.at - write.at).max().unwrap_or_default()
        };
        Some(Staleness {
            fleet: by_node.values().map(behind).max()?,
            node: by_node.get(&node).map(behind).unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn staleness_runs_from_the_first_missed_write_to_the_read() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let seen = |version, node, second| (node, Seen { version, at: at(second) });
        let writes = Writes::default();
        writes.record("/a", 1, Seen { version: 3, at: at(4) });
        writes.record("/a", 0, Seen { version: 2, at: at(1) });
        let seconds = |path, (node, read)| {
            let staleness = writes.staleness(path, node, read)?;
            Some((staleness.fleet.as_secs(), staleness.node.as_secs()))
        };

        assert_eq!(seconds("/a", seen(1, 1, 6)), Some((5, 2)));
        assert_eq!(seconds("/a", seen(2, 0, 6)), Some((2, 0)));
        assert_eq!(seconds("/a", seen(3, 0, 6)), Some((0, 0)));
        // Sent before version 3 was acknowledged.
        assert_eq!(seconds("/a", seen(2, 1, 3)), Some((0, 0)));
        assert_eq!(seconds("/b", seen(1, 0, 6)), None);
    }

    #[test]
    fn a_long_history_is_bounded_and_hides_no_staleness() {
        let start = Instant::now();
        let seen = |version, second| Seen { version, at: start + Duration::from_secs(second) };
        let writes = Writes::default();
        (1..=10_000).for_each(|version| writes.record("/a", 0, seen(version, version)));
        let seconds = |version| writes.staleness("/a", 0, seen(version, 10_000)).unwrap().fleet.as_secs();

        assert!(writes.0.lock().unwrap()["/a"][&0].len() < MAX_WRITES);
        assert_eq!(seconds(9_500), 499);
        assert!((1..10_000).all(|version| seconds(version) >= 9_999 - version));
    }
}
