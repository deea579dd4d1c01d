//! How a stretch of a run went over time, for the figures that depend on when things happened.

use std::time::Duration;

/// In seconds.
const SHORTEST: f64 = 0.25;
/// After this many, each slice is this fraction of the time before it. A day has about 3,000.
const EVEN_SLICES: f64 = 400.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Slice {
    pub requests: u32,
    pub successes: u32,
    /// Whether one of its requests was excused for the generator's lag.
    pub lagged: bool,
    pub in_flight: Option<f64>,
    pub backend_calls: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Slices(Vec<Slice>);

impl Slices {
    pub fn at(&mut self, offset: Duration) -> &mut Slice {
        let index = index_at(offset.as_secs_f64());
        self.0.resize(self.0.len().max(index + 1), Slice::default());
        &mut self.0[index]
    }

    /// The first moment from which both the next second and all that is left reach `level`. A
    /// relapse spoils the rest; one stray failure does not.
    pub fn recovery(&self, level: f64, length: f64) -> f64 {
        let width = length.min(1.0);
        let healthy = |from: usize, to: usize| {
            let slices = self.0.iter().take(to).skip(from);
            let (all, good) = slices.fold((0.0, 0.0), |(all, good), slice| {
                (all + f64::from(slice.requests), good + f64::from(slice.successes))
            });
            good / all >= level
        };
        (0..self.0.len())
            .take_while(|&from| start_of(from) + width <= length)
            .find(|&from| {
                let next_second = index_at(start_of(from) + width).max(from + 1);
                healthy(from, next_second) && healthy(from, usize::MAX)
            })
            .map_or(f64::INFINITY, start_of)
    }

    /// Backend calls a second, from the start of the slice that contains `offset` until `length`, in seconds.
    pub fn compute_backend_rate(&self, offset: f64, length: f64) -> Option<f64> {
        let first_index = index_at(offset);
        let call_count: f64 = self.0.iter().skip(first_index).map(|slice| slice.backend_calls).sum();
        (offset < length).then(|| call_count / (length - start_of(first_index)))
    }

    /// Leaves out the slices that the burst after a lag can have reached.
    pub fn most_in_flight(&self) -> Option<f64> {
        let is_calm = |index: usize| self.0[index.saturating_sub(1)..=index].iter().all(|s| !s.lagged);
        let calm = (0..self.0.len()).filter(|&index| is_calm(index));
        calm.filter_map(|index| self.0[index].in_flight).reduce(f64::max)
    }
}

fn index_at(seconds: f64) -> usize {
    match seconds / SHORTEST {
        even if even <= EVEN_SLICES => even as usize,
        even => (EVEN_SLICES * (1.0 + (even / EVEN_SLICES).ln())) as usize,
    }
}

fn start_of(index: usize) -> f64 {
    match index as f64 {
        even if even <= EVEN_SLICES => even * SHORTEST,
        uneven => SHORTEST * EVEN_SLICES * (uneven / EVEN_SLICES - 1.0).exp(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backend_rate_leaves_out_the_calls_before_its_offset() {
        let mut slices = Slices::default();
        for (millis, call_count) in [(0, 500.0), (999, 500.0), (1000, 8.0), (4999, 32.0)] {
            slices.at(Duration::from_millis(millis)).backend_calls += call_count;
        }
        let rates = [0.0, 1.0, 5.0].map(|offset| slices.compute_backend_rate(offset, 5.0));
        assert_eq!(rates, [Some(208.0), Some(10.0), None]);
    }

    #[test]
    fn a_day_takes_few_slices_and_its_recovery_is_known_to_a_quarter_percent() {
        let mut slices = Slices::default();
        for second in 0..86_400 {
            let slice = slices.at(Duration::from_secs(second));
            slice.requests += 1;
            slice.successes += u32::from(second >= 40_000);
        }
        assert!(slices.0.len() < 3200);
        let recovery = slices.recovery(1.0, 86_400.0);
        assert!((40_000.0..40_101.0).contains(&recovery), "{recovery}");
    }
}
