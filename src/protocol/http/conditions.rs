//! Answering HEAD, validators and a range from a whole response.

use crate::{
    Body,
    protocol::{
        caching::Caller,
        message::{Head, MessageSettings, fields, stored::Stored},
    },
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};
use http_body::Body as _;
use std::{ops::Range, time::SystemTime};

pub const CONDITIONS: [HeaderName; 4] =
    [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::RANGE, header::IF_RANGE];

/// These hold only for the whole body.
const DIGESTS: [&str; 2] = ["content-digest", "content-md5"];

/// How much of the response a request wants. A plain GET, which wants it all, takes one empty word.
#[derive(Clone)]
pub struct HttpCaller(Option<Box<Wanted>>);

#[derive(Clone)]
struct Wanted {
    head_only: bool,
    conditions: HeaderMap,
}

impl Caller for HttpCaller {
    fn can_fill(&self) -> bool {
        // Crawlers and media players ask for a whole body as a range from its start. A range from the middle, or a
        // probe of one or two bytes, is for a file that is too large to load whole.
        let is_for_the_body =
            |range| byte_range(range, usize::MAX).is_some_and(|bytes| bytes.start == 0 && bytes.end > 2);
        !self.is_head_only() && self.range().is_none_or(is_for_the_body)
    }
}

impl HttpCaller {
    #[inline(always)]
    pub fn new(head: Head<'_>, has_conditions: bool, settings: &MessageSettings) -> Self {
        let (head_only, headers) = (head.method == Method::HEAD, head.headers);
        Self((head_only || has_conditions).then(|| {
            let lines = headers.iter().filter(|(name, value)| settings.is_a_condition(name, value));
            let conditions = lines.map(|(name, value)| (name.clone(), value.clone())).collect();
            Box::new(Wanted { head_only, conditions })
        }))
    }

    fn is_head_only(&self) -> bool {
        self.0.as_ref().is_some_and(|wanted| wanted.head_only)
    }

    fn conditions(&self) -> Option<&HeaderMap> {
        self.0.as_ref().map(|wanted| &wanted.conditions)
    }

    /// Cuts `response`, a whole copy of `stored`, down to what was asked for.
    #[inline]
    pub fn tailor(&self, response: &mut Response<Body>, stored: &Stored) {
        if self.0.is_some() {
            self.cut(response, stored);
        }
    }

    /// Labels a response that was not read as the range that was asked for. False if that range is only part of it.
    pub fn tailor_stream(&self, response: &mut Response<Body>) -> bool {
        let Some(range) = self.range_of(response) else { return true };
        let declared = fields::single(response.headers(), header::CONTENT_LENGTH).and_then(fields::number);
        let length =
            declared.or(response.body().size_hint().exact()).map_or(usize::MAX, |length| length as usize);
        let is_whole = byte_range(range, length) == Some(0..length);
        if is_whole && (1..usize::MAX).contains(&length) {
            label_range(response, 0..length, length);
        }
        is_whole
    }

    fn range(&self) -> Option<&[u8]> {
        fields::single(self.conditions()?, header::RANGE)
    }

    /// The range that was asked for, if it applies to `response`.
    fn range_of(&self, response: &Response<Body>) -> Option<&[u8]> {
        let applies =
            response.status() == StatusCode::OK && if_range_holds(self.conditions()?, response.headers());
        self.range().filter(|_| applies)
    }

    fn cut(&self, response: &mut Response<Body>, stored: &Stored) {
        let length = stored.body.len();
        let asked = self.conditions().filter(|_| stored.status.is_success());
        if asked.is_some_and(|asked| is_unmodified(asked, response.headers())) {
            empty(response, StatusCode::NOT_MODIFIED);
        } else if self.is_head_only() {
            *response.body_mut() = Body::default();
            if stored.status != StatusCode::NO_CONTENT {
                response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
            }
        } else if let Some(range) = self.range_of(response).and_then(|range| byte_range(range, length)) {
            *response.body_mut() = Body::whole(stored.body.slice(range.clone()), None);
            label_range(response, range, length);
        }
    }
}

