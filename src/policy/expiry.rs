//! Freshness: a pure function of an entry's deadlines and the time.

use super::{lifetime::Lifetime, outcome::CacheDirectives};
use crate::clock::Moment;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const MAX_WINDOW: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// How long after its expiry an entry with validators is kept for them.
const KEPT_TO_REVALIDATE: Duration = Duration::from_secs(300);

/// `-ln` of the smallest number that [`Expiry::refreshes_early`] can draw.
const MAX_DRAW: f64 = 16.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    StaleWhileRevalidate,
    StaleIfError,
    Gone,
}

/// An entry's deadlines, on this node's clock or (as `Expiry<i64>`) in microseconds of a wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry<T = Moment> {
    /// When its age was zero.
    pub dated: T,
    pub fresh_until: T,
    pub revalidate_until: T,
    pub error_until: T,
    pub kept_until: T,
    pub load_micros: u32,
}

impl<T> Expiry<T> {
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Expiry<U> {
        Expiry {
            dated: convert(self.dated),
            fresh_until: convert(self.fresh_until),
            revalidate_until: convert(self.revalidate_until),
            error_until: convert(self.error_until),
            kept_until: convert(self.kept_until),
            load_micros: self.load_micros,
        }
    }
}

impl Expiry {
    /// The deadlines of a value whose load took `load_time` and ended `now`. `draw` is uniform in `[0, 1)`.
    pub fn new(
        now: Moment,
        load_time: Duration,
        lifetime: &Lifetime,
        directives: &CacheDirectives,
        draw: f64,
    ) -> Self {
        let window = |own: Option<Duration>, layer| own.unwrap_or(layer).min(MAX_WINDOW);
        let dated = now - directives.age.min(MAX_WINDOW);
        let expiry = directives.ttl.map_or(now, |_| dated) + window(directives.ttl, lifetime.ttl);
        let jitter = expiry.nanos_since(now).max(0) as f64 * lifetime.jitter * draw;
        let fresh_until = expiry.plus_nanos(-jitter as i64);
        let revalidate_until =
            fresh_until + window(directives.stale_while_revalidate, lifetime.stale_while_revalidate);
        let error_until = fresh_until + window(directives.stale_if_error, lifetime.stale_if_error);
        let validators_until =
            if directives.revalidates { fresh_until.max(now) + KEPT_TO_REVALIDATE } else { fresh_until };
        Self {
            dated,
            fresh_until,
            revalidate_until,
            error_until,
            kept_until: validators_until.max(revalidate_until).max(error_until),
            load_micros: load_time.as_micros().try_into().unwrap_or(u32::MAX),
        }
    }

    /// Fresh for exactly `span`, and then gone.
    pub fn exactly(now: Moment, span: Duration) -> Self {
        let end = now + span;
        Self {
            dated: now,
            fresh_until: end,
            revalidate_until: end,
            error_until: end,
            kept_until: end,
            load_micros: 0,
        }
    }

    #[inline]
    pub fn freshness(&self, now: Moment) -> Freshness {
        if now < self.fresh_until {
            Freshness::Fresh
        } else if now < self.revalidate_until {
            Freshness::StaleWhileRevalidate
        } else if now < self.error_until {
            Freshness::StaleIfError
        } else {
            Freshness::Gone
        }
    }

    /// The same windows, beginning no later than `cap`.
    #[inline]
    pub fn capped(mut self, cap: Moment) -> Self {
        if cap >= self.fresh_until {
            return self;
        }
        let shift = cap.nanos_since(self.fresh_until);
        self.fresh_until = cap;
        self.revalidate_until = self.revalidate_until.plus_nanos(shift);
        self.error_until = self.error_until.plus_nanos(shift);
        self
    }

    /// Only the stale-if-error window, if there is one.
    #[inline]
    pub fn expired(self) -> Self {
        let error_until = if self.error_until > self.fresh_until { self.error_until } else { self.dated };
        Self { fresh_until: self.dated, revalidate_until: self.dated, error_until, ..self }
    }

    /// XFetch: whether a hit at `now` should refresh. `draw` is uniform in `[0, 1)`.
    pub fn refreshes_early(&self, now: Moment, beta: f64, draw: f32) -> bool {
        now >= self.before_expiry(self.load_time().mul_f64(beta * f64::from(1.0 - draw).ln().abs()))
    }

