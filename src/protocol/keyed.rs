//! Any service whose requests have a key and whose answers can be cloned.

use super::{
    Blame, Classify, Health,
    caching::{Audience, Caching, Capture, Captured, Keying, Keys, Storage, Target},
};
use crate::{
    error::{Error, OtherKeyAbsent},
    policy::{BypassReason, CacheDirectives, Digest, Outcome, Served},
};
use serde::{Deserialize, Serialize};
use std::{
    any::{Any, TypeId},
    borrow::Cow,
    fmt,
    hash::Hash,
    sync::Arc,
    time::Duration,
};
use tower::BoxError;

pub(crate) type KeyFn<Req, K> = dyn for<'a> Fn(&'a Req) -> Option<Cow<'a, K>> + Send + Sync;
type Callback<T, R> = Option<Box<dyn Fn(&T) -> R + Send + Sync>>;
type Weigher<K, V> = Option<Box<dyn Fn(&K, &V) -> usize + Send + Sync>>;

/// The protocol of any service from `Req` to `V`, whose requests have a key `K`.
///
/// A key must be `Hash + Eq + Clone + Send + Sync + 'static`, and a value `Clone + Send + Sync + 'static`. Every hit clones
/// the value, so put a large one in an `Arc`. Redis also needs keys that are `Serialize`, and values that are
/// `Serialize + DeserializeOwned`. A snapshot needs both traits of both. An `Arc` has them with serde's `rc` feature.
pub struct Keyed<Req, K: Clone, V> {
    pub(crate) rules: Arc<KeyedRules<Req, K, V>>,
}

/// The protocol of a cache that is asked for keys directly, with [`get_or_load`](crate::Cache::get_or_load).
pub type Values<K, V> = Keyed<K, K, V>;

pub(crate) struct KeyedRules<Req, K: Clone, V> {
    key: Box<KeyFn<Req, K>>,
    pub absent: Callback<V, bool>,
    pub absent_error: Callback<Error, bool>,
    /// The value that stands for an absence which no backend reported.
    pub absence: Option<fn() -> V>,
    pub failure: Callback<V, bool>,
    pub failure_error: Callback<Error, bool>,
    pub lifetime: Callback<V, Option<Duration>>,
    pub tags: Callback<V, Vec<Digest>>,
    pub version: Callback<V, Option<u64>>,
    pub weigher: Weigher<K, V>,
}

/// The bounds on a [`Keyed`] cache's keys.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// The bounds on a [`Keyed`] cache's values.
pub trait Value: Clone + Send + Sync + 'static {}

impl<V: Clone + Send + Sync + 'static> Value for V {}

/// A value, or an error that is shared. The only error that is stored is an absence, and its cause stays behind.
#[derive(Serialize, Deserialize)]
pub enum StoredResult<V> {
    Value(V),
    #[serde(rename = "Absent")]
    Error(#[serde(skip, default = "absent")] Box<Error>),
}

fn absent() -> Box<Error> {
    Error::Absent(None).into()
}

fn ask<T, R>(rule: &Callback<T, R>, about: &T) -> Option<R> {
    rule.as_ref().map(|rule| rule(about))
}

impl<Req, K: Clone, V> Keyed<Req, K, V> {
    pub(crate) fn new(key: impl for<'a> Fn(&'a Req) -> Option<Cow<'a, K>> + Send + Sync + 'static) -> Self {
        let rules = KeyedRules {
            key: Box::new(key),
            absent: None,
            absent_error: None,
            absence: None,
            failure: None,
            failure_error: None,
            lifetime: None,
            tags: None,
            version: None,
            weigher: None,
        };
        Self { rules: Arc::new(rules) }
    }

    pub(crate) fn rules(&mut self) -> &mut KeyedRules<Req, K, V> {
        Arc::get_mut(&mut self.rules).expect("only a builder changes rules, and it has the only copy")
    }

    fn directives(&self, value: &V) -> CacheDirectives {
        CacheDirectives {
            ttl: ask(&self.rules.lifetime, value).flatten(),
            tags: ask(&self.rules.tags, value).unwrap_or_default(),
            version: ask(&self.rules.version, value).flatten(),
            ..CacheDirectives::default()
        }
    }

    pub(crate) fn outcome(&self, reply: &Result<V, Error>, only_absences: bool) -> Outcome<StoredResult<V>>
    where
        V: Clone,
    {
        match reply {
            Ok(value) if self.is_failure(value) => {
                Outcome::Failed(Error::failed(), Some(StoredResult::Value(value.clone())))
            }
            Ok(value) if ask(&self.rules.absent, value) == Some(true) => {
                Outcome::Absence(StoredResult::Value(value.clone()), self.directives(value))
            }
            Err(error @ Error::Absent(_)) => {
                Outcome::Absence(StoredResult::Error(error.clone().into()), CacheDirectives::default())
            }
            _ if only_absences => Outcome::Declined,
            Ok(value) => Outcome::Value(StoredResult::Value(value.clone()), self.directives(value)),
            Err(error) if self.is_refusal(error) => {
                let never = Some(Duration::ZERO);
                let unstored = CacheDirectives {
                    ttl: never,
                    stale_while_revalidate: never,
                    stale_if_error: never,
                    ..CacheDirectives::default()
                };
                Outcome::Value(StoredResult::Error(error.clone().into()), unstored)
            }
            Err(error) => Outcome::Failed(error.clone(), None),
        }
    }

