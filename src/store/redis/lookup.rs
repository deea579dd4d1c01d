//! A flight's questions to Redis: is there an entry, and if not, whose turn is it to load?

use super::{
    answer::{EntryKey, RedisAnswer, RedisEntry},
    budget::Budget,
    connect::Server,
    envelope::{Envelope, ID_BYTES},
    lease::{Claim, Grant, LEASE_LIFETIME, Lease, Leases},
    partition::Partition,
    problems::Problem,
    read::{ReadQueue, ReadResult},
    scripts::ACQUIRE,
};
use crate::{
    clock::Moment,
    policy::Name,
    store::{
        entry::{CopyId, Stamp},
        log::Position,
        migrate::redis::{OldEntries, OldEntry},
        table::Validity,
    },
};
use smallvec::SmallVec;
use std::{sync::Arc, time::Duration};
use tokio::{sync::Notify, time::timeout};

/// The replies of `acquire.lua`.
const LOST: u8 = 0;
const CHANGED: u8 = 1;
const ACQUIRED: u8 = 2;
const HELD: u8 = 3;
const PRIVATE: u8 = 4;

/// What a lost wake-up, or a holder's death, costs a waiter.
const POLL: Duration = Duration::from_millis(100);

/// How often a flight syncs and asks again, after an error or a missing cursor.
const MAX_RETRIES: u8 = 3;

/// The parts of its cache's store that a lookup uses.
#[derive(Clone, Copy)]
pub struct LookupParts<'a> {
    pub partition: &'a Arc<Partition>,
    pub reads: &'a ReadQueue,
    pub leases: &'a Leases,
    pub old_entries: Option<&'a OldEntries<Server>>,
}

pub struct RedisLookup<'a> {
    parts: LookupParts<'a>,
    key: EntryKey,
    /// The generation and the time at which the flight began.
    generation: u64,
    began: Moment,
    /// The log's last record when the flight first asked for the lease, and the count of breaks then. A load that
    /// began later is new enough for this flight, whatever has been invalidated since.
    start: Option<(Position, u64)>,
    /// The copy that the flight has already.
    known: Option<CopyId>,
    /// The first bytes of what Redis had at the last read. `None` if the next step is to read.
    last_read: Option<SmallVec<u8, ID_BYTES>>,
    min_version: Option<u64>,
    budget: Budget,
    retries: u8,
    /// Redis may hold this lease, though its reply has not come.
    unanswered: Option<Claim>,
    wake_up: Option<Arc<Notify>>,
    /// The tokens of the lease that the flight waits behind, and when it first saw them.
    holders: Option<(Vec<u8>, Moment)>,
}

impl<'a> RedisLookup<'a> {
    pub(super) fn new(parts: LookupParts<'a>, key: EntryKey, flight: &Stamp, known: Option<CopyId>) -> Self {
        Self {
            parts,
            key,
            generation: flight.generation(),
            began: flight.checked_at,
            start: None,
            known,
            last_read: None,
            min_version: None,
            budget: Budget::new(parts.partition.shared.budget),
            retries: 0,
            unanswered: None,
            wake_up: None,
            holders: None,
        }
    }

    /// How long the flight has waited behind the lease's present holders, halved for each holder after the first.
    pub fn lease_wait(&self) -> Option<Duration> {
        let (tokens, since) = self.holders.as_ref()?;
        let holder_count = (tokens.len() / size_of::<u64>()).clamp(1, 3);
        Some(since.elapsed() / (1 << (holder_count - 1)))
    }

    /// No entry is returned twice. With `joins_lease`, the flight becomes a further holder of the lease, unless
    /// its holders have changed. So of several nodes that wait, only one joins.
    pub async fn ask(&mut self, joins_lease: bool) -> RedisAnswer<Lease> {
        let answer = self.read_or_acquire(joins_lease).await;
        if answer.is_none() {
            self.parts.partition.with_log(|log| log.may_have_values = true);
        }
        answer.unwrap_or(RedisAnswer::NoLease)
    }

    /// The entry, if Redis has a valid one and gives it within the budget. It takes no lease.
    pub async fn find(&mut self) -> Option<RedisEntry> {
        self.read().await?
    }

