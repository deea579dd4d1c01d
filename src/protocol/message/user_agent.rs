//! The two ways in which a response commonly depends on `User-Agent` without naming it in `Vary`.
//!
//! A key with the whole header would give each browser version its own entry. So the key says only whether the client
//! is a mobile device, and a response that repeats the header is not shared.

use super::words::Words;
use http::HeaderValue;
use memchr::memmem;

static MOBILE_WORDS: Words = Words::new(&["Mobi", "Android", "iPhone", "iPad"]);

/// A shorter value, such as Node's `node`, occurs in unrelated responses.
const MIN_ECHO_LENGTH: usize = 5;

/// HTML and JSON encoders may escape these.
const ESCAPED_BYTES: &[u8] = b"/\\<>&\"'`=+";

/// The most bytes that the escapes between two other parts of a value take, as `&#x2F;&#x2F;` does for `//`.
const MAX_ESCAPES_LENGTH: usize = 24;

#[inline]
pub fn is_mobile(user_agent: &HeaderValue) -> bool {
    MOBILE_WORDS.are_in(user_agent)
}

/// Whether `text` contains `user_agent`, verbatim or escaped.
pub fn is_echoed(user_agent: &HeaderValue, text: &[u8]) -> bool {
    let segments = user_agent
        .as_bytes()
        .split(|byte| ESCAPED_BYTES.contains(byte))
        .filter(|segment| !segment.is_empty());
    let Some(first) = segments.clone().next() else { return false };
    let find_end = |start: usize, segment: &[u8]| {
        let window = &text[start..text.len().min(start + MAX_ESCAPES_LENGTH + segment.len())];
        memmem::find(window, segment).map(|offset| start + offset + segment.len())
    };
    segments.clone().map(<[u8]>::len).sum::<usize>() >= MIN_ECHO_LENGTH
        && memmem::find_iter(text, first).any(|start| segments.clone().try_fold(start, find_end).is_some())
}
