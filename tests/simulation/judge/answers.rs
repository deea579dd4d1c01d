//! Whether a request may be given what it was given.

use super::{
    Answer, Breach, Event, Read, Strength, Via,
    health::Health,
    tally::{Tally, VALUES_FROM_BEFORE_A_RESTART},
};
use crate::{
    source::{Kind, Outcome, Plan, Row},
    terms::{Key, MIN_HEDGE_DELAY, NODES, Node, SOFT_TIMEOUT, STEADY, Time, Windows},
};
use std::time::Duration;

/// A floor stands for 60 s.
const FLOOR_STANDS: Duration = Duration::from_secs(50);

/// A key's last failure is repeated once it has failed more often than this, for at least that long.
const IMMEDIATE_RETRIES: u32 = 3;
const REJECT_AFTER: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// No load of the simulation takes this long.
const MAX_LOAD_TIME: Duration = Duration::from_secs(10);

/// What each node has been through since it started, by key.
#[derive(Default)]
pub struct Answers([foldhash::HashMap<Key, Past>; NODES]);

#[derive(Default)]
struct Past {
    had_a_value: bool,
    last_failure: Option<Time>,
    failures_in_a_row: u32,
    /// When the first of those ended.
    failing_since: Time,
    /// A failure, or a lagging answer that a floor may have kept out. Either leaves the old value in place.
    last_setback: Time,
    floor: (u64, Time),
    /// The recent requests under an outer single-flight layer.
    outer_requests: Vec<OuterRequest>,
}

struct OuterRequest {
    started: Time,
    /// `None` while it runs, and if it was cancelled, since its flight may go on.
    ended: Option<Time>,
}

impl Answers {
    pub fn record_request(&mut self, read: &Read) {
        if read.via == Via::LayersReversed {
            let requests = &mut self.past(read.node, read.key).outer_requests;
            requests.retain(|request| read.started.since(request.started) < MAX_LOAD_TIME);
            requests.push(OuterRequest { started: read.started, ended: None });
        }
    }

    pub fn has_had_a_value(&self, node: Node, key: Key) -> bool {
        self.0[node].get(&key).is_some_and(|past| past.had_a_value)
    }

    pub fn judge(
        &mut self,
        event: &Event,
        now: Time,
        health: &Health,
        tally: &mut Tally,
    ) -> Result<(), Breach> {
        match *event {
            Event::Started { node, .. } => self.0[node].clear(),
            Event::Floored { node, key, version } => self.past(node, key).floor = (version, now),
            Event::LoadEnded { is_cancelled: true, .. } => {}
            Event::LoadEnded { key, plan: Plan { node, outcome, .. }, .. } => {
                let past = self.past(node, key);
                match outcome {
                    Outcome::Current => past.failures_in_a_row = 0,
                    Outcome::Lagging => past.last_setback = now,
                    Outcome::Failure | Outcome::Error | Outcome::Panic => {
                        past.failing_since =
                            if past.failures_in_a_row == 0 { now } else { past.failing_since };
                        past.failures_in_a_row += 1;
                        (past.last_setback, past.last_failure) = (now, Some(now));
                    }
                }
            }
            Event::Read { ref read, ref answer } => {
                let past = self.past(read.node, read.key);
                past.had_a_value |= matches!(answer, Answer::Row(Row { kind: Kind::Value, .. }));
                let own = past.outer_requests.iter_mut().rfind(|request| request.started == read.started);
                if let Some(request) = own.filter(|_| !matches!(answer, Answer::Cancelled)) {
                    request.ended = Some(now);
                }
                let case = Case { read, past, now, health };
                let verdict = case.judge(answer).map_err(|what| Breach { key: read.key, what })?;
                tally.add(verdict, 1);
            }
            _ => {}
        }
        Ok(())
    }

    fn past(&mut self, node: Node, key: Key) -> &mut Past {
        self.0[node].entry(key).or_default()
    }
}

/// The kind of answer that it was, or what is wrong with it.
type Verdict = Result<&'static str, String>;

struct Case<'a> {
    read: &'a Read,
    past: &'a Past,
    now: Time,
    health: &'a Health,
}

