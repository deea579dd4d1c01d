//! Times as logs write them, in seconds since 1970. A time without a zone is taken as UTC.

use chrono::{DateTime, NaiveDateTime};

use super::formats::pattern;

pattern!(ISO_8601 = r"(?-u)\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?");

/// The first ISO 8601 time within `text`.
pub(super) fn find(text: &str) -> Option<f64> {
    parse(ISO_8601.find(text)?.as_str())
}

pub(super) fn parse(text: &str) -> Option<f64> {
    let zoned = DateTime::parse_from_str(text, "%d/%b/%Y:%H:%M:%S%.f %z")
        .or_else(|_| text.parse())
        .or_else(|_| DateTime::parse_from_rfc2822(text));
    let time = zoned.map(|time| time.to_utc()).or_else(|_| {
        let zoneless = NaiveDateTime::parse_from_str(text, "%d/%b/%Y:%H:%M:%S%.f");
        zoneless.or_else(|_| text.replacen(' ', "T", 1).parse()).map(|time| time.and_utc())
    });
    match time {
        Ok(time) => Some(time.timestamp_micros() as f64 / 1e6),
        Err(_) => text.parse().ok().and_then(epoch_seconds),
    }
}

/// Takes a count of seconds, or of their thousandths, millionths or billionths. Only one of those
/// readings can fall between the years 2001 and 2286; a number with none, such as a request's
/// duration, is not a time.
fn epoch_seconds(number: f64) -> Option<f64> {
    let readings = [1.0, 1e3, 1e6, 1e9].map(|per_second| number / per_second);
    readings.into_iter().find(|time| (1e9..1e10).contains(time))
}
