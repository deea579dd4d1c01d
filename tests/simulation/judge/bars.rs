//! Which invalidations bind which node. A bar is the time before which a served value's load must not have begun.
//!
//! An invalidation binds its own node at once, a node that observes its token, a node that syncs after Redis has it,
//! and a node that starts empty after Redis has had it. Any other node is bound once its grace is over. Only a crash
//! lifts a bar, so a value that comes back is caught. A rollback spares a node what it had not read, and a new
//! node what no other has repaired yet.

use super::{Event, Mark, Name, Strength, health::Health, tally::Tally};
use crate::terms::{GRACE, KEPT, Key, LONGEST_REVALIDATE, NODES, Node, STEADY, TAGS, Tag, Time};
use std::{collections::VecDeque, fmt, mem::take, time::Duration};

/// A node repeats its invalidations of the last 30 s into a new log. The judge holds it to fewer.
const REPEATED: Duration = Duration::from_secs(20);

type Table = foldhash::HashMap<Mark, Time>;

fn raise(table: &mut Table, mark: Mark, issued: Time) {
    let bar = table.entry(mark).or_default();
    *bar = issued.max(*bar);
}

#[derive(Default)]
pub struct Bars {
    nodes: [Ledger; NODES],
    ever_in_redis: Table,
}

#[derive(Default)]
struct Ledger {
    bars: Table,
    /// What Redis had when the node started, until its first sync.
    inherited: Table,
    /// What it has read in the log, and whether it has yet to send that again after a rollback.
    read: Table,
    owes_a_repair: bool,
    /// Its own invalidations that the present log is not known to have, and those that it is.
    unsent: Vec<Made>,
    sent: VecDeque<Made>,
    /// Other nodes' invalidations, each with a time by which the present log had it.
    unread: VecDeque<(Time, Made)>,
    /// Those that were lost with a log before the node was known to have read them.
    missed: VecDeque<(Time, Made)>,
}

#[derive(Clone, Copy)]
struct Made {
    mark: Mark,
    issued: Time,
    /// False once its node has restarted: a snapshot keeps what is unsent, but not what to repeat.
    repeatable: bool,
}

impl Bars {
    pub fn note(&mut self, event: &Event, now: Time, health: &Health, tally: &mut Tally) {
        match *event {
            Event::Marked { node, mark, issued } => {
                raise(&mut self.nodes[node].bars, mark, issued);
                self.nodes[node].unsent.push(Made { mark, issued, repeatable: true });
            }
            Event::Observed { node, mark, issued } => raise(&mut self.nodes[node].bars, mark, issued),
            Event::Synced { node, since } if health.log_is_whole(since) => {
                tally.add("invalidations known to have reached another node", self.sync(node, since, now));
            }
            Event::Probed { node, .. } => {
                if let Some(since) = health.must_have_synced(node) {
                    tally.add("invalidations due on another node by time alone", self.sync(node, since, now));
                }
            }
            Event::FaultBegan { fault, .. } if fault.loses_the_log() => {
                for Ledger { unsent, sent, unread, missed, .. } in &mut self.nodes {
                    unsent.extend(sent.drain(..));
                    unsent.retain(|made| made.repeatable);
                    missed.append(unread);
                }
                if fault.brings_old_entries_back() {
                    self.ever_in_redis.clear();
                    for Ledger { inherited, missed, owes_a_repair, .. } in &mut self.nodes {
                        *owes_a_repair = true;
                        inherited.clear();
                        missed.clear();
                    }
                }
            }
            Event::Started { node, warm: true } => {
                let Ledger { unsent, sent, .. } = &mut self.nodes[node];
                sent.clear();
                unsent.retain(|made| health.log_is_whole(made.issued));
                unsent.iter_mut().for_each(|made| made.repeatable = false);
            }
            Event::Started { node, warm: false } => {
                self.nodes[node] = Ledger { inherited: self.ever_in_redis.clone(), ..Ledger::default() };
            }
            _ => {}
        }
    }

    /// The node has sent what it made before `since`, and read what the log had by then. Returns how many it read.
    fn sync(&mut self, node: Node, since: Time, now: Time) -> u64 {
        let is_recent = |made: &Made| now.since(made.issued) < REPEATED;
        let ledger = &mut self.nodes[node];
        take(&mut ledger.inherited)
            .into_iter()
            .for_each(|(mark, issued)| raise(&mut ledger.bars, mark, issued));
        if take(&mut ledger.owes_a_repair) {
            ledger.read.iter().for_each(|(&mark, &issued)| raise(&mut self.ever_in_redis, mark, issued));
        }
        let mut read = 0;
        while let Some((_, made)) = ledger.unread.pop_front_if(|(logged, _)| *logged < since) {
            raise(&mut ledger.bars, made.mark, made.issued);
            raise(&mut ledger.read, made.mark, made.issued);
            read += 1;
        }
        let sent: Vec<Made>;
        (sent, ledger.unsent) =
            take(&mut ledger.unsent).into_iter().filter(is_recent).partition(|made| made.issued <= since);
        ledger.sent.extend(&sent);
        while ledger.sent.pop_front_if(|made| !is_recent(made)).is_some() {}
        for made in sent {
            raise(&mut self.ever_in_redis, made.mark, made.issued);
            (0..NODES)
                .filter(|&other| other != node)
                .for_each(|other| self.nodes[other].unread.push_back((now, made)));
        }
        read
    }

    /// What the node has not read within its grace leaves it only a stale copy for errors. Returns how many there are.
    pub fn raise_overdue(&mut self, node: Node, now: Time) -> u64 {
        let Ledger { bars, unread, missed, .. } = &mut self.nodes[node];
        let is_overdue = |logged: Time| now.since(logged) > GRACE + LONGEST_REVALIDATE;
        let missed = std::iter::from_fn(|| missed.pop_front_if(|(logged, _)| is_overdue(*logged)));
        let overdue = missed.chain(unread.iter().copied().take_while(|&(logged, _)| is_overdue(logged)));
        let expire = |(_, made): (Time, Made)| {
            raise(bars, Mark { strength: Strength::Expire, ..made.mark }, made.issued)
        };
        overdue.map(expire).count() as u64
    }

    pub fn owed(&self, node: Node, key: Key) -> Owed {
        if STEADY.contains(&key) || KEPT.contains(&key) {
            return Owed::default();
        }
        let bars = |name| {
            [Strength::Invalidate, Strength::Expire].map(|strength| {
                let Ledger { bars, inherited, .. } = &self.nodes[node];
                let mark = Mark { name, strength };
                bars.get(&mark).max(inherited.get(&mark)).copied().unwrap_or_default()
            })
        };
        let (own, all) = (bars(Name::Key(key)), bars(Name::All));
        Owed {
            untagged: [0, 1].map(|strength| own[strength].max(all[strength])),
            tags: std::array::from_fn(|tag| bars(Name::Tag(tag as Tag))),
        }
    }
}

/// The bars on one key as a request for it starts, by strength. Its value's tag is not known yet.
#[derive(Default)]
pub struct Owed {
    untagged: [Time; 2],
    tags: [[Time; 2]; TAGS as usize],
}

impl Owed {
    pub fn bar(&self, strength: Strength, tag: Option<Tag>) -> Time {
        let tagged = tag.map(|tag| self.tags[usize::from(tag)][strength as usize]);
        self.untagged[strength as usize].max(tagged.unwrap_or_default())
    }
}

impl fmt::Debug for Owed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.untagged.fmt(f)
    }
}