    pub(crate) fn adapt_error(&self, error: Error) -> Error {
        match error {
            // The loader passed on another key's absence with `?`. That is no news about this key.
            Error::Absent(Some(cause)) if cause.is::<OtherKeyAbsent>() => Error::Backend(cause),
            ref error @ Error::Backend(ref cause)
                if ask(&self.rules.absent_error, error) == Some(true)
                    && error.downcast_ref::<OtherKeyAbsent>().is_none() =>
            {
                Error::Absent(Some(cause.clone()))
            }
            error => error,
        }
    }

    pub(crate) fn health_of_error(&self, error: &Error) -> Health {
        let is_an_answer = error.downcast_ref::<OtherKeyAbsent>().is_some() || self.is_refusal(error);
        if is_an_answer { Health::Healthy } else { Health::of_error(error) }
    }

    fn is_failure(&self, value: &V) -> bool {
        ask(&self.rules.failure, value) == Some(true)
    }

    /// An error that `failure_if_error` let off: an answer, like a 403, rather than the lack of one.
    fn is_refusal(&self, error: &Error) -> bool {
        matches!(error, Error::Backend(_)) && ask(&self.rules.failure_error, error) == Some(false)
    }
}

impl<Req, K: Clone, V> Clone for Keyed<Req, K, V> {
    fn clone(&self) -> Self {
        Self { rules: self.rules.clone() }
    }
}

impl<Req, K: Clone, V> fmt::Debug for Keyed<Req, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Keyed")
    }
}

impl<Req: 'static, K: Key, V: Value> Storage for Keyed<Req, K, V> {
    type Key = K;
    type Value = StoredResult<V>;
    type Caller = ();

    const IS_KEYED: bool = true;

    fn name(&self, _: &K) -> Option<Digest> {
        None
    }

    fn resource(_: &K) -> Option<impl Hash> {
        None::<()>
    }

    fn keyed_request_type() -> Option<TypeId> {
        Some(TypeId::of::<Req>())
    }

    fn key_of_any(&self, request: &dyn Any) -> Option<K> {
        (self.rules.key)(request.downcast_ref()?).map(Cow::into_owned)
    }

    fn is_absence(&self, stored: &StoredResult<V>) -> Option<bool> {
        match stored {
            StoredResult::Value(value) => ask(&self.rules.absent, value),
            StoredResult::Error(_) => None,
        }
    }

    fn weigh(&self, key: &K, value: Option<&StoredResult<V>>) -> usize {
        match (&self.rules.weigher, value) {
            (Some(weigher), Some(StoredResult::Value(value))) => weigher(key, value),
            _ => 1,
        }
    }
}

impl<Req: 'static, K: Key, V: Value, Q: ToOwned<Owned = K> + ?Sized> Target<Keyed<Req, K, V>> for &Q {
    fn into_key(self) -> K {
        self.to_owned()
    }
}

impl<Req: Send + 'static, K: Key, V: Value> Keys<Req> for Keyed<Req, K, V> {
    #[inline]
    fn key<'a>(&self, request: &'a Req) -> Keying<'a, Self> {
        (self.rules.key)(request).map_or(Keying::Bypass(BypassReason::Rule), |key| Keying::Now(key, ()))
    }
}

// These two take any request `R`, since `get_or_load` has a key and no `Req`.
impl<R: Any, Req: 'static, K: Key, V: Value, E: Into<BoxError> + 'static> Classify<R, V, E>
    for Keyed<Req, K, V>
{
    type Response = V;
    type Error = Error;

    #[inline]
    fn adapt(&self, answer: Result<V, E>) -> Result<V, Error> {
        answer.map_err(|error| self.adapt_error(Error::from_backend(error)))
    }

    fn reject(&self, error: Error) -> Result<V, Error> {
        match (error, self.rules.absence) {
            (Error::Absent(None), Some(absence)) => Ok(absence()),
            (error, _) => Err(error),
        }
    }

    #[inline]
    fn health(&self, reply: &Result<V, Error>) -> Option<Health> {
        Some(match reply {
            Ok(value) if self.is_failure(value) => Health::Failed,
            Ok(_) => Health::Healthy,
            Err(error) => self.health_of_error(error),
        })
    }

    fn blame(&self, reply: &Result<V, Error>) -> Blame {
        Blame::of_result(reply)
    }

    /// A request with no key may be a write.
    fn is_read(&self, request: &R) -> bool {
        self.key_of_any(request).is_some()
    }
}

impl<R: Any + Send, Req: 'static, K: Key, V: Value, E: Into<BoxError> + 'static> Caching<R, V, E>
    for Keyed<Req, K, V>
{
    type Memo = ();

    fn prepare(&self, _: &mut R, _: Option<&StoredResult<V>>, _: Audience) {}

    fn capture(
        &self,
        reply: Result<V, Error>,
        (): (),
        load: Capture<'_, Self>,
    ) -> impl Future<Output = Captured<Result<V, Error>, R, StoredResult<V>>> + Send {
        let outcome = self.outcome(&reply, load.only_absences);
        std::future::ready(Captured::reply(reply, outcome))
    }

    #[inline]
    fn replay(&self, stored: &StoredResult<V>, (): &(), _: Served, _: Duration) -> Result<V, Error> {
        match stored {
            StoredResult::Value(value) => Ok(value.clone()),
            StoredResult::Error(error) => Err(Error::clone(error)),
        }
    }
}
