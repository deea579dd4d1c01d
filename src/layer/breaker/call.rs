//! One admitted call: times it, and tells its circuit how it ended, however it ends.

use super::{circuit::Circuit, evidence::CachedFailure, machine::Epoch};
use crate::{
    cache::context::{CachedCall, LoadContext},
    clock::Moment,
    layer::admission::{Admission, Handle},
    protocol::{Blame, Classify, Health},
    signal::{Signal, SignalWatch},
};
use std::{any::TypeId, task::Poll, time::Duration};

/// For a threshold, a failure is quick if it takes less than this, or less than twice the circuit's slowest success.
const QUICK_FAILURE: Duration = Duration::from_secs(1);

pub struct CircuitCall {
    circuit: Handle<Circuit>,
    epoch: Epoch,
    stage: Stage,
    /// `None` for a direct load, which has no request.
    request_type: Option<fn() -> TypeId>,
}

#[derive(Clone, Copy)]
enum Stage {
    AtBackend {
        since: Moment,
    },
    /// It waits for a permit or for its client's body, after this many nanoseconds at the backend.
    Waiting {
        spent: i64,
    },
    /// A fallback has the call, so its answer says nothing about the backend.
    Diverted,
    /// It stays so if the poll panics.
    Polling,
    /// The circuit has been told, or will be when the body ends.
    Reported,
}

impl CircuitCall {
    /// Asks `circuit` to admit a call. The error is how long to stay away.
    #[inline(always)]
    pub(super) fn request(
        circuit: Handle<Circuit>,
        request_type: Option<fn() -> TypeId>,
    ) -> Result<Self, Duration> {
        let epoch = circuit.admit()?;
        let stage = Stage::AtBackend { since: circuit.settings.clock.roughly() };
        Ok(Self { circuit, epoch, stage, request_type })
    }

    #[inline]
    fn now(&self) -> Moment {
        self.circuit.settings.clock.roughly()
    }

    /// Stops the clock at the head of the reply, and reports the call, unless only the end of its body will tell.
    #[cold]
    fn judge<P: Classify<Req, Res, Err>, Req, Res, Err>(
        mut self,
        health: Option<Health>,
        protocol: &P,
        reply: &mut Result<P::Response, P::Error>,
    ) {
        let took = match std::mem::replace(&mut self.stage, Stage::Reported) {
            Stage::AtBackend { since } if health != Some(Health::Unknown) => self.now().since(since),
            _ => return self.circuit.record(self.epoch, Health::Unknown),
        };
        let is_too_slow = self.circuit.settings.slow_call.is_some_and(|limit| took >= limit);
        match health {
            _ if is_too_slow => self.fail(Blame::Backend, self.cached_call()),
            Some(Health::Failed) => {
                let is_slow = !self.circuit.settings.detects_outages()
                    && took >= QUICK_FAILURE.max(2 * self.circuit.slowest_success());
                let blame = protocol.blame(reply);
                self.fail(
                    if blame == Blame::Unclear && is_slow { Blame::Backend } else { blame },
                    self.cached_call(),
                );
            }
            Some(health) => {
                self.circuit.note_success_time(took);
                self.circuit.record(self.epoch, health);
            }
            None => {
                self.circuit.note_success_time(took);
                self.circuit.set_streaming(self.epoch, true);
                let cached = self.cached_call();
                protocol.on_end(reply, move |health| self.end_of_body(health, cached));
            }
        }
    }

    fn end_of_body(self, health: Health, cached: Option<CachedCall>) {
        if health != Health::Healthy {
            self.circuit.set_streaming(self.epoch, false);
        }
        match health {
            Health::Failed => self.fail(Blame::Unclear, cached),
            health => self.circuit.record(self.epoch, health),
        }
    }

    /// The load or bypass that this call is for, if a cache is right above the breaker.
    fn cached_call(&self) -> Option<CachedCall> {
        let call = LoadContext::current().cached_call()?;
        (self.circuit.settings.is_for_cache || self.request_type.is_none_or(|own| call.is_own_request(own())))
            .then_some(call)
    }

