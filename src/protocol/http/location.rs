//! The other path that a write's answer names.

use crate::protocol::message::MessageKey;
use http::HeaderValue;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// Servers send these as they are, although a URI may not have them.
const NOT_IN_A_URI: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');
const NOT_IN_A_PATH: &AsciiSet = &NOT_IN_A_URI.add(b'[').add(b']');

/// The path that was `written` to, and the others on its host that `locations` name.
pub fn with_locations<const N: usize>(
    written: MessageKey,
    locations: [Option<&HeaderValue>; N],
) -> Vec<MessageKey> {
    let others = locations.iter().flatten().filter_map(|location| same_host(&written, location.as_bytes()));
    let mut keys: Vec<_> = others.filter(|other| other.name() != written.name()).collect();
    keys.push(written);
    keys
}

/// `text` with what a URI may not have percent-encoded. That includes a `%` that begins no escape.
fn escaped(text: &[u8], forbidden: &'static AsciiSet) -> String {
    let text = percent_encode(text, forbidden).to_string();
    let mut parts = text.split('%');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let is_escape =
            part.as_bytes().first_chunk::<2>().is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit));
        text + if is_escape { "%" } else { "%25" } + part
    })
}

/// The path that `location` names, if it is on the host that was `written` to.
fn same_host(written: &MessageKey, location: &[u8]) -> Option<MessageKey> {
    let mut fields = written.fields();
    let (path, host) = (fields.next()?, fields.next().filter(|host| !host.is_empty()));
    let host = String::from_utf8_lossy(host.unwrap_or(b"unnamed.invalid"));
    let base = format!("http://{host}{}", escaped(path, NOT_IN_A_PATH));
    let base = UriAbsoluteStr::new(&base).ok()?;

    let location = location.split(|byte| b"?#".contains(byte)).next()?.trim_ascii();
    let has_ipv6_host = location.windows(3).any(|part| part == b"//[");
    let location = escaped(location, if has_ipv6_host { NOT_IN_A_URI } else { NOT_IN_A_PATH });
    let target = UriReferenceStr::new(&location).ok()?.resolve_against(base).to_string();
    let target = UriAbsoluteStr::new(&target).ok()?;

    let is_same =
        target.authority_components()?.host().eq_ignore_ascii_case(base.authority_components()?.host());
    let path = if target.path_str().is_empty() { "/" } else { target.path_str() };
    is_same.then(|| MessageKey::named(path.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_as_a_browser_would() {
        let cases = [
            ("shop.test:3000", "/c?d=[1] 2#e", Some("/c")),
            ("shop.test:3000", "c", Some("/a/c")),
            ("shop.test:3000", "../c/./d", Some("/c/d")),
            ("shop.test:3000", "HTTPS://Shop.Test", Some("/")),
            ("shop.test:3000", "//shop.test/caf\u{e9} [1]", Some("/caf%C3%A9%20%5B1%5D")),
            ("shop.test:3000", "http://other.test/c", None),
            ("shop.test:3000", "mailto:someone", None),
            ("[::1]:3000", "http://[::1]/c", Some("/c")),
            ("shop.test", "/50%off/%41", Some("/50%25off/%41")),
            ("", "/c", Some("/c")),
        ];
        for (host, location, expected) in cases {
            let mut written = MessageKey::named(b"/a/b{1}%");
            written.push(host.as_bytes());
            let found = same_host(&written, location.as_bytes());
            assert_eq!(found.as_ref().map(MessageKey::name), expected.map(str::as_bytes), "{location}");
        }
    }
}
