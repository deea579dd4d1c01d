//! What the history is made of.

use super::bars::Owed;
use crate::{
    faults::Fault,
    source::{Plan, Row},
    terms::{Key, Node, Tag, Time},
};
use tower_stampede::Stats;

#[derive(Debug)]
pub enum Event {
    /// `warm` is from its snapshot.
    Started {
        node: Node,
        warm: bool,
    },
    Stopping {
        node: Node,
        stats: Box<Stats>,
    },
    Pulse {
        node: Node,
    },
    Probed {
        node: Node,
        began: Time,
        answered: bool,
    },
    /// With no node, it is Redis's.
    FaultBegan {
        fault: Fault,
        node: Option<Node>,
    },
    FaultEnded {
        fault: Fault,
        node: Option<Node>,
    },
    #[expect(dead_code, reason = "printed with a breach")]
    Committed {
        key: Key,
        version: u64,
        exists: bool,
    },
    /// An invalidation that was called at `issued` holds on its own node.
    Marked {
        node: Node,
        mark: Mark,
        issued: Time,
    },
    /// The node has been shown the token of that invalidation.
    Observed {
        node: Node,
        mark: Mark,
        issued: Time,
    },
    Floored {
        node: Node,
        key: Key,
        version: u64,
    },
    /// The node has traded invalidations with Redis, in an exchange that began after `since`.
    Synced {
        node: Node,
        since: Time,
    },
    LoadBegan {
        key: Key,
        plan: Plan,
    },
    LoadEnded {
        key: Key,
        plan: Plan,
        is_cancelled: bool,
    },
    Read {
        read: Read,
        answer: Answer,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Key(Key),
    Tag(Tag),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Strength {
    Invalidate,
    Expire,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark {
    pub name: Name,
    pub strength: Strength,
}

impl Mark {
    pub const LABELS: [&str; 6] =
        ["invalidate", "expire", "invalidate_tag", "expire_tag", "invalidate_all", "expire_all"];

    pub fn invalidating(key: Key) -> Self {
        Self { name: Name::Key(key), strength: Strength::Invalidate }
    }

    pub fn label(self) -> &'static str {
        let pair = match self.name {
            Name::Key(_) => 0,
            Name::Tag(_) => 1,
            Name::All => 2,
        };
        Self::LABELS[2 * pair + self.strength as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// The only one with a soft timeout.
    Loader,
    Batch,
    Layers,
    LayersReversed,
    Http,
}

impl Via {
    pub const LABELS: [&str; 5] = ["get_or_load", "get_many_or_load", "layers", "layers in reverse", "HTTP"];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

#[derive(Debug)]
pub struct Read {
    pub node: Node,
    pub key: Key,
    pub via: Via,
    pub started: Time,
    pub(super) owed: Owed,
    pub(super) had_a_value: bool,
}

#[derive(Debug)]
pub enum Answer {
    Row(Row),
    /// Turned away by the filter.
    Screened {
        exists_since: Option<Time>,
    },
    Error,
    Cancelled,
    Unexpected(String),
}
