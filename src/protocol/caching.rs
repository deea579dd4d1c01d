//! Keys, capture and replay: what the caching layers need on top of a [`Classify`].

use super::Classify;
use crate::policy::{BypassReason, Digest, MissReason, Outcome, Served, Suspect};
use crate::{ConfigError, clock::Moment};
use std::{
    any::{Any, TypeId},
    borrow::Cow,
    hash::Hash,
    time::Duration,
};

/// A protocol that a [`Cache`](crate::Cache) can have, as a bound for code that takes any cache.
///
/// Its items say what such a cache holds. They are not public API.
///
/// ```
/// # use tower_stampede::{Cache, Storage};
/// fn is_empty<P: Storage>(cache: &Cache<P>) -> bool {
///     cache.stats().entries == 0
/// }
///
/// assert!(is_empty(&Cache::http("catalog").build()));
/// ```
pub trait Storage: Clone + Send + Sync + 'static {
    #[doc(hidden)]
    type Key: Hash + Eq + Clone + Send + Sync + 'static;
    #[doc(hidden)]
    type Value: Send + Sync + 'static;
    #[doc(hidden)]
    type Caller: Caller;

    /// Whether it is `Keyed`: its keys and values are the user's own types.
    #[doc(hidden)]
    const IS_KEYED: bool = false;

    /// What invalidates `key`, where that is wider than the key itself.
    #[doc(hidden)]
    fn name(&self, key: &Self::Key) -> Option<Digest>;

    /// What the keys that are worth comparing with `key` have in common, if there are such keys.
    #[doc(hidden)]
    fn resource(key: &Self::Key) -> Option<impl Hash>;

    /// Its size, for a capacity that is not a count.
    #[doc(hidden)]
    fn weigh(&self, key: &Self::Key, value: Option<&Self::Value>) -> usize;

    #[doc(hidden)]
    fn keyed_request_type() -> Option<TypeId> {
        None
    }

    /// The key of a request, if it has the [`keyed_request_type`](Self::keyed_request_type).
    #[doc(hidden)]
    fn key_of_any(&self, _request: &dyn Any) -> Option<Self::Key> {
        None
    }

    /// Whether `value` is an absence, where the value alone shows that.
    #[doc(hidden)]
    fn is_absence(&self, _value: &Self::Value) -> Option<bool> {
        None
    }

    /// Whether `value` may suit only some requests for its key, so that [`Caching::variant`] must be checked.
    #[doc(hidden)]
    fn has_variants(_value: &Self::Value) -> bool {
        false
    }

    /// A tag of `key`'s entry that its invalidation must mark, since other spellings of the key have other names.
    #[doc(hidden)]
    fn covering_tag(&self, _key: &Self::Key) -> Option<Digest> {
        None
    }

    /// If `key` is that of a write which changes only one user's entries, the tag that those have.
    #[doc(hidden)]
    fn users_tag(&self, _key: &Self::Key) -> Option<Digest> {
        None
    }

    /// Whether its settings fit together.
    #[doc(hidden)]
    fn check(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// The tags that an invalidation means by `text`.
    #[doc(hidden)]
    fn tags(&self, text: &str) -> Vec<Digest> {
        vec![Digest::of(text.as_bytes())]
    }

    /// Why an invalidation of `target` is unlikely to do what its author wants.
    #[doc(hidden)]
    fn mistake_in(&self, _target: &Self::Key) -> Option<&'static str> {
        None
    }
}

/// What is left of a request once it has been given to a load.
pub trait Caller: Clone + Send + Sync + 'static {
    /// False if the backend's answer to it would not be the whole value.
    fn can_fill(&self) -> bool {
        true
    }

    /// How long it will wait.
    fn timeout(&self) -> Option<Duration> {
        None
    }
}

impl Caller for () {}

/// Something that names keys of a `Cache<P>`: a path, a key, or a gRPC method and message.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name anything in a `Cache<{P}>`",
    note = "pass a path for HTTP, `(method, &message)` for gRPC, or a reference such as `&key` for a keyed cache"
)]
pub trait Target<P: Storage> {
    #[doc(hidden)]
    fn into_key(self) -> P::Key;
}

pub enum Keying<'a, P: Storage> {
    Now(Cow<'a, P::Key>, P::Caller),
    /// The key is in the body: see [`Keys::read_key`].
    Later,
    Bypass(BypassReason),
    /// It bypasses, and may change what is stored under this key's name.
    Write(P::Key),
}

impl<P: Storage> Keying<'_, P> {
    pub fn into_owned(self) -> Keying<'static, P> {
        match self {
            Self::Now(key, caller) => Keying::Now(Cow::Owned(key.into_owned()), caller),
            Self::Later => Keying::Later,
            Self::Bypass(reason) => Keying::Bypass(reason),
            Self::Write(key) => Keying::Write(key),
        }
    }
}

#[diagnostic::on_unimplemented(
    message = "a `Cache<{Self}>` cannot make a key of `{Req}`",
    note = "use `Cache::http` for an `http::Request`, or `Cache::grpc` for one with tonic's or Axum's body",
    note = "for any other request, use `Cache::keyed(name, |request: &YourRequest| Some(key))`"
)]
pub trait Keys<Req: Send>: Storage {
    fn key<'a>(&self, request: &'a Req) -> Keying<'a, Self>;

    fn read_key(&self, _request: &mut Req) -> impl Future<Output = Keying<'static, Self>> + Send {
        async { Keying::Bypass(BypassReason::Stream) }
    }
}

