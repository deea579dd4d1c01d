//! Calls that have found no room: who waits, who passes, and who is shed.

use super::{Extra, LOCKED, Limiter, LimiterState, Permit};
use crate::{
    cache::context::permits::PermitId,
    clock::Moment,
    layer::{
        admission::Handle,
        limit::{
            adaptive::{RouteAdmission, RouteId},
            queue::{Priority, QueuePosition},
        },
    },
};
use parking_lot::MutexGuard;
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::Ordering::{AcqRel, Acquire, Relaxed},
    },
    time::Duration,
};
use tokio::sync::oneshot;

/// Beyond twice the limit, one upload passes in this time.
const EXCESS_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Waiter {
    applicant: Applicant,
    sender: oneshot::Sender<Result<Permit, ShedReason>>,
}

/// A call that has found no room.
#[derive(Clone, Copy)]
pub struct Applicant {
    pub id: PermitId,
    pub route: RouteId,
    pub origin: Origin,
    pub queue_capacity: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Caller,
    Background,
    /// It reloads an unconfirmed entry. It takes a free permit while the backend is healthy, and never waits.
    Optional,
    /// It is made inside a call that holds this permit of the same limit.
    Inside(PermitId),
    /// It gave up its permit to wait for its client's body.
    Upload,
}

#[derive(Clone, Copy)]
pub enum ShedReason {
    QueueFull,
    Timeout,
}

pub type VerdictReceiver = oneshot::Receiver<Result<Permit, ShedReason>>;

/// What to tell waiters once the lock is free. A permit that nobody takes is dropped, which needs the lock.
pub(super) type Verdicts = SmallVec<(Waiter, Result<Permit, ShedReason>), 2>;

impl Limiter {
    /// Joins the queue. The verdict may be ready at once.
    pub fn apply(self: &Arc<Self>, applicant: Applicant) -> (Option<QueuePosition>, VerdictReceiver) {
        let (sender, receiver) = oneshot::channel();
        let waiter = Waiter { applicant, sender };
        let mut verdicts = Verdicts::new();
        let mut guard = self.state.lock();
        let (state, now) = (&mut *guard, Moment::now());
        self.adapt(state, now);
        let is_full = !state.queue.is_empty() || self.in_flight() >= self.limit.load(Relaxed) as usize;
        let may_probe = is_full && matches!(applicant.origin, Origin::Caller | Origin::Background);
        let admission =
            state.exemptions().map(|exemptions| exemptions.admit(applicant.route, may_probe, now));
        let position = match applicant.origin {
            _ if admission == Some(RouteAdmission::Exempt) => {
                verdicts.push(self.admit_exempt(waiter, now));
                None
            }
            _ if admission == Some(RouteAdmission::Probe) => {
                self.word.fetch_add(1, AcqRel);
                verdicts.push(self.admit(state, waiter, now));
                None
            }
            Origin::Optional => {
                let is_admitted =
                    !is_full && state.is_backend_healthy() && self.take_room(state, Origin::Optional, now);
                verdicts.push(if is_admitted {
                    self.admit(state, waiter, now)
                } else {
                    (waiter, Err(ShedReason::QueueFull))
                });
                None
            }
            Origin::Inside(lender) if !state.lent.contains_key(&lender) => {
                state.lent.insert(lender, VecDeque::new());
                verdicts.push(self.lend(lender, waiter));
                None
            }
            Origin::Inside(lender) => {
                let position = state.queue.push(waiter, applicant.route, Priority::Continuing, now);
                state.lent.entry(lender).or_default().push_back(position);
                Some(position)
            }
            Origin::Upload => Some(state.queue.push(waiter, applicant.route, Priority::Continuing, now)),
            Origin::Caller | Origin::Background => self.enqueue(state, waiter, &mut verdicts, now),
        };
        // From here on whoever leaves takes the lock. Whoever left just before is caught by `dispatch`.
        self.word.fetch_or(LOCKED.into(), AcqRel);
        self.dispatch(guard, verdicts, now);
        self.keep_reporting(now);
        (position, receiver)
    }

