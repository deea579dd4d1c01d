//! The task that keeps a partition connected. Its syncs are the heartbeat, and it alone decides whether the link is
//! up: one request missing its budget says little.
//!
//! redis-rs's `ConnectionManager` holds commands while it reconnects and never notices a frozen server, so this
//! supervises plain connections instead.

use super::{
    connect::{Link, SILENCE, Server, TRANSFER_TIMEOUT, within},
    partition::{ConnectionState, Partition},
    problems::Problem,
    read, scripts, sync,
};
use crate::{clock::Moment, store::migrate::redis::OldEntries};
use redis::{ErrorKind, RedisError, RedisResult};
use std::{convert::Infallible, io, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc::Receiver,
    time::{sleep, timeout},
};

const HEARTBEAT: Duration = Duration::from_millis(250);

/// If connecting takes longer, requests stop waiting for it. It goes on all the same.
const DOWN_AFTER: Duration = Duration::from_secs(2);

pub struct Session {
    link: Arc<Link>,
    partition: Arc<Partition>,
    old_entries: Option<Arc<OldEntries<Server>>>,
    is_reported_down: bool,
}

impl Session {
    pub fn new(
        link: Arc<Link>,
        partition: Arc<Partition>,
        old_entries: Option<Arc<OldEntries<Server>>>,
    ) -> Self {
        Self { link, partition, old_entries, is_reported_down: false }
    }

    pub async fn run(mut self) {
        // A session on a runtime that has stopped would otherwise take the next notification.
        self.partition.sync_soon.notify_waiters();
        loop {
            let began = Moment::now();
            let Err(error) = self.connect_and_sync().await;
            // A server that has moved or has closed the connection is tried again at once, and requests wait for that.
            let has_worked = self.partition.state.borrow().log.synced_at >= began + HEARTBEAT;
            let has_moved = error.is_cluster_error() || error.to_string().contains("READONLY");
            if has_worked && !has_moved && !error.is_io_error() {
                self.partition.shared.problems.report(Problem::Error, &error);
            }
            if !has_worked || error.is_timeout() {
                self.set_down(&error);
                sleep(HEARTBEAT.saturating_sub(began.elapsed())).await;
            }
        }
    }

    async fn connect_and_sync(&mut self) -> RedisResult<Infallible> {
        let (link, partition, old_entries) =
            (self.link.clone(), self.partition.clone(), self.old_entries.clone());
        // It is large, and freed once it has ended.
        let mut connecting = Box::pin(connect(&link, &partition, old_entries.as_deref()));
        let (server, messages) = match timeout(DOWN_AFTER.max(partition.shared.budget), &mut connecting).await
        {
            Ok(connected) => connected?,
            Err(_) => {
                self.set_down(&io::Error::from(io::ErrorKind::TimedOut).into());
                (&mut connecting).await?
            }
        };
        drop(connecting);
        let ended = |why| RedisError::from((ErrorKind::Io, why));
        let error = tokio::select! {
            Err(error) = self.beat(&server) => error,
            () = sync::listen(&partition, messages) => ended("the connection has closed"),
            () = server.retired() => ended("the connection has closed, or the server's name has moved"),
            () = partition.read_failed.notified() => return Err(ended("a read has failed")),
            error = link.demoted(&server) => error,
        };
        link.report_failure(&server, &error);
        Err(error)
    }

    async fn beat(&mut self, server: &Arc<Server>) -> RedisResult<Infallible> {
        sync::round(&self.partition, server).await?;
        self.partition.set_connection(ConnectionState::Up(server.clone()));
        self.link.close_unused();
        if std::mem::take(&mut self.is_reported_down) {
            self.link.report_no_longer_down(true);
        }
        loop {
            self.link.note_activity();
            let _ = timeout(HEARTBEAT, self.partition.sync_soon.notified()).await;
            sync::round(&self.partition, server).await?;
            // The session that this one has replaced may have had a last word.
            if self.partition.state.borrow().server().is_none() {
                self.partition.set_connection(ConnectionState::Up(server.clone()));
            }
        }
    }

    fn set_down(&mut self, error: &RedisError) {
        self.partition.set_connection(ConnectionState::Down);
        self.link.report_down(error, std::mem::replace(&mut self.is_reported_down, true));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_reported_down {
            self.link.report_no_longer_down(false);
        }
    }
}

/// Returns the partition's server, once that has shown that it takes reads and scripts, and its channel's messages.
async fn connect(
    link: &Link,
    partition: &Partition,
    old_entries: Option<&OldEntries<Server>>,
) -> RedisResult<(Arc<Server>, Receiver<Vec<u8>>)> {
    let (server, keys) = (link.server_of(&partition.keys.log).await?, &partition.keys);
    let test = async {
        tokio::try_join!(server.subscribe(&keys.channel), read::test(keys, &server), scripts::load(&server))
    };
    let find_old_entries = async {
        if let Some(old) = old_entries {
            old.look_on(partition.index, link.server_of(&old.log_key(partition.index)).await?).await;
        }
        Ok(())
    };
    let test = async {
        tokio::select! {
            biased;
            tested = test => tested,
            () = server.retired() => Err((ErrorKind::Io, "the connection has closed").into()),
        }
    };
    let (tested, _) = tokio::join!(within(TRANSFER_TIMEOUT, test), within(SILENCE, find_old_entries));
    let (messages, ..) = tested.inspect_err(|error| link.report_failure(&server, error))?;
    Ok((server, messages))
}
