//! A list: `/path`, `HEAD /path` or a URL on each line, perhaps with a status and more after it.

use super::pattern;
use crate::replay::entry::{Entry, is_method, parse_status, path_of, split_request_line};
use crate::replay::reading::{Evidence, Outcome, Reading, Skip};

pattern! {
    /// Where a target ends. A space before a plain word is part of it, as in `/search?q=green tea`.
    END_OF_TARGET = r#" *\t| +(?:HTTP/\S*|[-\d"(\[{|]|[\w.]+=)"#
}
pattern! {
    /// A method or a time after the path shows a table whose columns are not known.
    COLUMN = r#"(?x) [\s,;|] "? (?: (?i:POST|PUT|PATCH|DELETE) "? \s*[,;|\t]
        | (?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) \b ) | [,;|\t] (?i:post|put|patch|delete) $
        | [,;|] "? \d{4}-\d\d-\d\d[T\ ]\d\d: "#
}
pattern!(FILE_NAME = r"^/[^\s?]*:\S*\s");

/// `None` unless the line starts with a method and a target.
pub(super) fn read_with_method(line: &str) -> Option<Reading> {
    let method = split_request_line(line).0?;
    // A level such as `INFO` stands where a method does, and the path after it may be a source file.
    match entry(method, line[method.len()..].trim_start()) {
        Err(Skip::NoRequest) => None,
        Err(Skip::Method) if !is_method(method) => None,
        result => Some(result.into()),
    }
}

/// `None` unless the line starts with a target.
pub(super) fn read_bare(line: &str) -> Option<Reading> {
    path_of(line.split_whitespace().next()?)?;
    if let Some(column) = COLUMN.find(line) {
        let cause = format!(
            "{:?} follows the path, as in a table with no header. Add a first line that names the columns \
             (--path-field and --method-field choose among them), or start each line with its method",
            column.as_str()
        );
        return Some(Reading { evidence: evidence(line), outcome: Outcome::Ambiguous(cause) });
    }
    Some(Reading { evidence: evidence(line), ..entry("GET", line).into() })
}

/// `/var/log/app.log:some text` is more likely from `grep` than from a list.
fn evidence(line: &str) -> Evidence {
    if FILE_NAME.is_match(line) { Evidence::PathOnly } else { Evidence::Request }
}

fn entry(method: &str, text: &str) -> Result<Entry, Skip> {
    let (target, rest) = text.split_at(END_OF_TARGET.find(text).map_or(text.len(), |end| end.start()));
    let status = rest.split_whitespace().find(|word| !word.starts_with("HTTP/")).and_then(parse_status);
    // In `GET /path 250 ms` the number is not a status.
    let has_unit = matches!(rest.split_whitespace().nth(1), Some("ms" | "B" | "bytes"));
    Ok(Entry { status: status.filter(|_| !has_unit), ..Entry::new(method, target)? })
}
