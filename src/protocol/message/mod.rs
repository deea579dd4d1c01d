//! What HTTP and gRPC have in common. One rule holds here: **what fills the cache depends only on its key.**
//!
//! [`scan`] gives every part of a request one treatment, [`exchange`] takes the personal parts out of a shared load,
//! and [`privacy`] says what of the response may be shared.

pub mod body;
mod budget;
pub mod cache_control;
pub mod cookies;
pub mod exchange;
pub mod extensions;
pub mod fields;
pub mod handler;
mod key;
pub mod known;
mod neutral;
mod packed;
mod pattern;
mod privacy;
pub mod request_body;
pub mod rules;
pub mod scan;
pub mod status;
pub mod stored;
pub mod suspects;
pub mod tee;
pub mod upload;
pub mod user_agent;
pub mod vary;
mod words;

pub use key::MessageKey;
pub use pattern::Pattern;

use super::caching::Annotation;
use crate::policy::{CacheDirectives, MissReason, Outcome, split_tags};
use body::{Body, Buffered};
use budget::BufferBudget;
use bytes::Bytes;
use handler::HandlerDirectives;
use http::{
    Extensions, HeaderMap, HeaderName, Method, Request, Response, StatusCode, Uri, header, request::Parts,
};
use rules::{ExtensionType, HeaderRule};
use status::CacheStatus;
use std::{fmt, ops::Deref, sync::Arc, time::Duration};
use stored::Stored;

static TAG_LISTS: [HeaderName; 2] =
    [HeaderName::from_static("cache-tag"), HeaderName::from_static("surrogate-key")];

/// A request without its body, as `key_by`, `user_by`, `bypass_if` and `Admin::with_check` see it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Head<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub extensions: &'a Extensions,
}

impl<'a> Head<'a> {
    #[inline]
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }

    pub(crate) fn of_parts(parts: &'a Parts) -> Self {
        Self {
            method: &parts.method,
            uri: &parts.uri,
            headers: &parts.headers,
            extensions: &parts.extensions,
        }
    }

    pub(crate) fn to_parts(self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        parts.method = self.method.clone();
        parts.uri = self.uri.clone();
        parts.headers = self.headers.clone();
        parts.extensions = self.extensions.clone();
        parts
    }
}

/// A protocol made of `http` requests and responses.
pub trait Message {
    fn settings(&mut self) -> &mut MessageSettings;
}

/// A cache's rules. A breaker or limit on its own has none, and so clones its protocol for nothing.
#[derive(Clone, Debug, Default)]
pub struct Configured<T>(Option<Arc<T>>);

impl<T: Clone + Default> Configured<T> {
    pub fn new(rules: T) -> Self {
        Self(Some(Arc::new(rules)))
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    pub fn make_mut(&mut self) -> &mut T {
        Arc::make_mut(self.0.get_or_insert_default())
    }
}

impl<T> Deref for Configured<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a cache reads rules, and a cache has them")
    }
}

