//! One caller's view of a read: its next step, what it may take from a load's result, and the reply that it gets.

use super::{
    attempts::{Attempt, LoadTiming, Waiter},
    back_off::{BackOff, PauseEffect},
    call::{Backend, BackendReply, Serves},
    context::{LoadContext, Provenance},
    flight::{LoadFlight, LoadResult, SharedEntry, Source},
    load::Load,
    lookup::{Hit, Lookup, Miss, Query, WithProvenance},
    plans::RefreshKind,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{MissReason, Served},
    protocol::caching::{Annotation, Audience, Caller, Storage},
    single_flight::Role,
    store::{entry::Entry, tiers::EntryState},
};
use std::{future::pending, marker::PhantomData, sync::Arc};
use tokio::time::sleep_until;

/// After this many loads have declined, a caller stops following others, who would otherwise go one by one.
const MAX_DECLINED: u8 = 3;

pub type ReadReply<P, B> = WithProvenance<BackendReply<P, B>>;

/// What a [`Reader`] does next.
pub enum Step<P: Storage, R> {
    Reply {
        reply: WithProvenance<R>,
        /// A hit's entry, if that is due for a refresh.
        refresh: Option<(SharedEntry<P>, RefreshKind)>,
    },
    /// The backend's answer to this request would not be the whole value.
    Bypass,
    /// The caller runs this load, as the leader of a flight or alone.
    Load(Box<Load<P>>),
    Follow(Arc<LoadFlight<P>>),
}

pub struct Reader<P: Storage, B> {
    pub query: Arc<Query<P>>,
    pub caller: P::Caller,
    pub started: Moment,
    /// The generation when the request started.
    generation: u64,
    /// The copy that the last lookup found too old to serve.
    pub previous: Option<SharedEntry<P>>,
    /// Why the first lookup found no answer. Only a layer that stores values says so.
    pub miss_reason: Option<MissReason>,
    timing: LoadTiming,
    /// Its interest in the last flight that it has led or followed.
    waiter: Option<Waiter<P>>,
    /// How many of the loads that it followed were [declined](LoadResult::Declined).
    declined: u8,
    /// It has followed a load whose answer was not for others.
    loads_alone: bool,
    backend: PhantomData<fn(B)>,
}

impl<P: Serves<B>, B: Backend> Reader<P, B> {
    pub fn new(query: Arc<Query<P>>, caller: P::Caller, request: &B::Request, started: Moment) -> Self {
        let generation = query.cache.0.store.table.generation();
        Self {
            timing: LoadTiming::new::<P::Key, P::Value>(query.cache.0.route(request), None),
            waiter: None,
            query,
            caller,
            started,
            generation,
            previous: None,
            miss_reason: None,
            declined: 0,
            loads_alone: false,
            backend: PhantomData,
        }
    }

    /// Looks in memory, and on a miss leads or follows the key's flight. `context` makes the context of a new
    /// load, given the flight's context if the load is a further attempt.
    pub fn next_step(
        &mut self,
        request: &B::Request,
        context: impl Fn(&Arc<Query<P>>, Option<&LoadContext>) -> LoadContext,
        now: Moment,
    ) -> Step<P, BackendReply<P, B>> {
        let Query { cache, policy, key, hash, .. } = &*self.query;
        let guard = cache.0.store.memory.guard();
        let miss = match cache.0.lookup(policy.mode, (key, *hash), request, &guard) {
            Lookup::Hit(hit) => {
                let refresh = hit.refresh_due(policy, &self.caller).map(|kind| (hit.entry.clone(), kind));
                return Step::Reply { reply: self.reply_with(hit), refresh };
            }
            Lookup::Miss(miss) => miss,
        };
        let Miss { variant, entry, previous, is_uncacheable } = miss;
        let variant = variant.map(|key| self.query.for_variant(key));
        if policy.mode.stores_values && self.miss_reason.is_none() {
            let Query { key, hash, .. } = &**variant.as_ref().unwrap_or(&self.query);
            let reason = cache.0.miss_reason((key, *hash), variant.is_some(), entry.map(|entry| &**entry));
            tracing::debug!(
                cache = cache.0.name,
                route = cache.0.protocol.circuit(request).as_deref(),
                reason = reason.as_str(),
                "missed in memory"
            );
            self.miss_reason = Some(reason);
        }
        self.previous = previous.cloned();
        self.timing.key_load_time = entry.map_or(self.timing.key_load_time, |entry| entry.expiry.load_time());
        drop(guard);
        if let Some(query) = variant {
            self.query = query;
        }

        let (query, previous) = (&self.query, self.previous.clone());
        if query.cache.0.rules_out(&query.key) {
            return Step::Reply { reply: self.reject(Error::Absent(None), Served::Filtered), refresh: None };
        }
        if !self.caller.can_fill() {
            return Step::Bypass;
        }
        let new_load = |audience, previous, flight_context| {
            Load::new(query, audience, previous, self.timing, context(query, flight_context), now)
        };
        if is_uncacheable || self.loads_alone || self.declined >= MAX_DECLINED {
            return Step::Load(new_load(Audience::Caller, previous, None));
        }
        let back_off = self.find_back_off(request, now);
        if let Some(reply) = back_off.as_ref().and_then(|back_off| self.reply_during(back_off, request)) {
            return Step::Reply { reply, refresh: None };
        }
        if !query.policy.mode.coalesces {
            return Step::Load(new_load(Audience::LaterCallers, previous, None));
        }
        let mut load = match query.join_flight(|| context(query, None)) {
            Role::Leader(guard) => match Load::lead(query, guard, previous, self.timing, now) {
                Some(load) => load,
                // Memory has got the answer since the lookup.
                None => return self.next_step(request, context, now),
            },
            Role::Follower(flight) => match self.try_hedge(&flight, now) {
                Some(attempt) => {
                    new_load(Audience::Waiters, previous, Some(&flight.status.context)).with_attempt(attempt)
                }
                None => {
                    self.waiter = Some(Waiter::follow(&flight));
                    return Step::Follow(flight);
                }
            },
        };
        load.start_at =
            back_off.filter(|back_off| back_off.effect == PauseEffect::Delay).map(|back_off| back_off.until);
        self.waiter = load.attempt().map(Attempt::register_caller);
        Step::Load(load)
    }

