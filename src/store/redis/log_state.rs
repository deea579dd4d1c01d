//! Where a node stands in a partition's log, and how it mends a log that has lost records. It does no I/O.

use super::{
    clock::RedisClock,
    outbox::{Outbox, Ticket},
    problems::{Problem, Problems},
};
use crate::{
    clock::Moment,
    policy::Change,
    store::{
        invalidations::MIN_VERSION_LIFETIME,
        log::{Event, LogRecord, Position, ReadRecords},
        table::InvalidationTable,
        trust::Trust,
    },
    telemetry::RedisLatency,
};
use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

/// The records in a cache's logs, over all its partitions. They take about 3.5 MB in Redis.
const LOG_RECORDS: usize = 100_000;
const MIN_PARTITION_RECORDS: usize = 256;

/// The invalidations that may wait for Redis, over all partitions.
const OUTBOX_CHANGES: usize = 1 << 18;
const MIN_PARTITION_CHANGES: usize = 4096;

/// How far back a node repeats its invalidations when the log has been lost, for nodes that were cut off.
const REPEATED: Duration = Duration::from_secs(30);

/// For a failover to a server whose clock is behind.
const CLOCK_MARGIN: Duration = Duration::from_secs(1);

/// What the partitions of a cache share.
pub struct Shared {
    pub table: Arc<InvalidationTable>,
    pub trust: Arc<Trust>,
    pub problems: Problems,
    pub latency: RedisLatency,
    pub budget: Duration,
}

/// What one call of `sync.lua` returns.
pub struct LogUpdate {
    pub clock: RedisClock,
    /// The log lacks the cursor, and the call has changed nothing.
    pub is_lost: bool,
    /// For a lost cursor: the last one that this Redis remembers of this node.
    pub seen: Option<Position>,
    pub head: Position,
    /// They begin with the cursor. For a lost one they begin with `seen` if the log has that, and else with the
    /// log's first record.
    pub records: Vec<LogRecord>,
}

pub struct LogState {
    shared: Arc<Shared>,
    /// How many records the log holds, and this node keeps.
    pub capacity: usize,
    pub read: ReadRecords,
    /// When the cursor last moved.
    read_at: Moment,
    pub outbox: Outbox,
    /// The ids of the calls under way. This node has applied their records already.
    pub own_calls: HashSet<u64>,
    /// This node's latest invalidations, oldest first, with their minimum versions.
    recent: VecDeque<(Moment, Change, Option<u64>)>,
    pub clock: Option<RedisClock>,
    /// The log had nothing more at this time.
    pub synced_at: Moment,
    began: Moment,
    /// While a log is read from its start: records from before this second, on Redis's clock, are no news.
    pub old_before: Option<i64>,
    /// Before the first sync: the node may hold values, so it must read the whole log and not only what is new.
    pub may_have_values: bool,
    /// How often the log has turned out not to continue what had been read. A load that spans that is not trusted.
    pub breaks: u64,
    /// Until this has been sent, Redis may hold values that this node knows to be invalid.
    repair: Option<Ticket>,
    /// Redis needs a reset, unless it has had one since this time on its clock.
    pub reset_unless_since: Option<i64>,
}

impl LogState {
    pub fn new(shared: Arc<Shared>, partitions: usize, read: ReadRecords, synced_at: Moment) -> Self {
        Self {
            shared,
            capacity: (LOG_RECORDS / partitions).max(MIN_PARTITION_RECORDS),
            read,
            read_at: synced_at,
            outbox: Outbox::new((OUTBOX_CHANGES / partitions).max(MIN_PARTITION_CHANGES)),
            own_calls: HashSet::new(),
            recent: VecDeque::new(),
            clock: None,
            synced_at,
            began: Moment::now(),
            old_before: None,
            may_have_values: false,
            breaks: 0,
            repair: None,
            reset_unless_since: None,
        }
    }

    /// The most changes in one call, so that no call holds the server up or pushes other nodes off the log.
    pub fn page(&self) -> usize {
        (self.capacity / 16).min(1024)
    }

    pub fn is_repairing(&self) -> bool {
        self.reset_unless_since.is_some() || self.repair.is_some_and(|ticket| !self.outbox.has_sent(ticket))
    }

    /// The node has read all that the log had `at` that time.
    pub fn note_synced(&mut self, at: Moment) {
        (self.synced_at, self.old_before) = (at, None);
    }

