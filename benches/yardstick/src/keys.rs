//! Which key each call asks for. The draws are made beforehand, from a fixed seed.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::Zipf;

/// Keys from 0 to `count - 1`, in a fixed order that repeats.
#[derive(Clone, Copy)]
pub struct Keys {
    pub count: usize,
    /// Its length is a power of two. Leaked, so that threads share no reference count.
    draws: &'static [u32],
}

impl Keys {
    pub fn hot() -> Self {
        Self { count: 1, draws: &[0] }
    }

    /// The key of rank `n` is asked for in proportion to `1 / n`.
    pub fn zipf(count: usize) -> Self {
        let zipf = Zipf::new(count as f64, 1.0).expect("at least one key");
        let draws = StdRng::seed_from_u64(1).sample_iter(zipf).take((count * 4).next_power_of_two());
        Self { count, draws: draws.map(|rank| rank as u32 - 1).collect::<Vec<_>>().leak() }
    }

    /// The two loads that every target is set for, with their names.
    pub fn standard() -> [(&'static str, Self); 2] {
        [("hot key", Self::hot()), ("Zipf over 10,000", Self::zipf(10_000))]
    }

    /// The key of the call with this number.
    #[inline]
    pub fn at(self, number: u64) -> usize {
        self.draws[number as usize & (self.draws.len() - 1)] as usize
    }
}