    /// The key's backoff, if it applies to `request`.
    fn find_back_off(&self, request: &B::Request, now: Moment) -> Option<Arc<BackOff<P>>> {
        let Query { cache, policy, key, hash, .. } = &*self.query;
        cache.0.back_offs.get(key, now).filter(|back_off| {
            let response = back_off.failure.response.as_ref();
            policy.mode.stores_values
                && response.is_none_or(|response| self.query.other_variant(request, response).is_none())
                && back_off.holds_for(cache.0.protocol.client_kind(request))
                && !cache.0.store.is_invalidated(&back_off.failure.stamp, *hash)
        })
    }

    /// A stale entry or the last failure. `None` if the caller may load.
    fn reply_during(&self, back_off: &BackOff<P>, request: &B::Request) -> Option<ReadReply<P, B>> {
        let BackOff { failure, effect, .. } = back_off;
        let evicted = failure.previous.as_ref().filter(|previous| {
            self.previous.is_none() && self.query.other_variant(request, previous).is_none()
        });
        self.stale_if_error(evicted).or_else(|| {
            (*effect == PauseEffect::Reject)
                .then(|| self.failure(&failure.error, failure.response.as_ref(), Served::BackedOff))
        })
    }

    /// A caller who gets a stale entry after the hedge delay adds no attempt.
    fn adds_attempts(&self, flight: &LoadFlight<P>, now: Moment) -> bool {
        let Query { cache, policy, .. } = &*self.query;
        let stale = self.previous.as_ref().or(flight.status.stale_copy.get());
        cache.0.settings.hedges
            && (policy.lifetime.soft_timeout.is_some()
                || stale.is_none_or(|stale| cache.0.store.classify_fallback(stale, now).is_none())
                || now >= self.stale_deadline(self.timing))
    }

    fn try_hedge(&self, flight: &Arc<LoadFlight<P>>, now: Moment) -> Option<Attempt<P>> {
        let parts = &self.query.cache.0;
        let is_allowed = |first_call: Moment| {
            parts.settings.load_timeout.is_none_or(|timeout| now < first_call + timeout)
                && parts.may_hedge(self.timing.route, now)
        };
        self.adds_attempts(flight, now)
            .then(|| Attempt::try_hedge(flight, parts.compute_hedge_delay(self.timing), is_allowed, now))?
    }

    /// Returns when this follower should take its next step again, since it may then add an attempt to `flight`.
    pub async fn wait_for_hedge_time(&self, flight: &LoadFlight<P>) {
        let (parts, now) = (&self.query.cache.0, Moment::now());
        let Some(waiter) = self.waiter.as_ref().filter(|_| parts.settings.hedges) else {
            return pending().await;
        };
        let time = waiter.get_hedge_time(parts.compute_hedge_delay(self.timing), now);
        let time =
            if self.adds_attempts(flight, now) { time } else { time.max(self.stale_deadline(self.timing)) };
        sleep_until(time.instant()).await;
    }

    /// Returns one hedge delay or less after this caller's own attempt has ended, and no sooner than one after `since`.
    pub async fn wait_after_own_attempt(&self, since: Moment) {
        let delay = self.query.cache.0.compute_hedge_delay(self.timing);
        sleep_until((since + delay).instant()).await;
        while self.waiter.as_ref().is_some_and(Waiter::has_running_attempt) {
            tokio::time::sleep(delay).await;
        }
    }

