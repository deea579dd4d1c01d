//! A cache's settings, from a file.

use super::CacheBuilder;
use crate::{
    Cache, Keyed,
    config::{Size, Time, config_table},
    error::{ConfigError, require},
    protocol::{
        caching::Storage,
        keyed::{Key, Value},
        message::Message,
    },
};

config_table! {
    /// The settings of a [`Cache`], read by serde. Each is optional, and is named as its setter is.
    ///
    /// What decides who gets which answer, such as `key_header`, stays in the code. So does Redis's URL, which holds a password.
    ///
    /// ```
    /// # use tower_stampede::{Cache, CacheConfig};
    /// let config: CacheConfig = toml::from_str(r#"
    ///     max_bytes = "64 MiB" # or: max_entries = 10000
    ///     max_absences = 1000000
    ///     load_timeout = "30s"
    ///     hedge = true
    ///     invalidate_again_after = "2s"
    ///     fresh_while_cut_off = "30s"
    ///     redis_budget = "50ms"
    ///     max_body = "1 MiB"
    ///     stream_after = "250ms"
    /// "#)?;
    /// let cache = Cache::http("catalog").config(&config)?.build();
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    CacheConfig(CacheFields) {
        max_entries: u64,
        max_bytes: Size,
        max_absences: u64,
        load_timeout: Time,
        hedge: bool,
        invalidate_again_after: Time,
        fresh_while_cut_off: Time,
        redis_budget: Time,
        max_body: Size,
        stream_after: Time,
    }
}

impl CacheFields {
    fn check(&self) -> Result<(), ConfigError> {
        let has_one_bound = self.max_entries.is_none() || self.max_bytes.is_none();
        require(has_one_bound, "max_bytes", "cannot be set together with `max_entries`")?;
        Cache::http("check").with_message_fields(self).map(drop)
    }
}

impl<P: Storage> CacheBuilder<P> {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn with_common_fields(self, fields: &CacheFields) -> Result<Self, ConfigError> {
        let builder = self
            .with(fields.max_entries, Self::max_entries)
            .with(fields.max_absences, Self::max_absences)
            .with(fields.load_timeout, |builder, time| builder.load_timeout(time.0))
            .with(fields.hedge, Self::hedge)
            .with(fields.invalidate_again_after, |builder, time| builder.invalidate_again_after(time.0))
            .with(fields.fresh_while_cut_off, |builder, time| builder.fresh_while_cut_off(time.0));
        #[cfg(feature = "redis")]
        let builder = builder.with(fields.redis_budget, |builder, time| builder.redis_budget(time.0));
        builder.problem.clone().map_or(Ok(builder), Err)
    }
}

/// For HTTP and gRPC.
impl<P: Storage + Message> CacheBuilder<P> {
    /// Takes the settings that `config` has, and keeps the others.
    ///
    /// # Errors
    /// If a setting so far is bad.
    pub fn config(self, config: &CacheConfig) -> Result<Self, ConfigError> {
        self.with_message_fields(&config.0)
    }

    fn with_message_fields(self, fields: &CacheFields) -> Result<Self, ConfigError> {
        self.with(fields.max_bytes, |builder, size| builder.max_bytes(size.0))
            .with(fields.max_body, |builder, size| builder.max_body(size.0.try_into().unwrap_or(usize::MAX)))
            .with(fields.stream_after, |builder, time| builder.stream_after(time.0))
            .with_common_fields(fields)
    }
}

/// For [`Keyed`] and [`Values`](crate::Values).
impl<Req: 'static, K: Key, V: Value> CacheBuilder<Keyed<Req, K, V>> {
    /// Takes the settings that `config` has, and keeps the others.
    ///
    /// # Errors
    /// If a setting so far is bad, or if `config` has one that is for HTTP and gRPC alone.
    pub fn config(self, CacheConfig(fields): &CacheConfig) -> Result<Self, ConfigError> {
        let problem = "is only for an HTTP or gRPC cache";
        require(fields.max_bytes.is_none(), "max_bytes", problem)?;
        require(fields.max_body.is_none(), "max_body", problem)?;
        require(fields.stream_after.is_none(), "stream_after", problem)?;
        self.with_common_fields(fields)
    }
}
