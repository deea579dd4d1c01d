//! Routes that are shown not to depend on whatever makes the others slow. Their calls are neither queued nor counted.
//!
//! With one limit for all routes, a hung route takes every permit. With one limit for each, routes that share a pool
//! overload it together. So routes share the limit, and one is exempt only while its calls overtake the slow ones.

use super::{
    MIN_PROBATION,
    baseline::{Baseline, RouteId},
};
use crate::clock::Moment;
use std::{collections::HashMap, time::Duration};

/// A route becomes exempt after this many calls in a row that were not overdue and overtook overdue calls.
const OVERTAKING_CALLS: u32 = 3;

/// A call must overtake this many overdue calls of other routes.
const MIN_OVERDUE_CALLS: usize = 8;

/// A running call is overdue at this multiple of its route's usual time.
const OVERDUE_FACTOR: u32 = 3;

pub fn compute_overdue_time(baseline: &Baseline) -> Duration {
    OVERDUE_FACTOR * baseline.mean.max(baseline.slow_after / 2)
}

/// An exemption is revoked after this many overdue calls in a row.
const CALLS_FOR_REVOCATION: u32 = 8;

/// Exempt calls take the limiter's lock, so all exemptions end once the limit has had spare capacity for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Callers may choose their route.
const MAX_ROUTES: usize = 1024;

/// A running call that is overdue, or whose route has no usual time yet.
#[derive(Clone, Copy)]
pub struct LongCall {
    pub route: RouteId,
    pub started: Moment,
    /// False if its route has no usual time. It is then compared with the call that overtakes it.
    pub is_overdue: bool,
}

/// What the limit does with a call that finds no free permit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RouteAdmission {
    Exempt,
    /// It passes the limit and is counted, to test whether its route is independent.
    Probe,
    Limited,
}

#[derive(Default)]
struct Candidate {
    overtaking_count: u32,
    is_probe_running: bool,
}

struct Exemption {
    overdue_after: Duration,
    /// The calls that have started since the last one succeeded without being overdue.
    started_count: u32,
    /// When [`CALLS_FOR_REVOCATION`] of those are overdue, whether they have ended or not.
    ends_at: Option<Moment>,
}

/// What has followed the revocation of a route's exemption.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Revocation {
    /// Nothing yet. A pause of the node may have caused it. Congestion after this time has another cause.
    Unexplained { until: Moment },
    /// Congestion, so the route overloads its own backend, although it overtakes the calls of others.
    Congested,
}

#[derive(Default)]
pub struct Exemptions {
    revoked: HashMap<RouteId, Revocation, foldhash::fast::RandomState>,
    exempt: HashMap<RouteId, Exemption, foldhash::fast::RandomState>,
    candidates: HashMap<RouteId, Candidate, foldhash::fast::RandomState>,
    /// The oldest long calls, as of the last [`update`](Self::update).
    long_calls: Vec<LongCall>,
    last_contended: Option<Moment>,
    /// Set when a route becomes exempt, until its queued calls have been admitted.
    has_new_exemption: bool,
    has_new_revocation: bool,
}

impl Exemptions {
    pub fn is_empty(&self) -> bool {
        self.exempt.is_empty()
    }

    pub fn is_exempt(&self, route: RouteId) -> bool {
        self.exempt.contains_key(&route)
    }

    pub fn take_new_exemption(&mut self) -> bool {
        std::mem::take(&mut self.has_new_exemption)
    }

    pub fn take_new_revocation(&mut self) -> bool {
        std::mem::take(&mut self.has_new_revocation)
    }

    /// Keeps the routes whose exemptions were revoked under the limit, until [`end_congestion`](Self::end_congestion).
    pub fn begin_congestion(&mut self, now: Moment) {
        self.revoked
            .retain(|_, revocation| !matches!(*revocation, Revocation::Unexplained { until } if now > until));
        self.revoked.values_mut().for_each(|revocation| *revocation = Revocation::Congested);
    }

