//! The default rule of a cache's breaker: a circuit opens only while nothing on its route succeeds.
//!
//! A threshold on consecutive failures or on a failure rate does not work beneath a cache. Failures are never stored,
//! so one broken shard or URL makes up most of the calls, and a fixed cooldown outlasts a brief outage.

use super::machine::{CircuitState, STREAM_GRACE};
use crate::{cache::context::KeyId, clock::Moment};
use std::{collections::HashSet, time::Duration};

/// A circuit opens once this many keys have failed, over at least [`MIN_OUTAGE`], with no success in between.
const MIN_FAILED_KEYS: usize = 10;
const MIN_OUTAGE: Duration = Duration::from_secs(1);

/// While the circuit is closed, a failure this long after the previous one starts the count again.
const MAX_FAILURE_GAP: Duration = Duration::from_secs(10);

/// Probes are a fifth of the outage's duration apart, within these bounds.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// A key that has failed may be the only broken one. It becomes a probe up to this much later than another key.
const MAX_FAILED_KEY_DELAY: Duration = Duration::from_secs(1);

/// Bounds [`Outage::failed_keys`].
const MAX_TRACKED_KEYS: usize = 4096;

/// One circuit's state. It takes the time as an argument and shares nothing.
#[derive(Default)]
pub struct OutageDetector {
    /// `None` if no counted failure has followed the last success.
    outage: Option<Outage>,
}

struct Outage {
    first_failure: Moment,
    last_failure: Moment,
    /// The distinct keys, plus each failure without a key.
    failure_count: usize,
    failed_keys: HashSet<KeyId>,
    /// `None` while the circuit is closed.
    probing: Option<Probing>,
}

#[derive(Clone, Copy)]
struct Probing {
    next_probe: Moment,
    /// Set while the latest probe has not ended.
    is_probe_running: bool,
    /// When a probe whose body is still streaming counts as a success.
    stream_succeeds_at: Option<Moment>,
}

impl Outage {
    fn compute_probe_interval(&self, now: Moment) -> Duration {
        (now.since(self.first_failure) / 5).clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL)
    }

    fn schedule_probe(&mut self, is_probe_running: bool, now: Moment) {
        let next_probe = now + self.compute_probe_interval(now);
        let stream_succeeds_at = self.probing.and_then(|probing| probing.stream_succeeds_at);
        self.probing = Some(Probing { next_probe, is_probe_running, stream_succeeds_at });
    }
}

impl OutageDetector {
    pub fn state(&self, now: Moment) -> CircuitState {
        match self.outage.as_ref().and_then(|outage| outage.probing) {
            None => CircuitState::Closed,
            Some(probing) if probing.is_probe_running || now >= probing.next_probe => CircuitState::HalfOpen,
            Some(_) => CircuitState::Open,
        }
    }

    pub fn last_failure(&self) -> Moment {
        self.outage.as_ref().map_or(Moment::MIN, |outage| outage.last_failure)
    }

    /// Closes the circuit if a probe has streamed for long enough.
    pub fn advance(&mut self, now: Moment) {
        if self.probing_mut().and_then(|probing| probing.stream_succeeds_at).is_some_and(|at| now >= at) {
            self.record_success();
        }
    }

    /// Returns `Err(retry_after)` if the circuit rejects a call for `key`. A hung probe does not delay the next one.
    pub fn admit(&mut self, key: Option<KeyId>, now: Moment) -> Result<(), Duration> {
        self.advance(now);
        let Some(outage) = &mut self.outage else { return Ok(()) };
        let Some(Probing { mut next_probe, .. }) = outage.probing else { return Ok(()) };
        if key.is_some_and(|key| outage.failed_keys.contains(&key)) {
            next_probe = next_probe + outage.compute_probe_interval(next_probe).min(MAX_FAILED_KEY_DELAY);
        }
        if now < next_probe {
            return Err(next_probe.since(now));
        }
        outage.schedule_probe(true, now);
        Ok(())
    }

    pub fn record_success(&mut self) {
        self.outage = None;
    }

    /// Records a failure that counts towards an outage. A `key` counts once, and `None` counts each time.
    pub fn record_failure(&mut self, key: Option<KeyId>, now: Moment) {
        self.outage.take_if(|outage| outage.probing.is_none() && now > outage.last_failure + MAX_FAILURE_GAP);
        let outage = self.outage.get_or_insert_with(|| Outage {
            first_failure: now,
            last_failure: now,
            failure_count: 0,
            failed_keys: HashSet::new(),
            probing: None,
        });
        outage.last_failure = now;
        let has_capacity = outage.failed_keys.len() < MAX_TRACKED_KEYS;
        outage.failure_count +=
            usize::from(key.is_none_or(|key| has_capacity && outage.failed_keys.insert(key)));
        if let Some(probing) = &mut outage.probing {
            probing.is_probe_running = false;
        } else if outage.failure_count >= MIN_FAILED_KEYS && now >= outage.first_failure + MIN_OUTAGE {
            outage.schedule_probe(false, now);
        }
    }

    /// A probe has ended without a success or a counted failure, so the next call takes its slot.
    pub fn record_inconclusive_probe(&mut self, now: Moment) {
        if let Some(probing) = self.probing_mut().filter(|probing| probing.is_probe_running) {
            (probing.next_probe, probing.is_probe_running) = (now, false);
        }
    }

    /// `true` when a probe's response head arrives and its status is in the trailers; `false` when that body fails.
    pub fn set_streaming(&mut self, is_streaming: bool, now: Moment) {
        if let Some(probing) = self.probing_mut() {
            probing.stream_succeeds_at =
                is_streaming.then(|| probing.stream_succeeds_at.unwrap_or(now + STREAM_GRACE));
        }
    }

    fn probing_mut(&mut self) -> Option<&mut Probing> {
        self.outage.as_mut()?.probing.as_mut()
    }
}