impl Case<'_> {
    fn judge(&self, answer: &Answer) -> Verdict {
        match answer {
            Answer::Row(row) if row.key != self.read.key => {
                Err(format!("it was given the value of key {}", row.key))
            }
            Answer::Row(row) if row.kind == Kind::Failure => {
                self.failure((row.loader == self.read.node).then_some(row.ended))
            }
            Answer::Row(row) => self.value(row),
            Answer::Error => self.failure(self.past.last_failure),
            Answer::Screened { exists_since } => self.screened(*exists_since),
            Answer::Cancelled => Ok("answers: cancelled"),
            Answer::Unexpected(what) => Err(format!("a request ended with: {what}")),
        }
    }

    fn value(&self, row: &Row) -> Verdict {
        let bar = |strength| self.read.owed.bar(strength, Some(row.tag()));
        let (invalidated, expired) = (bar(Strength::Invalidate), bar(Strength::Expire));
        if row.began < invalidated {
            return Err(format!(
                "a value from {:?} was served after its invalidation at {invalidated:?}",
                row.began
            ));
        }
        let Windows { fresh, revalidate, error, absent } = Windows::of(row.key);
        let (without_error, with_error) = if row.kind == Kind::Absence {
            (absent, absent)
        } else {
            (fresh + revalidate, fresh + revalidate.max(error))
        };
        if self.is_older(row, with_error) {
            return Err(format!(
                "a value from {:?} was served past its last window, of {with_error:?}",
                row.ended
            ));
        }
        let (floor, set_at) = self.past.floor;
        let stood =
            self.now.since(set_at) < FLOOR_STANDS && set_at < row.began && row.loader == self.read.node;
        if stood && row.version < floor && self.is_older(row, Duration::ZERO) {
            return Err(format!("version {} was stored under a floor of {floor}", row.version));
        }

        let may_be_stale = row.kind == Kind::Value && !error.is_zero() && self.had_trouble_since(row.ended);
        match (row.began < expired, self.is_older(row, without_error)) {
            (true, _) if may_be_stale => Ok("answers: expired, on error"),
            (true, _) => {
                Err(format!("a value from {:?}, expired at {expired:?}, was served with no error", row.began))
            }
            (_, true) if may_be_stale => Ok("answers: stale, on error"),
            (_, true) => {
                Err(format!("a value from {:?} was served past {without_error:?} with no error", row.ended))
            }
            _ if row.kind == Kind::Absence => Ok("answers: an absence"),
            _ if row.loader != self.read.node => Ok("answers: another node's value"),
            _ if row.ended < self.health.started(row.loader) => Ok(VALUES_FROM_BEFORE_A_RESTART),
            _ => Ok("answers: this node's value"),
        }
    }

    /// Whether its load had surely ended more than `span` before the request started.
    fn is_older(&self, row: &Row, span: Duration) -> bool {
        let age = self.read.started.since(row.ended);
        let slack = |node, time| self.health.slack(node, time, self.now);
        age > span && age > span + slack(row.loader, row.ended).max(slack(self.read.node, self.read.started))
    }

    /// Whether a load after `time` has failed, or this request has waited long enough for a stale entry. Under an outer
    /// single-flight layer, a request also gets the stale entry that an earlier request has waited for.
    fn had_trouble_since(&self, time: Time) -> bool {
        let stale_after = if self.read.via == Via::Loader { SOFT_TIMEOUT } else { MIN_HEDGE_DELAY };
        let is_overdue = |request: &OuterRequest| {
            self.now.since(request.started) >= MIN_HEDGE_DELAY
                && request.ended.is_none_or(|ended| ended >= self.read.started)
        };
        self.now.since(self.read.started) >= stale_after
            || (self.read.via == Via::LayersReversed && self.past.outer_requests.iter().any(is_overdue))
            || time < self.past.last_setback
    }

    /// A failure is for those who waited for it or came during its key's back-off, on its own node, and only if there
    /// is nothing better.
    fn failure(&self, failed_here_at: Option<Time>) -> Verdict {
        let Read { node, key, started, had_a_value, .. } = *self.read;
        let slack = self.health.slack(node, self.past.failing_since, self.now);
        let failing_for = self.past.last_failure.unwrap_or_default().since(self.past.failing_since) + slack;
        let is_repeated = self.past.failures_in_a_row > IMMEDIATE_RETRIES && failing_for >= REJECT_AFTER;
        let pause = if is_repeated { (failing_for / 2).min(MAX_PAUSE) } else { Duration::ZERO };
        if failed_here_at.is_none_or(|at| {
            at + pause < started && at + pause + self.health.slack(node, at, self.now) < started
        }) {
            Err("a request got a failure that it had not waited for".into())
        } else if had_a_value && STEADY.contains(&key) {
            Err("a failure took the place of a good value".into())
        } else {
            Ok("answers: a failure")
        }
    }

    /// A filter may hide a key only if its scan began after the key's last invalidation, and did not find it.
    fn screened(&self, exists_since: Option<Time>) -> Verdict {
        let scanned_after =
            self.read.owed.bar(Strength::Invalidate, None).max(self.health.started(self.read.node));
        match exists_since {
            Some(created) if created < scanned_after => {
                Err(format!("the filter hid a key created at {created:?}"))
            }
            _ => Ok("answers: turned away by the filter"),
        }
    }
}
