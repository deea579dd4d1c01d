//! What one line or record of a log turned out to be.

use std::fmt;

use super::Entry;

#[derive(Debug)]
pub(super) struct Reading {
    pub evidence: Evidence,
    pub outcome: Outcome,
}

/// How sure it is that a line stands for one request. Programs log other things that have a path,
/// so only the lines with the strongest evidence in a file count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Evidence {
    /// A path with no method.
    PathOnly,
    /// A program's own event that has a status and is inside a request's span.
    StatusInSpan,
    /// A line of an access log or a list.
    Request,
    /// tower-http's event for the start or the end of a request.
    Traced(Half),
}

/// One of the two lines that tower-http writes for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Half {
    Started,
    Finished,
}

impl Evidence {
    pub fn strength(self) -> u8 {
        match self {
            Self::PathOnly => 0,
            Self::StatusInSpan => 1,
            Self::Request => 2,
            Self::Traced(_) => 3,
        }
    }
}

#[derive(Debug)]
pub(super) enum Outcome {
    Entry(Entry),
    Skip(Skip),
    /// The whole log is refused with this message.
    Ambiguous(String),
}

/// Why a line is not replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Skip {
    Method,
    CutOff,
    TooLong,
    CarriageReturn,
    NoRequest,
    NoMethod,
    OtherEvent,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Method => "neither GET nor HEAD",
            Self::CutOff => "cut off",
            Self::TooLong => "longer than 64 KiB",
            Self::CarriageReturn => "lines that end in CR alone",
            Self::NoRequest => "no request in a known format",
            Self::NoMethod => "a path but no method",
            Self::OtherEvent => "an event other than a request's start or end",
        })
    }
}

impl From<Result<Entry, Skip>> for Reading {
    fn from(result: Result<Entry, Skip>) -> Self {
        Self { evidence: Evidence::Request, outcome: result.map_or_else(Outcome::Skip, Outcome::Entry) }
    }
}

impl From<Skip> for Reading {
    fn from(reason: Skip) -> Self {
        Err(reason).into()
    }
}

impl Reading {
    /// Gives the entry this time if it has none of its own.
    pub fn or_time(mut self, time: impl FnOnce() -> Option<f64>) -> Self {
        if let Outcome::Entry(entry) = &mut self.outcome {
            entry.time = entry.time.or_else(time);
        }
        self
    }
}
