//! What the backend's answer changes in memory.

use super::{
    context::Notes,
    flight::{LoadResult, SharedEntry, Source},
    lookup::Query,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{CacheDirectives, Digest, Expiry, Lifetime, Name, Outcome},
    protocol::caching::Storage,
    store::entry::{CopyId, Entry, EntryKind, Stamp, TagNames},
};
use std::time::Duration;

/// How long a key is remembered as uncacheable. An answer that can be shared ends that sooner.
const UNCACHEABLE_FOR: Duration = Duration::from_secs(60);

/// Every hit checks every tag.
const MAX_TAGS: usize = 1024;

/// A load whose call of the backend has just ended.
pub struct Fill<'a, P: Storage> {
    pub query: &'a Query<P>,
    pub stamp: &'a Stamp,
    /// What the answer will be in Redis, if the load has the lease.
    pub copy: Option<CopyId>,
    pub notes: Notes,
    pub min_version: Option<u64>,
    pub now: Moment,
    pub took: Duration,
}

impl<P: Storage> Fill<'_, P> {
    /// `is_resent` says whether the load's own caller will try again with its own request.
    pub fn apply(&self, outcome: Outcome<P::Value>, is_resent: bool) -> LoadResult<P> {
        match outcome {
            Outcome::Value(value, directives) => return self.store(EntryKind::Value, value, &directives),
            Outcome::Absence(value, directives) => return self.store(EntryKind::Absence, value, &directives),
            Outcome::Failed(error, answer) => return self.failure(error, answer),
            Outcome::Throttled { answer, .. } => return self.failure(Error::failed(), Some(answer)),
            Outcome::Declined | Outcome::Outdated | Outcome::Unfinished(_) => return LoadResult::Declined,
            Outcome::Private(_) | Outcome::Personal if self.notes.provenance.do_not_store => {
                return LoadResult::Declined;
            }
            Outcome::Private(copy) => self.store_as_uncacheable(EntryKind::Uncacheable, copy),
            Outcome::Personal => self.remove(|old| old.kind == EntryKind::Uncacheable),
            Outcome::Refused { is_lasting: true } if is_resent => self.remove(|_| true),
            Outcome::Refused { is_lasting: true } => self.store_as_uncacheable(EntryKind::Refused, None),
            Outcome::Refused { is_lasting: false } => {}
        }
        LoadResult::Unshared
    }

    fn failure(&self, error: Error, answer: Option<P::Value>) -> LoadResult<P> {
        let expiry = Expiry::exactly(self.now, Duration::ZERO);
        let answer = answer.map(|answer| self.entry(EntryKind::Value, Some(answer), &[], expiry));
        LoadResult::Failed { error, answer, previous: None }
    }

    fn store(&self, kind: EntryKind, value: P::Value, directives: &CacheDirectives) -> LoadResult<P> {
        let provenance = self.notes.provenance;
        let mut expiry = self.expiry(kind, directives);
        expiry.revalidate_until = provenance.stored_until.unwrap_or(expiry.revalidate_until);
        let source = if provenance.do_not_store || directives.version < self.min_version {
            Source::DoNotStore
        } else if provenance.stored_until.is_some() {
            Source::InnerLayer
        } else if self.query.policy.mode.stores(kind)
            && self.now < expiry.kept_until
            && directives.tags.len() <= MAX_TAGS
        {
            Source::Stored
        } else {
            Source::NotStored
        };
        let entry = self.entry(kind, Some(value), &directives.tags, expiry);
        match source {
            Source::Stored => self.query.cache.0.insert(entry.clone()),
            Source::NotStored => self.remove(|_| true),
            Source::Redis | Source::InnerLayer | Source::DoNotStore => {}
        }
        LoadResult::Loaded { entry, source }
    }

    fn expiry(&self, kind: EntryKind, directives: &CacheDirectives) -> Expiry {
        if !self.query.policy.mode.stores(kind) {
            return Expiry::exactly(self.now - directives.age, Duration::ZERO);
        }
        let own = &self.query.policy.lifetime;
        let handlers = directives.lifetime.as_deref();
        let lifetime = handlers.or(self.notes.lifetime.as_deref()).unwrap_or(own);
        if kind == EntryKind::Value {
            return Expiry::new(self.now, self.took, lifetime, directives, rand::random());
        }
        // An absence is never served stale, refreshed or revalidated.
        let absent_for = self.notes.absent_for.or(own.absent_for).unwrap_or_default();
        let absent_for = handlers.map_or(absent_for, |own| own.absent_for.unwrap_or(absent_for.min(own.ttl)));
        let directives =
            CacheDirectives { ttl: directives.ttl, age: directives.age, ..CacheDirectives::default() };
        let lifetime = Lifetime { jitter: lifetime.jitter, ..Lifetime::new(absent_for) };
        Expiry::new(self.now, Duration::ZERO, &lifetime, &directives, rand::random())
    }

    /// Later callers may revalidate `copy`.
    fn store_as_uncacheable(&self, kind: EntryKind, copy: Option<P::Value>) {
        let copy = copy.filter(|_| self.query.policy.mode.stores_values);
        let entry = self.entry(kind, copy, &[], Expiry::exactly(self.now, UNCACHEABLE_FOR));
        self.query.cache.0.store.memory.insert(entry, |old| self.may_change(old));
    }

    fn remove(&self, is_outdated: impl Fn(&Entry<P::Key, P::Value>) -> bool) {
        self.query.cache.0.store.memory.remove(&self.query.key, self.query.hash, |old| {
            old.stamp.generation() <= self.stamp.generation() && self.may_change(old) && is_outdated(old)
        });
    }

    /// Whether this layer may remove `old`, or call its key uncacheable. One that stores no values leaves values alone.
    fn may_change(&self, old: &Entry<P::Key, P::Value>) -> bool {
        self.query.policy.mode.stores_values || old.value.is_none()
    }

    fn entry(
        &self,
        kind: EntryKind,
        value: Option<P::Value>,
        tags: &[Digest],
        expiry: Expiry,
    ) -> SharedEntry<P> {
        let Query { cache, key, hash, .. } = self.query;
        let stamp = self.stamp.with_tags(TagNames::new(tags.iter().copied().map(Name::of_tag).collect()));
        cache.0.new_entry((key.clone(), *hash), kind, value, (stamp, self.copy), expiry)
    }
}
