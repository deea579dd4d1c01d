//! One attempt to get a key's value: ask Redis, wait for the lease, call the backend, and store the answer.

mod finish;
mod lease;
mod slow_body;

pub use lease::LeaseStep;

use super::{
    advisor::PendingMiss,
    attempts::{
        Attempt, Demand, FirstCall, LoadTiming,
        supervisor::{Deadline, Interruption, supervise},
    },
    call::{Backend, BackendReply, Call, Serves},
    context::{LoadContext, Notes},
    do_not_store,
    flight::{LoadFlight, LoadGuard, LoadResult, SharedEntry},
    handle::CacheParts,
    lookup::{Query, WithProvenance},
    plans::RefreshPause,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{Digest, Name, Outcome},
    protocol::caching::{Audience, Capture, Captured, Delivery, Storage},
    store::entry::Stamp,
    telemetry::RouteLabel,
};
use std::{pin::pin, sync::Arc, task::Waker};
use tokio::{sync::OwnedSemaphorePermit, task::JoinHandle};
use tracing::{Instrument, Span};

/// It is boxed wherever it goes, since it is moved several times.
pub struct Load<P: Storage> {
    pub query: Arc<Query<P>>,
    context: LoadContext,
    /// `None` if nobody else may wait for this load.
    attempt: Option<Attempt<P>>,
    audience: Audience,
    /// The copy that this load is to replace.
    previous: Option<SharedEntry<P>>,
    /// The digest of the key's name.
    digest: Digest,
    /// It is taken before the backend is called, so that any later invalidation wins.
    stamp: Stamp,
    timing: LoadTiming,
    /// The end of the key's backoff, if the load must wait for that.
    pub start_at: Option<Moment>,
    /// The lowest version that Redis will store.
    min_version: Option<u64>,
    client_kind: u64,
    is_refresh: bool,
    /// It reloads an unconfirmed entry, so it runs only if the limit has spare capacity.
    is_optional: bool,
    /// It shares its call with other keys, any of which may be what makes that fail.
    pub is_one_of_many: bool,
    _refresh_permit: Option<OwnedSemaphorePermit>,
    pause: Option<RefreshPause<P::Key, P::Value>>,
}

/// What a load has for the caller who started it. That is nothing if it timed out or panicked.
pub type OwnAnswer<P, B> = Option<Delivery<WithProvenance<BackendReply<P, B>>, Call<B>>>;

impl<P: Storage> Load<P> {
    /// The load of the flight that `guard` leads. `None` if the key's last load ended between the lookup that
    /// found `previous` and the start of this flight, so that memory has the answer now.
    pub fn lead(
        query: &Arc<Query<P>>,
        guard: LoadGuard<P>,
        previous: Option<SharedEntry<P>>,
        timing: LoadTiming,
        now: Moment,
    ) -> Option<Box<Self>> {
        if query.has_newer_entry(previous.as_ref()) {
            guard.complete(|| LoadResult::Abandoned);
            return None;
        }
        let context = guard.flight().status.context.clone();
        Some(
            Self::new(query, Audience::Waiters, previous, timing, context, now)
                .with_attempt(Attempt::first(guard, now)),
        )
    }

    /// Makes it one of a flight's attempts.
    pub fn with_attempt(mut self: Box<Self>, attempt: Attempt<P>) -> Box<Self> {
        self.attempt = Some(attempt);
        self
    }

    /// A load with no flight, so nobody else waits for it and it takes no lease.
    #[inline]
    pub fn new(
        query: &Arc<Query<P>>,
        audience: Audience,
        previous: Option<SharedEntry<P>>,
        timing: LoadTiming,
        context: LoadContext,
        now: Moment,
    ) -> Box<Self> {
        let digest = query.cache.0.name_digest(&query.key);
        let stamp = Stamp::new(Name::of_key(digest), query.cache.0.store.table.generation(), now);
        Box::new(Self {
            query: query.clone(),
            context,
            attempt: None,
            audience,
            previous,
            digest,
            stamp,
            timing,
            start_at: None,
            min_version: None,
            client_kind: 0,
            is_refresh: false,
            is_optional: false,
            is_one_of_many: false,
            _refresh_permit: None,
            pause: None,
        })
    }

