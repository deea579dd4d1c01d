//! One cache's presence in Redis: its partitions and the tasks that serve them.

use super::{
    answer::EntryKey,
    budget::Budget,
    connect::{Link, RedisLink, SILENCE, Server},
    lease::Leases,
    log_state::Shared,
    lookup::{LookupParts, RedisLookup},
    partition::{ConnectionState, Partition},
    problems::{Problem, Problems},
    read::ReadQueue,
    session::Session,
    sync::SEEN_LIFETIME,
};
use crate::{
    background::BackgroundTask,
    clock::Moment,
    policy::{Change, Name},
    store::{
        codec::CodecError,
        entry::{CopyId, Stamp},
        log::Bookmark,
        migrate::redis::OldEntries,
        snapshot::Snapshot,
        table::InvalidationTable,
        trust::Trust,
    },
    telemetry::{RedisLatency, RedisStats},
};
use futures_util::future::join_all;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::{task::JoinSet, time::timeout};

/// The most that `shutdown`, and dropping the cache, wait for a Redis that is still taking invalidations.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const DROP_TIMEOUT: Duration = Duration::from_secs(2);

/// How many of the records that it has read a node passes on to its next process, over all partitions.
const SAVED_RECORDS: usize = 16_384;

pub struct RedisSettings {
    pub cache: String,
    pub budget: Duration,
    /// `None` if the cache's entries of version 1 are not to be read.
    pub slots_of_version_1: Option<u32>,
    pub shares_entries: bool,
}

pub struct RedisStore {
    cache: String,
    link: Arc<Link>,
    shared: Arc<Shared>,
    partitions: Box<[Arc<Partition>]>,
    /// One for each partition.
    reads: Box<[Arc<ReadQueue>]>,
    leases: Leases,
    old_entries: Option<Arc<OldEntries<Server>>>,
    task: BackgroundTask,
}

impl RedisStore {
    /// `resume` is what an earlier process left, and when it was last in touch with Redis.
    pub fn start(
        link: &RedisLink,
        RedisSettings { cache, budget, slots_of_version_1, shares_entries }: RedisSettings,
        (table, trust): (&Arc<InvalidationTable>, &Arc<Trust>),
        resume: Option<(&Snapshot, Moment)>,
    ) -> Self {
        let (count, problems) = (link.0.partitions(), Problems::new(&cache));
        let shared = Arc::new(Shared {
            table: table.clone(),
            trust: trust.clone(),
            problems,
            budget,
            latency: RedisLatency::new(&cache),
        });
        let partition = |index| {
            let resume = resume.map(|(snapshot, synced_at)| {
                // A node that Redis has forgotten would take that for a flush.
                let is_known = snapshot.bookmarks.len() == count && synced_at.elapsed() < SEEN_LIFETIME / 2;
                (is_known.then(|| &snapshot.bookmarks[index]), synced_at)
            });
            Arc::new(Partition::new(&cache, (index, count), shared.clone(), resume))
        };
        let store = Self {
            partitions: (0..count).map(partition).collect(),
            reads: (0..count).map(|_| Arc::default()).collect(),
            old_entries: slots_of_version_1.map(|slots| Arc::new(OldEntries::new(&cache, slots, count))),
            link: link.0.clone(),
            leases: Leases::default(),
            task: BackgroundTask::new(),
            shared,
            cache,
        };
        // The table needs no marks for these, since the first sync sends them before anything is read.
        for &change in resume.iter().flat_map(|(snapshot, _)| &snapshot.unsent) {
            store.partitions_of(change).iter().for_each(|partition| _ = partition.send(change, None));
        }
        if !shares_entries {
            // Its loads do not wait for the first sync.
            store
                .partitions
                .iter()
                .for_each(|partition| partition.with_log(|log| log.may_have_values = true));
        }
        store.task.keep_running(Moment::now(), || store.run());
        store
    }

