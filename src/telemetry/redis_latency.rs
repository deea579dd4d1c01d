//! How long Redis takes.

use metrics::{Histogram, SharedString, histogram};
use std::{sync::Arc, time::Duration};

pub struct RedisLatency(SharedString);

impl RedisLatency {
    pub fn new(cache: &str) -> Self {
        let latency = Self(Arc::<str>::from(cache).into());
        drop([latency.series("read"), latency.series("sync")]);
        latency
    }

    pub fn record_read(&self, took: Duration) {
        self.series("read").record(took);
    }

    pub fn record_sync(&self, took: Duration) {
        self.series("sync").record(took);
    }

    fn series(&self, operation: &'static str) -> Histogram {
        histogram!("stampede_redis_seconds", "name" => self.0.clone(), "operation" => operation)
    }
}
