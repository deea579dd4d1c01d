//! The end of a load: its result goes to memory, to the key's backoff, to the flight's waiters and to Redis.

use super::{Load, lease};
use crate::{
    cache::{
        attempts::{Attempt, supervisor::Interruption},
        back_off::Failure,
        context::Notes,
        fill::Fill,
        flight::{LoadResult, Source},
        lookup::Query,
        plans::RefreshPause,
    },
    clock::Moment,
    error::Error,
    policy::Outcome,
    protocol::caching::Storage,
};
use std::{ops::Range, sync::atomic::Ordering::Acquire, time::Duration};

impl<P: Storage> Load<P> {
    /// Ends a load whose call of the backend lasted for `span`.
    pub fn store(
        self,
        outcome: Outcome<P::Value>,
        mut notes: Notes,
        is_resent: bool,
        span: Range<Moment>,
    ) -> LoadResult<P> {
        let (parts, now, took) = (&self.query.cache.0, span.end, span.end.since(span.start));
        parts.telemetry.loaded(outcome.is_failure());
        if matches!(outcome, Outcome::Refused { is_lasting: false }) {
            // Redis keeps its entry.
            self.attempt().inspect(|attempt| attempt.set_lease(None));
        }
        notes.provenance.do_not_store |=
            self.flight().is_some_and(|flight| flight.status.do_not_store.load(Acquire));
        // The attempt that ended the flight may have stored a newer value.
        notes.provenance.do_not_store |= self.attempt().is_some_and(Attempt::is_superseded);
        let min_version = parts.invalidations.min_version(self.stamp.name, now).max(self.min_version);
        // A fallback's response says nothing about the key.
        let is_recorded = !notes.provenance.do_not_store && !notes.do_not_back_off;
        let copy = self.attempt().filter(|_| self.uses_redis()).and_then(Attempt::copy_id);
        let fill = Fill { query: &self.query, stamp: &self.stamp, copy, notes, min_version, now, took };
        let retry_after =
            if let Outcome::Throttled { retry_after, .. } = outcome { Some(retry_after) } else { None };
        let result = fill.apply(outcome, is_resent);
        if is_recorded && matches!(result, LoadResult::Loaded { .. } | LoadResult::Unshared) {
            parts.route_loads(self.timing.route).record_load_time(took);
            parts.history.note_success(self.query.hash);
            parts.back_offs.record_success(&self.query.key, now);
        }
        let paused_until = is_recorded.then(|| self.back_off(&result, retry_after, now)).flatten();
        self.publish(result, paused_until)
    }

    /// Ends a load whose call of the backend has no result.
    pub fn interrupt(self, interruption: Interruption) -> LoadResult<P> {
        if !matches!(interruption, Interruption::Cancelled) {
            self.query.cache.0.telemetry.loaded(true);
        }
        let Interruption::Failed(error) = interruption else { return self.finish(LoadResult::Abandoned) };
        let result = LoadResult::failed(error);
        let is_recorded = !self.context.take_notes().do_not_back_off;
        let paused_until = is_recorded.then(|| self.back_off(&result, None, Moment::now())).flatten();
        self.publish(result, paused_until)
    }

    /// Ends a load that changes nothing about its key's backoff.
    pub fn finish(self, result: LoadResult<P>) -> LoadResult<P> {
        self.publish(result, None)
    }

    /// Backs the key off if `result` is a failure of its own. Returns the end of the pause.
    fn back_off(&self, result: &LoadResult<P>, retry_after: Option<Duration>, now: Moment) -> Option<Moment> {
        let Query { cache, policy, key, .. } = &*self.query;
        let LoadResult::Failed { error, answer, .. } = result else { return None };
        // A failure is kept for later callers only where a value would be.
        let is_shared = self.attempt.is_some() && policy.mode.stores_values;
        if !is_shared || error.is_rejection() || error.is_leaders_timeout() || self.is_one_of_many {
            return None;
        }
        let tags = self.previous.as_ref().map(|previous| previous.stamp.tags.clone()).unwrap_or_default();
        let failure = Failure {
            error: error.clone(),
            response: answer.clone(),
            previous: self.previous.clone(),
            stamp: self.stamp.with_tags(tags),
            client_kind: self.client_kind,
            retry_after,
        };
        Some(cache.0.back_offs.record_failure(key, failure, &cache.0.protocol, &cache.0.store, now))
    }

    /// Gives `result` to the flight's waiters and to Redis, unless another attempt may still do better.
    fn publish(self, mut result: LoadResult<P>, paused_until: Option<Moment>) -> LoadResult<P> {
        let parts = &self.query.cache.0;
        if let Some(previous) = self.previous.as_ref().filter(|_| self.attempt.is_some()) {
            match result {
                LoadResult::Loaded { source: Source::Redis | Source::Stored | Source::NotStored, .. }
                | LoadResult::Unshared => previous.activity.resume_refreshes(),
                // A cancelled or superseded load is no failure, so it must not make `previous` stand in for one.
                LoadResult::Abandoned => self.pause.iter().for_each(RefreshPause::end),
                LoadResult::Loaded { .. } if self.attempt().is_some_and(Attempt::is_superseded) => {
                    self.pause.iter().for_each(RefreshPause::end)
                }
                _ => previous.activity.back_off(paused_until, Moment::now()),
            }
        }
        drop(self.pause);
        let mut was_shed_in_background = false;
        if let LoadResult::Failed { error, previous, .. } = &mut result {
            *previous = self.previous;
            if error.is_rejection() && !self.is_optional {
                parts.route_loads(self.timing.route).record_rejection(Moment::now());
            }
            was_shed_in_background = matches!(error, Error::Shed)
                && (self.is_refresh || self.is_optional || self.context.is_background);
        }
        let is_final = match result {
            // A fallback's response must not cancel an attempt that can still fill the cache.
            LoadResult::Loaded { source, .. } => source != Source::DoNotStore,
            LoadResult::Unshared => true,
            _ => false,
        };
        // The limit sheds a background call first, but lets a caller wait for a permit. So the followers try again.
        let for_waiters = || if was_shed_in_background { LoadResult::Abandoned } else { result.clone() };
        if let Some(lease) = self.attempt.and_then(|attempt| attempt.finish(is_final, for_waiters)) {
            lease::release(parts, lease, &result);
        }
        result
    }
}
