//! The task that alone changes the backlog. Whatever arrives during one commit goes into the next, so concurrent
//! writers share their wait for the disk.

use super::{
    BatchId, Error,
    backlog::Seal,
    committer::Committer,
    group::Group,
    journal::Journal,
    plan::Plan,
    record::{Data, JournalRecord},
    shared::JournalState,
    sink::Sink,
};
use crate::clock::Moment;
use futures_util::future::OptionFuture;
use std::{hash::Hash, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinError,
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

/// The most commands in one commit, which bounds how long this task keeps its thread.
const GROUP: usize = 4096;

type Ack = oneshot::Sender<Result<(), Error>>;

pub enum Command {
    Write { record: JournalRecord, ack: Ack },
    Flush { end: u64 },
    Close { by: Moment },
}

pub struct Worker<K, V> {
    shared: Arc<JournalState<V>>,
    commands: mpsc::UnboundedReceiver<Command>,
    committer: Committer<V>,
    sink: Arc<Sink<K, V>>,
    flush_after: Duration,
    last_id: BatchId,
    delivery: Option<AbortOnDropHandle<()>>,
    /// Records numbered below this do not wait for their time.
    urgent: u64,
    closing_by: Option<Moment>,
}

impl<K: Data + Hash + Eq, V: Data> Worker<K, V> {
    pub fn new(
        shared: Arc<JournalState<V>>,
        commands: mpsc::UnboundedReceiver<Command>,
        journal: Journal,
        sink: Sink<K, V>,
        flush_after: Duration,
    ) -> Self {
        Self {
            committer: Committer::new(shared.clone(), journal),
            last_id: Plan::new(shared.limits).id(0),
            shared,
            commands,
            sink: Arc::new(sink),
            flush_after,
            delivery: None,
            urgent: 0,
            closing_by: None,
        }
    }

    pub async fn run(mut self) {
        let worked = self.work().await;
        self.delivery = None;
        if self.committer.failure().is_some() {
            // If there is room by now, the next start does not repeat what was flushed in the meantime.
            self.commit(self.group(None), Vec::new()).await;
        }
        self.committer.close().await;
        let ending = match (worked, self.shared.stats().pending) {
            (Err(cause), _) => Err(Error::journal(&self.shared.path, cause)),
            (Ok(()), 0) => Ok(()),
            (Ok(()), left) => Err(Error::Unflushed(left)),
        };
        if let Err(error) = &ending {
            let cause = error.logged_cause();
            tracing::error!(journal = self.shared.name(), %error, cause, "write-behind has stopped");
        }
        let _ = self.shared.ending.set(ending);
    }

    async fn work(&mut self) -> Result<(), JoinError> {
        if self.shared.stats().pending > 0 {
            // This stores the seals that were made on opening.
            self.commit(self.group(None), Vec::new()).await;
        }
        let (mut commands, mut delivered) = (Vec::new(), false);
        loop {
            if delivered {
                let freed = self.shared.backlog.lock().remove_batch();
                self.shared.capacity.resize(freed, 0);
                self.shared.counts.lock().batches += 1;
            }
            let (group, acks) = self.gather(&mut commands);
            let must_commit = match self.committer.failure() {
                Some(failure) => failure.retry_at <= Moment::now(),
                None => delivered || group.seal.is_some() || !acks.is_empty(),
            };
            if must_commit {
                self.commit(group, acks).await;
            }
            self.deliver();
            self.shared.publish();

            let drained = self.commands.is_closed() && self.commands.is_empty();
            let is_empty = self.shared.stats().pending == 0;
            if drained && (is_empty || self.closing_by.is_none_or(|by| by <= Moment::now())) {
                return Ok(());
            }
            let retry_at = self.committer.failure().map(|failure| failure.retry_at);
            let wake = [self.due(), retry_at, self.closing_by].into_iter().flatten().min();
            delivered = tokio::select! {
                biased;
                Some(ended) = OptionFuture::from(self.delivery.as_mut()) => ended.map(|()| true)?,
                _ = self.commands.recv_many(&mut commands, GROUP), if !drained => false,
                Some(()) = OptionFuture::from(wake.map(|wake| sleep(wake.since(Moment::now())))) => false,
            };
            self.delivery.take_if(|_| delivered);
            // Writers do not wait out a commit that has none of theirs.
            if delivered && !self.commands.is_empty() {
                self.commands.recv_many(&mut commands, GROUP).await;
            }
        }
    }

    /// When to make the next batch, if there is none and there are records for one.
    fn due(&self) -> Option<Moment> {
        let backlog = self.shared.backlog.lock();
        let oldest = backlog.oldest().filter(|_| backlog.seals().is_empty())?;
        let pressed = backlog.start() < self.urgent
            || backlog.records().len() as u64 >= self.shared.limits.writes
            || self.shared.capacity.is_short(backlog.records().cost());
        Some(if pressed { Moment::MIN } else { oldest.since + self.flush_after })
    }

    fn seal_if_due(&mut self) -> Option<Seal> {
        self.due().filter(|&due| due <= Moment::now())?;
        let backlog = self.shared.backlog.lock();
        let end = self.shared.limits.end_of_batch::<K>(backlog.records(), backlog.start())?;
        self.last_id.sequence += 1;
        Some(Seal { id: self.last_id, end })
    }

    /// Every seal in the backlog is on disk, or follows from the plan there. So the sink never sees one id with two
    /// contents, or one write under two ids.
    fn deliver(&mut self) {
        if self.delivery.is_none()
            && let Some((id, records)) = self.shared.backlog.lock().batch()
        {
            let delivery = self.sink.clone().deliver(id, records, self.shared.clone());
            self.delivery = Some(AbortOnDropHandle::new(tokio::spawn(delivery)));
        }
    }

    fn group(&self, seal: Option<Seal>) -> Group {
        Group::new(&self.shared.backlog.lock(), seal)
    }

    /// The next commit, and the writers that wait for it.
    fn gather(&mut self, commands: &mut Vec<Command>) -> (Group, Vec<Ack>) {
        let seal = self.seal_if_due();
        let (mut group, mut acks) = (self.group(seal), Vec::new());
        for command in commands.drain(..) {
            match command {
                Command::Write { record, ack } => match self.add(&mut group, record) {
                    Ok(()) => acks.push(ack),
                    Err(error) => drop(ack.send(Err(error))),
                },
                Command::Flush { end } => self.urgent = self.urgent.max(end),
                Command::Close { by } => {
                    self.shared.capacity.close();
                    self.commands.close();
                    self.urgent = u64::MAX;
                    self.closing_by.get_or_insert(by);
                }
            }
        }
        (group, acks)
    }

    fn add(&self, group: &mut Group, record: JournalRecord) -> Result<(), Error> {
        let cost = record.cost();
        let added = match self.committer.failure() {
            Some(failure) => Err(failure.error.clone()),
            None => group.add::<K, V>(&self.shared, record),
        };
        added.inspect_err(|_| self.shared.capacity.resize(cost, 0))
    }

    async fn commit(&mut self, group: Group, acks: Vec<Ack>) {
        let committed = self.committer.commit::<K>(group).await;
        if committed.is_ok() {
            self.shared.counts.lock().writes += acks.len() as u64;
        }
        acks.into_iter().for_each(|ack| drop(ack.send(committed.clone())));
    }
}

/// However the task ends, even with its runtime, nobody is left waiting for it.
impl<K, V> Drop for Worker<K, V> {
    fn drop(&mut self) {
        let _ = self.shared.ending.set(Err(Error::journal(&self.shared.path, "its task has ended")));
        self.shared.capacity.close();
    }
}
