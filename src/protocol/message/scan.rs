//! The one table that gives every part of a request its treatment, for HTTP and gRPC alike.

use super::{
    Head, MessageKey, MessageSettings,
    cookies::{self, CookieTreatment},
    extensions, fields,
    known::{self, AddressForm, Known},
    rules::{Dialect, HeaderRule, Obstacle},
    user_agent,
};
use crate::policy::BypassReason;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    Keyed,
    /// The backend gets it, but it is not in the key.
    Passed,
    /// A shared load has a neutral address in its place. The key says only how many addresses it has.
    Address(AddressForm),
    /// A shared load goes without it.
    Removed,
    /// The key says only whether the client is a mobile device, and a response that repeats the value is private.
    UserAgent,
    Bypass(BypassReason),
    Host,
    /// The cache answers it from the whole response.
    Condition,
    // Each member of these three has a treatment of its own.
    Cookies,
    Baggage,
    Forwarded,
}

/// What a request's headers and extensions mean for its key.
#[derive(Default)]
pub struct Scan<'a> {
    /// Whole values, and single members of the headers that are lists.
    pub(super) keyed: SmallVec<(&'a HeaderName, &'a [u8]), 6>,
    has_connect_info: bool,
    pub host: Option<&'a HeaderValue>,
    pub has_conditions: bool,
}

impl Scan<'_> {
    /// Adds the headers in the order of their names, whatever order they came in.
    #[inline(always)]
    pub fn add_to(&mut self, key: &mut MessageKey) {
        self.keyed.sort_by_key(|(name, _)| name.as_str());
        for (name, value) in &self.keyed {
            key.push(name.as_ref());
            key.push(value);
        }
        key.push(b"");
        // Some handlers take a request without an address for an inside caller's.
        key.push(if self.has_connect_info { b"@" } else { b"" });
    }
}

impl MessageSettings {
    #[inline(always)]
    pub(super) fn treatment(&self, dialect: Dialect, name: &HeaderName, value: &HeaderValue) -> Treatment {
        let default = self.default_treatment(dialect, name, value);
        if self.header_rules.is_empty() { default } else { self.treatment_by_rules(name, default) }
    }

    /// Whether the cache answers this HTTP header itself, which it does not if the user ignores it or keys on it.
    pub fn is_a_condition(&self, name: &HeaderName, value: &HeaderValue) -> bool {
        self.treatment(Dialect::Http, name, value) == Treatment::Condition
    }

    fn treatment_by_rules(&self, name: &HeaderName, default: Treatment) -> Treatment {
        // `x-amz-*` must not switch off the protection of `x-amz-security-token` by accident.
        let is_protected = !matches!(
            default,
            Treatment::Keyed | Treatment::Passed | Treatment::Removed | Treatment::UserAgent
        );
        let rule = self.header_rules.iter().rfind(|(pattern, rule)| {
            let is_too_wide =
                || pattern.prefix().is_some_and(|prefix| !known::looks_like_a_credential(prefix));
            pattern.matches(name.as_ref()) && !(*rule == HeaderRule::Ignore && is_protected && is_too_wide())
        });
        match rule {
            Some((_, HeaderRule::Key)) => Treatment::Keyed,
            Some((_, HeaderRule::Ignore)) => Treatment::Passed,
            None => default,
        }
    }

    #[inline(always)]
    fn default_treatment(&self, dialect: Dialect, name: &HeaderName, value: &HeaderValue) -> Treatment {
        use {BypassReason as Reason, Treatment::*};
        let is_http = dialect.is_http();
        let credential = |reason| match dialect {
            _ if self.public => Passed,
            Dialect::GrpcClient => Keyed,
            Dialect::Http | Dialect::HttpClient | Dialect::GrpcServer => Bypass(reason),
        };
        let unless_vary_is_trusted = |treatment| if self.trust_vary { Passed } else { treatment };
        match known::kind(name.as_str()) {
            Some(Known::Authorization) => credential(Reason::Authorization),
            Some(Known::Cookie) => Cookies,

            Some(Known::Host) if is_http => Host,
            Some(Known::Condition) if is_http => Condition,
            Some(Known::Precondition) if is_http => Bypass(Reason::Partial),
            // Java's client offers HTTP/2 with every plain request, and hyper never accepts the offer.
            Some(Known::Upgrade) if is_http && value == "h2c" => Passed,
            Some(Known::Upgrade | Known::TransferEncoding) if is_http => Bypass(Reason::Stream),
            Some(Known::ContentLength) if is_http && value != "0" => Bypass(Reason::Stream),
            Some(Known::Accept) if is_http && value == "text/event-stream" => Bypass(Reason::Stream),

            Some(Known::Address(form)) => Address(form),
            _ if value.is_sensitive() => credential(Reason::Credential),
            Some(Known::Forwarded) => Forwarded,
            Some(Known::Referer) if matches!(dialect, Dialect::Http | Dialect::GrpcServer) => {
                unless_vary_is_trusted(Removed)
            }
            Some(Known::UserAgent) if dialect == Dialect::Http => unless_vary_is_trusted(UserAgent),
            Some(
                Known::Trace | Known::PerCall | Known::ContentLength | Known::Referer | Known::UserAgent,
            ) => Passed,
            Some(Known::Standard) if is_http => Passed,
            Some(Known::Connection) if names_no_other_header(value) => Passed,
            Some(Known::Baggage) => unless_vary_is_trusted(Baggage),
            Some(Known::Accept | Known::Negotiation) => unless_vary_is_trusted(Keyed),
            Some(_) => Keyed,

            None if known::looks_like_a_credential(name) => credential(Reason::Credential),
            None if known::ends_like_an_id(name.as_str()) => unless_vary_is_trusted(Removed),
            None => unless_vary_is_trusted(Keyed),
        }
    }

