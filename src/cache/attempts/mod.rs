//! The attempts of one flight, and the callers that wait for them.
//!
//! One backend call for each flight would let a single hung call fail every caller of a hot key. So once an attempt is
//! overdue, a waiter adds another with its own request, and the first success ends the flight. The callers are counted
//! so that the [`supervisor`] can cancel an attempt whose result nobody needs.

mod routes;
pub mod supervisor;

pub use routes::{LoadTiming, RouteLoads};

use self::supervisor::DEFAULT_LOAD_TIMEOUT;
use super::flight::{LoadFlight, LoadGuard, LoadResult};
use crate::{
    clock::Moment,
    protocol::caching::Storage,
    store::{entry::CopyId, redis::Lease},
};
use smallvec::SmallVec;
use std::{sync::Arc, task::Waker, time::Duration};

/// A further attempt replaces the newest one whose caller has left. An attempt that is older than
/// [`DEFAULT_LOAD_TIMEOUT`] does not count, or three hung calls whose callers stay would block their key for ever.
const MAX_RUNNING_ATTEMPTS: usize = 3;

/// The hedge delay doubles with each added attempt, at most this many times.
const MAX_DOUBLINGS: u32 = 3;

/// Attempts are numbered from 0 in each flight.
type AttemptId = u32;

/// The state that a flight's attempts and callers share.
pub struct Attempts<P: Storage> {
    /// `None` until the first attempt starts, and after the flight has ended.
    guard: Option<LoadGuard<P>>,
    /// Oldest first.
    running: SmallVec<RunningAttempt, 1>,
    next_id: AttemptId,
    /// The attempt whose result ended the flight.
    ended_by: Option<AttemptId>,
    caller_count: usize,
    /// The flight replaces a stale entry, so it runs without callers.
    is_refresh: bool,
    /// Whichever attempt ends the flight releases it.
    lease: Option<Lease>,
    first_call: Option<FirstCall>,
    /// The time from which the hedge delay counts. It is `Moment::MAX` before the first backend call.
    delay_start: Moment,
}

struct RunningAttempt {
    id: AttemptId,
    began: Moment,
    has_caller: bool,
    /// Woken when the attempt's [`Demand`] falls.
    waker: Option<Waker>,
}

/// The conditions of a flight's first backend call. They bind its later attempts too, which acquire no lease of
/// their own and so do not learn of a later minimum version.
#[derive(Clone, Copy)]
pub struct FirstCall {
    pub began: Moment,
    pub generation: u64,
    pub min_version: Option<u64>,
}

/// Who needs an attempt's result, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// Another attempt has replaced it or has ended the flight, and its own caller has left.
    Superseded,
    /// Every caller has left.
    Abandoned,
    /// Other callers wait, or the flight is a refresh.
    Waiters,
    /// The caller whose request it carries still waits.
    OwnCaller,
}

impl<P: Storage> Attempts<P> {
    pub fn new() -> Self {
        Self {
            guard: None,
            running: SmallVec::new(),
            next_id: 0,
            ended_by: None,
            caller_count: 0,
            is_refresh: false,
            lease: None,
            first_call: None,
            delay_start: Moment::MAX,
        }
    }

    /// Keeps the flight running without callers, to replace a stale entry.
    pub fn mark_as_refresh(&mut self) {
        self.is_refresh = true;
    }

    fn add_attempt(&mut self, now: Moment) -> AttemptId {
        let id = self.next_id;
        self.next_id = id.saturating_add(1);
        self.running.push(RunningAttempt { id, began: now, has_caller: false, waker: None });
        id
    }

    fn find_running(&mut self, id: AttemptId) -> Option<&mut RunningAttempt> {
        self.running.iter_mut().find(|attempt| attempt.id == id)
    }

    fn compute_hedge_time(&self, delay: Duration, now: Moment) -> Moment {
        let doublings = self.next_id.saturating_sub(1).min(MAX_DOUBLINGS);
        self.delay_start.min(now) + delay * (1 << doublings)
    }

    /// Frees a slot for one more attempt. False if every running attempt still has its caller.
    fn reserve_slot(&mut self, now: Moment) -> bool {
        if self.running.iter().filter(|attempt| now < attempt.began + DEFAULT_LOAD_TIMEOUT).count()
            < MAX_RUNNING_ATTEMPTS
        {
            return true;
        }
        let index = self.running.iter().rposition(|attempt| !attempt.has_caller);
        index.map(|index| self.running.remove(index).waker.map(Waker::wake)).is_some()
    }

    /// Removes attempt `id`. Returns the guard and the lease if that ends the flight.
    fn end_attempt(&mut self, id: AttemptId, is_final: bool) -> Option<(LoadGuard<P>, Option<Lease>)> {
        self.running.retain(|attempt| attempt.id != id);
        let guard = self.guard.take_if(|_| is_final || self.running.is_empty())?;
        self.ended_by = Some(id);
        self.wake_attempts();
        Some((guard, self.lease.take()))
    }

    fn wake_attempts(&mut self) {
        self.running.iter_mut().filter_map(|attempt| attempt.waker.take()).for_each(Waker::wake);
    }
}

/// The right to call the backend for a flight. Dropping the last one ends the flight without a result.
pub struct Attempt<P: Storage> {
    flight: Arc<LoadFlight<P>>,
    id: AttemptId,
    has_ended: bool,
}