    pub fn attempt(&self) -> Option<&Attempt<P>> {
        self.attempt.as_ref()
    }

    pub fn flight(&self) -> Option<&Arc<LoadFlight<P>>> {
        self.attempt().map(Attempt::flight)
    }

    /// A load without a flight is aborted when its caller leaves. `waker` is woken when the demand falls.
    pub fn get_demand(&self, waker: Option<&Waker>) -> Demand {
        self.attempt().map_or(Demand::OwnCaller, |attempt| attempt.get_demand(waker))
    }

    /// From now on callers get the previous copy, and do not wait for this load.
    pub fn make_refresh(&mut self, permit: Option<OwnedSemaphorePermit>) {
        self.is_refresh = true;
        self._refresh_permit = permit.or(self._refresh_permit.take());
        if let (Some(previous), Some(attempt)) = (&self.previous, &self.attempt) {
            attempt.flight().status.attempts.lock().mark_as_refresh();
            let _ = attempt.flight().status.stale_copy.set(previous.clone());
            self.pause = Some(RefreshPause::new(previous.clone()));
        }
    }

    pub fn is_refresh(&self) -> bool {
        self.is_refresh
    }

    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    /// Fixes the conditions of the backend call that starts at `began`. Returns when the flight's first call started.
    pub fn begin_call(&mut self, began: Moment) -> Moment {
        let store = &self.query.cache.0.store;
        self.is_optional =
            self.previous.as_ref().is_some_and(|previous| store.is_unconfirmed(previous, began));
        let Some(attempt) = &self.attempt else { return began };
        let own = FirstCall { began, generation: self.stamp.generation(), min_version: self.min_version };
        let first = attempt.begin_call(own);
        self.stamp = Stamp::new(self.stamp.name, first.generation, self.stamp.checked_at);
        self.min_version = first.min_version;
        first.began
    }

    /// Runs the whole load in a task of its own.
    pub fn spawn<B: Backend>(
        self: Box<Self>,
        call: Call<B>,
        caller: P::Caller,
        span: Span,
    ) -> JoinHandle<(OwnAnswer<P, B>, LoadResult<P>)>
    where
        P: Serves<B>,
    {
        if self.uses_redis() || self.start_at.is_some() {
            return tokio::spawn(self.wait_and_load(call, caller).instrument(span));
        }
        // The box spares tokio several copies of the large future.
        let began = self.stamp.checked_at;
        tokio::spawn(Box::pin(self.load_from_backend(call, caller, began)).instrument(span))
    }

    /// Waits for the end of the backoff and for the lease, and calls the backend unless Redis has the value by then.
    async fn wait_and_load<B: Backend>(
        mut self: Box<Self>,
        mut call: Call<B>,
        caller: P::Caller,
    ) -> (OwnAnswer<P, B>, LoadResult<P>)
    where
        P: Serves<B>,
    {
        if let Some(start_at) = self.start_at {
            tokio::time::sleep_until(start_at.instant()).await;
            self.renew_stamp();
        }
        if let Some(result) = self.wait_for_lease::<B>(&mut call.request).await {
            return (Some(Delivery::Resend(call)), self.finish(result));
        }
        // It is boxed so that a hit in Redis does not pay for its size.
        Box::pin(self.load_from_backend(call, caller, Moment::now())).await
    }

    async fn load_from_backend<B: Backend>(
        mut self: Box<Self>,
        call: Call<B>,
        caller: P::Caller,
        began: Moment,
    ) -> (OwnAnswer<P, B>, LoadResult<P>)
    where
        P: Serves<B>,
    {
        self.client_kind = self.query.cache.0.protocol.client_kind(&call.request);
        let first_began = self.begin_call(began);
        let ended = {
            let parts = &self.query.cache.0;
            // The user's timeout bounds the wait of every caller, so a later attempt does not restart it.
            let timeout_start = if parts.settings.load_timeout.is_some() { first_began } else { began };
            let deadline = Deadline::new(parts.settings.load_timeout, timeout_start);
            // It is pinned here, so that its wrappers do not each copy it.
            let calling = pin!(Some(self.call_backend(call, &caller, timeout_start, began)));
            supervise(calling, parts.route_loads(self.timing.route), deadline, self.is_optional, |waker| {
                self.get_demand(Some(waker))
            })
            .await
        };
        match ended {
            Ok((delivery, Outcome::Unfinished(rest), notes)) => {
                tokio::spawn(self.finish_slow_body(rest, notes, began).in_current_span());
                (Some(delivery), LoadResult::Abandoned)
            }
            Ok((delivery, outcome, notes)) => {
                let (is_resent, now) = (matches!(delivery, Delivery::Resend(_)), Moment::now());
                if self.query.policy.mode.stores_values {
                    self.query.cache.0.telemetry.load_time(now.since(began));
                }
                (Some(delivery), self.store(outcome, notes, is_resent, began..now))
            }
            Err(interruption) => (None, self.interrupt(interruption)),
        }
    }

