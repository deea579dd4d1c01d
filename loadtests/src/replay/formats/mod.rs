//! Tells a log's format, and reads it.

mod common;
mod document;
mod json;
mod line;
mod list;
mod logfmt;
mod table;
mod w3c;

use std::path::Path;

use anyhow::Result;

use super::fields::Fields;
use super::tally::Tally;
use super::text;

/// Declares a regular expression that is compiled on first use.
macro_rules! pattern {
    ($(#[$doc:meta])* $name:ident = $text:literal) => {
        $(#[$doc])*
        static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($text).expect("a valid pattern"));
    };
}
pub(super) use pattern;

pub(super) fn read(path: &Path, fields: &mut Fields, tally: &mut Tally) -> Result<()> {
    let head = text::head(path)?;
    let text = text::open(path)?;
    if document::starts(&head) {
        document::read(text, fields, tally)
    } else if let Some(header) = table::Header::find(&head, fields) {
        table::read(text, &header, fields, tally)
    } else {
        line::read_all(text, fields, tally)
    }
}
