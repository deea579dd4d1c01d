//! What a load brought back, and how a request was answered.

use super::{Digest, Lifetime};
use crate::Error;
use futures_util::future::BoxFuture;
use serde::Serialize;
use std::time::Duration;

/// A protocol's verdict on the backend's answer.
pub enum Outcome<V> {
    /// Anyone with this key may have it.
    Value(V, CacheDirectives),
    /// There is no such key, and anyone may be told so.
    Absence(V, CacheDirectives),
    /// For its own caller only, and the end of any stored value. It may leave a copy for others to revalidate.
    Private(Option<V>),
    /// It could be shared, but its request had personal parts. It is not stored, and the next load may be shared.
    Personal,
    /// The backend turned down a request whose personal parts were taken out, so each caller tries with its own.
    /// A lasting refusal (a 403, not a 429) ends any stored value.
    Refused { is_lasting: bool },
    /// The copy that the load tried to revalidate is no longer good. The load must be made again without it.
    Outdated,
    /// About this one request (a 304, a 429 with no `Retry-After`), and nothing about the key.
    Declined,
    /// A failure after which the backend wants a pause, as a 429 with `Retry-After` is.
    Throttled { retry_after: Duration, answer: V },
    /// The caller has the head already, and this reads the rest of the body.
    Unfinished(BoxFuture<'static, Self>),
    /// Waiters get the copy if there is one, and otherwise the error.
    Failed(Error, Option<V>),
}

impl<V> Outcome<V> {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(..) | Self::Throttled { .. })
    }
}

/// What an answer says about its own storage. `None` leaves the choice to the layer.
#[derive(Debug, Default)]
pub struct CacheDirectives {
    pub ttl: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    /// How old it was on arrival. This counts against its own lifetime, not the layer's.
    pub age: Duration,
    /// It has validators, so it is worth keeping after it can no longer be served.
    pub revalidates: bool,
    pub tags: Vec<Digest>,
    pub version: Option<u64>,
    /// The handler's own. It takes the place of the layer's, and of the three windows above.
    pub lifetime: Option<Box<Lifetime>>,
}

/// Why memory has no answer for a key. It looks only at this node, and what happened long ago counts as `Cold`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MissReason {
    /// Nothing is known of the key.
    Cold,
    /// Its lifetime has ended.
    Expired,
    /// It, one of its tags or everything has been invalidated or expired by a call.
    Invalidated,
    /// There was no room for it.
    Evicted,
    /// The same path or gRPC message was stored under another key: with another host, query, header or variant.
    KeyedApart,
    /// Its last answer could not be shared.
    Uncacheable,
}

impl MissReason {
    pub(crate) const ALL: [Self; 6] =
        [Self::Cold, Self::Expired, Self::Invalidated, Self::Evicted, Self::KeyedApart, Self::Uncacheable];

    /// Its spelling in `Cache-Status`, logs and JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Expired => "expired",
            Self::Invalidated => "invalidated",
            Self::Evicted => "evicted",
            Self::KeyedApart => "keyed-apart",
            Self::Uncacheable => "uncacheable",
        }
    }
}

impl Serialize for MissReason {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    Memory,
    Redis,
    Stale,
    StaleIfError,
    /// By an entry within its TTL, of which this node may have missed an invalidation.
    Unconfirmed,
    /// The key validator or the filter ruled its key out.
    Filtered,
    /// By a load that another caller started.
    Coalesced,
    /// By its own load, which was stored.
    Stored,
    /// By its own load, which could be shared but not stored.
    Unstored,
    /// By its own load, which could not be shared.
    Private,
    /// By its own load, which failed.
    Failed,
    /// By its key's last failure, without a load.
    BackedOff,
    Bypass(BypassReason),
}

/// Why a request went to the backend without the cache being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BypassReason {
    Method,
    Authorization,
    Cookie,
    /// Another header that looks like a credential, or a client certificate.
    Credential,
    /// `bypass_if`, `bypass_route`, or a key of `None`.
    Rule,
    /// A HEAD or a range with nothing stored, or a precondition that only the backend can judge.
    Partial,
    /// A request body, an upgrade or an event stream.
    Stream,
    TooLarge,
    /// An extension that is neither known nor declared.
    Extension,
    /// It is under an Axum `nest`, and its whole path cannot be read.
    Nested,
    /// The cache is switched off.
    Off,
}

impl Served {
    pub const ALL: [Self; 23] = {
        use {BypassReason::*, Served::*};
        [
            Memory,
            Redis,
            Stale,
            StaleIfError,
            Unconfirmed,
            Filtered,
            Coalesced,
            Stored,
            Unstored,
            Private,
            Failed,
            BackedOff,
            Bypass(Method),
            Bypass(Authorization),
            Bypass(Cookie),
            Bypass(Credential),
            Bypass(Rule),
            Bypass(Partial),
            Bypass(Stream),
            Bypass(TooLarge),
            Bypass(Extension),
            Bypass(Nested),
            Bypass(Off),
        ]
    };

    /// Its place in [`Self::ALL`].
    #[inline]
    pub fn index(self) -> usize {
        match self {
            Self::Memory => 0,
            _ => Self::ALL.iter().position(|&served| served == self).expect("ALL lists every case"),
        }
    }

    /// The outcome and its detail, as metrics and `Cache-Status` spell them.
    pub fn labels(self) -> (&'static str, &'static str) {
        match self {
            Self::Memory => ("hit", "memory"),
            Self::Redis => ("hit", "redis"),
            Self::Stale => ("hit", "stale"),
            Self::StaleIfError => ("hit", "stale-if-error"),
            Self::Unconfirmed => ("hit", "unconfirmed"),
            Self::Filtered => ("hit", "impossible-key"),
            Self::Coalesced => ("coalesced", "collapsed"),
            Self::Stored => ("miss", "stored"),
            Self::Unstored => ("miss", "unstored"),
            Self::Private => ("miss", "private"),
            Self::Failed => ("miss", "failed"),
            Self::BackedOff => ("miss", "backed-off"),
            Self::Bypass(reason) => ("bypass", reason.label()),
        }
    }
}

impl BypassReason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Method => "method",
            Self::Authorization => "authorization",
            Self::Cookie => "cookie",
            Self::Credential => "credential",
            Self::Rule => "rule",
            Self::Partial => "partial",
            Self::Stream => "stream",
            Self::TooLarge => "too-large",
            Self::Extension => "extension",
            Self::Nested => "nested",
            Self::Off => "off",
        }
    }
}