    /// Queues an invalidation that this node is about to make.
    pub fn send(&mut self, change: Change, min_version: Option<u64>) {
        let now = Moment::now();
        while self.recent.len() >= self.capacity / 8
            || self
                .recent
                .front()
                .is_some_and(|&(made_at, ..)| self.synced_at.since(made_at) > MIN_VERSION_LIFETIME)
        {
            self.recent.pop_front();
        }
        self.recent.push_back((now, change, min_version));
        self.queue(change, min_version);
    }

    fn queue(&mut self, change: Change, min_version: Option<u64>) {
        if self.outbox.push(change, min_version, self.shared.table.generation()).is_err() {
            self.shared.problems.report(Problem::Overflow, "the outbox is full");
        }
    }

    /// Applies those of `records` that continue the cursor. They follow `previous` in some log, which need not be
    /// the one that has been read so far.
    pub fn follow(&mut self, mut previous: Position, records: &[LogRecord]) {
        let Some(cursor) = self.read.cursor() else { return };
        let mut unread = records;
        while previous != cursor {
            let Some((first, rest)) = unread.split_first() else { return };
            (previous, unread) = (first.position, rest);
        }
        self.apply(unread);
    }

    fn apply(&mut self, records: &[LogRecord]) {
        if records.is_empty() {
            return;
        }
        let is_news = |record: &&LogRecord| {
            !self.own_calls.contains(&record.position.id) && Some(record.second) >= self.old_before
        };
        let others = || records.iter().filter(is_news);
        self.shared.table.invalidate(others().filter_map(|record| match record.event {
            Event::Invalidate(change) => Some(change),
            Event::Reset | Event::Nothing => None,
        }));
        if others().any(|record| record.event == Event::Reset) {
            self.breaks += 1;
            self.shared.trust.add_gap(self.synced_at);
            // A node that reads the log for the first time has lost nothing.
            if self.clock.is_some() {
                self.shared.problems.report(Problem::Gap, "another node has reset Redis");
            }
        }
        records.iter().for_each(|&record| self.read.push(record, self.capacity));
        self.read_at = Moment::now();
    }

    /// Takes in the reply to a sync.
    pub fn update(&mut self, update: &LogUpdate) {
        let Some((first, rest)) = update.records.split_first() else { return };
        if update.is_lost {
            self.repair(update);
        } else if self.read.cursor().is_none() {
            self.start_again_at(&update.records, update.clock);
        } else {
            self.follow(first.position, rest);
        }
        self.clock = Some(update.clock);
    }

    /// Old records would only cost the node values that it has loaded since.
    fn start_again_at(&mut self, records: &[LogRecord], clock: RedisClock) {
        let informed_at = if self.synced_at == Moment::MIN { self.began } else { self.synced_at };
        let old_before = clock.at_least().to_wall(informed_at - CLOCK_MARGIN) / 1_000_000;
        self.old_before = self.old_before.or(Some(old_before));
        self.shared.trust.add_gap(self.synced_at);
        self.read = ReadRecords::default();
        self.apply(records);
    }

    fn repair(&mut self, LogUpdate { clock, seen, records, .. }: &LogUpdate) {
        self.breaks += 1;
        let known = records.iter().take_while(|record| self.read.contains(record.position)).count();
        match seen.filter(|&seen| self.read.contains(seen)) {
            // The log has gone back, and this node knows to where.
            Some(_) if known > 0 => {
                self.shared.problems.report(Problem::Repair, "the log lacks its last records");
                self.send_again_after(records[known - 1].position, *clock);
                self.apply(&records[known..]);
            }
            // The log has been trimmed or evicted, but Redis has had everything up to `seen`.
            Some(seen) => {
                self.shared.problems.report(Problem::Gap, "the log no longer has this node's place");
                self.send_again_after(seen, *clock);
                self.start_again_at(records, *clock);
                self.send_recent_again();
            }
            None => {
                self.shared
                    .problems
                    .report(Problem::Reset, "Redis remembers nothing that this node has read");
                self.ask_for_reset(*clock);
                self.start_again_at(records, *clock);
                self.send_recent_again();
            }
        }
        self.repair = Some(self.outbox.ticket());
    }

