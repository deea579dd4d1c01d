//! Judges the history as it is made, keeping only what later verdicts need.
//!
//! A verdict rests on the order of events, or on a time that the nodes' pulses and probes vouch for, so a busy
//! machine makes the judge lenient rather than wrong.

mod answers;
mod bars;
mod event;
mod health;
mod history;
mod loads;
mod reloads;
mod tally;

pub use event::{Answer, Event, Mark, Name, Read, Strength, Via};
pub use health::{PROBE_EVERY, PULSE_EVERY};
pub use tally::{Tally, UNSYNCED_READS, VALUES_FROM_BEFORE_A_RESTART};

use crate::terms::{Key, Node, Time};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Judge(Mutex<State>);

#[derive(Default)]
struct State {
    answers: answers::Answers,
    bars: bars::Bars,
    health: health::Health,
    loads: loads::Loads,
    reloads: reloads::Reloads,
    history: history::History,
    tally: Tally,
    /// The first, with its history.
    breach: Option<String>,
}

struct Breach {
    key: Key,
    what: String,
}

impl Judge {
    pub fn record(&self, event: Event) {
        let mut state = self.0.lock();
        let now = Time::now();
        let verdict = state.judge(&event, now);
        state.history.push(now, event);
        if let (Err(Breach { key, what }), None) = (verdict, &state.breach) {
            state.breach = Some(format!("key {key}: {what}\n{}", state.history.about(key)));
        }
    }

    /// Fixes what a request that is about to start is owed.
    pub fn begin_read(&self, node: Node, key: Key, via: Via) -> Read {
        let state = &mut *self.0.lock();
        state.tally.add(UNSYNCED_READS, state.bars.raise_overdue(node, Time::now()));
        let (owed, had_a_value) = (state.bars.owed(node, key), state.answers.has_had_a_value(node, key));
        let read = Read { node, key, via, started: Time::now(), owed, had_a_value };
        state.answers.record_request(&read);
        read
    }

    pub fn count_operation(&self, node: Node, label: &'static str) {
        let State { tally, health, .. } = &mut *self.0.lock();
        tally.count_operation(label, health.faults_of(node));
    }

    pub fn started(&self, node: Node) -> Time {
        self.0.lock().health.started(node)
    }

    pub fn tally<T>(&self, read: impl FnOnce(&Tally) -> T) -> T {
        read(&self.0.lock().tally)
    }

    pub fn breach(&self) -> Option<String> {
        self.0.lock().breach.clone()
    }
}

impl State {
    fn judge(&mut self, event: &Event, now: Time) -> Result<(), Breach> {
        let Self { answers, bars, health, loads, reloads, tally, .. } = self;
        tally.note(event);
        health.note(event, now);
        bars.note(event, now, health, tally);
        loads.judge(event, now, health, tally)?;
        reloads.judge(event, now, health, tally)?;
        answers.judge(event, now, health, tally)
    }
}
