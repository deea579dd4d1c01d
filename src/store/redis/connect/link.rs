//! The connections that caches share, and the log's account of an outage.

use super::{
    connection::SILENCE,
    pool::Pool,
    server::Server,
    topology::{Layout, Topology},
};
use crate::clock::{AtomicMoment, Moment};
use parking_lot::Mutex;
use redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind};
use std::sync::Arc;

pub struct Link {
    pub(super) topology: Topology,
    servers: Pool<Server>,
    /// When a partition last showed that the runtime of these connections runs.
    active_at: AtomicMoment,
    outage: Mutex<Outage>,
}

#[derive(Default)]
struct Outage {
    partitions_down: usize,
    /// Whether the log has said that this outage needs a person.
    is_misconfigured: bool,
}

impl Link {
    pub(super) fn new(topology: Topology) -> Self {
        Self {
            topology,
            servers: Pool::new(),
            active_at: AtomicMoment::new(Moment::MIN),
            outage: Mutex::default(),
        }
    }

    /// A link to the same Redis that shares no connection with this one.
    pub fn with_own_connections(&self) -> Self {
        let Topology { layout, dialer, login, .. } = &self.topology;
        Self::new(Topology {
            layout: layout.clone(),
            dialer: dialer.clone(),
            login: login.detached().into(),
            directory: Pool::new(),
        })
    }

    pub fn partitions(&self) -> usize {
        self.topology.layout.partitions()
    }

    /// The primary that holds `key`.
    pub async fn server_of(&self, key: &str) -> RedisResult<Arc<Server>> {
        let Topology { dialer, login, .. } = &self.topology;
        let address = self.topology.locate(key, self.servers.addresses()).await?;
        self.servers.get(&address, || Server::connect(dialer, login, &address)).await
    }

    /// Ends when most sentinels name another primary.
    pub async fn demoted(&self, server: &Server) -> RedisError {
        self.topology.demoted(&server.address).await
    }

    /// Retires `server` if new connections may do better. Other errors may concern only one cache or hash slot.
    pub fn report_failure(&self, server: &Server, error: &RedisError) {
        if error.is_io_error()
            || ["READONLY", "MASTERDOWN", "NOAUTH"].iter().any(|code| has_code(error, code))
        {
            server.retire();
        }
    }

    pub fn close_unused(&self) {
        self.servers.close_unused();
    }

    pub fn note_activity(&self) {
        self.active_at.set(Moment::now());
    }

    /// Later callers get new connections, unless some cache still gets answers on the present ones.
    pub fn forget_idle_connections(&self) {
        if self.active_at.get().elapsed() > SILENCE {
            self.note_activity();
            self.servers.clear();
            self.topology.directory.clear();
        }
    }

    /// Logs an outage once however many caches and partitions it reaches, and again if it proves to be a setting.
    pub fn report_down(&self, error: &RedisError, was_down: bool) {
        let (redis, mut outage) = (&self.topology.layout, self.outage.lock());
        let begins = outage.partitions_down == 0;
        outage.partitions_down += usize::from(!was_down);
        let is_a_cluster = error.is_cluster_error() && !matches!(**redis, Layout::Cluster { .. });
        if let Some(cure) =
            is_a_cluster.then_some("it is a Cluster, so use redis+cluster://").or(cure_for(error))
        {
            if !std::mem::replace(&mut outage.is_misconfigured, true) {
                tracing::error!(%redis, %error, "this node cannot use Redis, and is serving without it; {cure}");
            }
        } else if begins {
            tracing::warn!(%redis, %error, "Redis is down; serving from memory and the backend");
        }
    }

    /// A partition that was down is `back`, or else no longer wanted.
    pub fn report_no_longer_down(&self, back: bool) {
        let mut outage = self.outage.lock();
        outage.partitions_down -= 1;
        if outage.partitions_down == 0 {
            outage.is_misconfigured = false;
            if back {
                tracing::info!(redis = %self.topology.layout, "Redis is up again");
            }
        }
    }
}

/// A pipeline's error, and a script's on Redis 6, has its command's code only in its text.
fn has_code(error: &RedisError, code: &str) -> bool {
    error.code() == Some(code) || error.to_string().contains(code)
}

/// What to do about an error that will not pass by itself.
fn cure_for(error: &RedisError) -> Option<&'static str> {
    let has = |text| has_code(error, text);
    let is_refused = has("NOPERM")
        || matches!(
            error.kind(),
            ErrorKind::Server(ServerErrorKind::NoPerm | ServerErrorKind::ResponseError)
        );
    if has("READONLY") {
        None
    } else if error.kind() == ErrorKind::AuthenticationFailed || has("NOAUTH") || has("WRONGPASS") {
        Some("check the user and the password")
    } else if error.kind() == ErrorKind::MasterNameNotFoundBySentinel {
        Some("check the name of the service")
    } else if has("cluster support disabled") {
        Some("it is not a Cluster, so use redis://")
    } else if has("max number of clients") {
        Some("raise `maxclients`, or let caches share a `RedisLink`, which has three connections to a server")
    } else if has("certificate") {
        Some(
            "check the certificate's dates and names, and give the link its `root_certificate`; end the URL with \
             `#insecure` only if the provider has none to check",
        )
    } else if is_refused {
        Some(
            "check the provider's quotas, that it is Redis 6.2 or later or Valkey, and that its user has \
             `+@scripting +@read +@write +@connection +select ~stampede:*`, and on a Cluster `+cluster`",
        )
    } else {
        None
    }
}
