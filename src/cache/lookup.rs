//! Looking for a request's answer in memory. A hit allocates nothing of its own and waits for nothing.

use super::{
    advisor::Advisor,
    call::{Mode, Policy},
    context::{KeyId, LoadContext, OfCache, Provenance, Subject},
    flight::{LoadRole, LoadStatus, SharedEntry},
    handle::{Cache, CacheParts},
    history::History,
    plans::{self, RefreshKind},
};
use crate::{
    clock::Moment,
    policy::Served,
    protocol::caching::{Caching, Caller, Reply, Storage},
    store::{entry::Entry, eviction, memory::MemoryGuard, tiers::EntryState},
    telemetry::RouteLabel,
};
use std::{
    any::Any,
    borrow::Borrow,
    hash::Hash,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// One key that one layer wants from its cache. A caller and its load share it.
pub struct Query<P: Storage> {
    pub cache: Cache<P>,
    pub policy: Policy,
    /// The key of the request's variant, once an entry has shown that there are several.
    pub key: P::Key,
    pub hash: u64,
    /// The request's own key, whatever its variant.
    pub id: KeyId,
}

impl<P: Storage> Query<P> {
    pub fn new(cache: &Cache<P>, policy: &Policy, key: P::Key, id: KeyId) -> Arc<Self> {
        Arc::new(Self { cache: cache.clone(), policy: *policy, key, hash: id.0, id })
    }

    /// The context of this key's load, when that begins inside `outer`.
    pub fn context_in(self: &Arc<Self>, outer: &LoadContext) -> LoadContext {
        outer.enter(Subject::Key((self.id, self.clone()), self.policy.mode), P::IS_KEYED)
    }

    /// Tests the query of a load in a [`LoadContext`] for `key`.
    #[inline(always)]
    pub fn is_for<Q: Eq + ?Sized>(key: &Q) -> impl Fn(&dyn Any) -> bool
    where
        P::Key: Borrow<Q>,
    {
        move |query| {
            P::IS_KEYED && query.downcast_ref::<Self>().is_some_and(|query| query.key.borrow() == key)
        }
    }

    /// Sets this key apart from others in `context` with the same hash, since a user's `Hash` may skip a part.
    pub fn distinct_in(self: Arc<Self>, context: &LoadContext) -> Arc<Self> {
        let id = if P::IS_KEYED { context.distinct_id(self.id, Self::is_for(&self.key)) } else { self.id };
        if id == self.id {
            return self;
        }
        Arc::new(Self { cache: self.cache.clone(), key: self.key.clone(), id, ..*self })
    }

    pub fn for_variant(&self, key: P::Key) -> Arc<Self> {
        Arc::new(Self { cache: self.cache.clone(), hash: self.cache.0.store.hash(&key), key, ..*self })
    }

    /// Starts the key's flight in the `context` of its load, or finds the flight that is under way.
    pub fn join_flight(&self, context: impl FnOnce() -> LoadContext) -> LoadRole<P> {
        self.cache.0.flights.of(self.policy.mode).join(&self.key, self.hash, || LoadStatus::new(context()))
    }

    /// Whether memory can answer with an entry other than `previous`.
    pub fn has_newer_entry(&self, previous: Option<&SharedEntry<P>>) -> bool {
        let store = &self.cache.0.store;
        self.policy.mode.stores_values
            && store.memory.get(&self.key, self.hash, &store.memory.guard()).is_some_and(|entry| {
                previous.is_none_or(|previous| !Arc::ptr_eq(previous, entry))
                    && matches!(store.state_of(entry), EntryState::Hit { .. })
            })
    }

    /// The key of `request`'s variant, if `entry` holds another.
    pub fn other_variant<Req, Res, Err>(
        &self,
        request: &Req,
        entry: &Entry<P::Key, P::Value>,
    ) -> Option<P::Key>
    where
        P: Caching<Req, Res, Err>,
    {
        self.cache.0.protocol.variant(request, &entry.key, entry.value.as_ref()?)
    }
}

impl<P: Storage> OfCache for Query<P> {
    fn history(&self) -> &History {
        &self.cache.0.history
    }

    fn has_succeeded(&self) -> bool {
        let memory = &self.cache.0.store.memory;
        self.history().has_succeeded(self.hash) || memory.get(&self.key, self.hash, &memory.guard()).is_some()
    }
}

/// A reply, and where it came from.
pub struct WithProvenance<R> {
    pub reply: R,
    pub provenance: Provenance,
}

pub enum Lookup<'a, P: Storage> {
    Hit(Hit<'a, P>),
    Miss(Miss<'a, P>),
}

pub struct Miss<'a, P: Storage> {
    /// The key of the request's variant, if that is not the key that was looked up.
    pub variant: Option<P::Key>,
    /// Whatever memory has for the key.
    pub entry: Option<&'a SharedEntry<P>>,
    /// The copy that a load can revalidate or fall back on.
    pub previous: Option<&'a SharedEntry<P>>,
    /// The key's answers cannot be shared, so the caller loads its own.
    pub is_uncacheable: bool,
}

/// A stored entry that answers a request.
pub struct Hit<'a, P: Storage> {
    pub entry: &'a SharedEntry<P>,
    pub served: Served,
    pub now: Moment,
}

