//! A request to replay, and its parts as logs write them.

use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};

use super::reading::Skip;

const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];

/// A request that may be replayed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(crate) struct Entry {
    pub method: Method,
    /// The path and query. Always starts with `/`.
    pub path: String,
    /// Seconds since 1970.
    pub time: Option<f64>,
    /// The status that the log recorded.
    pub status: Option<StatusCode>,
}

impl Entry {
    /// A GET or HEAD request, with no time or status yet.
    pub(super) fn new(method: &str, target: &str) -> Result<Self, Skip> {
        let path = path_of(target).ok_or(Skip::NoRequest)?;
        Ok(Self { method: safe_method(method).ok_or(Skip::Method)?, path, time: None, status: None })
    }
}

/// An entry in types that serde knows.
#[derive(Serialize, Deserialize)]
struct Stored {
    is_head: bool,
    path: String,
    time: Option<f64>,
    status: Option<u16>,
}

impl From<Entry> for Stored {
    fn from(Entry { method, path, time, status }: Entry) -> Self {
        Self { is_head: method == Method::HEAD, path, time, status: status.map(u16::from) }
    }
}

impl From<Stored> for Entry {
    fn from(Stored { is_head, path, time, status }: Stored) -> Self {
        let method = if is_head { Method::HEAD } else { Method::GET };
        Self { method, path, time, status: status.and_then(|code| code.try_into().ok()) }
    }
}

pub(super) fn safe_method(word: &str) -> Option<Method> {
    [Method::GET, Method::HEAD].into_iter().find(|safe| safe.as_str().eq_ignore_ascii_case(word))
}

pub(super) fn is_method(word: &str) -> bool {
    METHODS.iter().any(|method| method.eq_ignore_ascii_case(word))
}

/// Splits `GET /path HTTP/1.1`, `GET /path` or `/path` into the method and the target.
pub(super) fn split_request_line(line: &str) -> (Option<&str>, &str) {
    let line = line.rsplit_once(" HTTP/").map_or(line, |(start, _)| start);
    match line.split_once([' ', '\t']) {
        Some((method, target)) if is_method(method) || method.bytes().all(|b| b.is_ascii_uppercase()) => {
            (Some(method), target.trim())
        }
        _ => (None, line),
    }
}

/// Drops the host of a whole URL, so that a log cannot say where load goes.
pub(super) fn path_of(target: &str) -> Option<String> {
    if target.contains(char::is_control) {
        return None;
    }
    if target.starts_with('/') {
        return Some(target.to_owned());
    }
    let rest = (target.strip_prefix("http://")).or_else(|| target.strip_prefix("https://"))?;
    let path = rest.find(['/', '?']).map_or("", |start| &rest[start..]);
    Some(format!("/{}", path.strip_prefix('/').unwrap_or(path)))
}

/// The status at the start of `200` or `200 OK`. Logs write `0`, `000` or `-` when there was none.
pub(super) fn parse_status(text: &str) -> Option<StatusCode> {
    // A table that went through a data frame has `200.0`.
    let status: StatusCode = text.split_whitespace().next()?.trim_end_matches(".0").parse().ok()?;
    (status.as_u16() < 600).then_some(status)
}
