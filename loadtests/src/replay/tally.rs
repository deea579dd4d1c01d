//! Collects a log's requests, and counts the lines that are skipped.

use std::collections::BTreeMap;
use std::{fmt, mem};

use anyhow::{Result, bail};

use super::Entry;
use super::pairing::Pairing;
use super::reading::{Evidence, Outcome, Reading, Skip};
use super::spool::{Spool, SpoolWriter};

pub(super) struct Tally {
    best: Candidates,
    skips: Skips,
}

/// The lines with the strongest evidence so far. A stronger line replaces them all.
struct Candidates {
    evidence: Evidence,
    lines: Option<Lines>,
    pairing: Pairing,
    entries: SpoolWriter<Entry>,
    first_ambiguity: Option<String>,
}

impl Candidates {
    fn new(evidence: Evidence) -> Result<Self> {
        let entries = SpoolWriter::new()?;
        Ok(Self { evidence, lines: None, pairing: Pairing::default(), entries, first_ambiguity: None })
    }
}

impl Tally {
    pub fn new() -> Result<Self> {
        Ok(Self { best: Candidates::new(Evidence::PathOnly)?, skips: Skips::default() })
    }

    /// Says that the log is one JSON document, where positions count records and not lines.
    pub fn count_records(&mut self) {
        self.skips.in_records = true;
    }

    pub fn add(&mut self, position: u64, Reading { evidence, outcome }: Reading) -> Result<()> {
        let line = Lines { count: 1, first: position };
        // A write shows what kind of log this is as well as a read does.
        let is_request = !matches!(outcome, Outcome::Skip(reason) if reason != Skip::Method);
        if is_request && evidence.strength() > self.best.evidence.strength() {
            let weaker = mem::replace(&mut self.best, Candidates::new(evidence)?);
            if let Some(lines) = weaker.lines {
                self.skips.add(too_weak(weaker.evidence), lines);
            }
        }
        let best = &mut self.best;
        match outcome {
            Outcome::Skip(reason) => self.skips.add(reason, line),
            _ if evidence.strength() < best.evidence.strength() => self.skips.add(too_weak(evidence), line),
            Outcome::Ambiguous(cause) => {
                best.lines = Some(line.plus(best.lines));
                best.first_ambiguity.get_or_insert(format!("{} {position}: {cause}", self.skips.unit()));
            }
            Outcome::Entry(entry) => {
                best.lines = Some(line.plus(best.lines));
                let complete = match evidence {
                    Evidence::Traced(half) => best.pairing.add(half, entry),
                    _ => Some(entry),
                };
                complete.map_or(Ok(()), |entry| best.entries.push(&entry))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Spool<Entry>, Skips)> {
        self.skips.assumes_get = self.best.evidence == Evidence::PathOnly && self.best.lines.is_some();
        let Candidates { pairing, mut entries, first_ambiguity, .. } = self.best;
        if let Some(cause) = first_ambiguity {
            bail!(cause);
        }
        pairing.finish().try_for_each(|entry| entries.push(&entry))?;
        Ok((entries.finish()?, self.skips))
    }
}

fn too_weak(evidence: Evidence) -> Skip {
    if evidence == Evidence::PathOnly { Skip::NoMethod } else { Skip::OtherEvent }
}

#[derive(Clone, Copy, Debug)]
struct Lines {
    count: u64,
    first: u64,
}

impl Lines {
    fn plus(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            count: self.count + other.count,
            first: self.first.min(other.first),
        })
    }
}

/// What was skipped or assumed. Each remark displays on a new line.
#[derive(Clone, Debug, Default)]
pub(super) struct Skips {
    by_reason: BTreeMap<Skip, Lines>,
    in_records: bool,
    /// The log has no methods, so a write in it cannot be told from a read.
    assumes_get: bool,
}

impl Skips {
    pub fn has(&self, reason: Skip) -> bool {
        self.by_reason.contains_key(&reason)
    }

    fn add(&mut self, reason: Skip, lines: Lines) {
        self.by_reason.insert(reason, lines.plus(self.by_reason.get(&reason).copied()));
    }

    fn unit(&self) -> &'static str {
        if self.in_records { "record" } else { "line" }
    }
}

impl fmt::Display for Skips {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.assumes_get {
            f.write_str("\n  no field holds a method, so every request is sent as GET")?;
        }
        let unit = self.unit();
        for (reason, &Lines { count, first }) in &self.by_reason {
            let plural = if count == 1 { "" } else { "s" };
            write!(f, "\n  skipped {count} {unit}{plural}: {reason} (first at {unit} {first})")?;
        }
        Ok(())
    }
}
