//! What memory has for a key, and why it has nothing.

use super::{
    back_off::PauseEffect,
    flight::SharedEntry,
    handle::{Cache, CacheParts},
};
use crate::{
    Body, Http, KeyPart, Keyed,
    clock::Moment,
    policy::{BypassReason, Freshness, MissReason},
    protocol::{
        caching::{Caching, Keying, Storage, Target},
        http::key_parts,
        keyed::{Key, Value},
        message::{Head, MessageKey},
    },
    store::entry::{Entry, EntryKind},
};
use http::{Method, Request, Response};
use serde::Serialize;
use std::{convert::Infallible, time::Duration};

/// What a cache would do with a request, by this node's memory. It holds no body and no credential.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The parts of an HTTP request that make its key. It is empty for a bypass, and for a keyed cache.
    pub key: Vec<KeyPart>,
    /// What memory has for that key.
    #[serde(flatten)]
    pub state: KeyState,
}

/// What this node's memory has for a key.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum KeyState {
    /// A hit.
    #[non_exhaustive]
    Fresh {
        /// Its age.
        #[serde(rename = "age_seconds", serialize_with = "crate::telemetry::as_seconds")]
        age: Duration,
        /// How much longer it is fresh.
        #[serde(rename = "fresh_for_seconds", serialize_with = "crate::telemetry::as_seconds")]
        fresh_for: Duration,
        /// It says that there is no such key.
        is_absence: bool,
    },
    /// A hit that starts a refresh.
    #[non_exhaustive]
    Stale {
        /// Its age.
        #[serde(rename = "age_seconds", serialize_with = "crate::telemetry::as_seconds")]
        age: Duration,
    },
    /// The request would go to Redis, and then to the backend.
    #[non_exhaustive]
    Miss {
        /// Why memory cannot answer.
        reason: MissReason,
        /// A copy is left that would stand in for a failure.
        serves_on_error: bool,
        /// Its loads have failed, so the request would get the last failure without another load.
        is_backed_off: bool,
    },
    /// The request would go straight to the backend.
    #[non_exhaustive]
    Bypass {
        /// As `Cache-Status` spells it, such as `cookie` or `off`.
        reason: &'static str,
        /// The part of the request that is to blame, and the setting that would change that.
        advice: Option<String>,
    },
}

impl KeyState {
    fn bypass(reason: BypassReason) -> Self {
        Self::Bypass { reason: reason.label(), advice: None }
    }
}

impl Cache<Http> {
    /// The parts of `request` that make its key, and what memory has for that key. It changes nothing.
    ///
    /// Give it the request as the layer gets it, as in a middleware just outside the layer. Its body is not looked at.
    /// It ignores `valid_if` and the key filter, so a key that they would answer as absent shows as a miss.
    ///
    /// ```
    /// # use tower_stampede::{Cache, KeyState, MissReason};
    /// let cache = Cache::http("catalog").build();
    /// let request = http::Request::get("/products?page=2").header("accept-language", "de").body(()).unwrap();
    ///
    /// let explanation = cache.explain(&request);
    /// let names: Vec<_> = explanation.key.iter().map(|part| &part.name).collect();
    /// assert_eq!(names, ["path", "query page", "header accept-language"]);
    /// assert!(matches!(explanation.state, KeyState::Miss { reason: MissReason::Cold, .. }));
    /// ```
    pub fn explain<B>(&self, request: &Request<B>) -> Explanation {
        let (parts, head) = (&*self.0, Head::of(request));
        let request = Request::from_parts(head.to_parts(), Body::default());
        let state = match parts.protocol.key_of(head) {
            _ if !matches!(*head.method, Method::GET | Method::HEAD) => {
                KeyState::bypass(BypassReason::Method)
            }
            _ if parts.is_off() => KeyState::bypass(BypassReason::Off),
            Keying::Now(key, _) => {
                let guard = parts.store.memory.guard();
                let (entry, variant) = parts.find::<_, _, Response<Body>, Infallible>(
                    (&*key, parts.store.hash(&*key)),
                    &request,
                    &guard,
                );
                let state = parts.key_state(variant.as_ref().unwrap_or(&key), variant.is_some(), entry);
                return self.explanation(variant.as_ref().unwrap_or(&key), state);
            }
            Keying::Bypass(reason) => {
                let suspects = Caching::<_, Response<Body>, Infallible>::suspects(&parts.protocol, &request);
                let advice = suspects
                    .into_iter()
                    .find(|suspect| suspect.value.is_none())
                    .map(|suspect| suspect.advice);
                KeyState::Bypass { reason: reason.label(), advice }
            }
            Keying::Later | Keying::Write(_) => unreachable!("a head alone has a key or bypasses"),
        };
        Explanation { key: Vec::new(), state }
    }

