//! Which server holds a partition.
//!
//! Every layout comes down to plain connections to one primary, so faults are handled in one place: a failover
//! or a moved slot fails the heartbeat, and the partition asks again where it lives.

use super::{
    connection::{Connection, SILENCE, within},
    dialer::Dialer,
    login::Login,
    pool::Pool,
};
use futures_util::{FutureExt, StreamExt, future::select_ok, stream::FuturesUnordered};
use redis::{ConnectionAddr, ErrorKind, FromRedisValue, Pipeline, RedisError, RedisResult, Value};
use std::{collections::HashMap, fmt, sync::Arc, time::Duration};
use tokio_util::sync::CancellationToken;

/// How often the sentinels are asked whether the primary has changed.
const RECHECK: Duration = Duration::from_millis(250);

pub enum Layout {
    Standalone(ConnectionAddr),
    Sentinel { sentinels: Vec<ConnectionAddr>, service: String, login: Arc<Login> },
    Cluster { seeds: Vec<ConnectionAddr>, partitions: usize },
}

impl Layout {
    /// A script may touch one hash slot only, so a Cluster has a log for each of several partitions.
    pub fn partitions(&self) -> usize {
        match self {
            Self::Cluster { partitions, .. } => *partitions,
            _ => 1,
        }
    }

    /// Those in the URL.
    pub fn addresses(&self) -> &[ConnectionAddr] {
        match self {
            Self::Standalone(address) => std::slice::from_ref(address),
            Self::Sentinel { sentinels: addresses, .. } | Self::Cluster { seeds: addresses, .. } => addresses,
        }
    }
}

/// Addresses only, never credentials.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = &self.addresses()[0];
        match self {
            Self::Standalone(_) => first.fmt(f),
            Self::Sentinel { service, .. } => write!(f, "service {service} of the sentinel at {first}"),
            Self::Cluster { .. } => write!(f, "the cluster at {first}"),
        }
    }
}

pub struct Topology {
    pub layout: Arc<Layout>,
    pub dialer: Arc<Dialer>,
    /// For every server that holds data.
    pub login: Arc<Login>,
    /// The connections on which sentinels and a Cluster's nodes are asked the way.
    pub directory: Pool<Connection>,
}

impl Topology {
    /// The primary that holds `key`. A Cluster's first answer will do, since a server refuses a slot that is not its own.
    pub async fn locate(
        &self,
        key: &str,
        servers_in_use: Vec<ConnectionAddr>,
    ) -> RedisResult<ConnectionAddr> {
        match &*self.layout {
            Layout::Standalone(address) => Ok(address.clone()),
            Layout::Sentinel { sentinels, service, login } => {
                self.poll_sentinels(sentinels, service, login).await
            }
            Layout::Cluster { seeds, .. } => {
                // The seeds may be gone by now; any node that has been used will do as well.
                let mut nodes = seeds.clone();
                for used in servers_in_use.into_iter().chain(self.directory.addresses()) {
                    if !nodes.contains(&used) {
                        nodes.push(used);
                    }
                }
                Ok(select_ok(nodes.iter().map(|node| self.ask_cluster(node, key).boxed())).await?.0)
            }
        }
    }

    /// Ends when most sentinels name another primary. The old one can go on taking writes for seconds after that.
    pub async fn demoted(&self, primary: &ConnectionAddr) -> RedisError {
        let Layout::Sentinel { sentinels, service, login } = &*self.layout else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(RECHECK).await;
            if Box::pin(self.poll_sentinels(sentinels, service, login))
                .await
                .is_ok_and(|named| named != *primary)
            {
                return (ErrorKind::Io, "the sentinels name another primary").into();
            }
        }
    }

    /// The primary that most sentinels name. One that was cut off during a failover still names the old one.
    async fn poll_sentinels(
        &self,
        sentinels: &[ConnectionAddr],
        service: &str,
        login: &Arc<Login>,
    ) -> RedisResult<ConnectionAddr> {
        let mut question = redis::pipe();
        question.cmd("SENTINEL").arg("get-master-addr-by-name").arg(service);
        let mut asks: FuturesUnordered<_> =
            sentinels.iter().map(|sentinel| self.ask(sentinel, login, &question)).collect();
        let (mut votes, mut failure) = (HashMap::<(String, u16), usize>::new(), None);
        while votes.values().all(|votes| votes * 2 <= sentinels.len())
            && let Some(answer) = asks.next().await
        {
            match answer {
                Ok((Some(primary),)) => *votes.entry(primary).or_default() += 1,
                Ok((None,)) => {
                    failure = Some(
                        (ErrorKind::MasterNameNotFoundBySentinel, "the sentinels know no such service")
                            .into(),
                    );
                }
                Err(error) => failure = Some(error),
            }
        }
        let most_named = votes.into_iter().map(|(primary, votes)| (votes, primary)).max();
        let address = most_named.map(|(_, (host, port))| ConnectionAddr::Tcp(host, port));
        address.ok_or_else(|| failure.expect("a URL names at least one sentinel"))
    }

    async fn ask_cluster(&self, node: &ConnectionAddr, key: &str) -> RedisResult<ConnectionAddr> {
        let mut question = redis::pipe();
        question.cmd("CLUSTER").arg("KEYSLOT").arg(key).cmd("CLUSTER").arg("SLOTS");
        let (slot, ranges): (u16, Vec<Vec<Value>>) = self.ask(node, &self.login, &question).await?;
        for range in &ranges {
            if let [Value::Int(first), Value::Int(last), Value::Array(primary), ..] = &range[..]
                && let ([host, port, ..], ConnectionAddr::Tcp(asked, _)) = (&primary[..], node)
                && (*first..=*last).contains(&slot.into())
            {
                // A node that does not know its own address means the one that it was reached at.
                let host = Option::<String>::from_redis_value_ref(host)?.filter(|host| !host.is_empty());
                return Ok(ConnectionAddr::Tcp(
                    host.unwrap_or(asked.clone()),
                    u16::from_redis_value_ref(port)?,
                ));
            }
        }
        Err((ErrorKind::Io, "no node of the cluster serves the hash slot").into())
    }

    async fn ask<T: FromRedisValue>(
        &self,
        node: &ConnectionAddr,
        login: &Arc<Login>,
        question: &Pipeline,
    ) -> RedisResult<T> {
        let connect = || async {
            let (settings, ([stream], _)) = (login.get().await?, self.dialer.dial(node).await?);
            Connection::open(stream, &settings, CancellationToken::new())
                .await
                .inspect_err(|error| login.note_error(&settings, error))
        };
        let connection = self.directory.get(node, connect).await?;
        let answer = within(SILENCE, question.query_async(&mut connection.redis.clone())).await;
        answer.inspect_err(|_| connection.closed.cancel())
    }
}
