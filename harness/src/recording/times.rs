//! A distribution of durations, in memory that does not grow with their number.

use std::time::Duration;

use hdrhistogram::Histogram;

/// In microseconds. Figures are rounded up, so that no gate passes by rounding.
#[derive(Clone, Debug)]
pub struct Times(Histogram<u32>);

impl Times {
    pub fn new(significant_digits: u8) -> Self {
        Self(Histogram::new(significant_digits).expect("up to 5 digits are supported"))
    }

    pub fn add(&mut self, time: Duration) {
        self.0.record(time.as_micros() as u64).expect("the histogram grows as needed");
    }

    /// By nearest rank, in seconds.
    pub fn percentile(&self, fraction: f64) -> Option<f64> {
        // Less a hair, or 0.07 * 100 would round up to 8.
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(fraction - 1e-12) as f64 / 1e6)
    }

    pub fn count_within(&self, limit: Duration) -> u64 {
        let within = |time: &u64| u128::from(*time) <= limit.as_micros();
        let counts = self.0.iter_recorded().take_while(|step| within(&step.value_iterated_to()));
        counts.map(|step| step.count_since_last_iteration()).sum()
    }
}