impl<P: Storage> Hit<'_, P> {
    /// Until when the entry may be served in this way.
    #[inline(always)]
    pub fn stored_until(&self) -> Moment {
        let expiry = &self.entry.expiry;
        if self.served == Served::StaleIfError { expiry.error_until } else { expiry.revalidate_until }
    }

    /// False for nearly every hit.
    #[inline(always)]
    pub fn may_be_due(&self) -> bool {
        plans::may_be_due(self.entry, self.served, self.now)
    }

    /// The refresh that this hit should start.
    #[inline(always)]
    pub fn refresh_due(&self, policy: &Policy, caller: &P::Caller) -> Option<RefreshKind> {
        if !self.may_be_due() || !caller.can_fill() {
            return None;
        }
        plans::refresh_due(self.entry, self.served, self.now, &policy.lifetime)
    }

    #[inline(always)]
    pub fn reply<Req, Res, Err>(&self, protocol: &P, caller: &P::Caller) -> Reply<P, Req, Res, Err>
    where
        P: Caching<Req, Res, Err>,
    {
        let value = self.entry.value.as_ref().expect("only the entry of an uncacheable key has no value");
        protocol.replay(value, caller, self.served, self.now.since(self.entry.expiry.dated))
    }
}

impl<P: Storage> CacheParts<P> {
    #[inline(always)]
    pub(super) fn key_id<Q: Hash + ?Sized>(&self, key: &Q) -> KeyId {
        KeyId(self.store.hash(key))
    }

    /// The entry of `request`'s variant, and that variant's key if it is not `key`.
    #[inline(always)]
    pub(super) fn find<'a, Q: Hash + Eq + ?Sized, Req, Res, Err>(
        &self,
        (key, hash): (&Q, u64),
        request: &Req,
        guard: &'a MemoryGuard<'_>,
    ) -> (Option<&'a SharedEntry<P>>, Option<P::Key>)
    where
        P: Caching<Req, Res, Err, Key: Borrow<Q>>,
    {
        let store = &self.store;
        let mut found = store.memory.get(key, hash, guard);
        let mut variant = None;
        while let Some(first) = found
            && let Some(key) =
                first.value.as_ref().and_then(|value| self.protocol.variant(request, &first.key, value))
        {
            eviction::count_hit(first);
            found = store.memory.get::<P::Key>(&key, store.hash(&key), guard);
            variant = Some(key);
        }
        (found, variant)
    }

    /// The route under which `request` is counted.
    #[inline]
    pub(super) fn route<Req, Res, Err>(&self, request: &Req) -> RouteLabel
    where
        P: Caching<Req, Res, Err>,
    {
        if P::IS_KEYED {
            RouteLabel::NONE
        } else {
            self.telemetry.routes.label(self.protocol.circuit(request).as_deref())
        }
    }

    /// An entry has one route, so only its first hit has to look that up.
    #[inline(always)]
    fn route_of_hit<Req, Res, Err>(&self, entry: &SharedEntry<P>, request: &Req) -> RouteLabel
    where
        P: Caching<Req, Res, Err>,
    {
        if P::IS_KEYED {
            return RouteLabel::NONE;
        }
        let mut route = RouteLabel(entry.route.load(Relaxed));
        if route == RouteLabel::NONE {
            std::hint::cold_path();
            route = self.route(request);
            entry.route.store(route.0, Relaxed);
        }
        route
    }

    /// A hit is counted here, and the caller makes its reply.
    #[inline(always)]
    pub(super) fn lookup<'a, Q: Hash + Eq + ?Sized, Req, Res, Err>(
        &self,
        mode: Mode,
        key: (&Q, u64),
        request: &Req,
        guard: &'a MemoryGuard<'_>,
    ) -> Lookup<'a, P>
    where
        P: Caching<Req, Res, Err, Key: Borrow<Q>>,
    {
        let store = &self.store;
        let (found, variant) = self.find(key, request, guard);
        let Some(entry) = found else {
            return Lookup::Miss(Miss { variant, entry: None, previous: None, is_uncacheable: false });
        };

        let state = store.state_of(entry);
        if let EntryState::Hit { served, now } = state
            && mode.stores(entry.kind)
        {
            if Advisor::samples_hit(self.telemetry.served(served, self.route_of_hit(entry, request))) {
                self.advisor.count_sampled_hit(self.protocol.circuit(request).as_deref());
            }
            if self.history.wants_hits() {
                self.history.note_hit(self.protocol.circuit(request).as_deref());
            }
            return Lookup::Hit(Hit { entry, served, now });
        }
        let is_uncacheable = matches!(state, EntryState::Uncacheable);
        let is_kept = (is_uncacheable || matches!(state, EntryState::Expired)) && entry.value.is_some();
        Lookup::Miss(Miss {
            variant,
            entry: found,
            previous: found.filter(|_| is_kept && mode.stores_values),
            is_uncacheable,
        })
    }
}