    fn fail(&self, blame: Blame, cached: Option<CachedCall>) {
        let is_a_load = cached.as_ref().is_some_and(CachedCall::is_a_load);
        match (blame, cached) {
            // A rate limit for each address runs out for the one address that all shared loads have.
            (Blame::RateLimit, Some(call)) if call.is_neutral() => {
                self.circuit.record(self.epoch, Health::Unknown)
            }
            (Blame::SlowClientOrBackend, _) if !is_a_load => self.circuit.record(self.epoch, Health::Healthy),
            (_, cached) if self.circuit.settings.detects_outages() => {
                self.record_towards_outage(blame, cached)
            }
            (_, None) => self.circuit.record(self.epoch, Health::Failed),
            (_, Some(call)) => {
                let failure = CachedFailure {
                    key: call.key(),
                    is_doubtful: blame == Blame::Unclear && !call.has_succeeded(),
                    route_had_a_hit: call.take_hit(self.circuit.route()),
                    may_count_again: !is_a_load
                        || self.circuit.settings.has_own_threshold
                        || self.circuit.has_a_fallback(),
                };
                // A back-off would hide the failures that open the circuit, and then the fallback itself.
                if self.circuit.record_cached(self.epoch, failure) && self.circuit.has_a_fallback() {
                    call.forbid_back_off();
                }
            }
        }
    }

    fn record_towards_outage(&self, blame: Blame, cached: Option<CachedCall>) {
        if self.circuit.has_a_fallback() {
            // A backoff would hide the failures that open the circuit, and then the fallback itself.
            cached.inspect(CachedCall::forbid_back_off);
            return self.circuit.record_outage_failure(self.epoch, None);
        }
        let is_counted = match blame {
            Blame::Backend | Blame::SlowClientOrBackend => true,
            Blame::Unclear => cached.as_ref().is_some_and(CachedCall::has_succeeded),
            Blame::RateLimit => false,
        };
        if is_counted {
            self.circuit.record_outage_failure(self.epoch, cached.and_then(|call| call.key()));
        } else {
            self.circuit.record(self.epoch, Health::Unknown);
        }
    }

    /// The call was dropped, or has panicked.
    #[cold]
    fn abandon(&self) {
        let cached = self.cached_call();
        let has_timed_out = |since| {
            let took = self.now().since(since);
            // A load may have spent most of its time in the limit's queue.
            let had_its_chance = |timeout: Duration| took >= self.circuit.slowest_success().min(timeout / 2);
            let counts_cancellations =
                !self.circuit.settings.detects_outages() || self.circuit.settings.slow_call.is_some();
            (counts_cancellations && took >= self.circuit.hung_after())
                || cached.as_ref().and_then(CachedCall::passed_timeout).is_some_and(had_its_chance)
        };
        match self.stage {
            Stage::Polling => self.fail(Blame::Unclear, cached),
            Stage::AtBackend { since } if has_timed_out(since) => self.fail(Blame::Backend, cached),
            _ => self.circuit.record(self.epoch, Health::Unknown),
        }
    }
}

impl Admission for CircuitCall {
    #[inline]
    fn watch<Req: 'static, T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        let since = match self.stage {
            Stage::AtBackend { since } => since,
            Stage::Waiting { spent } => self.now().plus_nanos(-spent),
            Stage::Diverted | Stage::Polling | Stage::Reported => return poll(),
        };
        self.stage = Stage::Polling;
        let watch = SignalWatch::new();
        let poll = poll();
        self.stage = match watch.seen() {
            Some(Signal::Fallback(request)) if request == TypeId::of::<Req>() => Stage::Diverted,
            Some(Signal::Queue | Signal::Upload) if poll.is_pending() => {
                Stage::Waiting { spent: self.now().nanos_since(since).max(0) }
            }
            _ => Stage::AtBackend { since },
        };
        poll
    }

    #[inline(always)]
    fn finish<P: Classify<Req, Res, Err>, Req, Res, Err>(
        slot: &mut Option<Self>,
        protocol: &P,
        answer: Result<Res, Err>,
    ) -> Result<P::Response, P::Error> {
        let mut reply = protocol.adapt(answer);
        let health = protocol.health(&reply);
        // Such a call is finished here, without a drop.
        let finish_ordinary_success = |call: &mut Self| {
            let is_ordinary = health == Some(Health::Healthy)
                && matches!(call.stage, Stage::AtBackend { since } if call.circuit.is_usual_time(call.now().nanos_since(since)));
            if is_ordinary {
                call.circuit.record(call.epoch, Health::Healthy);
                call.circuit.recycle();
            }
            is_ordinary
        };
        if let Some(call) = slot.take_if(|call| !finish_ordinary_success(call)) {
            call.judge(health, protocol, &mut reply);
        }
        std::mem::forget(slot.take());
        reply
    }
}

impl Drop for CircuitCall {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Reported) {
            self.abandon();
        }
    }
}
