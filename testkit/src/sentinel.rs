//! A primary and a replica, watched by three sentinels.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::redis::PATIENCE;
use crate::{Port, Redis, wait_until};

/// A Sentinel deployment that fails over within a few seconds.
#[derive(Debug)]
pub struct Sentinel {
    /// The first primary, then its replica. A failover swaps their roles, not their places.
    pub servers: [Redis; 2],
    /// The sentinels, of which two are a quorum.
    pub sentinels: [Redis; 3],
}

impl Sentinel {
    /// The name under which the sentinels know the primary.
    pub const NAME: &str = "mymaster";

    /// Starts all five servers, and waits until they are able to fail over.
    pub fn start() -> Result<Self> {
        let primary = Redis::start()?;
        let replica = Redis::replica_of(&primary)?;
        let (name, port) = (Self::NAME, primary.port());
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 2\n\
             sentinel down-after-milliseconds {name} 500\n\
             sentinel failover-timeout {name} 1500\n"
        );
        let sentinel = || Redis::start_configured(Port::reserve()?, &config, &["--sentinel"]);
        let sentinels = [sentinel()?, sentinel()?, sentinel()?];
        for sentinel in &sentinels {
            wait_until("the sentinels to meet", PATIENCE, || {
                let view: HashMap<String, String> = sentinel.run(&["SENTINEL", "MASTER", name])?;
                Ok(view["num-other-sentinels"] == "2" && view["num-slaves"] == "1")
            })?;
        }
        Ok(Self { servers: [primary, replica], sentinels })
    }

    /// `redis+sentinel://HOST:PORT,HOST:PORT,HOST:PORT/mymaster`.
    pub fn url(&self) -> String {
        let addrs = self.sentinels.each_ref().map(|s| s.addr().to_string());
        format!("redis+sentinel://{}/{}", addrs.join(","), Self::NAME)
    }

    /// The server that the first sentinel names as primary, alive or not.
    pub fn primary(&mut self) -> Result<&mut Redis> {
        let port = named_port(&self.sentinels[0])?;
        let named = self.servers.iter_mut().find(|s| s.port() == port);
        named.context("the sentinels name an unknown primary")
    }

    /// Waits until every sentinel names a live primary, as they do once a failover is over.
    pub fn wait_for_primary(&self) -> Result<()> {
        self.sentinels.iter().try_for_each(|sentinel| {
            wait_until("the sentinels to name a live primary", PATIENCE, || {
                let port = named_port(sentinel)?;
                let mut servers = self.servers.iter();
                Ok(servers.any(|server| server.port() == port && server.is_primary()))
            })
        })
    }
}

fn named_port(sentinel: &Redis) -> Result<u16> {
    let (_host, port): (String, u16) =
        sentinel.run(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Sentinel::NAME])?;
    Ok(port)
}