    /// Whether the last flight has ended with the result of this caller's own attempt.
    pub fn has_own_result(&self) -> bool {
        self.waiter.as_ref().is_some_and(Waiter::has_own_result)
    }

    /// Waits for `flight`, to which this caller has given its request. Returns a reply if another attempt succeeds
    /// first, with a value that needs no comparison with that request.
    pub async fn wait_for_other_attempt(&self, flight: &LoadFlight<P>) -> Option<ReadReply<P, B>> {
        let Some(LoadResult::Loaded { entry, source }) = flight.result().await else { return None };
        let is_usable = !self.has_own_result()
            && !entry.value.as_ref().is_some_and(P::has_variants)
            && self.is_new_enough(entry, *source);
        is_usable.then(|| self.replay(entry, *source, label_as_follower(*source)))
    }

    /// Takes the result of a load that did not carry this request. `None` if the caller must start again.
    pub fn reply_as_follower(
        &mut self,
        result: &LoadResult<P>,
        request: &B::Request,
    ) -> Option<ReadReply<P, B>> {
        match result {
            LoadResult::Loaded { entry, source } => {
                if let Some(key) = self.query.other_variant(request, entry) {
                    self.query = self.query.for_variant(key);
                    return None;
                }
                let served = label_as_follower(*source);
                return self.is_new_enough(entry, *source).then(|| self.replay(entry, *source, served));
            }
            LoadResult::Failed { error, answer, previous } => {
                let [answer, previous] = [answer, previous].map(|entry| {
                    entry.as_ref().filter(|entry| self.query.other_variant(request, entry).is_none())
                });
                let failure =
                    || (!error.is_leaders_timeout()).then(|| self.failure(error, answer, Served::Coalesced));
                let reply = self.stale_if_error(previous).or_else(failure);
                self.declined += u8::from(reply.is_none());
                return reply;
            }
            LoadResult::Unshared => self.loads_alone = true,
            LoadResult::Declined => self.declined += 1,
            LoadResult::Abandoned => {}
        }
        None
    }

    fn is_new_enough(&self, entry: &Entry<P::Key, P::Value>, source: Source) -> bool {
        // A load that began after this request is new enough for it, whatever has been invalidated since.
        let was_invalidated = entry.stamp.generation() < self.generation
            && self.query.cache.0.store.is_invalidated(&entry.stamp, entry.hash);
        // A stored entry may have expired after the leader read it and before this request started.
        let has_expired = matches!(source, Source::Redis | Source::InnerLayer)
            && entry.stamp.checked_at < self.started
            && entry.expiry.revalidate_until <= self.started;
        let has_lapsed =
            self.query.cache.0.store.trust.has_lapsed(entry.stamp.checked_at, entry.hash, self.started);
        !was_invalidated && !has_expired && !has_lapsed
    }

    /// Answers the caller whose request went into the load. It has no reply of its `own` if the load was cut
    /// short, or was a batch.
    pub fn reply_as_leader(&self, own: Option<ReadReply<P, B>>, result: &LoadResult<P>) -> ReadReply<P, B> {
        let served = match result {
            LoadResult::Failed { previous, .. } => match self.stale_if_error(previous.as_ref()) {
                Some(stale) => return stale,
                None => Served::Failed,
            },
            LoadResult::Loaded { source: Source::Redis, .. } => Served::Redis,
            LoadResult::Loaded { source: Source::Stored, .. } => Served::Stored,
            LoadResult::Unshared => Served::Private,
            LoadResult::Loaded { .. } | LoadResult::Declined | LoadResult::Abandoned => Served::Unstored,
        };
        match (own, result) {
            (Some(own), LoadResult::Loaded { entry, source }) => {
                self.own_reply(own.reply, served, provenance(entry, *source))
            }
            (Some(own), _) => self.own_reply(own.reply, served, own.provenance),
            (None, LoadResult::Loaded { entry, source }) => self.replay(entry, *source, served),
            (None, LoadResult::Failed { error, answer, .. }) => self.failure(error, answer.as_ref(), served),
            (None, _) => self.reject(Error::failed(), served),
        }
    }

    /// Answers with the backend's own failure if that can be shared, and otherwise with the error.
    fn failure(&self, error: &Error, answer: Option<&SharedEntry<P>>, served: Served) -> ReadReply<P, B> {
        match answer {
            Some(answer) if !error.is_rejection() => self.replay(answer, Source::NotStored, served),
            _ => self.reject(error.clone(), served),
        }
    }