    /// Fills `scan`, which is too large to return by value on a hit.
    #[inline(always)]
    pub fn scan<'a>(
        &self,
        dialect: Dialect,
        head: Head<'a>,
        scan: &mut Scan<'a>,
    ) -> Result<(), Obstacle<'a>> {
        self.scan_headers(dialect, head.headers, scan)?;
        scan.has_connect_info = dialect != Dialect::HttpClient
            && !head.extensions.is_empty()
            && self.scan_extensions(head.extensions)?;
        if self.user_rule.is_some() && self.has_unkeyed_credential(dialect, head) && self.user(head).is_none()
        {
            return Err(Obstacle::CredentialWithoutUser);
        }
        Ok(())
    }

    /// Whether the request has a part that would make it bypass, if the settings did not ignore that part.
    fn has_unkeyed_credential(&self, dialect: Dialect, head: Head<'_>) -> bool {
        let is_unkeyed_credential = |(name, value): (&HeaderName, &HeaderValue)| {
            // Any cookie may be a session's, whatever its name.
            let mut treatments = cookies::pairs(value).map(|pair| self.cookie_treatment(dialect, pair));
            match self.treatment(dialect, name, value) {
                Treatment::Cookies => treatments
                    .any(|cookie| matches!(cookie, CookieTreatment::Ignored | CookieTreatment::Passed)),
                // `key_cookie` has no effect on a header that is ignored as a whole.
                Treatment::Passed if name == header::COOKIE => {
                    treatments.any(|cookie| cookie != CookieTreatment::Removed)
                }
                Treatment::Passed => value.is_sensitive() || known::is_credential(name.as_str()),
                _ => false,
            }
        };
        head.headers.iter().any(is_unkeyed_credential) || extensions::has_client_certificate(head.extensions)
    }

    fn scan_headers<'a>(
        &self,
        dialect: Dialect,
        headers: &'a HeaderMap,
        scan: &mut Scan<'a>,
    ) -> Result<(), Obstacle<'a>> {
        for (name, value) in headers {
            match self.treatment(dialect, name, value) {
                Treatment::Passed | Treatment::Removed => {}
                Treatment::Host if scan.host.is_none() => scan.host = Some(value),
                Treatment::Keyed | Treatment::Host => scan.keyed.push((name, value.as_bytes())),
                Treatment::Address(_) => scan.keyed.extend(addresses(value).map(|_| (name, &b""[..]))),
                Treatment::UserAgent if user_agent::is_mobile(value) => scan.keyed.push((name, b"mobile")),
                Treatment::UserAgent => {}
                Treatment::Condition => scan.has_conditions = true,
                Treatment::Bypass(reason) => return Err(Obstacle::Header(name, reason)),
                Treatment::Cookies => {
                    for pair in cookies::pairs(value) {
                        match self.cookie_treatment(dialect, pair) {
                            CookieTreatment::Keyed => scan.keyed.push((name, pair)),
                            CookieTreatment::Removed | CookieTreatment::Ignored | CookieTreatment::Passed => {
                            }
                            CookieTreatment::Bypass => return Err(Obstacle::Cookie(pair)),
                        }
                    }
                }
                Treatment::Baggage => scan.keyed.extend(keyed_baggage(value).map(|member| (name, member))),
                Treatment::Forwarded => scan.keyed.extend(keyed_forwarded(value).map(|pair| (name, pair))),
            }
        }
        Ok(())
    }
}

/// One for each hop. A backend behind several proxies counts them from the right.
pub(super) fn addresses(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b',')
}

/// A `Connection` that names another header makes the next hop remove that header.
fn names_no_other_header(connection: &HeaderValue) -> bool {
    let usual: [&[u8]; _] = [b"keep-alive", b"close", b"upgrade", b"http2-settings", b"te"];
    connection == "keep-alive"
        || fields::members(connection.as_bytes(), b',')
            .all(|name| usual.iter().any(|usual| name.eq_ignore_ascii_case(usual)))
}

/// Baggage has no quoting, so every comma separates.
fn keyed_baggage(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let members = line.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    members.filter(|member| !known::is_tracing_member(fields::parameter(member).0))
}

/// The pairs of each hop, with only the names of those that hold an address, and an empty one after the hop.
fn keyed_forwarded(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    forwarded_hops(line).flat_map(|hop| hop.map(|pair| address_name(pair).unwrap_or(pair)).chain([&b""[..]]))
}

pub(super) fn forwarded_hops(line: &HeaderValue) -> impl Iterator<Item = impl Iterator<Item = &[u8]>> {
    fields::members(line.as_bytes(), b',').map(|hop| fields::members(hop, b';'))
}

/// The name of a pair in `Forwarded`, if the pair holds an address.
pub(super) fn address_name(pair: &[u8]) -> Option<&[u8]> {
    let (name, _) = fields::parameter(pair);
    (name.eq_ignore_ascii_case(b"for") || name.eq_ignore_ascii_case(b"by")).then_some(name)
}