    /// The lowest version that may be stored, once the flight has asked for the lease.
    pub fn min_version(&self) -> Option<u64> {
        self.min_version
    }

    /// Waits for the lease to end, or for long enough that it is worth asking again.
    /// Waiting for another node is no part of the budget, which starts anew.
    pub async fn pause(&mut self) {
        if let Some(wake_up) = &self.wake_up
            && timeout(POLL, wake_up.notified()).await.is_ok()
        {
            self.last_read = None;
        }
        (self.budget, self.retries) = (Budget::new(self.parts.partition.shared.budget), 0);
    }

    /// Here and below, `None` means that the flight must do without Redis.
    async fn read_or_acquire(&mut self, joins_lease: bool) -> Option<RedisAnswer<Lease>> {
        loop {
            if self.last_read.is_none()
                && let Some(entry) = self.read().await?
            {
                self.known = Some(entry.copy);
                return Some(RedisAnswer::Found(entry));
            }
            if let Some(answer) = Box::pin(self.acquire(joins_lease)).await? {
                return Some(answer);
            }
        }
    }

    /// The entry, if it is valid and new to the flight.
    async fn read(&mut self) -> Option<Option<RedisEntry>> {
        let LookupParts { partition, reads, .. } = self.parts;
        loop {
            let Ok(mut result) = self.budget.wait(partition, reads.read(self.key)).await? else {
                Box::pin(self.sync()).await?;
                continue;
            };
            self.last_read = Some(std::mem::take(&mut result.entry_id));
            let entry = match result.entry.take() {
                Some((entry, validity)) => self.accept(entry, validity, &result),
                None => Box::pin(self.old_entry(&result)).await?,
            };
            let Some(mut entry) = entry.filter(|entry| Some(entry.copy) != self.known) else {
                return Some(None);
            };
            if entry.generation >= self.generation {
                return Some(Some(entry));
            }

            // Redis did not have all of this node's own invalidations yet. Most are of other names.
            let names = [Name::of_key(self.key.name)].into_iter().chain(entry.record.tags.iter().copied());
            if partition.shared.table.validity_since(entry.generation, names) == Validity::Valid {
                entry.generation = self.generation;
                return Some(Some(entry));
            }
            Box::pin(self.send_outbox()).await?;
        }
    }

    fn accept(&self, entry: Envelope, validity: Validity, read: &ReadResult) -> Option<RedisEntry> {
        let (generation, checked_at, is_expired) = match validity {
            Validity::Valid => (read.generation, read.asked_at, false),
            _ if self.began_before(entry.granted_at) => (self.generation, self.began, false),
            Validity::Expired => (read.generation, read.asked_at, true),
            Validity::Invalid => return None,
        };
        Some(RedisEntry {
            copy: CopyId::of(entry.id),
            record: entry.record,
            anchor: read.anchor,
            is_expired,
            generation,
            checked_at,
        })
    }

    /// Whether no invalidation from before the flight began can have come after `position`.
    fn began_before(&self, position: Position) -> bool {
        let log = &self.parts.partition.state.borrow().log;
        self.start.is_some_and(|(start, breaks)| {
            position.number >= start.number && breaks == log.breaks && log.read.contains(position)
        })
    }

    /// An entry of version 1 does not know its names' versions, so it holds only until the first invalidation.
    async fn old_entry(&mut self, read: &ReadResult) -> Option<Option<RedisEntry>> {
        let old_entries = self.parts.old_entries.filter(|_| read.cursor.number == 1);
        let Some(asking) = old_entries.and_then(|old| old.get(self.key.name)) else { return Some(None) };
        let found = self.budget.wait(self.parts.partition, asking).await?.unwrap_or_else(|error| {
            let cause = format_args!("the entries of 0.1, which need INFO and TIME, cannot be read: {error}");
            self.parts.partition.shared.problems.report(Problem::Error, cause);
            None
        });
        Some(found.map(|OldEntry { id, record, anchor, is_expired }| RedisEntry {
            copy: CopyId::of(id),
            record,
            anchor,
            is_expired,
            generation: read.generation,
            checked_at: read.asked_at,
        }))
    }

