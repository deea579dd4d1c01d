//! What the faults, the pulses and the probes say about each node and its way to Redis.

use super::Event;
use crate::{
    faults::Fault,
    terms::{NODES, Node, Time, ms},
};
use std::{collections::VecDeque, time::Duration};

pub const PULSE_EVERY: Duration = ms(10);
pub const PROBE_EVERY: Duration = ms(40);

/// On a calm node, no more than this passes between two probes' answers.
const SLOWEST_PROBE: Duration = ms(120);

/// After trouble, the time for what it set off to die down.
const SETTLING: Duration = ms(200);

/// A heartbeat's pause, and three of a calm node's slowest round trips.
const TIME_TO_SYNC: Duration = ms(610);

/// A pause between pulses that is longer than this is remembered.
const STALL: Duration = ms(20);
const REMEMBERED_STALLS: usize = 4096;

/// The most times that a result changes tasks between the backend and its caller, and one to spare.
const HANDOVERS: u32 = 4;

#[derive(Default)]
pub struct Health {
    nodes: [Vitals; NODES],
    faults: Vec<(Fault, Option<Node>)>,
    log_lost_until: Time,
}

#[derive(Default)]
struct Vitals {
    started: Time,
    stopping: bool,
    calm_since: Time,
    /// When it was first known to have synced since Redis last lost anything.
    repaired_at: Option<Time>,
    /// When the last probe began, and when it ended.
    probed: (Time, Time),
    pulse: Time,
    stalls: VecDeque<(Time, Time)>,
}

impl Health {
    pub fn note(&mut self, event: &Event, now: Time) {
        match *event {
            Event::Started { node, .. } => {
                let vitals = &mut self.nodes[node];
                (vitals.started, vitals.stopping, vitals.calm_since) = (now, false, now + SETTLING);
            }
            Event::Stopping { node, .. } => self.nodes[node].stopping = true,
            Event::FaultBegan { fault, node } => {
                self.faults.push((fault, node));
                if fault.loses_the_log() {
                    self.nodes.iter_mut().for_each(|vitals| vitals.repaired_at = None);
                }
            }
            Event::Synced { node, since } => self.note_sync(node, since, now),
            Event::FaultEnded { fault, node } => {
                self.faults.retain(|&other| other != (fault, node));
                node.map_or(0..NODES, |node| node..node + 1)
                    .for_each(|node| self.nodes[node].calm_since = now + SETTLING);
                if fault.loses_the_log() {
                    self.log_lost_until = now;
                }
            }
            Event::Probed { node, began, answered } => {
                let vitals = &mut self.nodes[node];
                if !answered || now.since(vitals.probed.1) > SLOWEST_PROBE {
                    vitals.calm_since = now + SETTLING;
                }
                vitals.probed = (began, now);
                if let Some(since) = self.must_have_synced(node) {
                    self.note_sync(node, since, now);
                }
            }
            Event::Pulse { node } => {
                let Vitals { pulse, stalls, .. } = &mut self.nodes[node];
                if now.since(*pulse) > STALL {
                    stalls.push_front((*pulse, now));
                    stalls.truncate(REMEMBERED_STALLS);
                }
                *pulse = now;
            }
            _ => {}
        }
    }

    fn note_sync(&mut self, node: Node, since: Time, now: Time) {
        if self.log_is_whole(since) {
            self.nodes[node].repaired_at.get_or_insert(now);
        }
    }

    /// Whether by `time` every node had done what Redis's last loss called for, such as a reset.
    pub fn is_repaired(&self, time: Time) -> bool {
        self.nodes.iter().all(|vitals| vitals.repaired_at.is_some_and(|at| at < time))
    }

    pub fn started(&self, node: Node) -> Time {
        self.nodes[node].started
    }

    pub fn faults_of(&self, node: Node) -> impl Iterator<Item = Fault> {
        self.faults
            .iter()
            .filter(move |(_, only)| only.is_none_or(|only| only == node))
            .map(|&(fault, _)| fault)
    }

    /// Whether Redis has kept its log from `since` until now.
    pub fn log_is_whole(&self, since: Time) -> bool {
        self.log_lost_until < since && !self.faults.iter().any(|(fault, _)| fault.loses_the_log())
    }

    /// Whether Redis has answered this node promptly from `since` until its last probe.
    pub fn is_calm(&self, node: Node, since: Time) -> bool {
        let vitals = &self.nodes[node];
        vitals.calm_since <= since && !vitals.stopping && self.faults_of(node).next().is_none()
    }

    pub fn is_probed_past(&self, node: Node, time: Time) -> bool {
        time < self.nodes[node].probed.0
    }

    /// A time since which the node must have synced, having been calm for long enough.
    pub fn must_have_synced(&self, node: Node) -> Option<Time> {
        Some(self.nodes[node].probed.0 - TIME_TO_SYNC).filter(|&since| self.is_calm(node, since))
    }

    /// How far apart the judge's and the cache's readings of one moment may be, on this node at about this time.
    pub fn slack(&self, node: Node, time: Time, now: Time) -> Duration {
        let Vitals { pulse, stalls, .. } = &self.nodes[node];
        let stalls = stalls.iter().copied().chain([(*pulse, now)]);
        let near = stalls.filter(|&(from, to)| from < time + ms(500) && time < to + ms(500));
        near.map(|(from, to)| to.since(from)).fold(STALL, Duration::max) * HANDOVERS
    }
}
