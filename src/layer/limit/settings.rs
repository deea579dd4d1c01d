//! A limit's settings and their defaults.

use crate::error::{ConfigError, require};
use std::{ops::RangeInclusive, sync::Arc, time::Duration};

const DEFAULT_RANGE: RangeInclusive<usize> = 2..=usize::MAX;
const BRIEF_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct LimitSettings {
    pub name: Arc<str>,
    /// Where the limit may move. A fixed limit has one value.
    pub range: RangeInclusive<usize>,
    pub queue_capacity: Option<usize>,
    pub max_wait: Option<Duration>,
    pub overload_wait: Duration,
    pub rate: Option<(u32, Duration)>,
    pub hold_until_body_ends: bool,
}

/// How many calls may be in the queue when a call joins it, and how long that call may wait.
#[derive(Clone, Copy)]
pub struct WaitBounds {
    pub queue_capacity: usize,
    pub max_wait: Duration,
}

impl LimitSettings {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            range: DEFAULT_RANGE,
            queue_capacity: None,
            max_wait: None,
            overload_wait: Duration::from_millis(50),
            rate: None,
            hold_until_body_ends: false,
        }
    }

    pub fn check(&self) -> Result<(), ConfigError> {
        require(self.range != (0..=0), "max", "must be at least 1")?;
        require(*self.range.start() > 0 && !self.range.is_empty(), "adaptive", "must rise from at least 1")?;
        let has_a_sound_rate = self.rate.is_none_or(|(calls, per)| calls > 0 && !per.is_zero());
        require(has_a_sound_rate, "rate", "must be at least 1 call in a time longer than zero")
    }

    pub fn adapts(&self) -> bool {
        self.range.start() < self.range.end()
    }

    /// Whether a route may be exempt from the limit. A range or a rate that the user has set bounds every call.
    pub fn exempts_routes(&self) -> bool {
        self.range == DEFAULT_RANGE && self.rate.is_none()
    }

    /// An adaptive limit is only an estimate, and direct loads come in large bursts. So by default their callers wait
    /// for as long as they would at the backend, and only overload sheds them.
    ///
    /// A standing queue never admits a background call, so that waits briefly: callers may have joined its flight.
    pub fn wait_bounds(&self, is_direct_load: bool, is_background: bool) -> WaitBounds {
        let (queue_capacity, max_wait) = if is_direct_load || (self.adapts() && self.rate.is_none()) {
            (usize::MAX, if is_background { BRIEF_WAIT } else { Duration::MAX })
        } else {
            (1024, BRIEF_WAIT)
        };
        WaitBounds {
            queue_capacity: self.queue_capacity.unwrap_or(queue_capacity),
            max_wait: self.max_wait.unwrap_or(max_wait),
        }
    }
}
