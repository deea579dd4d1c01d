//! A breaker's settings, from a file.

use super::{CircuitBreakerLayer, policy::BreakerSettings};
use crate::{
    config::{Time, config_table},
    error::ConfigError,
};
use serde::{Deserialize, Serialize};

config_table! {
    /// The settings of a [`CircuitBreakerLayer`], read by serde. Each is optional, and is named as its setter is.
    ///
    /// ```
    /// # use tower_stampede::{BreakerConfig, CircuitBreakerLayer};
    /// let config: BreakerConfig = toml::from_str(r#"
    ///     consecutive_failures = 10
    ///     failure_rate = { rate = 0.5, calls = 100 }
    ///     slow_call = "2s"
    ///     cooldown = "5s"
    ///     probes = 1
    /// "#)?;
    /// let breaker = CircuitBreakerLayer::http().config(&config);
    /// # Ok::<_, toml::de::Error>(())
    /// ```
    BreakerConfig(BreakerFields) {
        consecutive_failures: u32,
        failure_rate: FailureRateFields,
        slow_call: Time,
        cooldown: Time,
        probes: u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `rate` and `calls`")]
struct FailureRateFields {
    rate: f64,
    calls: usize,
}

impl BreakerFields {
    fn check(&self) -> Result<(), ConfigError> {
        let mut settings = BreakerSettings::new("");
        self.apply(&mut settings);
        settings.check()
    }

    fn apply(&self, settings: &mut BreakerSettings) {
        settings.has_own_threshold |= self.consecutive_failures.is_some() || self.failure_rate.is_some();
        settings.has_own_recovery |= self.cooldown.is_some() || self.probes.is_some();
        settings.consecutive_failures = self.consecutive_failures.unwrap_or(settings.consecutive_failures);
        if let Some(FailureRateFields { rate, calls }) = self.failure_rate {
            (settings.failure_rate, settings.window) = (rate, calls);
        }
        if let Some(Time(after)) = self.slow_call {
            settings.set_slow_call(after);
        }
        settings.cooldown = self.cooldown.map_or(settings.cooldown, |cooldown| cooldown.0);
        settings.probes = self.probes.unwrap_or(settings.probes);
    }
}

impl<P, F> CircuitBreakerLayer<P, F> {
    /// Takes the settings that `config` has, and keeps the others. They were checked when it was read.
    pub fn config(self, config: &BreakerConfig) -> Self {
        self.set(|settings| config.0.apply(settings))
    }
}
