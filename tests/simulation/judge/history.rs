//! The latest events of each key, and of the fleet, to print with a breach.

use super::{Event, Name};
use crate::terms::{Key, Time};
use std::collections::VecDeque;

/// Reads are kept apart, or a busy key's would crowd out its loads and invalidations.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Thread {
    Fleet,
    Wide,
    Changes(Key),
    Reads(Key),
}

const KEPT: usize = 24;

#[derive(Default)]
pub struct History(foldhash::HashMap<Thread, VecDeque<(Time, Event)>>);

impl History {
    pub fn push(&mut self, now: Time, event: Event) {
        let thread = match &event {
            Event::Pulse { .. } | Event::Probed { .. } | Event::Synced { .. } | Event::Stopping { .. } => {
                return;
            }
            Event::Started { .. } | Event::FaultBegan { .. } | Event::FaultEnded { .. } => Thread::Fleet,
            Event::Marked { mark, .. } | Event::Observed { mark, .. } => match mark.name {
                Name::Key(key) => Thread::Changes(key),
                Name::Tag(_) | Name::All => Thread::Wide,
            },
            Event::Committed { key, .. }
            | Event::Floored { key, .. }
            | Event::LoadBegan { key, .. }
            | Event::LoadEnded { key, .. } => Thread::Changes(*key),
            Event::Read { read, .. } => Thread::Reads(read.key),
        };
        let events = self.0.entry(thread).or_default();
        events.push_front((now, event));
        events.truncate(KEPT);
    }

    pub fn about(&self, key: Key) -> String {
        let threads = [Thread::Fleet, Thread::Wide, Thread::Changes(key), Thread::Reads(key)];
        let mut events: Vec<_> = threads.iter().filter_map(|thread| self.0.get(thread)).flatten().collect();
        events.sort_by_key(|(time, _)| *time);
        let lines: Vec<_> = events.iter().map(|(time, event)| format!("{time:?} {event:?}")).collect();
        format!(
            "The last {KEPT} each of faults, wide invalidations, its changes and its reads:\n{}",
            lines.join("\n")
        )
    }
}
