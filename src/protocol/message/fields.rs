//! Reading header fields.

use http::{
    HeaderMap, HeaderName,
    header::{self, AsHeaderName},
};
use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

/// The members of a comma-separated field, over all its lines. A comma in quotes does not separate.
pub fn list(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|line| members(line.as_bytes(), b','))
}

pub fn members(line: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    let separates = move |&byte: &u8| {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        byte == separator && !quoted
    };
    line.split(separates).map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// The value of a field that may appear only once.
pub fn single(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&[u8]> {
    let mut lines = headers.get_all(name).into_iter();
    lines.next().filter(|_| lines.next().is_none()).map(|line| line.as_bytes().trim_ascii())
}

/// The `Content-Type`, without its parameters.
pub fn media_type(headers: &HeaderMap) -> Option<&[u8]> {
    members(single(headers, header::CONTENT_TYPE)?, b';').next()
}

/// Splits `name=value`; the value of a bare name is empty.
pub fn parameter(member: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = member.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

pub fn unquote(value: &[u8]) -> &[u8] {
    value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value)
}

/// Digits only. One too large to hold is the largest that can be.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| sum.saturating_mul(10).saturating_add((digit - b'0').into()))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// `Age`. The first member of a list counts, and an invalid value is ignored (RFC 9111, section 5.1).
pub fn age(headers: &HeaderMap) -> Option<Duration> {
    list(headers, header::AGE).next().and_then(number).map(Duration::from_secs)
}

/// `Retry-After`, which is seconds or a date. `None` unless it asks for a pause.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = single(headers, header::RETRY_AFTER)?;
    let until_date = || {
        httpdate::parse_http_date(str::from_utf8(value).ok()?).ok()?.duration_since(SystemTime::now()).ok()
    };
    number(value).map(Duration::from_secs).or_else(until_date).filter(|pause| !pause.is_zero())
}

/// Tests whether a name is one of the `headers` that concern one connection.
pub fn hop_by_hop(headers: &HeaderMap) -> impl Fn(&HeaderName) -> bool + use<> {
    let named: HashSet<_> =
        list(headers, header::CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
    move |name| {
        named.contains(name)
            || matches!(
                name.as_str(),
                "connection"
                    | "keep-alive"
                    | "proxy-authenticate"
                    | "proxy-authentication-info"
                    | "proxy-authorization"
                    | "proxy-connection"
                    | "te"
                    | "transfer-encoding"
                    | "upgrade"
            )
    }
}

/// Removes the headers that concern one connection: `Connection`, those that it names, and the standard few.
///
/// The layers do this to what they store. A proxy also does it to what it forwards.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = hop_by_hop(headers);
    headers.retain(|name, _| !is_hop_by_hop(name));
}
