//! The rules that hold for single routes.

use super::{HttpRules, decoded, key::original_uri};
use crate::{
    ConfigError,
    error::require,
    policy::Digest,
    protocol::message::{Head, MessageKey},
};
use smallvec::SmallVec;
use std::{borrow::Cow, cell::LazyCell};

/// What a write to a route invalidates. See [`on_write`](crate::CacheBuilder::on_write).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Invalidates {
    /// Its path for every caller, and its `Location` and `Content-Location`. This is the default.
    Path,
    /// Its path, but only for the user whom [`user_by`](crate::CacheBuilder::user_by) finds. Without one, as `Path`.
    OwnEntry,
    /// Nothing, as for `POST /search`.
    Nothing,
}

/// An Axum route such as `/products/{id}`, a path, or the start of a path and `*`.
///
/// It is compared with the path itself, so it also works in a client, and in a layer outside the router.
#[derive(Clone, Debug)]
pub struct RoutePattern(Box<[Segment]>);

#[derive(Clone, Debug)]
enum Segment {
    Exact(Box<[u8]>),
    /// Any segment that goes on after this.
    Parameter(Box<[u8]>),
    /// The rest of the path, if it begins with this.
    Rest(Box<[u8]>),
}

impl RoutePattern {
    /// `None` if `text` is none of these.
    pub fn new(text: &str) -> Option<Self> {
        let segment = |text: &str| {
            let (start, kind): (_, fn(_) -> _) =
                match text.strip_suffix('}').and_then(|text| text.split_once('{')) {
                    Some((start, name)) if name.starts_with('*') => (start, Segment::Rest),
                    Some((start, _)) => (start, Segment::Parameter),
                    None => text
                        .strip_suffix('*')
                        .map_or((text, Segment::Exact as fn(_) -> _), |start| (start, Segment::Rest)),
                };
            let is_plain = !start.starts_with(':') && !start.contains(['{', '}', '*', '?', ' ']);
            is_plain.then(|| kind(decoded(start.as_bytes()).into()))
        };
        let segments: Box<[_]> = text.strip_prefix('/')?.split('/').map(segment).collect::<Option<_>>()?;
        let has_rest_inside =
            segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest(_)));
        (!has_rest_inside).then_some(Self(segments))
    }

    #[inline]
    fn matches(&self, path: &[Cow<'_, [u8]>]) -> bool {
        for (pattern, segment) in self.0.iter().zip(path) {
            match pattern {
                Segment::Exact(text) if **text == **segment => {}
                Segment::Parameter(start) if segment.len() > start.len() && segment.starts_with(start) => {}
                Segment::Rest(start) => return segment.starts_with(start),
                _ => return false,
            }
        }
        self.0.len() == path.len()
    }
}

/// Tests routes against one request.
fn matcher(head: Head<'_>) -> impl Fn(&RoutePattern) -> bool {
    let segments = original_uri(head).path().as_bytes().split(|&byte| byte == b'/').skip(1);
    let path: SmallVec<_, 8> = segments.map(decoded).collect();
    move |route| route.matches(&path)
}

impl HttpRules {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let (has_users, problem) =
            (self.settings.user_rule.is_some(), "needs `user_by`, which says who makes a request");
        require(has_users || !self.settings.stores_private, "store_private", problem)?;
        require(
            has_users || self.write_rules.iter().all(|(_, what)| *what != Invalidates::OwnEntry),
            "on_write",
            problem,
        )
    }

    #[inline(always)]
    pub(super) fn is_bypassed(&self, head: Head<'_>) -> bool {
        !self.bypassed_routes.is_empty() && self.bypassed_routes.iter().any(matcher(head))
    }

    /// The rule that was given last wins.
    pub(super) fn invalidated_by_write(&self, head: Head<'_>) -> Invalidates {
        let matches = LazyCell::new(|| matcher(head));
        self.write_rules
            .iter()
            .rfind(|(route, _)| matches(route))
            .map_or(Invalidates::Path, |&(_, what)| what)
    }

    /// The tag that one user's reads and writes of a path have in common. Every entry of a user has it, so that a rule
    /// which a later deploy adds finds the entries that are in Redis already.
    pub(super) fn users_tag(&self, head: Head<'_>) -> Option<Digest> {
        let mut tag = MessageKey::named(self.settings.user(head)?.as_bytes());
        tag.push(&decoded(original_uri(head).path().as_bytes()));
        Some(Digest::of(tag.bytes()))
    }
}

/// The key of a write has its path, its host, and perhaps its user's tag. That of a read has more fields.
pub fn users_tag_in(key: &MessageKey) -> Option<Digest> {
    let mut rest = key.fields().skip(2);
    let tag = rest.next().filter(|_| rest.next().is_none())?;
    Some(Digest(u128::from_be_bytes(tag.try_into().ok()?)))
}
