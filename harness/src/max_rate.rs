//! `--find-max-rate`: doubles the rate until a gate fails, and then halves the gap.

/// The search ends when the failing rate is within this factor of the one that held.
const PRECISION: f64 = 1.1;
/// It gives up after this many failures without a rate that held.
const MAX_HALVINGS: u32 = 4;

/// What is known so far.
#[derive(Debug)]
pub struct Search {
    first: usize,
    limit: usize,
    pub held: Option<usize>,
    pub failed: Option<usize>,
}

impl Search {
    /// Starts at `first`, and goes no higher than `limit`.
    pub fn new(first: usize, limit: usize) -> Self {
        Self { first, limit, held: None, failed: None }
    }

    pub fn next_rate(&self) -> Option<usize> {
        match (self.held, self.failed) {
            (None, None) => Some(self.first),
            (Some(held), None) => (held < self.limit).then(|| self.limit.min(held * 2)),
            (None, Some(failed)) => {
                Some(failed / 2).filter(|&rate| rate >= (self.first >> MAX_HALVINGS).max(1))
            }
            (Some(held), Some(failed)) => {
                (failed as f64 > held as f64 * PRECISION && failed > held + 1).then(|| held.midpoint(failed))
            }
        }
    }

    pub fn note(&mut self, rate: usize, held: bool) {
        *(if held { &mut self.held } else { &mut self.failed }) = Some(rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates_tried(first: usize, capacity: usize) -> Vec<usize> {
        let mut search = Search::new(first, 1000);
        let tries =
            std::iter::from_fn(|| search.next_rate().inspect(|&rate| search.note(rate, rate <= capacity)));
        tries.collect()
    }

    #[test]
    fn the_search_closes_in_from_either_side_and_ends() {
        assert_eq!(rates_tried(100, 330), [100, 200, 400, 300, 350, 325]);
        assert_eq!(rates_tried(100, 30), [100, 50, 25, 37, 31, 28, 29]);
        assert_eq!(rates_tried(100, 0), [100, 50, 25, 12, 6]);
        assert_eq!(rates_tried(400, 5000), [400, 800, 1000]);
        assert_eq!(rates_tried(1, 1), [1, 2]);
    }
}