    fn enqueue(
        self: &Arc<Self>,
        state: &mut LimiterState,
        waiter: Waiter,
        verdicts: &mut Verdicts,
        now: Moment,
    ) -> Option<QueuePosition> {
        let Applicant { origin, route, queue_capacity, .. } = waiter.applicant;
        if state.queue.is_empty() && self.take_room(state, origin, now) {
            verdicts.push(self.admit(state, waiter, now));
            return None;
        }
        state.pressure.arrive(self.in_flight(), state.queue.len(), state.call_time, now);
        if self.take_probe(state, now) {
            verdicts.push(self.admit(state, waiter, now));
            return None;
        }
        if state.queue.len() >= queue_capacity {
            state.pressure.count_shed(now);
            let background = state.queue.newest(Priority::Background).filter(|_| origin == Origin::Caller);
            let Some(displaced) = background.and_then(|position| state.queue.remove(position)) else {
                verdicts.push((waiter, Err(ShedReason::QueueFull)));
                return None;
            };
            verdicts.push((displaced, Err(ShedReason::QueueFull)));
        }
        let priority = match origin {
            Origin::Caller if state.exemptions().is_some() && state.queue.is_minor_route(route) => {
                Priority::MinorRoute
            }
            Origin::Caller => Priority::Caller,
            _ => Priority::Background,
        };
        Some(state.queue.push(waiter, route, priority, now))
    }

    /// The call at `position` has waited as long as it may. An upload goes on above the limit, since it may hold what
    /// the calls in flight are waiting for.
    pub fn time_out(self: &Arc<Self>, position: QueuePosition, origin: Origin) {
        let (mut state, now) = (self.state.lock(), Moment::now());
        if origin == Origin::Upload && self.in_flight() >= 2 * self.limit.load(Relaxed) as usize {
            if now < state.next_excess {
                return;
            }
            state.next_excess = now + EXCESS_INTERVAL;
        }
        let verdict = state.queue.remove(position).map(|waiter| {
            if origin == Origin::Upload {
                self.word.fetch_add(1, AcqRel);
                return self.admit(&mut state, waiter, now);
            }
            state.pressure.count_shed(now);
            (waiter, Err(ShedReason::Timeout))
        });
        self.dispatch(state, verdict.into_iter().collect(), now);
    }

    /// Takes the rate's next turn, if there is a rate, and returns its time.
    pub fn reserve_turn(&self, now: Moment) -> Option<Moment> {
        self.state.lock().rate.as_mut().map(|rate| {
            let turn = if rate.allows(now) { now } else { rate.next_turn(now) };
            rate.spend(turn);
            turn
        })
    }

    /// Gives up a position, if it is still in the queue.
    pub fn withdraw(self: &Arc<Self>, position: QueuePosition) {
        let (mut state, now) = (self.state.lock(), Moment::now());
        if let Some(_waiter) = state.queue.remove(position) {
            // A caller who gives up has been shed by its own deadline.
            state.pressure.count_shed(now);
            self.dispatch(state, Verdicts::new(), now);
        }
    }

    /// When the rate next allows a call, if there is a rate.
    pub fn next_turn(&self, now: Moment) -> Option<Moment> {
        self.state.lock().rate.as_ref().map(|rate| rate.next_turn(now))
    }

    /// Admits and sheds whoever is due.
    #[cold]
    pub fn serve_queue(self: &Arc<Self>) {
        self.dispatch(self.state.lock(), Verdicts::new(), Moment::now());
    }

    /// Does what [`serve_queue`](Self::serve_queue) does, frees the lock, and then delivers the verdicts.
    pub(super) fn dispatch(
        self: &Arc<Self>,
        mut guard: MutexGuard<'_, LimiterState>,
        mut verdicts: Verdicts,
        now: Moment,
    ) {
        let state = &mut *guard;
        self.adapt(state, now);
        if let Some(exemptions) = state.adaptive.as_mut().and_then(|adaptive| adaptive.exemptions.as_mut())
            && exemptions.take_new_exemption()
        {
            let exempt = state.queue.remove_routes(|route| exemptions.is_exempt(route));
            verdicts.extend(exempt.into_iter().map(|waiter| self.admit_exempt(waiter, now)));
        }
        while let Some(origin) = state.queue.peek().map(|next| next.applicant.origin)
            && (self.take_room(state, origin, now)
                || (state.is_queue_blocked(now) && self.take_probe(state, now)))
        {
            verdicts.extend(state.queue.pop().map(|waiter| self.admit(state, waiter, now)));
        }
        if state.is_shedding(now) {
            for priority in [Priority::MinorRoute, Priority::Caller, Priority::Background] {
                while let Some(position) = state.queue.oldest(priority)
                    && now >= position.since + self.settings.overload_wait
                {
                    state.pressure.count_shed(now);
                    verdicts.extend(
                        state.queue.remove(position).map(|waiter| (waiter, Err(ShedReason::Timeout))),
                    );
                }
            }
        }
        if state.needs_lock() {
            self.word.fetch_or(LOCKED.into(), AcqRel);
        } else {
            self.word.fetch_and(!u64::from(LOCKED), AcqRel);
        }
        let new_limit = std::mem::take(&mut state.has_new_limit).then(|| self.limit.load(Relaxed));
        let needs_ticks = state.adaptive.as_mut().is_some_and(|adaptive| adaptive.needs_ticks(now));
        drop(guard);
        if needs_ticks {
            self.start_ticks();
        }
        if let Some(limit) = new_limit {
            self.publish_limit();
            tracing::trace!(name = &*self.settings.name, limit, "limit adapted");
        }
        for (waiter, verdict) in verdicts {
            // If the waiter has just left, its permit is dropped and so goes to the next.
            let _ = waiter.sender.send(verdict);
        }
    }

