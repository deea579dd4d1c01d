//! A key, taken apart for a person to read.

use super::key::parameters;
use crate::protocol::message::{
    MessageKey, cookies,
    known::{self, Known},
};
use serde::Serialize;

/// One part of a request that is in its key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyPart {
    /// Such as `path`, `query page`, `header accept` or `cookie theme`. An `other` part is that of `key_by`, `user_by`, a
    /// variant or a reqwest middleware.
    pub name: String,
    /// A value that may be a credential is hidden behind a mark such as `#3fa2`, which equal values share in one cache.
    pub value: String,
}

/// Only the path, the host and a few standard headers show their values. `mark` hides any other.
pub fn key_parts(key: &MessageKey, mark: impl Fn(&[u8]) -> String) -> Vec<KeyPart> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let (mut fields, mut parts) = (key.fields(), Vec::new());
    let mut next = || fields.next().unwrap_or_default();
    let mut add = |name: String, value: String| parts.push(KeyPart { name, value });

    for name in ["path", "host", "authority", "scheme", "nested path"] {
        let value = text(next());
        match value.rsplit_once('@').filter(|_| matches!(name, "host" | "authority")) {
            Some((user, host)) => add(name.into(), format!("{}@{host}", mark(user.as_bytes()))),
            None if value.is_empty() => {}
            None => add(name.into(), value),
        }
    }
    let (query, is_rewritten) = (text(next()), !next().is_empty());
    let rewritten = if is_rewritten { text(next()) } else { String::new() };
    for (kind, query) in [("query", query), ("rewritten query", rewritten)] {
        for (name, pair) in parameters(&query) {
            match pair.split_once('=').filter(|(_, value)| !value.trim_matches('=').is_empty()) {
                Some((_, value)) => add(format!("{kind} {name}"), mark(value.as_bytes())),
                // It may be a bare token, with its padding.
                None => add(kind.into(), mark(pair.as_bytes())),
            }
        }
    }
    while let name @ [_, ..] = next() {
        let (name, value) = (text(name), next());
        match known::kind(&name) {
            Some(
                Known::Accept
                | Known::Negotiation
                | Known::ForwardedUrl
                | Known::UserAgent
                | Known::Address(_),
            ) => add(format!("header {name}"), text(value)),
            Some(Known::Cookie) if cookies::has_a_value(value) => {
                add(format!("cookie {}", text(cookies::name(value))), mark(value))
            }
            _ => add(format!("header {name}"), mark(value)),
        }
    }
    if !next().is_empty() {
        add("connect info".into(), "present".into());
    }
    fields.for_each(|field| add("other".into(), mark(field)));
    parts
}