    /// Restamps a load that has waited, so that no invalidation so far can overtake it.
    fn renew_stamp(&mut self) {
        self.stamp = Stamp::new(self.stamp.name, self.query.cache.0.store.table.generation(), Moment::now());
    }

    async fn call_backend<B: Backend>(
        &self,
        Call { mut request, mut backend }: Call<B>,
        caller: &P::Caller,
        timeout_start: Moment,
        began: Moment,
    ) -> (Delivery<WithProvenance<BackendReply<P, B>>, Call<B>>, Outcome<P::Value>, Notes)
    where
        P: Serves<B>,
    {
        let (CacheParts { protocol, store, advisor, settings, .. }, policy) =
            (&*self.query.cache.0, &self.query.policy);
        // The copy may have been invalidated while this load waited for another node.
        let previous = self.previous.as_ref().filter(|previous| store.expiry(previous).is_some());
        let mut previous = previous.and_then(|previous| previous.value.as_ref());
        let miss = (policy.mode.stores_values && !self.is_refresh).then(|| {
            advisor.begin_miss(protocol.circuit(&request).as_deref(), || protocol.suspects(&request))
        });
        loop {
            let memo = protocol.prepare(&mut request, previous, self.audience);
            let timeout = settings.load_timeout.map(|timeout| (timeout_start, timeout));
            let mut context = self.context.calling::<B::Request>(timeout, self.is_optional);
            context.is_background |= self.is_refresh;
            context.is_neutral |= P::made_neutral(&memo);

            let mut reply = context.scope(async { protocol.adapt(backend.call(request).await) }).await;
            let mut notes = self.context.take_notes();
            notes.provenance.do_not_store |= do_not_store::has_extension(&mut reply);

            let capture = Capture {
                caller,
                previous,
                only_absences: !policy.mode.stores_values && !policy.mode.coalesces,
                began,
                wants_suspect: miss.as_ref().is_some_and(PendingMiss::is_sampled),
            };
            let Captured { delivery, outcome, suspect } = protocol.capture(reply, memo, capture).await;
            let delivery = match (delivery, &outcome) {
                (Delivery::Resend(own), Outcome::Outdated) => {
                    (request, previous) = (own, None);
                    continue;
                }
                (Delivery::Resend(request), _) => Delivery::Resend(Call { request, backend }),
                (Delivery::Reply(reply), _) => {
                    Delivery::Reply(WithProvenance { reply, provenance: notes.provenance })
                }
            };
            if let Some(miss) = miss.filter(|_| !outcome.is_failure()) {
                advisor.count_miss(miss, suspect);
            }
            return (delivery, outcome, notes);
        }
    }
}

impl<P: Storage> CacheParts<P> {
    /// Runs a backend call that belongs to no flight, and turns its panic or its timeout into an error.
    /// The timeout counts from `began`, and the default one applies only if `demand` is not the call's own caller.
    pub(super) async fn supervise_alone<T>(
        &self,
        began: Moment,
        demand: Demand,
        call: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let deadline = Deadline::new(self.settings.load_timeout, began);
        let ended =
            supervise(pin!(Some(call)), self.route_loads(RouteLabel::NONE), deadline, false, |_| demand)
                .await;
        ended.map_err(|interruption| match interruption {
            Interruption::Failed(error) => error,
            Interruption::Expired | Interruption::Cancelled => Error::Timeout,
        })
    }
}
