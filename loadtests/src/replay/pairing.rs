//! Joins tower-http's two lines for a request. They share no id, so the method and path match them.
//! Either may be missing (a level filter, a cancelled request), and either may come first.

use std::collections::{HashMap, VecDeque};

use http::Method;

use super::Entry;
use super::reading::Half;

/// How many later requests a line waits through for its other half.
const MAX_HELD: usize = 100_000;

#[derive(Default)]
pub(super) struct Pairing {
    /// In the order of their first lines.
    held: VecDeque<(Half, Entry)>,
    /// How many requests have left `held`. A request's number is this plus its index there.
    released: usize,
    /// The numbers of the requests that have only this half, oldest first.
    unpaired: HashMap<Key, VecDeque<usize>>,
}

type Key = (Half, Method, String);

fn key(half: Half, entry: &Entry) -> Key {
    (half, entry.method.clone(), entry.path.clone())
}

impl Pairing {
    /// Returns the oldest request when too many are held.
    pub fn add(&mut self, half: Half, entry: Entry) -> Option<Entry> {
        let other = if half == Half::Started { Half::Finished } else { Half::Started };
        if let Some(number) = self.take_unpaired(&key(other, &entry), usize::MAX) {
            let (_, request) = &mut self.held[number - self.released];
            match half {
                Half::Started => request.time = entry.time.or(request.time),
                Half::Finished => request.status = entry.status,
            }
            return None;
        }
        self.unpaired.entry(key(half, &entry)).or_default().push_back(self.released + self.held.len());
        self.held.push_back((half, entry));
        if self.held.len() <= MAX_HELD {
            return None;
        }
        let (half, oldest) = self.held.pop_front()?;
        self.take_unpaired(&key(half, &oldest), self.released);
        self.released += 1;
        Some(oldest)
    }

    pub fn finish(self) -> impl Iterator<Item = Entry> {
        self.held.into_iter().map(|(_, entry)| entry)
    }

    fn take_unpaired(&mut self, key: &Key, max_number: usize) -> Option<usize> {
        let numbers = self.unpaired.get_mut(key)?;
        let oldest = numbers.pop_front_if(|number| *number <= max_number);
        if numbers.is_empty() {
            self.unpaired.remove(key);
        }
        oldest
    }
}