/// Adds to a key, or says that the request has none.
pub type KeyRule = Arc<dyn Fn(Head<'_>, &mut MessageKey) -> bool + Send + Sync>;

pub type UserRule = Arc<dyn Fn(Head<'_>) -> Option<String> + Send + Sync>;

#[derive(Clone)]
pub struct MessageSettings {
    pub status: CacheStatus,
    pub max_body: usize,
    pub stream_after: Duration,
    pub budget: BufferBudget,
    pub version_header: Option<HeaderName>,
    pub key_rules: Vec<KeyRule>,
    pub header_rules: Vec<(Pattern, HeaderRule)>,
    pub key_cookies: Vec<Pattern>,
    pub ignored_cookies: Vec<Pattern>,
    pub ignored_extensions: Vec<ExtensionType>,
    /// Response headers that are no secret, whatever their names suggest.
    pub shared_headers: Vec<Pattern>,
    /// The user has said, with `public` or `key_by`, that the key covers the caller's identity.
    pub covers_identity: bool,
    pub public: bool,
    pub trust_vary: bool,
    /// Finds the user who makes a request. Its result is in the key.
    pub user_rule: Option<UserRule>,
    /// A `private` answer may be stored under a key that has a user.
    pub stores_private: bool,
}

impl MessageSettings {
    pub fn new(cache: &str) -> Self {
        Self {
            status: CacheStatus::new(cache),
            max_body: 1 << 20,
            stream_after: Duration::from_millis(250),
            budget: BufferBudget::default(),
            version_header: None,
            key_rules: Vec::new(),
            header_rules: Vec::new(),
            key_cookies: Vec::new(),
            ignored_cookies: Vec::new(),
            ignored_extensions: Vec::new(),
            shared_headers: Vec::new(),
            covers_identity: false,
            public: false,
            trust_vary: false,
            user_rule: None,
            stores_private: false,
        }
    }

    /// False if a rule says to bypass.
    #[inline(always)]
    pub fn apply_rules(&self, head: Head<'_>, key: &mut MessageKey) -> bool {
        self.key_rules.iter().all(|rule| rule(head, key))
    }

    /// What the rules add to this request's key. `None` if one says to bypass.
    fn rules_key(&self, head: Head<'_>) -> Option<MessageKey> {
        let mut key = MessageKey::named(b"");
        self.apply_rules(head, &mut key).then_some(key)
    }

    /// `None` for an anonymous request.
    pub fn user(&self, head: Head<'_>) -> Option<String> {
        self.user_rule.as_ref()?(head)
    }

    pub fn annotate<B, E>(&self, reply: &mut Result<Response<B>, E>, note: Annotation) {
        let Ok(response) = reply else { return };
        match note {
            Annotation::Served(served) => self.status.append_to(response, served),
            Annotation::Missed { reason, had_stale_copy } => {
                // It would tell a client what other users have asked for.
                let is_hidden = reason == MissReason::KeyedApart && self.may_key_on_users();
                let reason = if is_hidden { MissReason::Cold } else { reason };
                self.status.add_reason(response.headers_mut(), reason, had_stale_copy);
            }
            Annotation::LeavesTheCache => HandlerDirectives::remove_from(response.extensions_mut()),
        }
    }

    fn may_key_on_users(&self) -> bool {
        (self.covers_identity && !self.public)
            || self.user_rule.is_some()
            || !self.key_cookies.is_empty()
            || self.header_rules.iter().any(|(_, rule)| *rule == HeaderRule::Key)
    }

    pub async fn buffer(&self, headers: &HeaderMap, body: Body) -> Buffered {
        let declared = fields::single(headers, header::CONTENT_LENGTH).and_then(fields::number);
        let mut reservation = self.budget.reservation();
        body.buffer(declared, self.max_body, self.stream_after, |bytes| reservation.grow_to(bytes)).await
    }

    /// The outcome of a 429 that says when to come back. `copy` is the answer, if that can be shared.
    pub fn throttled(&self, headers: &HeaderMap, copy: Option<Stored>) -> Option<Outcome<Stored>> {
        let retry_after = fields::retry_after(headers)?;
        let bare = || {
            let seconds = HeaderMap::from_iter([(header::RETRY_AFTER, retry_after.as_secs().into())]);
            Stored::new((StatusCode::TOO_MANY_REQUESTS, &seconds), (&Bytes::new(), None), &self.status)
        };
        Some(Outcome::Throttled { retry_after, answer: copy.unwrap_or_else(bare) })
    }

    /// The tags and the version that a response's headers give it.
    pub fn directives(&self, headers: &HeaderMap) -> CacheDirectives {
        let lists = TAG_LISTS.iter().flat_map(|name| headers.get_all(name));
        let version = self.version_header.as_ref().and_then(|name| fields::single(headers, name));
        CacheDirectives {
            tags: lists.flat_map(|list| split_tags(list.as_bytes())).collect(),
            version: version.map(fields::unquote).and_then(fields::number),
            ..CacheDirectives::default()
        }
    }
}

impl Default for MessageSettings {
    fn default() -> Self {
        Self::new("stampede")
    }
}

impl fmt::Debug for MessageSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageSettings").field("max_body", &self.max_body).finish_non_exhaustive()
    }
}
