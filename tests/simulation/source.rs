//! The backend: a table whose rows say who loaded them and when, so that any answer can be traced to its load.

use crate::{
    judge::{Event, Judge},
    terms::{COLD, KEYS, Key, Node, TAGS, Tag, Time, between},
};
use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};
use serde::{Deserialize, Serialize};
use std::{io, panic::resume_unwind, sync::Arc, time::Duration};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Row {
    pub key: Key,
    pub kind: Kind,
    pub version: u64,
    pub loader: Node,
    pub began: Time,
    pub ended: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Value,
    Absence,
    /// A failure that comes as a value, like an HTTP 500.
    Failure,
}

impl Row {
    /// It changes as the row does.
    pub fn tag(&self) -> Tag {
        ((u64::from(self.key) + self.version / 4) % u64::from(TAGS)) as Tag
    }
}

/// How a request's load will go, if it comes to one.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub node: Node,
    pub requested: Time,
    pub takes: Duration,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Current,
    /// One version behind, as from a replica.
    Lagging,
    Failure,
    Error,
    Panic,
}

impl Plan {
    pub fn draw(node: Node, rng: &mut StdRng) -> Self {
        let takes = match rng.random_range(0..1000) {
            0..300 => Duration::ZERO,
            300..880 => between(rng, 1..6),
            880..992 => between(rng, 10..120),
            // Some outlast a lease that is not renewed.
            _ => between(rng, 300..1500),
        };
        let outcome = match rng.random_range(0..100) {
            0..88 => Outcome::Current,
            88..92 => Outcome::Lagging,
            92..95 => Outcome::Failure,
            95..98 => Outcome::Error,
            _ => Outcome::Panic,
        };
        Self { node, requested: Time::now(), takes, outcome }
    }
}

#[derive(Clone, Copy)]
struct Record {
    version: u64,
    exists_since: Option<Time>,
}

pub struct Source {
    records: Mutex<Vec<Record>>,
    judge: Arc<Judge>,
}

impl Source {
    pub fn new(judge: Arc<Judge>) -> Self {
        let record = |key| {
            let exists = !COLD.contains(&key) || key % 3 == 0;
            Record { version: 1, exists_since: exists.then(Time::default) }
        };
        Self { records: Mutex::new((0..KEYS as Key).map(record).collect()), judge }
    }

    /// Updates, creates or deletes a row, and returns its new version.
    pub fn commit(&self, key: Key, exists: bool) -> u64 {
        let mut records = self.records.lock();
        let record = &mut records[usize::from(key)];
        record.version += 1;
        record.exists_since = exists.then(|| record.exists_since.unwrap_or_else(Time::now));
        self.judge.record(Event::Committed { key, version: record.version, exists });
        record.version
    }

    pub fn exists_since(&self, key: Key) -> Option<Time> {
        self.records.lock()[usize::from(key)].exists_since
    }

    pub fn keys(&self) -> Vec<Key> {
        let records = self.records.lock();
        (0..).zip(records.iter()).filter_map(|(key, record)| record.exists_since.map(|_| key)).collect()
    }

    pub async fn load(self: Arc<Self>, key: Key, plan: Plan) -> io::Result<Row> {
        self.load_many(vec![key], plan).await.map(|rows| rows[0].1)
    }

    /// Reads at once and answers late, which is what lets a write slip in between.
    pub async fn load_many(self: Arc<Self>, keys: Vec<Key>, plan: Plan) -> io::Result<Vec<(Key, Row)>> {
        let (mut loading, began) = (Loading::begin(&self.judge, &keys, plan), Time::now());
        let records: Vec<_> = keys.iter().map(|&key| self.records.lock()[usize::from(key)]).collect();
        if !plan.takes.is_zero() {
            tokio::time::sleep(plan.takes).await;
        }
        loading.is_cancelled = false;
        let row = |(&key, record): (&Key, Record)| {
            let kind = match (plan.outcome, record.exists_since) {
                (Outcome::Failure, _) => Kind::Failure,
                (_, Some(_)) => Kind::Value,
                (_, None) => Kind::Absence,
            };
            let version = record.version - u64::from(plan.outcome == Outcome::Lagging);
            (key, Row { key, kind, version, loader: plan.node, began, ended: Time::now() })
        };
        match plan.outcome {
            Outcome::Error => Err(io::Error::other("as planned")),
            // Unlike `panic!`, this prints nothing.
            Outcome::Panic => resume_unwind(Box::new("as planned")),
            _ => Ok(keys.iter().zip(records).map(row).collect()),
        }
    }
}

/// Records the end of a load however it comes: by a return, a panic, a cancellation, or its node's crash.
struct Loading<'a> {
    judge: &'a Judge,
    keys: &'a [Key],
    plan: Plan,
    is_cancelled: bool,
}

impl<'a> Loading<'a> {
    fn begin(judge: &'a Judge, keys: &'a [Key], plan: Plan) -> Self {
        keys.iter().for_each(|&key| judge.record(Event::LoadBegan { key, plan }));
        Self { judge, keys, plan, is_cancelled: true }
    }
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        let Self { plan, is_cancelled, .. } = *self;
        self.keys.iter().for_each(|&key| self.judge.record(Event::LoadEnded { key, plan, is_cancelled }));
    }
}