    /// Makes `position` the cursor, and queues all that had been read after it.
    fn send_again_after(&mut self, position: Position, clock: RedisClock) {
        let mut lost = HashSet::new();
        for event in self.read.rewind(position) {
            match event {
                Event::Invalidate(change) => _ = lost.insert(change),
                Event::Reset => self.ask_for_reset(clock),
                Event::Nothing => {}
            }
        }
        // The log does not have minimum versions, so only their own node can restore them.
        let versioned =
            self.recent.iter().filter(|(_, change, version)| version.is_some() && lost.contains(change));
        let versioned: Vec<_> = versioned.map(|&(_, change, version)| (change, version)).collect();
        for (change, version) in lost.into_iter().map(|change| (change, None)).chain(versioned) {
            self.queue(change, version);
        }
    }

    /// A reset since the last record that this node has read covers all that it knows.
    fn ask_for_reset(&mut self, clock: RedisClock) {
        let clocks = [clock].into_iter().chain(self.clock);
        let read_at = clocks.map(|clock| clock.at_most().to_wall(self.read_at) / 1000).max();
        self.reset_unless_since = self.reset_unless_since.max(read_at.max(Some(0)));
    }

    fn send_recent_again(&mut self) {
        let is_repeated = |&&(made_at, _, min_version): &&(Moment, Change, Option<u64>)| match min_version {
            Some(_) => made_at.elapsed() < MIN_VERSION_LIFETIME || self.synced_at.since(made_at) <= REPEATED,
            None => self.synced_at.since(made_at) <= REPEATED,
        };
        let repeated: Vec<_> = self.recent.iter().filter(is_repeated).copied().collect();
        repeated.into_iter().for_each(|(_, change, min_version)| self.queue(change, min_version));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Digest, Strength};

    fn key(key: u64) -> Change {
        Change::of_key(Digest(key.into()), Strength::Invalidate)
    }

    /// Records of the `branch` of a log, each of which invalidates the key of its number.
    fn records(numbers: impl IntoIterator<Item = u64>, branch: u64) -> Vec<LogRecord> {
        let record = |number| LogRecord {
            position: Position { number, id: branch },
            event: Event::Invalidate(key(number)),
            second: i64::MAX,
        };
        numbers.into_iter().map(record).collect()
    }

    fn update(is_lost: bool, seen: Option<u64>, records: Vec<LogRecord>) -> LogUpdate {
        let clock = RedisClock { millis: 1 << 40, asked_at: Moment::now(), answered_at: Moment::now() };
        let (seen, head) = (seen.map(|number| Position { number, id: 1 }), records.last().unwrap().position);
        LogUpdate { clock, is_lost, seen, head, records }
    }

    /// What a node that has read records 2 to 6 sends after `lost`, and whether it asks for a reset.
    fn repair(lost: LogUpdate) -> (Vec<u64>, bool) {
        let (table, trust) = (Arc::default(), Arc::new(Trust::new(Duration::ZERO)));
        let shared = Shared {
            table,
            trust,
            problems: Problems::new("test"),
            latency: RedisLatency::new("test"),
            budget: Duration::ZERO,
        };
        let mut log = LogState::new(Arc::new(shared), 1, ReadRecords::default(), Moment::MIN);
        log.update(&update(false, None, records(2..=6, 1)));
        log.update(&lost);
        assert_eq!((log.read.cursor(), log.is_repairing()), (Some(lost.head), true));
        let mut sent: Vec<_> = log.outbox.changes().map(|change| change.name.0).collect();
        sent.sort_unstable();
        (sent, log.reset_unless_since.is_some())
    }

    #[test]
    fn after_a_rollback_only_what_was_lost_is_sent_again() {
        let branched = [records(3..=4, 1), records(5..=7, 2)].concat();
        assert_eq!(repair(update(true, Some(3), branched)), (vec![5, 6], false));
    }

    #[test]
    fn without_the_log_all_since_the_last_sync_is_sent_again() {
        assert_eq!(repair(update(true, Some(3), records([90], 2))), (vec![4, 5, 6], false));
    }

    #[test]
    fn a_server_that_is_behind_all_that_the_node_keeps_is_reset() {
        assert_eq!(repair(update(true, Some(1), records([1], 1))), (vec![], true));
        assert_eq!(repair(update(true, None, records([2], 2))), (vec![], true));
    }
}
