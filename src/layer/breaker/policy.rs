//! When a closed circuit opens.

use crate::{
    clock::Clock,
    error::{ConfigError, require},
};
use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

#[derive(Clone, Debug)]
pub struct BreakerSettings {
    pub name: Arc<str>,
    pub consecutive_failures: u32,
    pub failure_rate: f64,
    pub window: usize,
    pub slow_call: Option<Duration>,
    /// It was made for a cache, and so is known to be beneath one.
    pub is_for_cache: bool,
    /// The user has said when a circuit opens.
    pub has_own_threshold: bool,
    /// The user has set `cooldown` or `probes`.
    pub has_own_recovery: bool,
    pub cooldown: Duration,
    pub probes: u32,
    pub clock: Clock,
    pub custom_policy: Option<MakePolicy>,
}

/// Makes the user's policy for each circuit.
#[derive(Clone)]
pub struct MakePolicy(pub Arc<dyn Fn() -> TripPolicy + Send + Sync>);

impl fmt::Debug for MakePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("custom")
    }
}

pub type TripPolicy = Box<dyn Trips + Send>;

/// Says when a circuit opens.
pub trait Trips {
    fn record_success(&mut self);

    /// Returns for how long the circuit opens, if it does.
    fn record_failure(&mut self) -> Option<Duration>;

    /// The circuit has closed or, beneath a cache, a window of [evidence](super::evidence) has ended.
    fn reset(&mut self);
}

#[cfg(feature = "failsafe")]
pub struct Failsafe<T>(pub T);

#[cfg(feature = "failsafe")]
impl<T: failsafe::FailurePolicy> Trips for Failsafe<T> {
    fn record_success(&mut self) {
        self.0.record_success();
    }

    fn record_failure(&mut self) -> Option<Duration> {
        self.0.mark_dead_on_failure()
    }

    fn reset(&mut self) {
        self.0.revived();
    }
}

impl BreakerSettings {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            consecutive_failures: 10,
            failure_rate: 0.5,
            window: 100,
            slow_call: None,
            is_for_cache: false,
            has_own_threshold: false,
            has_own_recovery: false,
            cooldown: Duration::from_secs(5),
            probes: 1,
            clock: Clock::default(),
            custom_policy: None,
        }
    }

    /// Whether circuits follow the [default rule](super::outage) of a cache's breaker, and no thresholds.
    pub fn detects_outages(&self) -> bool {
        self.is_for_cache && !self.has_own_threshold && !self.has_own_recovery
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        let rate = self.failure_rate;
        require(self.consecutive_failures > 0, "consecutive_failures", "must be at least 1")?;
        require(rate > 0.0 && rate <= 1.0, "failure_rate", "the rate must be above 0 and at most 1")?;
        require(
            (1..=100_000).contains(&self.window),
            "failure_rate",
            "the calls must number from 1 to 100,000",
        )?;
        require(self.slow_call != Some(Duration::ZERO), "slow_call", "must be longer than zero")?;
        require(!self.cooldown.is_zero(), "cooldown", "must be longer than zero")?;
        require(self.probes > 0, "probes", "must be at least 1")
    }

    /// The cheap clock is too coarse for a short time.
    pub fn set_slow_call(&mut self, after: Duration) {
        self.slow_call = Some(after);
        if after < 10 * Clock::ERROR {
            self.clock = Clock::Tokio;
        }
    }

    pub fn policy(&self) -> TripPolicy {
        if let Some(MakePolicy(make)) = &self.custom_policy {
            return make();
        }
        let &Self { consecutive_failures: max_in_a_row, failure_rate: rate, window, cooldown, .. } = self;
        Box::new(Thresholds {
            max_in_a_row,
            rate,
            window,
            cooldown,
            calls: 0,
            in_a_row: 0,
            failures: VecDeque::new(),
        })
    }
}

/// Trips on failures in a row, or on their share among the last calls.
///
/// failsafe's own rate policy is blind for a whole window of time after every recovery.
struct Thresholds {
    max_in_a_row: u32,
    rate: f64,
    window: usize,
    cooldown: Duration,
    calls: u64,
    in_a_row: u32,
    /// The serial numbers of the failed calls in the window.
    failures: VecDeque<u64>,
}

impl Trips for Thresholds {
    fn record_success(&mut self) {
        self.calls += 1;
        self.in_a_row = 0;
    }

    fn record_failure(&mut self) -> Option<Duration> {
        self.calls += 1;
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.failures.push_back(self.calls);
        while self.failures.pop_front_if(|failure| self.calls - *failure >= self.window as u64).is_some() {}
        let share = self.failures.len() as f64 / self.window as f64;
        (self.in_a_row >= self.max_in_a_row || share >= self.rate).then_some(self.cooldown)
    }

    fn reset(&mut self) {
        self.in_a_row = 0;
        self.failures.clear();
    }
}
