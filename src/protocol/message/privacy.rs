//! The response headers that are not for other callers.

use super::{
    MessageSettings,
    known::{self, Known},
    words::Words,
};
use http::{HeaderName, HeaderValue};

#[rustfmt::skip]
static SECRET_WORDS: Words = Words::new(&[
    "token", "session", "secret", "password", "credential", "cookie", "jwt", "csrf", "xsrf", "nonce",
    "api-key", "api_key", "apikey", "access-key", "user-key",
]);
static AUTH: Words = Words::new(&["auth"]);
static RATE_LIMIT: Words = Words::new(&["ratelimit", "rate-limit"]);

/// A position in a list is the same for everyone who asks for that page.
static CURSORS: Words = Words::new(&["page-token", "next-token", "continuation-token"]);

impl MessageSettings {
    /// Whether this response header makes the whole answer private.
    pub(super) fn is_secret(&self, name: &HeaderName, value: &HeaderValue) -> bool {
        let name = name.as_str();
        let is_shared = || self.shared_headers.iter().any(|pattern| pattern.matches(name.as_bytes()));
        let has_a_nonce = || {
            name.starts_with("content-security-policy")
                && value.as_bytes().windows(7).any(|word| word == b"'nonce-")
        };
        value.is_sensitive()
            || name.starts_with("set-cookie")
            || ((names_a_secret(name) || has_a_nonce()) && !is_shared())
    }
}

fn names_a_secret(name: &str) -> bool {
    let is_about_auth = AUTH.are_in(name) && (!name.contains("author") || name.contains("authoriz"));
    let is_harmless = || {
        // The proxy's headers are for one connection, and are not stored.
        name == "www-authenticate"
            || name.starts_with("proxy-auth")
            || name.starts_with("access-control-")
            || CURSORS.are_in(name)
            || RATE_LIMIT.are_in(name)
    };
    (is_about_auth || SECRET_WORDS.are_in(name)) && !is_harmless()
}

/// Whether it is a request id, trace context or a rate-limit counter, which describe one call.
pub fn is_per_call(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(known::kind(name), Some(Known::Trace | Known::Baggage))
        || known::ends_like_an_id(name)
        || RATE_LIMIT.are_in(name)
        || matches!(name, "server-timing" | "trace-id" | "x-amz-id-2")
}