impl<P: Storage> Attempt<P> {
    /// The first attempt of the flight that `guard` leads.
    pub fn first(guard: LoadGuard<P>, now: Moment) -> Self {
        let flight = guard.flight().clone();
        let mut attempts = flight.status.attempts.lock();
        attempts.guard = Some(guard);
        let id = attempts.add_attempt(now);
        drop(attempts);
        Self { flight, id, has_ended: false }
    }

    /// Adds an attempt to `flight` if its latest one is overdue by `delay` and a slot is free. Otherwise, or if
    /// `is_allowed` returns false for the time of the first call, an overdue flight is checked again after another delay.
    pub fn try_hedge(
        flight: &Arc<LoadFlight<P>>,
        delay: Duration,
        is_allowed: impl FnOnce(Moment) -> bool,
        now: Moment,
    ) -> Option<Self> {
        let mut attempts = flight.status.attempts.lock();
        if attempts.guard.is_none() || now < attempts.compute_hedge_time(delay, now) {
            return None;
        }
        attempts.delay_start = now;
        (attempts.first_call.is_some_and(|first| is_allowed(first.began)) && attempts.reserve_slot(now))
            .then(|| Self { flight: flight.clone(), id: attempts.add_attempt(now), has_ended: false })
    }

    pub fn flight(&self) -> &Arc<LoadFlight<P>> {
        &self.flight
    }

    pub fn is_hedge(&self) -> bool {
        self.id > 0
    }

    /// Registers the caller whose request this attempt carries.
    pub fn register_caller(&self) -> Waiter<P> {
        let mut attempts = self.flight.status.attempts.lock();
        attempts.caller_count += 1;
        attempts.find_running(self.id).into_iter().for_each(|attempt| attempt.has_caller = true);
        Waiter { flight: self.flight.clone(), own_attempt: Some(self.id) }
    }

    /// Whether another attempt has ended the flight.
    pub fn is_superseded(&self) -> bool {
        self.flight.status.attempts.lock().ended_by.is_some()
    }

    pub fn set_lease(&self, lease: Option<Lease>) {
        self.flight.status.attempts.lock().lease = lease;
    }

    /// The id that the result will have in Redis, if the flight holds the lease.
    pub fn copy_id(&self) -> Option<CopyId> {
        self.flight.status.attempts.lock().lease.as_ref().map(Lease::copy)
    }

    /// Starts the hedge delay. Returns the conditions of the flight's first call, which are `own` for that call.
    pub fn begin_call(&self, own: FirstCall) -> FirstCall {
        let mut attempts = self.flight.status.attempts.lock();
        attempts.delay_start = own.began;
        *attempts.first_call.get_or_insert(own)
    }

    /// `waker` is woken when the demand falls.
    pub fn get_demand(&self, waker: Option<&Waker>) -> Demand {
        let mut attempts = self.flight.status.attempts.lock();
        let (has_ended, has_waiters) =
            (attempts.guard.is_none(), attempts.caller_count > 0 || attempts.is_refresh);
        let Some(own) = attempts.find_running(self.id) else { return Demand::Superseded };
        if let Some(waker) = waker
            && !own.waker.as_ref().is_some_and(|known| known.will_wake(waker))
        {
            own.waker = Some(waker.clone());
        }
        match () {
            () if own.has_caller => Demand::OwnCaller,
            () if has_ended => Demand::Superseded,
            () if has_waiters => Demand::Waiters,
            () => Demand::Abandoned,
        }
    }

    /// Ends the flight with `result` if `is_final`, or if no other attempt runs. Returns the flight's lease then.
    pub fn finish(mut self, is_final: bool, result: impl FnOnce() -> LoadResult<P>) -> Option<Lease> {
        self.has_ended = true;
        let (guard, lease) = self.flight.status.attempts.lock().end_attempt(self.id, is_final)?;
        guard.complete(result);
        lease
    }
}

impl<P: Storage> Drop for Attempt<P> {
    fn drop(&mut self) {
        if !self.has_ended {
            let guard_and_lease = self.flight.status.attempts.lock().end_attempt(self.id, false);
            drop(guard_and_lease);
        }
    }
}

/// One caller's interest in a flight. Dropping it means that the caller has left.
pub struct Waiter<P: Storage> {
    flight: Arc<LoadFlight<P>>,
    own_attempt: Option<AttemptId>,
}

impl<P: Storage> Waiter<P> {
    /// Registers a caller who has no attempt in `flight`.
    pub fn follow(flight: &Arc<LoadFlight<P>>) -> Self {
        flight.status.attempts.lock().caller_count += 1;
        Self { flight: flight.clone(), own_attempt: None }
    }

    /// The earliest time at which [`Attempt::try_hedge`] can succeed.
    pub fn get_hedge_time(&self, delay: Duration, now: Moment) -> Moment {
        self.flight.status.attempts.lock().compute_hedge_time(delay, now)
    }

    /// Whether the flight's result is that of this caller's own attempt.
    pub fn has_own_result(&self) -> bool {
        self.own_attempt.is_some() && self.flight.status.attempts.lock().ended_by == self.own_attempt
    }

    pub fn has_running_attempt(&self) -> bool {
        self.own_attempt.is_some_and(|id| self.flight.status.attempts.lock().find_running(id).is_some())
    }
}

impl<P: Storage> Drop for Waiter<P> {
    fn drop(&mut self) {
        let mut attempts = self.flight.status.attempts.lock();
        attempts.caller_count -= 1;
        let own = self.own_attempt.and_then(|id| attempts.find_running(id));
        if own.map(|own| own.has_caller = false).is_some() || attempts.caller_count == 0 {
            attempts.wake_attempts();
        }
    }
}