    /// Counts one more permit, if both the limit and the rate allow it. An upload or a nested call has had its turn of the rate.
    fn take_room(&self, state: &mut LimiterState, origin: Origin, now: Moment) -> bool {
        let rate = state.rate.as_mut().filter(|_| !matches!(origin, Origin::Inside(_) | Origin::Upload));
        let limit = self.limit.load(Relaxed);
        let one_more = |word| (word as u32 & !LOCKED < limit).then_some(word + 1);
        let has_room = rate.as_ref().is_none_or(|rate| rate.allows(now))
            && self.word.try_update(AcqRel, Acquire, one_more).is_ok();
        if let Some(rate) = rate.filter(|_| has_room) {
            rate.spend(now);
        }
        has_room
    }

    /// Counts one more permit above the limit, if a probe is due and the rate allows it.
    fn take_probe(&self, state: &mut LimiterState, now: Moment) -> bool {
        let is_probe = state.rate.as_ref().is_none_or(|rate| rate.allows(now))
            && state.adaptive.as_mut().is_some_and(|adaptive| adaptive.take_probe(self.in_flight(), now));
        if is_probe {
            self.word.fetch_add(1, AcqRel);
            state.rate.iter_mut().for_each(|rate| rate.spend(now));
        }
        is_probe
    }

    /// Makes the permit that has been counted for `waiter`.
    fn admit(
        self: &Arc<Self>,
        state: &mut LimiterState,
        waiter: Waiter,
        now: Moment,
    ) -> (Waiter, Result<Permit, ShedReason>) {
        let Applicant { id, route, .. } = waiter.applicant;
        (
            waiter,
            Ok(Permit {
                limiter: Handle::new(self),
                id,
                extra: Some(Box::new(state.start_timing(route, 1, self.arrivals(now)))),
            }),
        )
    }

    fn admit_exempt(self: &Arc<Self>, waiter: Waiter, now: Moment) -> (Waiter, Result<Permit, ShedReason>) {
        let Applicant { id, route, .. } = waiter.applicant;
        let extra = Extra::Exempt { route, since: now, succeeded_at: None };
        (waiter, Ok(Permit { limiter: Handle::new(self), id, extra: Some(Box::new(extra)) }))
    }

    /// The loan is counted as a permit of its own, so that the limit holds if the lender ends first.
    fn lend(self: &Arc<Self>, lender: PermitId, waiter: Waiter) -> (Waiter, Result<Permit, ShedReason>) {
        self.word.fetch_add(1, AcqRel);
        let permit = Permit {
            limiter: Handle::new(self),
            id: waiter.applicant.id,
            extra: Some(Box::new(Extra::Borrowed(lender))),
        };
        (waiter, Ok(permit))
    }

    /// A loan of `lender` has ended.
    pub(super) fn lend_to_the_next(
        self: &Arc<Self>,
        state: &mut LimiterState,
        lender: PermitId,
        verdicts: &mut Verdicts,
    ) {
        let mut positions = state.lent.remove(&lender).unwrap_or_default();
        if let Some(next) =
            std::iter::from_fn(|| positions.pop_front()).find_map(|position| state.queue.remove(position))
        {
            state.lent.insert(lender, positions);
            verdicts.push(self.lend(lender, next));
        }
    }
}
