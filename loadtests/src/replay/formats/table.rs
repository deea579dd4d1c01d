//! CSV with a header, which may have a title above it.

use std::io::{BufRead, Read};

use anyhow::{Result, ensure};
use csv::{ByteRecord, ReaderBuilder, Terminator, Trim};

use super::{line, pattern};
use crate::replay::fields::{Fields, Role};
use crate::replay::reading::{Reading, Skip};
use crate::replay::record::Record;
use crate::replay::tally::Tally;
use crate::replay::text::{self, Text, escape_non_utf8};

const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 20;
/// Without a limit, a quote that is never closed would put the rest of the file in memory.
const MAX_ROW: u64 = 1024 * 1024;

pattern! {
    /// A line with a path, a URL or an object is data, so the header cannot be at or below it.
    DATA = r#"(?:^|[\s,;|"=])(?:/(?:[^\s/]|\s*$)|https?://)|\{|^#Fields:"#
}

pub(super) struct Header {
    lines_above: usize,
    delimiter: u8,
    names: Vec<String>,
}

impl Header {
    pub fn find(head: &str, fields: &Fields) -> Option<Self> {
        let lines = head.lines().take(MAX_TITLE_LINES).take_while(|line| !DATA.is_match(line));
        let lines = lines.enumerate().filter(|(_, line)| !line.starts_with("# "));
        let candidates: Vec<_> = lines.filter_map(|(above, line)| Self::parse(above, line)).collect();
        let names_path = |header: &Self| header.names.iter().any(|name| fields.has_role(name, Role::Path));
        // A header with no known name is still one if the next line has a path in as many columns.
        let fits_next_line = |header: &Self| {
            let next = head.lines().nth(header.lines_above + 1).unwrap_or_default();
            let columns = header.names.len();
            columns > 1 && DATA.is_match(next) && split(next, header.delimiter).len() == columns
        };
        let is_plain = |header: &Self| !header.names.iter().any(|name| name.contains(['=', ':']));
        let known = candidates.iter().rposition(names_path);
        let index = known.or_else(|| candidates.iter().rposition(|h| is_plain(h) && fits_next_line(h)))?;
        candidates.into_iter().nth(index)
    }

    fn parse(lines_above: usize, line: &str) -> Option<Self> {
        let splits =
            DELIMITERS.map(|delimiter| Self { lines_above, delimiter, names: split(line, delimiter) });
        // A single column gets the last delimiter, which is the least likely within a path.
        splits.into_iter().max_by_key(|header| header.names.len())
    }
}

fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    let mut builder = ReaderBuilder::new();
    // Ending rows at `\n` keeps the line numbers right; trimming removes the `\r`.
    builder.delimiter(delimiter).terminator(Terminator::Any(b'\n')).trim(Trim::All);
    builder.has_headers(false).flexible(true).from_reader(text)
}

fn split(line: &str, delimiter: u8) -> Vec<String> {
    let row = reader(line.as_bytes(), delimiter).into_byte_records().flatten().next();
    row.iter().flatten().map(escape_non_utf8).collect()
}

pub(super) fn read(mut text: Text, header: &Header, fields: &mut Fields, tally: &mut Tally) -> Result<()> {
    for _ in 0..=header.lines_above {
        text.skip_until(b'\n')?;
    }
    let mut rows = reader(text.take(MAX_ROW), header.delimiter);
    let mut row = ByteRecord::new();
    loop {
        let number = rows.position().line() + header.lines_above as u64 + 1;
        rows.get_mut().set_limit(MAX_ROW);
        match rows.read_byte_record(&mut row) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(error) if matches!(error.kind(), csv::ErrorKind::Io(error) if text::is_cut_off(error)) => {
                return tally.add(number, Skip::CutOff.into());
            }
            Err(error) => return Err(error.into()),
        }
        ensure!(rows.get_ref().limit() > 0, "line {number}: the row is over 1 MiB; is a quote not closed?");
        if row.iter().any(|cell| !cell.is_empty()) {
            tally.add(number, read_row(&header.names, row.iter().map(escape_non_utf8).collect(), fields))?;
        }
    }
}

pub(super) fn read_row(names: &[String], cells: Vec<String>, fields: &mut Fields) -> Reading {
    // With a cell too few or too many, the others may be in the wrong columns.
    if names.iter().skip(cells.len()).any(|name| !name.is_empty()) {
        return Skip::CutOff.into();
    }
    if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
        return Skip::NoRequest.into();
    }
    let mut record = Record::default();
    for (name, cell) in names.iter().zip(cells) {
        record.push(name.clone(), cell, fields);
    }
    line::read_record(&record, fields)
}
