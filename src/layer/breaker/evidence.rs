//! Which failures count towards a threshold. The default rule of a cache's breaker is in [`outage`](super::outage).
//!
//! Beneath a cache a breaker sees only misses, and failures are never stored, so one bad URL can be most of what it
//! sees. There a key counts once in a window, and a failure that may be the request's own fault counts only while
//! nothing on its route works.

use crate::{cache::context::KeyId, clock::Moment};
use std::{collections::HashSet, time::Duration};

const WINDOW: Duration = Duration::from_secs(60);

/// How long doubtful failures must go on, with no success and no hit between them, before they count.
const SILENCE: Duration = Duration::from_secs(3);

/// Further keys count each time.
const MAX_KEYS: usize = 4096;

/// Doubtful probes make way for others until there have been this many, or for this long.
const MAX_DOUBTFUL_PROBES: u32 = 100;
const DOUBTFUL_PROBING: Duration = Duration::from_secs(2);

/// A failure beneath a cache.
#[derive(Clone, Copy, Debug)]
pub struct CachedFailure {
    /// For a bypass it stands for the URL, if the request has one.
    pub key: Option<KeyId>,
    /// It may be the request's fault.
    pub is_doubtful: bool,
    pub route_had_a_hit: bool,
    /// Its key counts again while nothing on the route works. Other keys are left to their back-off.
    pub may_count_again: bool,
}

#[derive(Default)]
pub struct Evidence {
    window_began: Option<Moment>,
    counted: HashSet<KeyId>,
    /// The first failure since the route last worked, or long ago if failures count from the start.
    silent_since: Option<Moment>,
    /// The first doubtful probe since the cooldown, and how many there have been.
    doubtful_probes: Option<(Moment, u32)>,
}

impl Evidence {
    /// For a threshold that the user has set, which holds as it is until the route first works.
    pub fn counting_from_the_start() -> Self {
        Self { silent_since: Some(Moment::MIN), ..Self::default() }
    }

    pub fn note_success(&mut self) {
        self.silent_since = None;
    }

    /// True if the failures so far have aged out.
    pub fn end_window(&mut self, now: Moment) -> bool {
        let has_ended = self.window_began.take_if(|began| now >= *began + WINDOW).is_some();
        if has_ended {
            self.counted = HashSet::new();
        }
        has_ended
    }

    pub fn counts(&mut self, failure: CachedFailure, now: Moment) -> bool {
        let is_silent = self.is_silent(failure, now);
        if failure.is_doubtful && !is_silent {
            return false;
        }
        self.window_began.get_or_insert(now);
        self.key_counts(failure, is_silent)
    }

    /// A probe that is doubtful, or whose key has failed before, makes way for a request that may succeed.
    pub fn counts_as_a_probe(&mut self, failure: CachedFailure, now: Moment) -> bool {
        let is_silent = self.is_silent(failure, now);
        let is_evidence = !failure.is_doubtful && self.key_counts(failure, is_silent);
        let (first, probes) = self.doubtful_probes.get_or_insert((now, 0));
        *probes += 1;
        let has_tried_enough =
            is_silent && (*probes >= MAX_DOUBTFUL_PROBES || now >= *first + DOUBTFUL_PROBING);
        self.doubtful_probes.take_if(|_| is_evidence || has_tried_enough).is_some()
    }

    fn is_silent(&mut self, failure: CachedFailure, now: Moment) -> bool {
        if failure.route_had_a_hit {
            self.note_success();
        }
        now >= *self.silent_since.get_or_insert(now) + SILENCE
    }

    fn key_counts(&mut self, failure: CachedFailure, is_silent: bool) -> bool {
        self.is_new(failure) || (is_silent && failure.may_count_again)
    }

    fn is_new(&mut self, failure: CachedFailure) -> bool {
        failure.key.is_none_or(|key| {
            if self.counted.len() < MAX_KEYS {
                self.counted.insert(key)
            } else {
                !self.counted.contains(&key)
            }
        })
    }
}
