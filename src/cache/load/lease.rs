//! A load's dealings with Redis: take its entry if that is fresh, and otherwise get the key's lease or wait for it.

use super::Load;
use crate::{
    cache::{
        attempts::{
            Attempt, Demand,
            supervisor::{Deadline, Interruption},
        },
        call::{Backend, Serves},
        flight::{LoadResult, SharedEntry, Source},
        handle::CacheParts,
    },
    clock::Moment,
    policy::{Change, Freshness, Strength},
    protocol::caching::Storage,
    store::{
        codec::CodecError,
        entry::{Entry, Stamp},
        redis::{EntryKey, Lease, RedisAnswer, RedisEntry, RedisLookup, Release},
    },
};
use std::ops::ControlFlow;

/// What a load should do next, by Redis's answer.
pub enum LeaseStep<P: Storage> {
    /// Call the backend. The load has the lease, or none can be had.
    CallBackend,
    /// Another node has the lease.
    Wait,
    Finish(LoadResult<P>),
}

impl<P: Storage> Load<P> {
    /// Returns the result if the backend need not, or must not, be called.
    pub(super) async fn wait_for_lease<B: Backend>(
        &mut self,
        request: &mut B::Request,
    ) -> Option<LoadResult<P>>
    where
        P: Serves<B>,
    {
        let (query, began) = (self.query.clone(), self.stamp.checked_at);
        let mut lookup = self.uses_redis().then(|| self.redis_lookup(&query.cache.0))??;
        loop {
            // The request is borrowed uniquely, since it need not be `Sync`.
            let (query, request) = (&query, &mut *request);
            let is_right_variant = move |entry: &_| query.other_variant(&*request, entry).is_none();
            match self.ask_redis(&mut lookup, is_right_variant, began).await {
                LeaseStep::CallBackend => return None,
                LeaseStep::Finish(result) => return Some(result),
                LeaseStep::Wait => lookup.pause().await,
            }
        }
    }

    /// Redis's entry, if that is fresh. This takes no lease, and the load goes no further.
    pub async fn find_in_redis(mut self: Box<Self>) -> Option<SharedEntry<P>> {
        let cache = self.query.cache.clone();
        let found = self.redis_lookup(&cache.0)?.find().await?;
        match self.adopt(found, |_| true) {
            ControlFlow::Break(LoadResult::Loaded { entry, .. }) => Some(entry),
            _ => None,
        }
    }

    pub(super) fn uses_redis(&self) -> bool {
        self.query.cache.0.store.shared_tier().is_some()
            && self.query.policy.mode.stores_values
            && self.attempt.is_some()
    }