    /// Asks for the lease. There is no answer if the flight must read or ask again.
    async fn acquire(&mut self, joins_lease: bool) -> Option<Option<RedisAnswer<Lease>>> {
        let (partition, key) = (self.parts.partition, self.key);
        // Otherwise an invalidation from before the load would end its entry.
        self.send_outbox().await?;
        let Some(view) = partition.view() else { return self.sync().await.map(|()| None) };
        self.wake_up.get_or_insert_with(|| partition.expect_wake_up(key.entry));

        let (keys, token) = (&partition.keys, rand::random_range(1..=u64::MAX));
        let mut call = ACQUIRE.key(&keys.log);
        call.key(keys.entry(key.entry))
            .key(keys.lease(key.entry))
            .key(keys.min_version(Name::of_key(key.name)));
        call.arg(view.cursor.to_string()).arg(self.last_read.as_deref().unwrap_or_default());
        call.arg(&token.to_be_bytes()).arg(LEASE_LIFETIME.as_millis() as u64);
        call.arg(self.holders.as_ref().filter(|_| joins_lease).map_or(&[][..], |(tokens, _)| tokens));
        self.unanswered = Some(Claim { partition: partition.clone(), key, token });
        let reply = self.budget.wait(partition, call.invoke_async(&mut view.server.data.clone())).await?;
        let claim = self.unanswered.take()?;

        let (outcome, head, min_version, holders): (u8, String, Vec<u8>, Vec<u8>) = match reply {
            Ok(reply) => reply,
            Err(error) => {
                if !error.is_io_error() {
                    partition.shared.problems.report(Problem::Error, error);
                }
                return self.sync().await.map(|()| None);
            }
        };
        if outcome == LOST {
            return self.sync().await.map(|()| None);
        }
        let head = head.parse().ok()?;
        if self.start.is_none_or(|(_, breaks)| breaks != view.breaks) {
            self.start = Some((head, view.breaks));
        }
        self.min_version = str::from_utf8(&min_version).ok().and_then(|version| version.parse().ok());
        Some(match outcome {
            CHANGED => {
                self.last_read = None;
                None
            }
            ACQUIRED => {
                let grant = Grant {
                    head,
                    breaks: view.breaks,
                    anchor: view.clock.at_least(),
                    asked_at: view.taken_at,
                };
                let lease = self.parts.leases.keep(claim, grant);
                self.catch_up_with(head).await;
                Some(RedisAnswer::Acquired(lease))
            }
            HELD => {
                if self.holders.as_ref().is_none_or(|(tokens, _)| *tokens != holders) {
                    self.holders = Some((holders, Moment::now()));
                }
                Some(RedisAnswer::Held)
            }
            PRIVATE => Some(RedisAnswer::NoLease),
            _ => {
                partition.shared.problems.report(Problem::Error, "the server is full");
                Some(RedisAnswer::NoLease)
            }
        })
    }

    /// An invalidation that the node heard of only during the load would seem to have overtaken it.
    async fn catch_up_with(&mut self, head: Position) {
        let partition = self.parts.partition;
        let has_read = |cursor: Option<Position>| cursor.is_some_and(|cursor| cursor.number >= head.number);
        if !has_read(partition.state.borrow().log.read.cursor()) {
            partition.sync_soon.notify_one();
            self.budget.wait(partition, partition.wait_until(|log| has_read(log.read.cursor()))).await;
        }
    }

    /// Waits until Redis has the invalidations that this node has made so far.
    async fn send_outbox(&mut self) -> Option<()> {
        let partition = self.parts.partition;
        self.budget.wait(partition, partition.wait_until_sent(partition.ticket())).await?.then_some(())
    }

    async fn sync(&mut self) -> Option<()> {
        self.retries += 1;
        let partition = (self.retries <= MAX_RETRIES).then_some(self.parts.partition)?;
        self.budget.wait(partition, partition.sync()).await?.then_some(())
    }
}

impl Drop for RedisLookup<'_> {
    fn drop(&mut self) {
        if self.wake_up.is_some() {
            self.parts.partition.forget_wake_up(self.key.entry);
        }
        // A slow server still runs the question, and would leave other nodes waiting on a lease that nobody uses.
        if let Some(claim) = self.unanswered.take() {
            self.parts.leases.give_back(claim);
        }
    }
}
