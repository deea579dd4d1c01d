//! `key=value` pairs among other text: logfmt, and `tracing`'s text, which also has spans:
//! `TIME LEVEL request{method=GET uri=/a}:inner{id=1}: module: message status=200`.

use super::pattern;
use crate::replay::fields::Fields;
use crate::replay::record::Record;

pattern! {
    /// A quoted string or a word, perhaps after a key, which may follow `grep`'s `file:`.
    TOKEN = r#"(?:[^\s"=?]*=)?"(?:[^"\\]|\\.)*"|\S+"#
}
pattern!(FIRST_SPAN = r"(?:^|[ :])[\w.-]+\{[\w.]+=");
pattern!(BETWEEN_SPANS = r"\}(?::[\w.-]+)+\{");
pattern!(AFTER_SPANS = r"\}(?::[\w.-]+)*: ");

pub(super) fn parse(line: &str, fields: &mut Fields) -> Record {
    let mut record = Record::default();
    if !line.contains('=') {
        return record;
    }
    let mut text = String::new();
    let (before, spans, after) = split_spans(line).unwrap_or((line, "", ""));
    let spans = BETWEEN_SPANS.split(spans).map(|span| ("span.", span));
    for (prefix, part) in [("", before), ("", after)].into_iter().chain(spans) {
        for token in TOKEN.find_iter(part).map(|token| token.as_str()) {
            match split_pair(token) {
                Some((key, value)) => record.push(format!("{prefix}{key}"), unquote(value), fields),
                None => text.extend([token, " "]),
            }
        }
    }
    record.push_text(text);
    record
}

/// The text before the spans' fields, those fields, and the text after them.
fn split_spans(line: &str) -> Option<(&str, &str, &str)> {
    let first = FIRST_SPAN.find(line)?;
    let (_, inside) = line[first.start()..].split_once('{')?;
    let end = AFTER_SPANS.find(inside)?;
    Some((&line[..first.start()], &inside[..end.start()], &inside[end.end()..]))
}

fn split_pair(token: &str) -> Option<(&str, &str)> {
    let (start, value) = token.split_once('=').filter(|(start, _)| !start.contains(['"', '?']))?;
    let key = start.rsplit(':').next()?;
    let is_name = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_.-@".contains(c));
    is_name.then_some((key, value))
}

fn unquote(value: &str) -> String {
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        // Most writers escape as JSON does. nginx writes `\xHH`.
        Some(inside) => serde_json::from_str(value).unwrap_or_else(|_| inside.replace("\\x", "%")),
        None => value.to_owned(),
    }
}
