//! A log's requests in order of time, sorted on disk before the load starts.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use ext_sort::{ExternalSorter, LimitedBufferBuilder};
use rand::RngExt;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};

use super::Entry;
use super::spool::{Spool, SpoolWriter};

/// How many requests are sorted in memory at once. Tests use few, so that they cover the merge.
const SORTED_AT_ONCE: usize = if cfg!(test) { 5_000 } else { 250_000 };

#[derive(Clone, Debug)]
pub(super) struct Timeline {
    entries: Spool<Entry>,
    groups: Spool<Group>,
    /// From the first request to the last, in seconds.
    span: f64,
    peaks: Peaks,
}

/// The requests that have the same time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Group {
    /// Seconds after the first request.
    start: f64,
    /// Requests logged in whole seconds did not all arrive at once: they are spread over this long.
    width: f64,
    count: u64,
}

impl Timeline {
    /// `None` if no entry has a time. An entry without one goes with the entry before it.
    pub fn new(unsorted: &Spool<Entry>) -> Result<Option<Self>> {
        let first_time = unsorted.iter().find_map(|entry| entry.map(|entry| entry.time).transpose());
        let Some(mut time) = first_time.transpose()? else { return Ok(None) };
        let timed = unsorted.iter().map(|entry| {
            let entry = entry?;
            time = entry.time.unwrap_or(time);
            Ok((time, entry))
        });
        let buffer = LimitedBufferBuilder::new(SORTED_AT_ONCE, false);
        let sorter = ExternalSorter::<(f64, Entry), io::Error>::new(Some(1), None, buffer, None)?;
        let mut sorted = sorter.sort_by(timed, |a, b| a.0.total_cmp(&b.0))?.peekable();

        let (mut entries, mut groups) = (SpoolWriter::new()?, SpoolWriter::new()?);
        let mut peaks = Peaks::default();
        let mut first = None;
        let mut start = 0.0;
        let mut count = 0;
        while let Some((time, entry)) = sorted.next().transpose()? {
            entries.push(&entry)?;
            count += 1;
            let gap = if let Some(Ok((next, _))) = sorted.peek() { next - time } else { 1.0 };
            if gap > 0.0 {
                start = time - *first.get_or_insert(time);
                let width = if time.fract() == 0.0 { gap.min(1.0) } else { 0.0 };
                groups.push(&Group { start, width, count })?;
                peaks.add(start, count);
                count = 0;
            }
        }
        Ok(Some(Self { entries: entries.finish()?, groups: groups.finish()?, span: start, peaks }))
    }

    /// How long one pass lasts. The last second counts in full.
    pub fn seconds(&self) -> f64 {
        self.span + 1.0
    }

    pub fn peak_rate(&self, speed: f64) -> f64 {
        // The average is higher when the whole log passes several times in a second.
        let average = self.entries.len() as f64 / self.seconds();
        self.peaks.rate_over(speed).max(average) * speed
    }

    /// The requests that are due within `length`. The log starts again when it runs out.
    pub fn play(
        self,
        speed: f64,
        length: Duration,
        mut rng: SmallRng,
    ) -> impl Iterator<Item = Result<(Duration, Entry)>> + Send + use<> {
        let pass_seconds = self.seconds();
        let Self { entries, groups, .. } = self;
        let mut groups = (0_u64..).flat_map(move |pass| groups.iter().map(move |group| (pass, group)));
        // The part of the current group that is still to come.
        let mut rest = Group::default();
        let mut now = Duration::ZERO;
        let timed = (0_u64..).flat_map(move |_| entries.iter()).map(move |entry| {
            if rest.count == 0 {
                let (pass, group) = groups.next().context("the log is empty")?;
                rest = group?;
                rest.start += pass as f64 * pass_seconds;
            }
            // The earliest of `count` uniform draws. It gives sorted times without holding them all.
            let step = rest.width * (1.0 - rng.random::<f64>().powf(1.0 / rest.count as f64));
            rest = Group { start: rest.start + step, width: rest.width - step, count: rest.count - 1 };
            now = now.max(Duration::try_from_secs_f64(rest.start / speed).unwrap_or(length));
            Ok((now, entry?))
        });
        timed.take_while(move |next| !matches!(next, Ok((due, _)) if *due >= length))
    }
}

/// The most requests in any 1, 2, 4, ... seconds. The speed, which decides how much of the log
/// passes in a second, is not known while the log is read.
#[derive(Clone, Debug, Default)]
struct Peaks([Window; 16]);

#[derive(Clone, Copy, Debug, Default)]
struct Window {
    number: u64,
    count: u64,
    max_count: u64,
}

impl Peaks {
    fn add(&mut self, seconds: f64, count: u64) {
        for (power, window) in self.0.iter_mut().enumerate() {
            let number = seconds as u64 >> power;
            let count = count + if number == window.number { window.count } else { 0 };
            *window = Window { number, count, max_count: window.max_count.max(count) };
        }
    }

    /// The highest rate in a window that is at most `seconds` long, or else one second.
    fn rate_over(&self, seconds: f64) -> f64 {
        let power = (seconds.log2() as usize).min(self.0.len() - 1);
        self.0[power].max_count as f64 / f64::from(1 << power)
    }
}
