//! The parts of a request or a response that may be costing hits, each with its cure. No value is ever quoted.

use super::{
    Head, MessageSettings, cookies,
    exchange::Unshared,
    fields,
    rules::{Dialect, Obstacle},
    scan::Scan,
    stored::Stored,
};
use crate::policy::{BypassReason, Outcome, Suspect};
use http::{HeaderName, header};
use std::time::Duration;

impl MessageSettings {
    pub fn suspects(&self, dialect: Dialect, head: Head<'_>) -> Vec<Suspect> {
        let noun = if dialect.is_http() { "header" } else { "metadata" };
        let mut scan = Scan::default();
        if let Err(obstacle) = self.scan(dialect, head, &mut scan) {
            return self.describe(obstacle, noun, head);
        }
        let keyed =
            scan.keyed.iter().map(|&(name, value)| Suspect::splits(keyed_advice(name, value, noun), value));
        let rules = self
            .rules_key(head)
            .map(|key| Suspect::splits("its key includes `key_by` or `user_by`".into(), key));
        keyed.chain(rules).collect()
    }

    fn describe(&self, obstacle: Obstacle<'_>, noun: &str, head: Head<'_>) -> Vec<Suspect> {
        let advice = match obstacle {
            Obstacle::Header(name, BypassReason::Authorization | BypassReason::Credential) => format!(
                "its `{name}` {noun} makes it bypass; with authentication outside the cache, \
                 `.ignore_{noun}(\"{name}\")` shares answers and `.key_{noun}(\"{name}\")` caches for each value"
            ),
            Obstacle::Header(name, _) => format!("its `{name}` {noun} asks for what only the backend can answer"),
            Obstacle::Cookie(pair) if !cookies::has_a_value(pair) => {
                "its `cookie` header makes it bypass, because of a cookie without a value".into()
            }
            Obstacle::Cookie(pair) => {
                let name = printable(cookies::name(pair));
                let exact = format!(
                    "its `cookie` header makes it bypass, because of `{name}`; use `.ignore_cookie(\"{name}\")` \
                     if that changes no answer, or `.key_cookie(\"{name}\")` to cache for each value"
                );
                let general = "its `cookie` header makes it bypass, because of cookies with many different names; \
                    `.ignore_cookie(\"prefix*\")` covers those that start alike";
                return vec![Suspect::blocks(exact), Suspect::blocks(general.into()).general()];
            }
            Obstacle::Extension => {
                let advice = |name: String| {
                    // Handlers write to these, so they always change the answer.
                    let cure = if name.ends_with("::Cookies") || name.ends_with("Session") {
                        "put the layer that adds it inside the cache, or only on the routes that need it".into()
                    } else {
                        format!("use `.ignore_extension::<{name}>()` if that changes no answer, or else `key_by`")
                    };
                    format!("its extension `{name}` makes it bypass; {cure}")
                };
                return self.unknown_extensions(head.extensions).into_iter().map(advice).map(Suspect::blocks).collect();
            }
            Obstacle::Certificate => {
                "its client certificate makes it bypass; use `.public()` if that changes no answer, or else `key_by`"
                    .into()
            }
            Obstacle::CredentialWithoutUser => "it has an ignored credential or cookie, and `user_by` finds no user; return a \
                distinct name for each such caller, or use `key_cookie` for a cookie that anonymous callers have"
                .into(),
            Obstacle::Nested => "it is under an Axum `nest`, which hides the start of its path; enable the `axum` \
                feature of tower-stampede, and use axum 0.8"
                .into(),
        };
        vec![Suspect::blocks(advice)]
    }
}

fn keyed_advice(name: &HeaderName, value: &[u8], noun: &str) -> String {
    if name == header::COOKIE {
        let name = printable(cookies::name(value));
        return format!(
            "its key includes the cookie `{name}`; use `.ignore_cookie(\"{name}\")` in its place if it changes no answer"
        );
    }
    let member = match name.as_str() {
        "baggage" => format!(", with its member `{}`", printable(fields::parameter(value).0)),
        _ => String::new(),
    };
    format!("its key includes `{name}`{member}; use `.ignore_{noun}(\"{name}\")` if that changes no answer")
}

/// A name that a client chose, made safe for a log.
pub fn printable(name: &[u8]) -> String {
    name[..name.len().min(64)].escape_ascii().to_string()
}

impl Unshared {
    fn advice(&self) -> String {
        match self {
            Self::Header(name) if name.as_str().starts_with("set-cookie") => {
                "its answer has `set-cookie`; set the cookie in a layer outside the cache".into()
            }
            Self::Header(name) => format!(
                "its answer has `{name}`, which looks like a secret; use `.share_header(\"{name}\")` if it is none"
            ),
            Self::Directive => "its answer says `private`, `no-store` or `no-cache`; if it is the same for \
                everyone, `CDN-Cache-Control: max-age=60` lets this cache store it"
                .into(),
            Self::Status(status) => format!(
                "its answer is a {}, which is stored only with a lifetime such as `Cache-Control: max-age=60`",
                status.as_u16()
            ),
            Self::Stream => {
                "its answer is too large or too slow to store; see `max_body` and `stream_after`".into()
            }
            Self::EchoesUserAgent => {
                "its response contains the request's `user-agent`; `.key_header(\"user-agent\")` caches \
                for each value, and `.ignore_header(\"user-agent\")` shares the response"
                    .into()
            }
            Self::VariesOnEverything => {
                "its answer says `Vary: *`; name the headers that it depends on".into()
            }
            Self::VariesOnPersonalPart(name) => {
                format!(
                    "its answer varies on `{name}`; use `.key_header(\"{name}\")` to cache for each value"
                )
            }
        }
    }
}

pub fn in_answer(outcome: &Outcome<Stored>, unshared: Option<Unshared>) -> Option<Suspect> {
    match outcome {
        Outcome::Value(_, directives) if directives.ttl == Some(Duration::ZERO) => Some(Suspect::blocks(
            "its answer's lifetime is zero; `CDN-Cache-Control: max-age=60` gives this cache another".into(),
        )),
        Outcome::Value(Stored { vary: Some(vary), .. }, _) => {
            let names = vary.names().join("`, `");
            let advice = format!("its answer varies on `{names}`; name fewer headers in `Vary`");
            Some(Suspect::splits(advice, vary.digest()))
        }
        Outcome::Refused { .. } if unshared.is_none() => Some(Suspect::blocks(
            "the backend refuses it without its caller's address, `referer`, tracking cookies or ids; \
             move that check or rate limit to a layer outside the cache"
                .into(),
        )),
        _ => unshared.map(|unshared| Suspect::blocks(unshared.advice())),
    }
}
