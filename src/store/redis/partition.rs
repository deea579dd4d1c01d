//! One log with its entries and leases: what requests and the partition's session share about it.

use super::{
    clock::RedisClock,
    connect::Server,
    keys::PartitionKeys,
    log_state::{LogState, Shared},
    outbox::Ticket,
    pace::Pace,
};
use crate::{
    clock::Moment,
    policy::{Change, Digest},
    store::log::{Bookmark, Position},
};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};
use tokio::sync::{Notify, watch};

pub struct Partition {
    pub index: usize,
    pub keys: PartitionKeys,
    /// A random number that stands for this node.
    pub node: u64,
    pub shared: Arc<Shared>,
    /// The table's marks for a record are made under this lock, so whoever sees them then sees the cursor move too.
    pub state: watch::Sender<PartitionState>,
    pub pace: Mutex<Pace>,
    pub sync_soon: Notify,
    /// A read has been refused, so the session starts again and tests whether it can go on.
    pub read_failed: Notify,
    /// The flights that wait for another node's lease.
    waiting: Mutex<HashMap<Digest, Arc<Notify>>>,
}

pub struct PartitionState {
    pub connection: ConnectionState,
    pub log: LogState,
}

pub enum ConnectionState {
    /// The first attempt has not ended.
    Connecting,
    Up(Arc<Server>),
    Down,
    /// The cache has shut down.
    Left,
}

/// What a node knew when it sent a command, by which it judges the reply.
pub struct View {
    pub server: Arc<Server>,
    pub cursor: Position,
    /// A Redis that has the cursor has every invalidation that the table had up to this generation.
    pub generation: u64,
    pub breaks: u64,
    pub clock: RedisClock,
    pub taken_at: Moment,
}

impl PartitionState {
    pub fn server(&self) -> Option<&Arc<Server>> {
        match &self.connection {
            ConnectionState::Up(server) => Some(server),
            ConnectionState::Connecting | ConnectionState::Down | ConnectionState::Left => None,
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.connection, ConnectionState::Down | ConnectionState::Left)
    }

    fn is_usable(&self) -> bool {
        self.server().is_some() && !self.log.is_repairing()
    }
}

impl Partition {
    /// `resume` is where an earlier process left off, and when.
    pub fn new(
        cache: &str,
        (index, count): (usize, usize),
        shared: Arc<Shared>,
        resume: Option<(Option<&Bookmark>, Moment)>,
    ) -> Self {
        let (bookmark, synced_at) = resume.unwrap_or((None, Moment::MIN));
        let read = bookmark.map(|bookmark| bookmark.read.clone()).unwrap_or_default();
        let mut log = LogState::new(shared.clone(), count, read, synced_at);
        log.may_have_values = resume.is_some();
        shared.trust.cut_off(index, synced_at);
        Self {
            index,
            keys: PartitionKeys::new(cache, index, count),
            node: bookmark.map_or_else(rand::random, |bookmark| bookmark.node),
            shared,
            state: watch::Sender::new(PartitionState { connection: ConnectionState::Connecting, log }),
            pace: Mutex::new(Pace::new()),
            sync_soon: Notify::new(),
            read_failed: Notify::new(),
            waiting: Mutex::default(),
        }
    }

    /// Changes the log's state in a way that nobody waits for.
    pub fn with_log<T>(&self, change: impl FnOnce(&mut LogState) -> T) -> T {
        let mut result = None;
        self.state.send_if_modified(|state| result.replace(change(&mut state.log)).is_some());
        result.expect("the closure has run")
    }

    /// Queues an invalidation that this node is about to make.
    pub fn send(&self, change: Change, min_version: Option<u64>) -> Ticket {
        let ticket = self.with_log(|log| {
            log.send(change, min_version);
            log.outbox.ticket()
        });
        self.sync_soon.notify_one();
        ticket
    }

    pub fn ticket(&self) -> Ticket {
        self.state.borrow().log.outbox.ticket()
    }

    /// The session's task may go on for a moment after the cache has left, and must not undo that.
    pub fn set_connection(&self, connection: ConnectionState) {
        self.state.send_modify(|state| {
            if !matches!(state.connection, ConnectionState::Left) {
                state.connection = connection;
            }
            if state.is_down() {
                self.shared.trust.cut_off(self.index, state.log.synced_at);
                state.log.may_have_values = true;
            }
        });
    }

    /// `None` unless the link is up and the log is whole.
    pub fn view(&self) -> Option<View> {
        let (generation, taken_at) = (self.shared.table.generation(), Moment::now());
        let state = self.state.borrow();
        let log = &state.log;
        Some(View {
            server: state.server().filter(|_| !log.is_repairing())?.clone(),
            cursor: log.read.cursor()?,
            generation: log.outbox.sent_generation().map_or(generation, |sent| sent.min(generation)),
            breaks: log.breaks,
            clock: log.clock?,
            taken_at,
        })
    }

    /// Waits until there is a [view](Self::view) and `holds` is true. False, at once, if the link is down.
    pub async fn wait_until(&self, holds: impl Fn(&LogState) -> bool) -> bool {
        let has_ended = |state: &PartitionState| state.is_down() || (state.is_usable() && holds(&state.log));
        self.state.subscribe().wait_for(has_ended).await.is_ok_and(|state| !state.is_down())
    }

    pub async fn wait_until_sent(&self, ticket: Ticket) -> bool {
        self.wait_until(|log| log.outbox.has_sent(ticket)).await
    }

    /// Waits for a sync that begins after this call.
    pub async fn sync(&self) -> bool {
        let now = Moment::now();
        self.sync_soon.notify_one();
        self.wait_until(|log| log.synced_at >= now).await
    }

    /// A node has one flight for a key, so one waiter is all that a digest needs.
    pub fn expect_wake_up(&self, key: Digest) -> Arc<Notify> {
        self.waiting.lock().entry(key).or_default().clone()
    }

    pub fn wake_up(&self, key: Digest) {
        if let Some(waiter) = self.waiting.lock().get(&key) {
            waiter.notify_one();
        }
    }

    pub fn forget_wake_up(&self, key: Digest) {
        self.waiting.lock().remove(&key);
    }
}