/// The circumstances of a load, for [`Caching::capture`].
pub struct Capture<'a, P: Storage> {
    pub caller: &'a P::Caller,
    /// The value that was given to [`Caching::prepare`].
    pub previous: Option<&'a P::Value>,
    /// Anything but an absence is to be left unread.
    pub only_absences: bool,
    /// When the backend was called.
    pub began: Moment,
    /// Whether to say what in the answer may be costing hits.
    pub wants_suspect: bool,
}

/// Who may get the answer of a load, beside its own caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Callers who wait for it now, and later ones.
    Waiters,
    /// Only later callers, if it is stored.
    LaterCallers,
    /// Perhaps nobody, so the request goes as its caller made it.
    Caller,
}

pub struct Captured<Reply, Req, V> {
    pub delivery: Delivery<Reply, Req>,
    pub outcome: Outcome<V>,
    pub suspect: Option<Suspect>,
}

impl<Reply, Req, V> Captured<Reply, Req, V> {
    pub fn reply(reply: Reply, outcome: Outcome<V>) -> Self {
        Self { delivery: Delivery::Reply(reply), outcome, suspect: None }
    }
}

/// What a load has for its own caller.
pub enum Delivery<Reply, Req> {
    Reply(Reply),
    /// The answer does not suit the caller. This is its own request, to be sent again.
    Resend(Req),
}

/// What the reply to a write says about it.
pub struct Written<K> {
    pub keys: Vec<K>,
    /// Somebody gave up waiting for the write, which may yet be committed.
    pub is_unfinished: bool,
}

pub enum Annotation {
    /// How a reply that was not replayed came about.
    Served(Served),
    /// Why memory had no answer, and whether it had a copy that was too old to serve.
    Missed { reason: MissReason, had_stale_copy: bool },
    /// It leaves the last layer of this cache, so what its handler has said to the cache has been heard.
    LeavesTheCache,
}

pub type Reply<P, Req, Res, Err> =
    Result<<P as Classify<Req, Res, Err>>::Response, <P as Classify<Req, Res, Err>>::Error>;

/// A protocol whose caches can sit in front of a service from `Req` to `Result<Res, Err>`.
///
/// It is the bound to write in code that is generic over cached services. Only this crate implements it.
///
/// ```
/// # use {std::time::Duration, tower::{Layer, Service}, tower_stampede::{Cache, Protocol, SwrLayer}};
/// fn cached_for_a_minute<P, S, Req>(cache: &Cache<P>, backend: S) -> impl Service<Req> + use<P, S, Req>
/// where
///     P: Protocol<Req, S::Response, S::Error>,
///     S: Service<Req, Future: Send> + Clone + Send + 'static,
///     Req: Send + 'static,
/// {
///     SwrLayer::new(cache, Duration::from_secs(60)).layer(backend)
/// }
/// ```
pub trait Protocol<Req: Send, Res, Err>: Keys<Req> + Caching<Req, Res, Err> {}

impl<P: Keys<Req> + Caching<Req, Res, Err>, Req: Send, Res, Err> Protocol<Req, Res, Err> for P {}

#[diagnostic::on_unimplemented(
    message = "a `Cache<{Self}>` cannot store the answers of this service",
    label = "the service answers `{Req}` with `Result<{Res}, {Err}>`",
    note = "`Cache::http` and `Cache::grpc` need an `http::Response` whose body is `Send + 'static`",
    note = "a keyed cache needs a response of its value type, and an error that is `Into<BoxError> + 'static`"
)]
pub trait Caching<Req, Res, Err>:
    Storage + Classify<Req, Res, Err, Response: Send + 'static, Error: Send + 'static>
{
    /// What capture needs to know of the request.
    type Memo: Send;

    /// If `value` is the answer to another variant of `key`, the key of this request's own.
    fn variant(&self, _request: &Req, _key: &Self::Key, _value: &Self::Value) -> Option<Self::Key> {
        None
    }

    /// The parts of this request that may be costing hits.
    fn suspects(&self, _request: &Req) -> Vec<Suspect> {
        Vec::new()
    }

    /// The path and query, where they tell one request from another.
    fn url<'a>(&self, _request: &'a Req) -> Option<&'a str> {
        None
    }

    /// A hash of what tells one kind of client from another, and reaches the backend without being in the key.
    fn client_kind(&self, _request: &Req) -> u64 {
        0
    }

    /// Readies a request for its load. If others may get its answer, it loses what is its caller's own.
    fn prepare(&self, request: &mut Req, previous: Option<&Self::Value>, audience: Audience) -> Self::Memo;

    /// Whether a refusal of the prepared request says nothing about the backend's health.
    fn made_neutral(_memo: &Self::Memo) -> bool {
        false
    }

    /// The reply for the load's own caller, and what the cache may do with it.
    fn capture(
        &self,
        reply: Reply<Self, Req, Res, Err>,
        memo: Self::Memo,
        load: Capture<'_, Self>,
    ) -> impl Future<Output = Captured<Reply<Self, Req, Res, Err>, Req, Self::Value>> + Send;

    fn replay(
        &self,
        value: &Self::Value,
        caller: &Self::Caller,
        served: Served,
        age: Duration,
    ) -> Reply<Self, Req, Res, Err>;

    /// Says on a reply what happened.
    fn annotate(&self, _reply: &mut Reply<Self, Req, Res, Err>, _note: Annotation) {}

    /// What to invalidate now that a [`Keying::Write`] has this reply.
    fn written(&self, key: Self::Key, _reply: &Reply<Self, Req, Res, Err>) -> Written<Self::Key> {
        Written { keys: vec![key], is_unfinished: false }
    }
}