    /// `None` if there is no Redis, or it is down. `parts` is this load's own cache.
    pub fn redis_lookup<'a>(&mut self, parts: &'a CacheParts<P>) -> Option<RedisLookup<'a>> {
        let (store, redis) = (&parts.store, parts.store.shared_tier()?);
        let Some(entry) = parts.entry_digest(&self.query.key) else {
            redis.report_unusable(CodecError::Unserializable);
            return None;
        };
        if let Some(strength) = self.missed_invalidation() {
            drop(store.invalidate(Change::of_key(self.digest, strength).into(), None));
            self.stamp = Stamp::new(self.stamp.name, store.table.generation(), self.stamp.checked_at);
        }
        // A copy that is only too long unconfirmed is as good as new, if Redis still has it.
        let is_due = |previous: &&Entry<_, _>| {
            let now = self.stamp.checked_at;
            now >= previous.expiry.fresh_until || store.freshness(previous, now) == Freshness::Fresh
        };
        let known = self.previous.as_deref().filter(is_due).and_then(|previous| previous.copy);
        redis.lookup(EntryKey { entry, name: self.digest }, &self.stamp, known)
    }

    /// An equal key that serializes differently may have been invalidated. Redis has not heard of that for this one.
    fn missed_invalidation(&self) -> Option<Strength> {
        let parts = &self.query.cache.0;
        parts.store.table.missed_by(self.stamp.name, parts.alias(self.query.hash)?)
    }

    /// Asks for the key's entry and, unless that is fresh, for the lease. The load has been asking since `began`.
    pub async fn ask_redis(
        &mut self,
        lookup: &mut RedisLookup<'_>,
        mut is_right_variant: impl FnMut(&Entry<P::Key, P::Value>) -> bool,
        began: Moment,
    ) -> LeaseStep<P> {
        // The flight's first attempt has dealt with the lease, but another node may have stored the value since.
        if self.attempt().is_some_and(Attempt::is_hedge) {
            let result =
                lookup.find().await.and_then(|found| self.adopt(found, is_right_variant).break_value());
            return result.map_or(LeaseStep::CallBackend, LeaseStep::Finish);
        }
        let lease = loop {
            let parts = &self.query.cache.0;
            let may_join = |wait| {
                wait >= parts.compute_hedge_delay(self.timing)
                    && parts.may_hedge(self.timing.route, Moment::now())
            };
            let joins_lease = lookup.lease_wait().is_some_and(may_join);
            match lookup.ask(joins_lease).await {
                RedisAnswer::Found(found) => {
                    if let ControlFlow::Break(result) = self.adopt(found, &mut is_right_variant) {
                        return LeaseStep::Finish(result);
                    }
                }
                RedisAnswer::Acquired(lease) => break Some(lease),
                RedisAnswer::NoLease => break None,
                RedisAnswer::Held => {
                    return self.end_lease_wait(began).map_or(LeaseStep::Wait, LeaseStep::Finish);
                }
            }
        };
        self.renew_stamp();
        self.min_version = lookup.min_version();
        self.attempt().inspect(|attempt| attempt.set_lease(lease));
        LeaseStep::CallBackend
    }

    /// The result of a load that has waited for another node since `began`, if it must stop waiting.
    fn end_lease_wait(&self, began: Moment) -> Option<LoadResult<P>> {
        let demand = self.get_demand(None);
        match Deadline::new(self.query.cache.0.settings.load_timeout, began).resolve(demand) {
            _ if demand <= Demand::Abandoned => Some(LoadResult::Abandoned),
            Some((time, _)) if Moment::now() < time => None,
            Some((_, Interruption::Failed(error))) => Some(LoadResult::failed(error)),
            Some(_) => Some(LoadResult::Abandoned),
            None => None,
        }
    }

    /// Brings Redis's entry into memory. Breaks if that is all that this load need do.
    fn adopt(
        &mut self,
        found: RedisEntry,
        is_right_variant: impl FnOnce(&Entry<P::Key, P::Value>) -> bool,
    ) -> ControlFlow<LoadResult<P>> {
        let (parts, now) = (&*self.query.cache.0, Moment::now());
        let decoded =
            parts.decode(found.record, found.anchor).inspect_err(|&error| report_unusable(parts, error));
        // This node may have loaded a later value while it was cut off.
        let decoded = decoded.ok().filter(|decoded| {
            self.previous.as_ref().is_none_or(|previous| {
                previous.copy == Some(found.copy) || previous.expiry.dated <= decoded.expiry.dated
            })
        });
        let Some(decoded) = decoded else { return ControlFlow::Continue(()) };
        // Redis does not know of an alias that has been invalidated during this flight.
        let generation =
            if self.missed_invalidation().is_some() { self.stamp.generation() } else { u64::MAX };
        let mut stamp = Stamp::new(self.stamp.name, found.generation.min(generation), found.checked_at);
        stamp.tags = decoded.tags;
        let expiry = if found.is_expired { decoded.expiry.expired() } else { decoded.expiry };
        let key = (self.query.key.clone(), self.query.hash);
        let entry =
            parts.new_entry(key, decoded.kind, Some(decoded.value), (stamp, Some(found.copy)), expiry);
        parts.insert(entry.clone());
        parts.history.note_success(self.query.hash);
        if now < expiry.fresh_until {
            parts.back_offs.record_success(&self.query.key, now);
            return ControlFlow::Break(LoadResult::Loaded { entry, source: Source::Redis });
        }
        if !is_right_variant(&entry) {
            return ControlFlow::Break(LoadResult::Declined);
        }

        self.timing.key_load_time = expiry.load_time();
        let can_be_served = parts.store.freshness(&entry, now) == Freshness::StaleWhileRevalidate;
        let followers_have_it =
            self.flight().is_some_and(|flight| flight.status.stale_copy.set(entry.clone()).is_ok());
        if let Some(replaced) = self.previous.replace(entry).filter(|_| self.is_refresh) {
            replaced.activity.resume_refreshes();
        }
        if self.is_refresh || (can_be_served && followers_have_it) {
            self.make_refresh(None);
        }
        ControlFlow::Continue(())
    }
}

fn report_unusable<P: Storage>(parts: &CacheParts<P>, error: CodecError) {
    parts.store.redis.as_ref().inspect(|redis| redis.report_unusable(error));
}

/// Ends the lease as the load ended. A lease that is only dropped leaves Redis's entry alone.
pub fn release<P: Storage>(parts: &CacheParts<P>, lease: Lease, result: &LoadResult<P>) {
    let release = match result {
        LoadResult::Loaded { entry, source: Source::Stored } => {
            match parts.store.encode(entry, entry.expiry, lease.anchor()) {
                Ok(record) => Release::Fill { record, generation: entry.stamp.generation() },
                Err(error) => {
                    report_unusable(parts, error);
                    Release::Remove
                }
            }
        }
        LoadResult::Loaded { source: Source::NotStored, .. } => Release::Remove,
        LoadResult::Unshared => Release::Private,
        _ => return,
    };
    lease.release(release);
}
