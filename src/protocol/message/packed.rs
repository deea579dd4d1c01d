//! A stored response's headers, in the form that is quickest to copy.
//!
//! Cloning a header value is a locked instruction on a count that every thread shares, and a `HeaderMap` of its own
//! is a dozen cache lines for each entry. So responses of one shape share a template whose values are static and cost
//! nothing to clone, and an entry holds only the values that are its own, in one buffer.

use bytes::Bytes;
use foldhash::HashMap;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use parking_lot::RwLock;
use smallvec::SmallVec;
use std::{borrow::Cow, sync::LazyLock};

/// Templates are never freed, so there are only so many, of only such a size. Later shapes get one each.
const MAX_TEMPLATES: usize = 512;
const MAX_TEMPLATE: usize = 4096;

/// What a header costs beyond its bytes, in a map and on its own.
const IN_A_MAP: usize = 170;
const ON_ITS_OWN: usize = size_of::<HeaderValue>();

static TEMPLATES: LazyLock<RwLock<HashMap<Vec<u8>, &'static HeaderMap>>> = LazyLock::new(RwLock::default);

/// Every age up to 9,999 s, in four places each.
static AGES: LazyLock<String> = LazyLock::new(|| (0..10_000).map(|age| format!("{age:4}")).collect());

type Lines = SmallVec<u8, 256>;

pub struct PackedHeaders {
    /// `Age`, then places for the values in `own`, then the headers that many responses have in common.
    template: Cow<'static, HeaderMap>,
    own: Box<[HeaderValue]>,
}

fn is_common(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "content-type"
            | "cache-control"
            | "cache-status"
            | "vary"
            | "content-encoding"
            | "accept-ranges"
            | "server"
            | "x-content-type-options"
            | "x-frame-options"
            | "strict-transport-security"
            | "referrer-policy"
            | "grpc-encoding"
            | "grpc-accept-encoding"
    )
}

impl PackedHeaders {
    /// The values are copied, or each would pin the connection's read buffer.
    pub fn new<'a>(headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>) -> Self {
        let (mut shape, mut common, mut own) = (Lines::from(b"age\n0\n"), Lines::new(), Lines::new());
        for (name, value) in headers {
            if is_common(name) {
                add_lines(&mut common, [name.as_ref(), value.as_bytes()]);
            } else if name != header::AGE {
                add_lines(&mut shape, [name.as_str().as_bytes(), b""]);
                add_lines(&mut own, [value.as_bytes()]);
            }
        }
        shape.extend_from_slice_copy(&common);
        Self::from_lines(&shape, Bytes::copy_from_slice(&own)).expect("the lines were made of headers")
    }

    /// The template and the own values, with a line feed after each name and value, neither of which can hold one.
    pub fn to_lines(&self) -> (Lines, Lines) {
        let (mut shape, mut own) = (Lines::new(), Lines::new());
        add_lines(
            &mut shape,
            self.template.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]),
        );
        add_lines(&mut own, self.own.iter().map(HeaderValue::as_bytes));
        (shape, own)
    }

    /// The opposite of [`to_lines`](Self::to_lines). A template that is known already is not parsed again.
    pub fn from_lines(shape: &[u8], own: Bytes) -> Option<Self> {
        let values = split_lines(&own).map(|value| HeaderValue::from_maybe_shared(own.slice_ref(value)).ok());
        Some(Self { template: template(shape)?, own: values.collect::<Option<_>>()? })
    }

    pub fn unpack(&self, age: u64) -> HeaderMap {
        let mut headers = HeaderMap::new();
        self.unpack_into(&mut headers, age);
        headers
    }

    #[inline(always)]
    pub fn unpack_into(&self, headers: &mut HeaderMap, age: u64) {
        *headers = HeaderMap::clone(&self.template);
        let mut places = headers.values_mut();
        if let (Some(place), 1..) = (places.next(), age) {
            let digits = usize::try_from(age).ok().and_then(|age| AGES.get(age.checked_mul(4)?..)?.get(..4));
            *place = digits
                .map_or_else(|| age.into(), |digits| HeaderValue::from_static(digits.trim_ascii_start()));
        }
        self.own.iter().zip(places).for_each(|(value, place)| *place = value.clone());
    }

    pub fn size(&self) -> usize {
        let own: usize = self.own.iter().map(|value| ON_ITS_OWN + value.len()).sum();
        own + if let Cow::Owned(template) = &self.template { size_of_map(template) } else { 0 }
    }
}

pub fn size_of_map(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| IN_A_MAP + name.as_str().len() + value.len()).sum()
}

/// `value` in a buffer of its own.
pub fn copy(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
}

fn add_lines<'a>(lines: &mut Lines, more: impl IntoIterator<Item = &'a [u8]>) {
    for line in more {
        lines.extend_from_slice_copy(line);
        lines.push(b'\n');
    }
}

fn split_lines(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines.split_inclusive(|&byte| byte == b'\n').map(|line| &line[..line.len() - 1])
}

/// The values share the buffer of `shape`.
fn parse(shape: Bytes) -> Option<HeaderMap> {
    let mut lines = split_lines(&shape);
    let mut headers = HeaderMap::new();
    while let Some(name) = lines.next() {
        let value = HeaderValue::from_maybe_shared(shape.slice_ref(lines.next()?)).ok()?;
        headers.try_append(HeaderName::from_bytes(name).ok()?, value).ok()?;
    }
    Some(headers)
}

fn template(shape: &[u8]) -> Option<Cow<'static, HeaderMap>> {
    if let Some(&template) = TEMPLATES.read().get(shape) {
        return Some(Cow::Borrowed(template));
    }
    let own = parse(Bytes::copy_from_slice(shape))?;
    if TEMPLATES.read().len() >= MAX_TEMPLATES || shape.len() > MAX_TEMPLATE {
        return Some(Cow::Owned(own));
    }
    let forever = || &*Box::leak(Box::new(parse(Bytes::from_static(shape.to_vec().leak())).unwrap_or(own)));
    Some(Cow::Borrowed(TEMPLATES.write().entry(shape.into()).or_insert_with(forever)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::{collection::vec, prelude::*};

    proptest! {
        // More shapes than there are templates.
        #![proptest_config(ProptestConfig { cases: 2 * MAX_TEMPLATES as u32, ..seeded() })]

        #[test]
        fn headers_come_back_as_they_were_with_the_new_age(
            lines in vec(("age|vary|content-type|etag|link|x-[ab]", "[ -~]{0,8}"), 0..10),
            age in prop_oneof![0..3u64, 9_990..10_010u64, any::<u64>()],
        ) {
            let line = |(name, value): &(String, String)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
            let mut headers: HeaderMap = lines.iter().map(line).collect();
            let packed = PackedHeaders::new(&headers);
            let (shape, own) = packed.to_lines();
            prop_assert_eq!(PackedHeaders::from_lines(&shape, own.to_vec().into()).unwrap().unpack(age), packed.unpack(age));
            headers.insert(header::AGE, age.into());
            prop_assert_eq!(packed.unpack(age), headers);
        }
    }
}
