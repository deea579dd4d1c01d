//! Logs with one record on each line. Every line may be in another format.

use anyhow::Result;

use super::{common, json, list, logfmt, w3c};
use crate::replay::fields::Fields;
use crate::replay::reading::{Reading, Skip};
use crate::replay::record::Record;
use crate::replay::tally::Tally;
use crate::replay::text::{self, Text};
use crate::replay::time;

pub(super) fn read_all(text: Text, fields: &mut Fields, tally: &mut Tally) -> Result<()> {
    let mut columns = None;
    for (number, line) in (1..).zip(text::lines(text)) {
        let line = match line? {
            Ok(line) => clean(&line),
            Err(reason) => {
                tally.add(number, reason.into())?;
                continue;
            }
        };
        // Several records in one line must not pass for the first of them.
        if line.contains('\r') {
            tally.add(number, Skip::CarriageReturn.into())?;
        } else if let Some(new) = w3c::Columns::declared_by(&line) {
            columns = Some(new);
        } else if !(line.is_empty() || line.starts_with('#') || line.starts_with("// ")) {
            let reading = match &columns {
                Some(columns) => columns.read(&line, fields),
                None => read(&line, fields),
            };
            tally.add(number, reading)?;
        }
    }
    Ok(())
}

fn clean(line: &str) -> String {
    // Joining files leaves byte-order marks in the middle.
    console::strip_ansi_codes(line).trim_start_matches('\u{feff}').trim().to_owned()
}

fn read(line: &str, fields: &mut Fields) -> Reading {
    if let Some(reading) = list::read_with_method(line) {
        return reading;
    }
    if let Some((prefix, object)) = json::split_prefix(line) {
        return match json::parse(object, fields) {
            Ok(mut record) => {
                record.push_text(prefix.to_owned());
                read_record(&record, fields).or_time(|| time::find(prefix))
            }
            Err(reason) => reason.into(),
        };
    }
    let pairs = logfmt::parse(line, fields);
    let read_pairs = |fields| pairs.read(fields).or_time(|| pairs.messages().find_map(time::find));
    if pairs.has_path() && pairs.has_method() {
        return read_pairs(fields);
    }
    // `grep` puts a file's path before each line, so a leading `/` does not prove a list.
    let is_list = !line.contains(" \"") && !pairs.has_path();
    if is_list && let Some(reading) = list::read_bare(line) {
        return reading;
    }
    match common::read(line) {
        Err(Skip::NoRequest) => read_pairs(fields),
        result => result.into(),
    }
}

/// Reads a record, or else the line of another log that it wraps, as Docker's records do.
pub(super) fn read_record(record: &Record, fields: &mut Fields) -> Reading {
    let wrapped = record.messages().next().filter(|_| !record.has_path()).map(clean);
    // A message that starts with a path is more likely about a file than a request.
    match wrapped.filter(|line| list::read_bare(line).is_none()) {
        Some(line) => read(&line, fields).or_time(|| record.time()),
        None => record.read(fields),
    }
}
