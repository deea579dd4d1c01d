//! A JSON object as a record. Nested fields get names with dots.

use itertools::Itertools;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};

use crate::replay::fields::{Fields, Role};
use crate::replay::reading::Skip;
use crate::replay::record::Record;

/// Splits off what a container runtime, syslog or `grep` put before the object.
pub(super) fn split_prefix(line: &str) -> Option<(&str, &str)> {
    let (prefix, object) = line.split_at(line.find('{')?);
    // After a quote, `=` or `?`, the object is only a value within another format.
    let is_record = object[1..].trim_start().starts_with('"') && !prefix.contains(['"', '=', '?']);
    (prefix.is_empty() || is_record).then_some((prefix, object))
}

pub(super) fn parse(text: &str, fields: &mut Fields) -> Result<Record, Skip> {
    match serde_json::from_str(text) {
        Ok(value) => Ok(to_record(value, fields)),
        Err(error) if error.is_eof() => Err(Skip::CutOff),
        Err(_) => Err(Skip::NoRequest),
    }
}

pub(super) fn to_record(value: Value, fields: &mut Fields) -> Record {
    let mut record = Record::default();
    flatten(String::new(), value, &mut record, fields);
    record
}

fn flatten(name: String, value: Value, record: &mut Record, fields: &mut Fields) {
    match value {
        Value::Object(object) if fields.has_role(&name, Role::Query) => {
            record.push(name, to_query(&object), fields);
        }
        Value::Object(object) => {
            for (key, value) in object {
                flatten(if name.is_empty() { key } else { format!("{name}.{key}") }, value, record, fields);
            }
        }
        // `tracing` lists the spans around an event. Other lists, such as headers, hold no request.
        Value::Array(spans) if name == "spans" => {
            spans.into_iter().for_each(|span| flatten(name.clone(), span, record, fields));
        }
        Value::Array(_) => {}
        scalar => record.push(name, to_text(scalar), fields),
    }
}

/// Some frameworks log the query parsed, as `{"q": "tea", "tag": ["a", "b"]}`.
fn to_query(object: &Map<String, Value>) -> String {
    let mut pairs = object.iter().flat_map(|(key, value)| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().map(move |value| format!("{}={}", encode(key), encode(&to_text(value.clone()))))
    });
    pairs.join("&")
}

fn encode(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

fn to_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