    /// The first moment at which a hit could start a refresh.
    pub fn undisturbed_until(&self, lifetime: &Lifetime) -> Moment {
        let early = self.before_expiry(self.load_time().mul_f64(lifetime.beta * MAX_DRAW));
        if lifetime.refresh_ahead > 0 { early.min(self.refresh_ahead_at()) } else { early }
    }

    /// Early enough for a load three times as slow as the last, and for a late timer.
    pub fn refresh_ahead_at(&self) -> Moment {
        self.before_expiry(self.load_time() * 3 + self.span() / 10)
    }

    /// Never in the first half of the lifetime, or a slow load would be refreshed without pause.
    fn before_expiry(&self, lead: Duration) -> Moment {
        self.fresh_until - lead.min(self.span() / 2)
    }

    fn span(&self) -> Duration {
        self.fresh_until.since(self.dated)
    }

    pub fn load_time(&self) -> Duration {
        Duration::from_micros(self.load_micros.into())
    }
}

/// One instant on both this node's clock and a wall clock, by which deadlines cross between them.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    pub moment: Moment,
    pub micros: i64,
}

impl Anchor {
    pub fn to_wall(self, moment: Moment) -> i64 {
        self.micros + moment.since(self.moment).as_micros() as i64
            - self.moment.since(moment).as_micros() as i64
    }

    pub fn to_local(self, micros: i64) -> Moment {
        let distance = Duration::from_micros(micros.abs_diff(self.micros));
        if micros < self.micros { self.moment - distance } else { self.moment + distance }
    }
}

#[cfg(test)]
mod tests {
    use super::{Freshness::*, *};

    const fn secs(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    fn expiry(lifetime: Lifetime, directives: CacheDirectives, draw: f64) -> (Moment, Expiry) {
        let now = Moment::now();
        (now, Expiry::new(now, secs(1), &lifetime, &directives, draw))
    }

    #[test]
    fn both_stale_windows_count_from_the_expiry() {
        let lifetime = Lifetime::new(secs(60)).stale_while_revalidate(secs(10)).stale_if_error(secs(30));
        let (now, expiry) = expiry(lifetime, CacheDirectives::default(), 0.0);
        let states = [59, 60, 69, 70, 89, 90].map(|age| expiry.freshness(now + secs(age)));
        assert_eq!(
            states,
            [Fresh, StaleWhileRevalidate, StaleWhileRevalidate, StaleIfError, StaleIfError, Gone]
        );
    }

    #[test]
    fn jitter_only_shortens() {
        let (now, expiry) = expiry(Lifetime::new(secs(100)), CacheDirectives::default(), 0.5);
        assert_eq!(expiry.fresh_until, now + secs(95));
    }

    #[test]
    fn age_on_arrival_counts_against_the_answers_own_lifetime() {
        let directives = CacheDirectives { ttl: Some(secs(60)), age: secs(50), ..CacheDirectives::default() };
        let (now, expiry) = expiry(Lifetime::new(secs(600)), directives, 0.0);
        assert_eq!(expiry.fresh_until, now + secs(10));
    }

    #[test]
    fn no_draw_refreshes_before_the_undisturbed_time_ends() {
        let lifetime = Lifetime::new(secs(600));
        let (_, expiry) = expiry(lifetime, CacheDirectives::default(), 0.0);
        let (first, largest_draw) = (expiry.undisturbed_until(&lifetime), 1.0 - f32::EPSILON / 2.0);
        assert!(!expiry.refreshes_early(first, 1.0, largest_draw));
        assert!(expiry.refreshes_early(first + secs(1), 1.0, largest_draw));
        assert!(!expiry.refreshes_early(expiry.fresh_until - secs(1), 1.0, 0.5));
        assert!(expiry.refreshes_early(expiry.fresh_until - secs(1), 1.0, 0.7));
    }

    #[test]
    fn an_expired_value_serves_only_on_error_and_only_if_asked() {
        let (now, plain) =
            expiry(Lifetime::new(secs(60)).stale_while_revalidate(secs(9)), CacheDirectives::default(), 0.0);
        let (_, lenient) =
            expiry(Lifetime::new(secs(60)).stale_if_error(secs(9)), CacheDirectives::default(), 0.0);
        assert_eq!(plain.expired().freshness(now + secs(1)), Gone);
        assert_eq!(lenient.expired().expired().freshness(now + secs(1)), StaleIfError);
    }
}
