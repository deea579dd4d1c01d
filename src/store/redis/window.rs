//! How many reads may be on their way at once.
//!
//! Redis answers nobody while it copies a reply. For 64 values of 1 MiB that can take longer than the budget, and it
//! would seem sick. A value's size is known only once it has been read, so the window starts small, as TCP's does.

const FIRST_KEYS: usize = 8;
const MAX_KEYS: usize = 1 << 16;
const MAX_BYTES: usize = 8 << 20;

/// Each key that has been read makes room for this many more.
const GROWTH: usize = 7;

pub struct Window {
    keys: usize,
    in_flight: usize,
}

/// A batch that has ended.
pub struct BatchSize {
    pub keys: usize,
    /// `None` if it failed.
    pub bytes: Option<usize>,
}

impl Window {
    pub fn new() -> Self {
        Self { keys: FIRST_KEYS, in_flight: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.in_flight >= self.keys
    }

    /// Returns how many of the `wanted` keys go into the next batch.
    pub fn begin(&mut self, wanted: usize) -> usize {
        let keys = wanted.min(self.keys);
        self.in_flight += keys;
        keys
    }

    pub fn end(&mut self, BatchSize { keys, bytes }: BatchSize) {
        self.in_flight -= keys;
        if let Some(bytes) = bytes {
            let fitting = MAX_BYTES / (bytes / keys).max(1);
            self.keys = (self.keys + GROWTH * keys).min(fitting).clamp(1, MAX_KEYS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_quickly_for_small_values_and_stays_small_for_large_ones() {
        let batches = |size: usize| {
            let mut window = Window::new();
            [(); 4].map(|()| {
                let keys = window.begin(usize::MAX);
                window.end(BatchSize { keys, bytes: Some(keys * size) });
                keys
            })
        };
        assert_eq!([0, 1 << 20, 16 << 20].map(batches), [[8, 64, 512, 4096], [8; 4], [8, 1, 1, 1]]);
    }
}