    /// Whether a stale copy can turn up during a load, so that [`stale_copy`](Self::stale_copy) is worth waiting for.
    pub fn may_get_a_stale_copy(&self) -> bool {
        let Query { cache, policy, .. } = &*self.query;
        self.previous.is_some() || (policy.mode.stores_values && cache.0.store.shared_tier().is_some())
    }

    /// When this caller stops waiting for a load, if it has a stale entry.
    fn stale_deadline(&self, timing: LoadTiming) -> Moment {
        let Query { cache, policy, .. } = &*self.query;
        self.started + policy.lifetime.soft_timeout.unwrap_or_else(|| cache.0.compute_hedge_delay(timing))
    }

    /// Returns once a stale entry can end the wait for `flight`: at once if the flight has one that is a hit, and
    /// otherwise at the [deadline](Self::stale_deadline). The flight then runs on as a refresh.
    pub async fn stale_copy(
        &self,
        flight: &LoadFlight<P>,
        is_right_variant: impl FnMut(&Entry<P::Key, P::Value>) -> bool,
    ) -> ReadReply<P, B> {
        let Some(reply) = self.wait_for_stale_entry(flight, is_right_variant).await else {
            return pending().await;
        };
        flight.status.attempts.lock().mark_as_refresh();
        reply
    }

    async fn wait_for_stale_entry(
        &self,
        flight: &LoadFlight<P>,
        mut is_right_variant: impl FnMut(&Entry<P::Key, P::Value>) -> bool,
    ) -> Option<ReadReply<P, B>> {
        if self.previous.is_some()
            && tokio::time::timeout_at(
                self.stale_deadline(self.timing).instant(),
                flight.status.stale_copy.wait(),
            )
            .await
            .is_err()
            && let Some(reply) = self.stale_if_error(None)
        {
            return Some(reply);
        }
        let entry = Some(flight.status.stale_copy.wait().await).filter(|entry| is_right_variant(entry));
        if let Some(entry) = entry
            && let EntryState::Hit { served, now } = self.query.cache.0.store.state_of(entry)
        {
            return Some(self.serve(Hit { entry, served, now }));
        }
        // An entry from Redis brings the key's load time.
        let timing =
            LoadTiming::new(self.timing.route, entry.or(self.previous.as_ref()).map(|entry| &**entry));
        sleep_until(self.stale_deadline(timing).instant()).await;
        self.stale_if_error(entry)
    }

    /// Answers with `newer`, or else with the caller's own previous copy, if that may stand in for a failure. The check
    /// is made now, since the wait may have outlasted the copy or seen it invalidated.
    pub fn stale_if_error(&self, newer: Option<&SharedEntry<P>>) -> Option<ReadReply<P, B>> {
        let (entry, now) = (newer.or(self.previous.as_ref())?, Moment::now());
        let served = self.query.cache.0.store.classify_fallback(entry, now)?;
        Some(self.serve(Hit { entry, served, now }))
    }

    pub fn reject(&self, error: Error, served: Served) -> ReadReply<P, B> {
        self.own_reply(self.query.cache.0.protocol.reject(error), served, Provenance::default())
    }

    fn replay(&self, entry: &SharedEntry<P>, source: Source, served: Served) -> ReadReply<P, B> {
        // Only HTTP and gRPC report an age.
        let now = if P::IS_KEYED { self.started } else { Moment::now() };
        WithProvenance { provenance: provenance(entry, source), ..self.serve(Hit { entry, served, now }) }
    }

    /// Answers with an entry that did not come from a lookup, which counts its own hits.
    fn serve(&self, hit: Hit<'_, P>) -> ReadReply<P, B> {
        self.query.cache.0.telemetry.served(hit.served, self.timing.route);
        self.reply_with(hit)
    }

    fn reply_with(&self, hit: Hit<'_, P>) -> ReadReply<P, B> {
        let provenance = Provenance::stored(hit.stored_until());
        WithProvenance { reply: hit.reply(&self.query.cache.0.protocol, &self.caller), provenance }
    }

    /// Answers with a reply that is this caller's own.
    fn own_reply(
        &self,
        mut reply: BackendReply<P, B>,
        served: Served,
        provenance: Provenance,
    ) -> ReadReply<P, B> {
        self.query.cache.0.telemetry.served(served, self.timing.route);
        self.query.cache.0.protocol.annotate(&mut reply, Annotation::Served(served));
        WithProvenance { reply, provenance }
    }
}

fn label_as_follower(source: Source) -> Served {
    if source == Source::Redis { Served::Redis } else { Served::Coalesced }
}

fn provenance<K, V>(entry: &Entry<K, V>, source: Source) -> Provenance {
    let is_stored = matches!(source, Source::Redis | Source::Stored | Source::InnerLayer);
    Provenance {
        stored_until: is_stored.then_some(entry.expiry.revalidate_until),
        do_not_store: source == Source::DoNotStore,
    }
}
