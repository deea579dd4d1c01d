//! What a limit says about itself.

use super::{Limiter, ShedReason};
use crate::{clock::Moment, telemetry};
use metrics::{Counter, Histogram, counter, gauge, histogram};
use serde::Serialize;
use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a [`ConcurrencyLimitLayer`](crate::ConcurrencyLimitLayer) is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LimitState {
    /// How many calls may be in flight now.
    pub limit: usize,
    /// Whether that is [forced](crate::ConcurrencyLimitLayer::force).
    pub forced: bool,
    /// The calls that are in flight, up to the limit's highest value.
    pub in_flight: usize,
    /// The calls that wait in the queue.
    pub queued: usize,
    /// The calls that have been shed so far.
    pub shed: u64,
}

impl Limiter {
    pub fn state(&self) -> LimitState {
        let (state, limit) = (self.state.lock(), self.limit.load(Relaxed) as usize);
        LimitState {
            limit,
            forced: state.is_forced,
            in_flight: self.in_flight().min(limit.max(*self.settings.range.end())),
            queued: state.queue.len(),
            shed: self.shed.load(Relaxed),
        }
    }

    /// Publishes every series for the first time. This waits for the layer to be used, when its settings are final.
    pub fn announce(&self) {
        self.announced.call_once(|| self.publish());
    }

    /// Keeps the task running that publishes the gauges, which a call does not touch.
    pub(super) fn keep_reporting(self: &Arc<Self>, now: Moment) {
        self.reporter.keep_running(now, || report(Arc::downgrade(self)));
    }

    fn publish(&self) {
        telemetry::describe();
        let (state, name) = (self.state(), || self.settings.name.clone());
        self.publish_limit();
        gauge!("stampede_in_flight", "name" => name()).set(state.in_flight as f64);
        gauge!("stampede_queued", "name" => name()).set(state.queued as f64);
        counter!("stampede_fallback_total", "name" => name()).increment(0);
        drop((
            self.queue_wait(),
            [ShedReason::QueueFull, ShedReason::Timeout].map(|reason| self.shed_counter(reason)),
        ));
    }

    pub(super) fn publish_limit(&self) {
        gauge!("stampede_limit", "name" => self.settings.name.clone()).set(self.limit.load(Relaxed));
    }

    pub fn queue_wait(&self) -> Histogram {
        histogram!("stampede_queue_wait_seconds", "name" => self.settings.name.clone())
    }

    pub fn count_shed(&self, reason: ShedReason) {
        self.shed.fetch_add(1, Relaxed);
        self.shed_counter(reason).increment(1);
    }

    fn shed_counter(&self, reason: ShedReason) -> Counter {
        let reason = match reason {
            ShedReason::QueueFull => "queue_full",
            ShedReason::Timeout => "timeout",
        };
        counter!("stampede_shed_total", "name" => self.settings.name.clone(), "reason" => reason)
    }
}

async fn report(limiter: Weak<Limiter>) {
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        let Some(limiter) = limiter.upgrade() else { return };
        limiter.publish();
    }
}
