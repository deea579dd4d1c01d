//! The records of a partition's log in Redis, and those of them that a node has read.

use crate::policy::{Change, Name};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, fmt, str::FromStr};

/// A record's place in the log. After a rollback a number can be used again, but never with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub number: u64,
    /// It is random, and shared by the records that one call has added.
    pub id: u64,
}

/// Its text is the id of the record in Redis's stream.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.number, self.id)
    }
}

impl FromStr for Position {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, id) = text.split_once('-').unwrap_or_default();
        Ok(Self { number: number.parse()?, id: id.parse()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Invalidate(Change),
    /// A node has found that invalidations may be lost, and has disowned every entry in Redis.
    Reset,
    /// It is only there to be a cursor.
    Nothing,
}

impl Event {
    /// A byte for its kind, then its name.
    pub const BYTES: usize = 9;
    const RESET: u8 = 4;

    pub fn bytes_of(change: Change) -> impl Iterator<Item = u8> {
        std::iter::once(change.kind()).chain(change.name.0.to_be_bytes())
    }

    pub fn parse(bytes: &[u8]) -> Self {
        match <[u8; Self::BYTES]>::try_from(bytes) {
            Ok([Self::RESET, ..]) => Self::Reset,
            Ok([kind, name @ ..]) => {
                Change::of_kind(kind, Name(u64::from_be_bytes(name))).map_or(Self::Nothing, Self::Invalidate)
            }
            Err(_) => Self::Nothing,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LogRecord {
    pub position: Position,
    pub event: Event,
    /// When it was added, on Redis's clock.
    pub second: i64,
}

/// The latest records that a node has read, with none missing in between. It can send them again if Redis loses them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReadRecords {
    first_number: u64,
    records: VecDeque<(u64, Event)>,
}

impl ReadRecords {
    /// The last record that has been read.
    pub fn cursor(&self) -> Option<Position> {
        let &(id, _) = self.records.back()?;
        Some(Position { number: self.first_number + self.records.len() as u64 - 1, id })
    }

    pub fn contains(&self, position: Position) -> bool {
        let index = position.number.checked_sub(self.first_number);
        index.and_then(|index| self.records.get(index as usize)).is_some_and(|&(id, _)| id == position.id)
    }

    /// `record` must follow the cursor, if there is one.
    pub fn push(&mut self, record: LogRecord, capacity: usize) {
        if self.records.is_empty() {
            self.first_number = record.position.number;
        }
        self.keep_last(capacity - 1);
        self.records.push_back((record.position.id, record.event));
    }

    pub fn keep_last(&mut self, count: usize) {
        let excess = self.records.len().saturating_sub(count);
        self.records.drain(..excess);
        self.first_number += excess as u64;
    }

    /// Makes `position`, which it must contain, the cursor. Returns what came after it.
    pub fn rewind(&mut self, position: Position) -> Vec<Event> {
        self.records
            .drain((position.number - self.first_number) as usize + 1..)
            .map(|(_, event)| event)
            .collect()
    }
}

/// Where a node stood in a partition's log, for the next process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bookmark {
    pub node: u64,
    pub read: ReadRecords,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_records_are_kept_and_known_by_both_number_and_id() {
        let (mut read, at) = (ReadRecords::default(), |number| Position { number, id: number * 7 });
        for number in 10..20 {
            let event = if number == 19 { Event::Reset } else { Event::Nothing };
            read.push(LogRecord { position: at(number), event, second: 0 }, 4);
        }
        let known = [at(15), at(16), at(20), Position { id: 1, ..at(17) }].map(|at| read.contains(at));
        assert_eq!((known, read.cursor()), ([false, true, false, false], Some(at(19))));
        assert_eq!((read.rewind(at(17)), read.cursor()), (vec![Event::Nothing, Event::Reset], Some(at(17))));
    }
}
