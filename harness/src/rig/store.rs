//! The Redis that the service is given, and the faults that act on it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use testkit::{Link, Proxy, Redis, Sentinel};

use super::SILENCE;
use crate::scenario::{Fault, Phase, Scenario};

/// The simplest deployment in which the scenario's faults are possible.
enum Deployment {
    Direct(Redis),
    Proxied(Redis, Proxy),
    Sentinel(Box<Sentinel>),
}

/// Each fault is confirmed from the outside before it counts as injected.
pub struct Store {
    deployment: Deployment,
    /// Remembered, as a restart resets Redis's own count.
    was_used: bool,
    /// A fault in the first phase tests a service that has had no chance to use Redis.
    may_break_unused: bool,
    /// Whether the service gets that chance later.
    must_be_used_later: bool,
}

impl Store {
    pub fn start(scenario: &Scenario) -> Result<Self> {
        let deployment = if scenario.faults().any(|fault| *fault == Fault::RedisFailover) {
            Deployment::Sentinel(Box::new(Sentinel::start()?))
        } else if scenario.faults().any(Fault::needs_proxy) {
            let redis = Redis::start()?;
            let proxy = Proxy::start(redis.addr())?;
            Deployment::Proxied(redis, proxy)
        } else {
            Deployment::Direct(Redis::start()?)
        };
        let is_broken = |phase: &Phase| phase.faults.iter().any(Fault::is_of_redis);
        let may_break_unused = is_broken(&scenario.phases[0]);
        let must_be_used_later = may_break_unused && !scenario.phases.iter().all(is_broken);
        Ok(Self { deployment, was_used: false, may_break_unused, must_be_used_later })
    }

    /// The variables that tell a service where Redis is.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let plain = |url, addr: SocketAddr| vec![("REDIS_URL", url), ("REDIS_PORT", addr.port().to_string())];
        match &self.deployment {
            Deployment::Direct(redis) => plain(redis.url(), redis.addr()),
            Deployment::Proxied(_, proxy) => plain(proxy.url(), proxy.addr()),
            Deployment::Sentinel(sentinel) => {
                let addrs = sentinel.sentinels.each_ref().map(|s| s.addr().to_string());
                vec![
                    ("REDIS_URL", sentinel.url()),
                    ("REDIS_SENTINELS", addrs.join(",")),
                    ("REDIS_SENTINEL_NAME", Sentinel::NAME.to_owned()),
                ]
            }
        }
    }

    /// Kills the primary, and returns its port.
    pub fn kill(&mut self) -> Result<u16> {
        let redis = self.victim()?;
        redis.kill();
        ensure!(!answers(redis.addr(), SILENCE), "Redis still answers");
        Ok(redis.port())
    }

    /// Starts the server that had `port` again, empty.
    pub fn restart(&mut self, port: u16) -> Result<()> {
        self.server(port)?.restart()
    }

    /// Freezes the primary, and returns its port.
    pub fn freeze(&mut self) -> Result<u16> {
        let redis = self.victim()?;
        redis.freeze()?;
        ensure!(!answers(redis.addr(), SILENCE), "Redis still answers");
        Ok(redis.port())
    }

    pub fn thaw(&mut self, port: u16) -> Result<()> {
        self.server(port)?.thaw()
    }

    /// Breaks the network in front of Redis, so that no reply comes within `silence`.
    pub fn break_link(&mut self, link: Link, silence: Duration) -> Result<()> {
        self.victim()?;
        let proxy = self.proxy()?;
        proxy.set(link);
        ensure!(!answers(proxy.addr(), silence), "Redis still answers in time");
        Ok(())
    }

    pub fn heal_link(&self) -> Result<()> {
        self.proxy().map(|proxy| proxy.set(Link::Pass))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.victim()?.run(&["FLUSHALL"])
    }

    pub fn back_up(&mut self) -> Result<()> {
        self.victim()?.back_up()
    }

    /// Empties Redis, whether or not the service has used it.
    pub fn clear(&mut self) -> Result<()> {
        self.primary()?.run(&["FLUSHALL"])
    }

    /// Sets the memory limit below what an empty server uses.
    pub fn fill(&mut self) -> Result<()> {
        let redis = self.victim()?;
        redis.run::<()>(&["CONFIG", "SET", "maxmemory-policy", "noeviction"])?;
        redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"])?;
        let write = redis.run::<()>(&["SET", "stampede-harness:probe", "", "PX", "1"]);
        ensure!(write.is_err(), "Redis still takes writes");
        Ok(())
    }

    pub fn make_room(&mut self) -> Result<()> {
        self.primary()?.run(&["CONFIG", "SET", "maxmemory", "0"])
    }

    /// Checks that the server on `old_port` has been replaced, and brings it back as a replica.
    pub fn finish_failover(&mut self, old_port: u16) -> Result<()> {
        let new_port = self.primary()?.port();
        ensure!(
            new_port != old_port,
            "Sentinel had not promoted the replica by the end of the phase; make it longer"
        );
        self.restart(old_port)?;
        (self.server(old_port)?).run(&["REPLICAOF", "127.0.0.1", &new_port.to_string()])
    }

    /// At the end of the run, checks that a fault in its first phase could matter to the service.
    pub fn confirm_early_fault(&mut self) -> Result<()> {
        if self.must_be_used_later { self.confirm_used() } else { Ok(()) }
    }

    /// The primary, once it is known that breaking it can matter to the service.
    fn victim(&mut self) -> Result<&mut Redis> {
        let used = self.confirm_used();
        if !self.may_break_unused {
            used?;
        }
        self.primary()
    }

    fn confirm_used(&mut self) -> Result<()> {
        if !self.was_used {
            let redis = self.primary()?;
            self.was_used = redis.info("keyspace_hits")? != "0" || redis.info("keyspace_misses")? != "0";
        }
        ensure!(
            self.was_used,
            "the service has not read from the harness's Redis, so breaking it would prove \
             nothing; make it connect to $REDIS_URL"
        );
        Ok(())
    }

    fn primary(&mut self) -> Result<&mut Redis> {
        match &mut self.deployment {
            Deployment::Direct(redis) | Deployment::Proxied(redis, _) => Ok(redis),
            Deployment::Sentinel(sentinel) => sentinel.primary(),
        }
    }

    fn server(&mut self, port: u16) -> Result<&mut Redis> {
        let servers = match &mut self.deployment {
            Deployment::Direct(redis) | Deployment::Proxied(redis, _) => std::slice::from_mut(redis),
            Deployment::Sentinel(sentinel) => &mut sentinel.servers,
        };
        let server = servers.iter_mut().find(|server| server.port() == port);
        server.context("no Redis has that port")
    }

    fn proxy(&self) -> Result<&Proxy> {
        match &self.deployment {
            Deployment::Proxied(_, proxy) => Ok(proxy),
            _ => anyhow::bail!("there is no proxy in front of Redis"),
        }
    }
}

/// Whether a `PING` gets a reply within `limit`.
fn answers(addr: SocketAddr, limit: Duration) -> bool {
    let start = std::time::Instant::now();
    let reply = TcpStream::connect(addr).and_then(|mut stream| {
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(b"PING\r\n")?;
        stream.read_exact(&mut [0])
    });
    reply.is_ok() && start.elapsed() < limit
}