/// Says that the body is `range` of `length` bytes. An empty range cannot be satisfied.
fn label_range(response: &mut Response<Body>, range: Range<usize>, length: usize) {
    let span = if range.is_empty() {
        empty(response, StatusCode::RANGE_NOT_SATISFIABLE);
        "*".into()
    } else {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        DIGESTS.iter().for_each(|&name| drop(response.headers_mut().remove(name)));
        format!("{}-{}", range.start, range.end - 1)
    };
    let span = HeaderValue::try_from(format!("bytes {span}/{length}")).expect("digits");
    response.headers_mut().insert(header::CONTENT_RANGE, span);
    response.headers_mut().insert(header::CONTENT_LENGTH, range.len().into());
}

/// Takes away the body, and the headers that describe it.
fn empty(response: &mut Response<Body>, status: StatusCode) {
    (*response.status_mut(), *response.body_mut()) = (status, Body::default());
    for name in
        ["content-length", "content-type", "content-encoding", "content-language"].iter().chain(&DIGESTS)
    {
        response.headers_mut().remove(*name);
    }
}

pub fn date(headers: &HeaderMap, name: HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(str::from_utf8(fields::single(headers, name)?).ok()?).ok()
}

/// An entity tag without its mark of weakness.
pub fn opaque(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

fn is_unmodified(asked: &HeaderMap, stored: &HeaderMap) -> bool {
    if asked.contains_key(header::IF_NONE_MATCH) {
        let own = fields::single(stored, header::ETAG).map(opaque);
        return fields::list(asked, header::IF_NONE_MATCH).any(|tag| tag == b"*" || Some(opaque(tag)) == own);
    }
    let modified = date(stored, header::LAST_MODIFIED).or_else(|| date(stored, header::DATE));
    modified.zip(date(asked, header::IF_MODIFIED_SINCE)).is_some_and(|(modified, since)| modified <= since)
}

/// Only a strong validator can vouch for bytes: a tag that is not weak, or a date a second older than the response.
fn if_range_holds(asked: &HeaderMap, stored: &HeaderMap) -> bool {
    let modified = date(stored, header::LAST_MODIFIED);
    match fields::single(asked, header::IF_RANGE) {
        None => !asked.contains_key(header::IF_RANGE),
        Some(tag @ [b'"', ..]) => fields::single(stored, header::ETAG) == Some(tag),
        Some(_) => {
            modified.is_some()
                && modified == date(asked, header::IF_RANGE)
                && date(stored, header::DATE).is_none_or(|sent| modified < Some(sent))
        }
    }
}

/// The bytes that one range asks for: empty if there are none, and `None` if the header is to be ignored.
fn byte_range(range: &[u8], length: usize) -> Option<Range<usize>> {
    let (unit, span) = fields::parameter(range);
    let dash = span.iter().position(|&byte| byte == b'-').filter(|_| unit.eq_ignore_ascii_case(b"bytes"))?;
    let within = |position: u64| position.min(length as u64) as usize;
    match (&span[..dash], &span[dash + 1..]) {
        (b"", suffix) => (length > 0).then_some(length - within(fields::number(suffix)?)..length),
        (first, b"") => Some(within(fields::number(first)?)..length),
        (first, last) => {
            let (first, last) = (fields::number(first)?, fields::number(last)?);
            (first <= last).then(|| within(first)..within(last.saturating_add(1)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    #[test]
    fn ranges_of_ten_bytes() {
        let cases = [
            ("bytes=0-0", Some(0..1)),
            ("bytes=4-", Some(4..10)),
            ("bytes=-3", Some(7..10)),
            ("bytes=-30", Some(0..10)),
            ("BYTES=8-99999999999999999999999", Some(8..10)),
            ("bytes=10-", Some(10..10)),
            ("bytes=-0", Some(10..10)),
            ("bytes=5-4", None),
            ("bytes=0-1,3-4", None),
            ("pages=0-1", None),
        ];
        for (range, bytes) in cases {
            assert_eq!(byte_range(range.as_bytes(), 10), bytes, "{range}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_range_never_leaves_the_body(range in "bytes=[0-9]{0,21}[-, ]{1,2}[0-9]{0,21}", length in 0..200usize) {
            if let Some(bytes) = byte_range(range.as_bytes(), length) {
                prop_assert!(bytes.start <= bytes.end && bytes.end <= length);
            }
        }
    }
}
