//! Selects the rule that a circuit follows, so that [`Circuit`](super::circuit::Circuit) need not know which it is.

use super::{
    evidence::CachedFailure,
    machine::{CircuitState, Epoch, Machine, UNCOUNTED},
    outage::OutageDetector,
    policy::BreakerSettings,
};
use crate::{cache::context::KeyId, clock::Moment, protocol::Health};
use std::{sync::Arc, time::Duration};

/// An [`OutageDetector`] accepts late results, so its epochs only tell probes from other calls.
const CLOSED_EPOCH: Epoch = 0;
const PROBE_EPOCH: Epoch = 1;

pub enum Controller {
    /// The default of a cache's breaker.
    Outage(OutageDetector),
    /// A standalone breaker, or one with the user's own thresholds.
    Thresholds(Machine),
}

impl Controller {
    pub fn new(settings: &Arc<BreakerSettings>) -> Self {
        if settings.detects_outages() {
            Self::Outage(OutageDetector::default())
        } else {
            Self::Thresholds(Machine::new(settings.clone()))
        }
    }

    pub fn state(&self, now: Moment) -> CircuitState {
        match self {
            Self::Outage(detector) => detector.state(now),
            Self::Thresholds(machine) => machine.state(),
        }
    }

    /// The epoch of the calls that are admitted while the circuit is closed.
    pub fn closed_epoch(&self) -> Epoch {
        match self {
            Self::Outage(_) => CLOSED_EPOCH,
            Self::Thresholds(machine) => machine.epoch(),
        }
    }

    pub fn last_failure(&self) -> Moment {
        match self {
            Self::Outage(detector) => detector.last_failure(),
            Self::Thresholds(machine) => machine.last_failure(),
        }
    }

    /// Makes the transition that time alone causes, if one is due.
    pub fn advance(&mut self, now: Moment) {
        match self {
            Self::Outage(detector) => detector.advance(now),
            Self::Thresholds(machine) => machine.advance(now),
        }
    }

    /// Returns `Err(retry_after)` if the circuit rejects the call.
    pub fn admit(
        &mut self,
        key: Option<KeyId>,
        hung_after: Duration,
        now: Moment,
    ) -> Result<Epoch, Duration> {
        match self {
            Self::Outage(detector) => detector.admit(key, now).map(|()| PROBE_EPOCH),
            Self::Thresholds(machine) => machine.admit(hung_after, now),
        }
    }

    /// Adds the successes that were counted without the lock while the circuit was closed.
    pub fn add_successes(&mut self, success_count: u64) {
        match self {
            Self::Outage(detector) if success_count > 0 => detector.record_success(),
            Self::Outage(_) => {}
            Self::Thresholds(machine) => machine.add_successes(success_count),
        }
    }

    /// `true` when a call's response head arrives and its status is in the trailers; `false` when that body fails.
    pub fn set_streaming(&mut self, epoch: Epoch, is_streaming: bool, now: Moment) {
        match self {
            Self::Outage(detector) if epoch == PROBE_EPOCH => detector.set_streaming(is_streaming, now),
            Self::Outage(_) => {}
            Self::Thresholds(machine) if is_streaming => machine.answered(epoch, now),
            Self::Thresholds(machine) => machine.withdraw_answer(epoch),
        }
    }

    pub fn record(&mut self, epoch: Epoch, health: Health, now: Moment) {
        match (self, health) {
            (Self::Thresholds(machine), _) => machine.record(epoch, health, now),
            (Self::Outage(_), _) if epoch == UNCOUNTED => {}
            (Self::Outage(detector), Health::Healthy) => detector.record_success(),
            (Self::Outage(detector), Health::Failed) => detector.record_failure(None, now),
            (Self::Outage(detector), Health::Unknown) if epoch == PROBE_EPOCH => {
                detector.record_inconclusive_probe(now);
            }
            (Self::Outage(_), Health::Unknown) => {}
        }
    }

    /// Records a failure that counts towards an outage. A `key` counts once, and `None` counts each time.
    pub fn record_outage_failure(&mut self, epoch: Epoch, key: Option<KeyId>, now: Moment) {
        if let Self::Outage(detector) = self
            && epoch != UNCOUNTED
        {
            detector.record_failure(key, now);
        }
    }

    /// Returns whether the failure counts towards a threshold.
    pub fn record_cached(&mut self, epoch: Epoch, failure: CachedFailure, now: Moment) -> bool {
        let Self::Thresholds(machine) = self else { return false };
        machine.record_cached(epoch, failure, now)
    }
}
