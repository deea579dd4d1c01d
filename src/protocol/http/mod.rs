//! HTTP caching: RFC 9111 and 5861.

mod capture;
#[cfg(feature = "reqwest")]
pub mod client;
mod conditions;
mod freshness;
mod key;
mod key_parts;
mod location;
mod outcome;
mod revalidation;
mod routes;

pub use key::QueryRules;
pub use key_parts::{KeyPart, key_parts};
pub use routes::{Invalidates, RoutePattern};

use super::{
    caching::{Storage, Target},
    message::{Configured, Message, MessageKey, MessageSettings, exchange, stored::Stored},
};
use crate::policy::{Digest, split_tags};
use http::Uri;
use std::{borrow::Cow, hash::Hash, time::Duration};

/// The protocol of HTTP servers and clients: services from `http::Request` to `http::Response`.
#[derive(Clone, Debug, Default)]
pub struct Http(Configured<HttpRules>);

#[derive(Clone, Debug, Default)]
pub struct HttpRules {
    settings: MessageSettings,
    pub query_rules: Option<QueryRules>,
    pub longest_estimate: Option<Duration>,
    pub bypassed_routes: Vec<RoutePattern>,
    pub write_rules: Vec<(RoutePattern, Invalidates)>,
}

impl Http {
    pub(crate) fn new(cache: &str) -> Self {
        Self(Configured::new(HttpRules { settings: MessageSettings::new(cache), ..HttpRules::default() }))
    }

    pub(crate) fn rules(&mut self) -> &mut HttpRules {
        self.0.make_mut()
    }
}

impl Message for Http {
    fn settings(&mut self) -> &mut MessageSettings {
        &mut self.rules().settings
    }
}

impl Storage for Http {
    type Key = MessageKey;
    type Value = Stored;
    type Caller = conditions::HttpCaller;

    fn name(&self, key: &MessageKey) -> Option<Digest> {
        Some(Digest::of(&decoded(key.name())))
    }

    fn resource(key: &MessageKey) -> Option<impl Hash> {
        Some(key.name())
    }

    fn check(&self) -> Result<(), crate::ConfigError> {
        self.0.check()
    }

    fn has_variants(stored: &Stored) -> bool {
        stored.vary.is_some() || exchange::is_refusal(stored.status)
    }

    fn users_tag(&self, key: &MessageKey) -> Option<Digest> {
        routes::users_tag_in(key)
    }

    fn weigh(&self, key: &MessageKey, value: Option<&Stored>) -> usize {
        Stored::weigh(key, value)
    }

    fn tags(&self, list: &str) -> Vec<Digest> {
        split_tags(list.as_bytes()).collect()
    }

    fn mistake_in(&self, target: &MessageKey) -> Option<&'static str> {
        let is_pattern = target.name().contains(&b'*')
            || target.name().windows(2).any(|pair| pair == b"/{" || pair == b"/:");
        is_pattern.then_some(
            "a path is taken literally, not as a pattern or a route; to cover many paths, give their responses a \
             `Cache-Tag` and use `invalidate_tag`",
        )
    }
}

/// A router takes every spelling of a path to the same resource.
fn decoded(path: &[u8]) -> Cow<'_, [u8]> {
    percent_encoding::percent_decode(path).into()
}

/// A path. A whole URL, or a path with a query, stands for its path.
impl<T: AsRef<str>> Target<Http> for T {
    fn into_key(self) -> MessageKey {
        let target = self.as_ref().split(['?', '#']).next().unwrap_or_default();
        match target.parse::<Uri>() {
            Ok(url) if url.scheme().is_some() => MessageKey::named(url.path().as_bytes()),
            _ if target.starts_with('/') => MessageKey::named(target.as_bytes()),
            _ => MessageKey::named(format!("/{target}").as_bytes()),
        }
    }
}