    pub fn end_congestion(&mut self) {
        self.revoked.retain(|_, revocation| *revocation != Revocation::Congested);
    }

    /// `long_calls` is `None` while the limit has spare capacity and the backend is healthy.
    pub fn update(&mut self, long_calls: Option<Vec<LongCall>>, now: Moment) {
        if long_calls.is_some() {
            self.last_contended = Some(now);
        } else if self.last_contended.take_if(|last| now >= *last + IDLE_TIMEOUT).is_some() {
            *self = Self::default();
        }
        self.long_calls = long_calls.unwrap_or_default();
    }

    /// Classifies a call that has just arrived. A probe is granted only if `is_full`.
    pub fn admit(&mut self, route: RouteId, is_full: bool, now: Moment) -> RouteAdmission {
        if let Some(exemption) = self.exempt.get_mut(&route) {
            if exemption.ends_at.is_none_or(|ends_at| now <= ends_at) {
                exemption.started_count = exemption.started_count.saturating_add(1);
                if exemption.started_count == CALLS_FOR_REVOCATION {
                    exemption.ends_at = Some(now + exemption.overdue_after);
                }
                return RouteAdmission::Exempt;
            }
            self.exempt.remove(&route);
            self.revoked.insert(route, Revocation::Unexplained { until: now + MIN_PROBATION });
            self.has_new_revocation = true;
        }
        let may_be_starved = is_full
            && self.long_calls.len() >= MIN_OVERDUE_CALLS
            && self.long_calls.iter().all(|call| call.route != route);
        match may_be_starved.then(|| self.find_or_add_candidate(route)).flatten() {
            Some(candidate) if !candidate.is_probe_running => {
                candidate.is_probe_running = true;
                RouteAdmission::Probe
            }
            _ => RouteAdmission::Limited,
        }
    }

    /// Records the end of a counted call that began at `started`. `baseline` is its route's, if the call succeeded.
    pub fn end_counted_call(
        &mut self,
        route: RouteId,
        started: Moment,
        baseline: Option<&Baseline>,
        now: Moment,
    ) {
        let is_overtaken = |call: &&LongCall| {
            call.route != route
                && call.started < started
                && (call.is_overdue
                    || baseline.is_some_and(|usual| now > call.started + OVERDUE_FACTOR * usual.slow_after))
        };
        let has_overtaken = self.long_calls.iter().filter(is_overtaken).nth(MIN_OVERDUE_CALLS - 1).is_some();
        let is_evidence = |overdue_after: &Duration| has_overtaken && now <= started + *overdue_after;
        let Some(overdue_after) = baseline.map(compute_overdue_time).filter(is_evidence) else {
            self.candidates.remove(&route);
            return;
        };
        let Some(candidate) = self.find_or_add_candidate(route) else { return };
        (candidate.overtaking_count, candidate.is_probe_running) = (candidate.overtaking_count + 1, false);
        if candidate.overtaking_count >= OVERTAKING_CALLS {
            self.candidates.remove(&route);
            self.revoked.remove(&route);
            self.exempt.insert(route, Exemption { overdue_after, started_count: 0, ends_at: None });
            self.has_new_exemption = true;
        }
    }

    pub fn record_exempt_success(&mut self, route: RouteId, call_time: Duration) {
        if let Some(exemption) =
            self.exempt.get_mut(&route).filter(|exemption| call_time <= exemption.overdue_after)
        {
            (exemption.started_count, exemption.ends_at) = (0, None);
        }
    }

    fn find_or_add_candidate(&mut self, route: RouteId) -> Option<&mut Candidate> {
        let has_capacity = self.exempt.len() + self.candidates.len() + self.revoked.len() < MAX_ROUTES;
        let is_eligible = self.revoked.get(&route) != Some(&Revocation::Congested);
        (is_eligible && (has_capacity || self.candidates.contains_key(&route)))
            .then(|| self.candidates.entry(route).or_default())
    }
}