    /// Serves the partitions. It never ends.
    fn run(&self) -> impl Future<Output = ()> + use<> {
        let mut tasks = JoinSet::new();
        for (partition, reads) in self.partitions.iter().zip(&self.reads) {
            tasks.spawn(Session::new(self.link.clone(), partition.clone(), self.old_entries.clone()).run());
            tasks.spawn(reads.clone().serve(partition.clone()));
        }
        // A task ends only by a panic. Then they all start again with the next request.
        async move { _ = tasks.join_next().await }
    }

    /// As [`run`](Self::run), in place of a runtime that has stopped. Its connections have stopped with it.
    fn run_again(&self) -> impl Future<Output = ()> + use<> {
        tracing::info!(
            cache = self.cache,
            "the cache's runtime has stopped; connecting to Redis on the caller's"
        );
        self.link.forget_idle_connections();
        for partition in &self.partitions {
            partition.set_connection(ConnectionState::Connecting);
        }
        self.run()
    }

    fn keep_running(&self, now: Moment) {
        self.task.keep_running(now, || self.run_again());
    }

    fn index_of(&self, key: Name) -> usize {
        (key.0 % self.partitions.len() as u64) as usize
    }

    fn partitions_of(&self, change: Change) -> &[Arc<Partition>] {
        if change.is_key {
            std::slice::from_ref(&self.partitions[self.index_of(change.name)])
        } else {
            &self.partitions
        }
    }

    /// Queues an invalidation now. The future says, within the budget, whether Redis has it.
    pub fn send(&self, change: Change, min_version: Option<u64>) -> impl Future<Output = bool> + use<> {
        self.keep_running(Moment::now());
        let send = |partition: &Arc<Partition>| (partition.clone(), partition.send(change, min_version));
        let (tickets, budget): (Vec<_>, _) =
            (self.partitions_of(change).iter().map(send).collect(), self.shared.budget);
        async move {
            let (mut budget, mut in_redis) = (Budget::new(budget), true);
            for (partition, ticket) in tickets {
                let Some(is_sent) = budget.wait(&partition, partition.wait_until_sent(ticket)).await else {
                    return false;
                };
                in_redis &= is_sent;
            }
            in_redis
        }
    }

