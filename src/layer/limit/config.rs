//! A limit's settings, from a file.

use super::{ConcurrencyLimitLayer, settings::LimitSettings};
use crate::{
    config::{Time, config_table},
    error::{ConfigError, require},
};
use serde::{Deserialize, Serialize};

config_table! {
    /// The settings of a [`ConcurrencyLimitLayer`], read by serde. Each is optional, and is named as its setter is.
    ///
    /// ```
    /// # use tower_stampede::{ConcurrencyLimitLayer, LimitConfig};
    /// let config: LimitConfig = toml::from_str(r#"
    ///     max = 16 # or: adaptive = { min = 4, max = 256 }
    ///     queue = 1024
    ///     max_wait = "1s"
    ///     overload_wait = "50ms"
    ///     rate = { calls = 500, per = "1s" }
    ///     hold_until_body_ends = false
    /// "#)?;
    /// assert_eq!(ConcurrencyLimitLayer::http().config(&config).state().limit, 16);
    /// # Ok::<_, toml::de::Error>(())
    /// ```
    LimitConfig(LimitFields) {
        max: usize,
        adaptive: AdaptiveFields,
        queue: usize,
        max_wait: Time,
        overload_wait: Time,
        rate: RateFields,
        hold_until_body_ends: bool,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `min` and `max`")]
struct AdaptiveFields {
    min: usize,
    max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `calls` and `per`")]
struct RateFields {
    calls: u32,
    per: Time,
}

impl LimitFields {
    fn check(&self) -> Result<(), ConfigError> {
        require(
            self.max.is_none() || self.adaptive.is_none(),
            "adaptive",
            "cannot be set together with `max`",
        )?;
        let mut settings = LimitSettings::new("");
        self.apply(&mut settings);
        settings.check()
    }

    fn apply(&self, settings: &mut LimitSettings) {
        if let Some(range) =
            self.max.map(|max| max..=max).or(self.adaptive.map(|range| range.min..=range.max))
        {
            settings.range = range;
        }
        settings.queue_capacity = self.queue.or(settings.queue_capacity);
        settings.max_wait = self.max_wait.map(|wait| wait.0).or(settings.max_wait);
        settings.overload_wait = self.overload_wait.map_or(settings.overload_wait, |wait| wait.0);
        settings.rate = self.rate.map(|rate| (rate.calls, rate.per.0)).or(settings.rate);
        settings.hold_until_body_ends = self.hold_until_body_ends.unwrap_or(settings.hold_until_body_ends);
    }
}

impl<P, F> ConcurrencyLimitLayer<P, F> {
    /// Takes the settings that `config` has, and keeps the others. They were checked when it was read.
    pub fn config(self, config: &LimitConfig) -> Self {
        self.set(|settings| config.0.apply(settings))
    }
}
