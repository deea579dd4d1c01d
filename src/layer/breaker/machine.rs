//! The states and transitions of a circuit that follows thresholds. It takes the time as an argument and shares nothing.

use super::{
    evidence::{CachedFailure, Evidence},
    policy::{BreakerSettings, TripPolicy},
};
use crate::{clock::Moment, protocol::Health};
use std::{sync::Arc, time::Duration};

/// The longest that probes are waited for, however slow a call may be.
const MAX_PROBE_WAIT: Duration = Duration::from_secs(300);
/// A probe whose body outlasts its head by this much, without failing, is a healthy stream.
pub const STREAM_GRACE: Duration = Duration::from_secs(1);
/// What a caller is told while probes are out. Their verdict may come at any moment.
const RETRY_SOON: Duration = Duration::from_secs(1);

/// Whether a circuit lets calls through. Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CircuitState {
    /// Calls reach the backend.
    Closed,
    /// The cooldown is over, and only probes reach the backend.
    HalfOpen,
    /// Calls are rejected.
    Open,
}

/// Counts transitions. A call's result counts only in the epoch that admitted it.
pub type Epoch = u64;

/// An epoch that never comes.
pub const UNCOUNTED: Epoch = Epoch::MAX - 1;

#[derive(Clone, Copy, Debug)]
enum MachineState {
    Closed,
    Open { until: Moment },
    HalfOpen(Probes),
}

#[derive(Clone, Copy, Debug)]
struct Probes {
    admitted: u32,
    /// Those whose head has arrived, including those that passed.
    answered: u32,
    passed: u32,
    /// When to stop waiting for the rest.
    until: Moment,
}

pub struct Machine {
    settings: Arc<BreakerSettings>,
    policy: TripPolicy,
    evidence: Evidence,
    state: MachineState,
    epoch: Epoch,
    last_failure: Moment,
}

impl Machine {
    pub fn new(settings: Arc<BreakerSettings>) -> Self {
        Self {
            policy: settings.policy(),
            evidence: if settings.has_own_threshold {
                Evidence::counting_from_the_start()
            } else {
                Evidence::default()
            },
            settings,
            state: MachineState::Closed,
            epoch: 0,
            last_failure: Moment::MIN,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn last_failure(&self) -> Moment {
        self.last_failure
    }

    pub fn state(&self) -> CircuitState {
        match self.state {
            MachineState::Closed => CircuitState::Closed,
            MachineState::Open { .. } => CircuitState::Open,
            MachineState::HalfOpen(_) => CircuitState::HalfOpen,
        }
    }

    /// Makes the transition that time alone brings about, if one is due.
    pub fn advance(&mut self, now: Moment) {
        match self.state {
            MachineState::Open { until } if now >= until => self.start_probing(0),
            MachineState::HalfOpen(probes) if now >= probes.until => {
                if probes.answered >= self.settings.probes {
                    self.enter(MachineState::Closed);
                } else {
                    self.start_probing(probes.passed);
                }
            }
            _ => {}
        }
    }

    /// Admits a call, or says how long to stay away. A probe makes way for another when it is `hung_after`.
    pub fn admit(&mut self, hung_after: Duration, now: Moment) -> Result<Epoch, Duration> {
        self.advance(now);
        match &mut self.state {
            MachineState::Closed => {}
            MachineState::Open { until } => return Err(until.since(now)),
            MachineState::HalfOpen(probes) if probes.admitted == self.settings.probes => {
                return Err(RETRY_SOON);
            }
            MachineState::HalfOpen(probes) => {
                probes.admitted += 1;
                probes.until = now + hung_after.min(MAX_PROBE_WAIT);
            }
        }
        Ok(self.epoch)
    }

    /// Catches up with successes that were counted elsewhere while the circuit was closed.
    pub fn add_successes(&mut self, successes: u64) {
        for _ in 0..successes.min(self.settings.window as u64) {
            self.record_success();
        }
    }

    fn record_success(&mut self) {
        self.policy.record_success();
        self.evidence.note_success();
    }

    /// A call has its head in time, and its verdict will come with the end of its body.
    pub fn answered(&mut self, epoch: Epoch, now: Moment) {
        if let (true, MachineState::HalfOpen(probes)) = (epoch == self.epoch, &mut self.state) {
            probes.answered += 1;
            if probes.answered >= self.settings.probes {
                probes.until = now + STREAM_GRACE;
            }
        }
    }

    /// A call that was [answered](Self::answered) is dropped before the end of its body, so it has proved nothing.
    pub fn withdraw_answer(&mut self, epoch: Epoch) {
        if let (true, MachineState::HalfOpen(probes)) = (epoch == self.epoch, &mut self.state) {
            probes.answered = probes.answered.saturating_sub(1).max(probes.passed);
        }
    }

    pub fn record(&mut self, epoch: Epoch, health: Health, now: Moment) {
        if epoch != self.epoch {
            return;
        }
        match (&mut self.state, health) {
            (MachineState::Closed, Health::Healthy) => self.record_success(),
            (MachineState::Closed, Health::Unknown) | (MachineState::Open { .. }, _) => {}
            (MachineState::Closed, Health::Failed) => {
                self.last_failure = now;
                if let Some(cooldown) = self.policy.record_failure() {
                    self.enter(MachineState::Open { until: now + cooldown });
                }
            }
            (MachineState::HalfOpen(_), Health::Failed) => {
                self.last_failure = now;
                let cooldown = self.policy.record_failure().unwrap_or(self.settings.cooldown);
                self.enter(MachineState::Open { until: now + cooldown });
            }
            (MachineState::HalfOpen(probes), Health::Unknown) => probes.admitted -= 1,
            (MachineState::HalfOpen(probes), Health::Healthy) => {
                probes.passed += 1;
                probes.answered = probes.answered.max(probes.passed);
                if probes.passed == self.settings.probes {
                    self.enter(MachineState::Closed);
                }
            }
        }
    }

    /// Returns whether the failure counts.
    pub fn record_cached(&mut self, epoch: Epoch, failure: CachedFailure, now: Moment) -> bool {
        if epoch != self.epoch {
            return false;
        }
        let counts = if let MachineState::HalfOpen(_) = self.state {
            self.evidence.counts_as_a_probe(failure, now)
        } else {
            if self.evidence.end_window(now) {
                self.policy.reset();
            }
            self.evidence.counts(failure, now)
        };
        self.record(epoch, if counts { Health::Failed } else { Health::Unknown }, now);
        counts
    }

    fn start_probing(&mut self, passed: u32) {
        self.enter(MachineState::HalfOpen(Probes {
            admitted: passed,
            answered: passed,
            passed,
            until: Moment::MAX,
        }));
    }

    fn enter(&mut self, state: MachineState) {
        self.state = state;
        self.epoch += 1;
        if let MachineState::Closed = state {
            self.evidence = Evidence::default();
            self.policy.reset();
        }
    }
}