    /// Up to `count` of the entries that invalidating `path` would reach. It goes through all of memory.
    #[cfg(feature = "admin")]
    pub(crate) fn explain_path(&self, path: &str, count: usize) -> Vec<Explanation> {
        let name = crate::policy::Name::of_key(self.0.name_digest(&Target::<Http>::into_key(path)));
        let entries = self.0.store.memory.entries();
        let explain = |entry: &SharedEntry<Http>| {
            self.explanation(&entry.key, self.0.key_state(&entry.key, false, Some(entry)))
        };
        entries.iter().filter(|entry| entry.stamp.name == name).take(count).map(explain).collect()
    }

    fn explanation(&self, key: &MessageKey, state: KeyState) -> Explanation {
        // 16 bits of a hash with a secret seed tell values apart, and do not give one away.
        Explanation {
            key: key_parts(key, |value| format!("#{:04x}", self.0.store.hash(value) as u16)),
            state,
        }
    }
}

impl<Req: 'static, K: Key, V: Value> Cache<Keyed<Req, K, V>> {
    /// What memory has for `&key`. It changes nothing.
    ///
    /// It ignores `valid_if` and the key filter, so a key that they would answer as absent shows as a miss.
    pub fn explain(&self, key: impl Target<Keyed<Req, K, V>>) -> Explanation {
        let (key, store) = (key.into_key(), &self.0.store);
        let state = match self.0.is_off() {
            true => KeyState::bypass(BypassReason::Off),
            false => {
                self.0.key_state(&key, false, store.memory.get(&key, store.hash(&key), &store.memory.guard()))
            }
        };
        Explanation { key: Vec::new(), state }
    }
}

impl<P: Storage> CacheParts<P> {
    /// Stores an answer in memory.
    pub(super) fn insert(&self, entry: SharedEntry<P>) {
        if let Some(resource) = P::resource(&entry.key) {
            self.stored_keys.put(self.store.hash(&resource), entry.hash as u16);
        }
        self.store.memory.insert(entry, |_| true);
    }

    /// Why memory, which has `entry` for `key`, cannot answer.
    pub(super) fn miss_reason(
        &self,
        (key, hash): (&P::Key, u64),
        is_variant: bool,
        entry: Option<&Entry<P::Key, P::Value>>,
    ) -> MissReason {
        let known =
            entry.map(|entry| self.store.why_not_served(entry)).or_else(|| self.store.memory.departure(hash));
        known.unwrap_or_else(|| {
            let last_stored =
                P::resource(key).and_then(|resource| self.stored_keys.get(self.store.hash(&resource)));
            let has_another_key = last_stored.is_some_and(|other| other != hash as u16);
            if is_variant || has_another_key { MissReason::KeyedApart } else { MissReason::Cold }
        })
    }

    fn key_state(&self, key: &P::Key, is_variant: bool, entry: Option<&SharedEntry<P>>) -> KeyState {
        let now = Moment::now();
        let answer = entry.filter(|entry| entry.kind.is_an_answer());
        let state = answer.and_then(|entry| {
            // With Redis, the end of its freshness moves on with each sync.
            let (expiry, lasting) = (self.store.expiry(entry)?, self.store.lasting_expiry(entry)?);
            Some((expiry.freshness(now), now.since(expiry.dated), lasting.fresh_until.since(now)))
        });
        match state {
            Some((Freshness::Fresh, age, fresh_for)) => KeyState::Fresh {
                age,
                fresh_for,
                is_absence: answer.is_some_and(|entry| entry.kind == EntryKind::Absence),
            },
            Some((Freshness::StaleWhileRevalidate, age, _)) => KeyState::Stale { age },
            _ => KeyState::Miss {
                reason: self.miss_reason(
                    (key, self.store.hash(key)),
                    is_variant,
                    entry.map(|entry| &**entry),
                ),
                is_backed_off: self
                    .back_offs
                    .get(key, now)
                    .is_some_and(|pause| pause.effect == PauseEffect::Reject),
                serves_on_error: answer
                    .is_some_and(|entry| self.store.classify_fallback(entry, now).is_some()),
            },
        }
    }
}
