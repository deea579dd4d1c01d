//! What a breaker can learn of the load or bypass that its call is for.

use super::{BackendCall, Frame, KeyId, LoadContext, Subject, permits};
use crate::clock::Moment;
use std::{any::TypeId, sync::Arc, time::Duration};

pub struct CachedCall {
    frame: Arc<Frame>,
    call: BackendCall,
    is_neutral: bool,
}

impl LoadContext {
    /// `None` unless the current code runs for a cache's call of its backend.
    pub(crate) fn cached_call(self) -> Option<CachedCall> {
        Some(CachedCall { frame: self.frame?, call: self.backend_call?, is_neutral: self.is_neutral })
    }
}

impl CachedCall {
    /// Whether a request of this type is the cache's own, and not one from a client inside a handler.
    pub fn is_own_request(&self, request_type: TypeId) -> bool {
        (self.call.request_type)() == request_type && !permits::is_in_a_permitted_call()
    }

    /// The load's timeout, if that has passed.
    pub fn passed_timeout(&self) -> Option<Duration> {
        self.call
            .timeout
            .filter(|&(began, timeout)| Moment::now() >= began + timeout)
            .map(|(_, timeout)| timeout)
    }

    /// Whether the call reloads an unconfirmed entry.
    pub fn is_optional(&self) -> bool {
        self.call.is_optional
    }

    pub fn is_neutral(&self) -> bool {
        self.is_neutral
    }

    pub fn forbid_back_off(&self) {
        self.frame.notes.lock().do_not_back_off = true;
    }

    pub fn is_a_load(&self) -> bool {
        !matches!(self.frame.subject, Subject::Bypass(..))
    }

    /// The keys of a batch are one key together, and a bypass has its URL for a key if it has one.
    pub fn key(&self) -> Option<KeyId> {
        match &self.frame.subject {
            Subject::Bypass(bypass) => bypass.url,
            subject => subject.keys().iter().map(|key| key.0.0).reduce(u64::wrapping_add).map(KeyId),
        }
    }

    /// Whether every key has been loaded before.
    pub fn has_succeeded(&self) -> bool {
        let keys = self.frame.subject.keys();
        !keys.is_empty() && keys.iter().all(|(_, query)| query.has_succeeded())
    }

    /// See [`History::take_hit`](crate::cache::history::History::take_hit).
    pub fn take_hit(&self, route: Option<&str>) -> bool {
        let cache = match &self.frame.subject {
            Subject::Bypass(bypass) => Some(&bypass.cache),
            subject => subject.keys().first().map(|(_, query)| query),
        };
        cache.is_some_and(|cache| cache.history().take_hit(route))
    }
}