    /// `known` is the copy that the `flight` has already. `None` if Redis is down.
    pub fn lookup(&self, key: EntryKey, flight: &Stamp, known: Option<CopyId>) -> Option<RedisLookup<'_>> {
        self.keep_running(flight.checked_at);
        let index = self.index_of(flight.name);
        let (partition, reads) = (&self.partitions[index], &*self.reads[index]);
        let parts =
            LookupParts { partition, reads, leases: &self.leases, old_entries: self.old_entries.as_deref() };
        let is_usable = !partition.state.borrow().is_down() && !self.leases.tasks.is_closed();
        is_usable.then(|| RedisLookup::new(parts, key, flight, known))
    }

    pub fn report_unusable(&self, error: CodecError) {
        self.shared.problems.report(Problem::UnusableValue, error);
    }

    /// Waits until every partition has caught up or failed to. True if all have.
    pub async fn ready(&self) -> bool {
        self.all_partitions(|partition| partition.wait_until(|_| true)).await
    }

    /// Waits for `holds` of every partition, and meanwhile sees to it that they are served.
    async fn all_partitions<'a, F: Future<Output = bool>>(
        &'a self,
        holds: impl Fn(&'a Partition) -> F,
    ) -> bool {
        let mut all = std::pin::pin!(join_all(self.partitions.iter().map(|partition| holds(partition))));
        loop {
            self.keep_running(Moment::now());
            if let Ok(each) = timeout(SILENCE / 4, &mut all).await {
                return each.into_iter().all(|holds| holds);
            }
        }
    }

    async fn send_all(&self) {
        self.all_partitions(|partition| {
            let ticket = partition.ticket();
            let is_sent = partition.state.borrow().log.outbox.has_sent(ticket);
            async move { is_sent || partition.wait_until_sent(ticket).await }
        })
        .await;
    }

    /// Releases leases, sends what is pending, and disconnects. True if Redis has every invalidation.
    pub async fn leave(&self) -> bool {
        self.leases.leaving.cancel();
        self.leases.tasks.close();
        let released = timeout(SILENCE.max(self.shared.budget), self.leases.tasks.wait());
        let _ = tokio::join!(timeout(SHUTDOWN_TIMEOUT, self.send_all()), released);
        self.task.stop().await;
        self.partitions.iter().for_each(|partition| partition.set_connection(ConnectionState::Left));
        self.old_entries.as_ref().inspect(|old| old.close());
        self.link.close_unused();
        self.unsent().is_empty()
    }

    /// Where each partition stands, and when the one furthest behind was last caught up.
    pub fn bookmarks(&self) -> (Vec<Bookmark>, Moment) {
        let bookmark = |partition: &Arc<Partition>| {
            let mut read = partition.state.borrow().log.read.clone();
            read.keep_last(SAVED_RECORDS.div_ceil(self.partitions.len()));
            Bookmark { node: partition.node, read }
        };
        let synced_at = self.partitions.iter().map(|partition| partition.state.borrow().log.synced_at).min();
        (self.partitions.iter().map(bookmark).collect(), synced_at.unwrap_or(Moment::MIN))
    }

    pub fn unsent(&self) -> HashSet<Change> {
        let mut unsent = HashSet::new();
        self.partitions
            .iter()
            .for_each(|partition| unsent.extend(partition.state.borrow().log.outbox.changes()));
        unsent
    }

    pub fn stats(&self) -> RedisStats {
        self.keep_running(Moment::now());
        let servers: Vec<_> = self
            .partitions
            .iter()
            .filter_map(|partition| partition.state.borrow().server().cloned())
            .collect();
        let infos: HashMap<_, _> =
            servers.iter().filter_map(|server| Some((server.address.to_string(), server.info()?))).collect();
        let keeps_up = |partition: &Arc<Partition>| {
            let synced_at = partition.state.borrow().log.synced_at;
            synced_at.elapsed() < SILENCE * 3 / 2 && !partition.pace.lock().is_too_slow()
        };
        RedisStats {
            connected: servers.len() == self.partitions.len() && self.partitions.iter().all(keeps_up),
            pending_invalidations: self.unsent().len() as u64,
            leases: self.leases.tasks.len() as u64,
            evicted_keys: infos.values().map(|info| info.evicted_keys).sum(),
            fragmentation: infos.values().map(|info| info.fragmentation).fold(0.0, f64::max),
            ..self.shared.problems.stats()
        }
    }

    /// The runtime that the cache is dropped in may be about to end, so this uses a thread and a runtime of its own.
    fn send_all_blocking(&mut self) {
        (self.task, self.link) = (BackgroundTask::new(), Arc::new(self.link.with_own_connections()));
        self.partitions.iter().for_each(|partition| partition.set_connection(ConnectionState::Connecting));
        let send_all = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            let _context = runtime.enter();
            self.task.keep_running(Moment::now(), || self.run());
            let sent = runtime.block_on(async { timeout(DROP_TIMEOUT, self.send_all()).await.ok() });
            runtime.shutdown_background();
            sent
        };
        std::thread::scope(|scope| {
            _ = std::thread::Builder::new().spawn_scoped(scope, send_all).map(|thread| thread.join())
        });
    }
}

/// A short job may invalidate and end at once.
impl Drop for RedisStore {
    fn drop(&mut self) {
        if self.leases.tasks.is_closed() {
            return;
        }
        let can_send = |partition: &Arc<Partition>| {
            let state = partition.state.borrow();
            !state.is_down() && state.log.outbox.sent_generation().is_some()
        };
        if self.partitions.iter().any(can_send) {
            self.send_all_blocking();
        }
        let unsent = self.unsent().len();
        if unsent > 0 {
            tracing::warn!(
                cache = self.cache,
                unsent,
                "the cache was dropped while Redis was out of reach, so other nodes will not hear of its last \
                 invalidations; `shutdown` with a `snapshot` keeps them for the next process"
            );
        }
    }
}
