//! Requests from an access log. The log is read once, into temporary files, so its length costs no
//! memory and the load never waits for parsing or sorting.

mod entry;
mod fields;
mod formats;
mod pairing;
mod reading;
mod record;
mod spool;
mod tally;
mod text;
mod time;
mod timeline;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rand::rngs::SmallRng;

pub(crate) use self::entry::Entry;
pub use self::fields::FieldNames;
use self::fields::Fields;
use self::reading::Skip;
use self::spool::Spool;
use self::tally::{Skips, Tally};
use self::timeline::Timeline;

/// A log, and the pace at which to send it. It starts again when it runs out.
#[derive(Clone, Debug)]
pub struct Replay {
    pub(crate) log: Log,
    pub(crate) speed: Option<f64>,
}

impl Replay {
    /// Follows the log's own times, `speed` times as fast; or, without one, the workload's rate.
    ///
    /// # Errors
    /// There is a speed, but the log has no times.
    pub fn new(log: Log, speed: Option<f64>) -> Result<Self> {
        ensure!(
            speed.is_none() || log.timeline.is_some(),
            "{} has no times to follow; name their field with --time-field, or leave out the speed \
             to send it at the scenario's rate",
            log.path.display()
        );
        Ok(Self { log, speed })
    }

    /// The rate of the busiest second when the log's own times are followed, and otherwise zero.
    pub(crate) fn own_peak_rate(&self) -> f64 {
        let timed = self.log.timeline.as_ref().zip(self.speed);
        timed.map_or(0.0, |(timeline, speed)| timeline.peak_rate(speed))
    }
}

/// An access log with at least one usable request. It displays as what was read and skipped.
#[derive(Clone, Debug)]
pub struct Log {
    path: PathBuf,
    /// In the file's order.
    entries: Spool<Entry>,
    timeline: Option<Timeline>,
    skips: Skips,
}

impl Log {
    /// Reads the whole file. Later changes to it have no effect.
    ///
    /// # Errors
    /// The file cannot be read, is ambiguous, lacks a field that `fields` names, or holds no GET or
    /// HEAD request.
    pub fn open(path: &Path, fields: &FieldNames) -> Result<Self> {
        let mut fields = Fields::new(fields);
        let log = Self::read(path, &mut fields).with_context(|| format!("cannot read {}", path.display()))?;
        if log.entries.len() > 0 {
            return Ok(log);
        }
        match fields.seen() {
            _ if log.skips.has(Skip::Method) => bail!("{log}\nnothing to replay: only GET and HEAD are sent"),
            Some(seen) if log.skips.has(Skip::NoMethod) => bail!(
                "{log}\nnothing to replay: no request has a method. Name its field with --method-field. \
                 The fields are: {seen}"
            ),
            Some(seen) => bail!(
                "{log}\nnothing to replay: no request was found. Name the field that holds a path or \
                 a URL with --path-field. The fields are: {seen}"
            ),
            None => bail!(
                "{log}\nnothing to replay: expected GET or HEAD requests in the common, combined, W3C \
                 or tower-http format, JSON, logfmt, HAR, CSV with a header, or as one path per line"
            ),
        }
    }

    fn read(path: &Path, fields: &mut Fields) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "a log is opened twice, so it must be a regular file");
        let mut tally = Tally::new()?;
        formats::read(path, fields, &mut tally)?;
        fields.check_names()?;
        let (entries, skips) = tally.finish()?;
        let timeline = Timeline::new(&entries).context("cannot sort by time")?;
        Ok(Self { path: path.to_owned(), entries, timeline, skips })
    }

    /// The requests in the file's order, over and over.
    pub(crate) fn looped(&self) -> impl Iterator<Item = Result<Entry>> + Send + use<> {
        let entries = self.entries.clone();
        (0_u64..).flat_map(move |_| entries.iter()).map(|entry| Ok(entry?))
    }

    /// The requests that are due within `length`, in order of time. A log without times has none.
    pub(crate) fn at_own_times(
        &self,
        speed: f64,
        length: Duration,
        rng: SmallRng,
    ) -> impl Iterator<Item = Result<(Duration, Entry)>> + Send + use<> {
        self.timeline.clone().map(|timeline| timeline.play(speed, length, rng)).into_iter().flatten()
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.entries.len();
        write!(f, "{}: {count} request{}", self.path.display(), if count == 1 { "" } else { "s" })?;
        if let Some(timeline) = &self.timeline {
            write!(f, " over {:.0} s", timeline.seconds())?;
        }
        self.skips.fmt(f)
    }
}

#[cfg(test)]
mod tests;
