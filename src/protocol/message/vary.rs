//! `Vary`. The first variant of a URL is stored under the URL's key, and tells other requests how to extend theirs.
//!
//! Variants are ordinary entries, so only the cache's capacity bounds them, and eviction keeps the popular ones.

use super::{MessageKey, MessageSettings, cookies, fields, rules::Dialect, scan::Treatment};
use crate::policy::Digest;
use http::{HeaderMap, HeaderName, header};
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;

#[derive(Serialize, Deserialize)]
pub struct Vary {
    names: Vec<String>,
    /// Of the request's values for those headers, which never leave the process.
    digest: u128,
    /// The values themselves, once a request has shown them, to spare hits the hashing.
    #[serde(skip)]
    values: OnceLock<MessageKey>,
}

/// `Vary: *`, or a name that is not one: no other request is known to match.
pub struct Unmatchable;

impl Vary {
    /// Without `trust_vary`, an encoded response varies on `Accept-Encoding` even if it forgot to say so.
    pub fn of(
        settings: &MessageSettings,
        dialect: Dialect,
        response: &HeaderMap,
        request: &HeaderMap,
    ) -> Result<Option<Box<Self>>, Unmatchable> {
        let mut names = Vec::new();
        for name in fields::list(response, header::VARY) {
            let name = HeaderName::from_bytes(name).ok().filter(|name| name != "*").ok_or(Unmatchable)?;
            names.push(name.as_str().to_owned());
        }
        if !settings.trust_vary && response.contains_key(header::CONTENT_ENCODING) {
            names.push(header::ACCEPT_ENCODING.to_string());
        }
        if names.is_empty() {
            return Ok(None);
        }
        names.sort();
        names.dedup();
        let values = select(settings, dialect, &names, request);
        let digest = Digest::of(values.bytes()).0;
        Ok(Some(Box::new(Self { names, digest, values: values.clone().into() })))
    }

    /// The key of `request`'s variant, if that is not this one.
    pub fn other_key(
        &self,
        settings: &MessageSettings,
        dialect: Dialect,
        key: &MessageKey,
        request: &HeaderMap,
    ) -> Option<MessageKey> {
        let values = select(settings, dialect, &self.names, request);
        match self.values.get() {
            Some(own) if *own == values => return None,
            None if Digest::of(values.bytes()).0 == self.digest => {
                let _ = self.values.set(values.clone());
                return None;
            }
            _ => {}
        }
        let mut key = key.clone();
        key.push(values.bytes());
        Some(key)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn digest(&self) -> u128 {
        self.digest
    }

    pub fn size(&self) -> usize {
        size_of::<Self>() + self.values.get().map_or(0, |values| values.bytes().len())
    }
}

/// The request's values for `names`. Lines are joined, and only where spacing and case are known not to matter
/// are they evened out.
fn select(settings: &MessageSettings, dialect: Dialect, names: &[String], request: &HeaderMap) -> MessageKey {
    let mut values = MessageKey::named(b"");
    let mut joined = smallvec::SmallVec::<u8, 128>::new();
    for name in names {
        joined.clear();
        let is_token_list = matches!(name.as_str(), "accept-encoding" | "accept-language" | "accept-charset");
        for line in request.get_all(name) {
            if is_token_list {
                joined.push(b',');
                joined.extend(
                    line.as_bytes()
                        .iter()
                        .filter(|byte| !byte.is_ascii_whitespace())
                        .map(u8::to_ascii_lowercase),
                );
            } else if name == "cookie"
                && settings.treatment(dialect, &header::COOKIE, line) == Treatment::Cookies
            {
                for pair in
                    cookies::pairs(line).filter(|pair| settings.cookie_treatment(dialect, pair).may_matter())
                {
                    joined.push(b';');
                    joined.extend_from_slice_copy(pair);
                }
            } else {
                joined.extend_from_slice_copy(b", ");
                joined.extend_from_slice_copy(line.as_bytes());
            }
        }
        values.push(name.as_bytes());
        values.push(&joined);
    }
    values
}
