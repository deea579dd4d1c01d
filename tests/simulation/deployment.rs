//! The Redis servers of a run, and the faults that are in them.

use crate::{
    faults::{Fault, blip_or_outage, during},
    node::Order,
    terms::{NODES, PARTITIONS, between, ms},
    world::World,
};
use rand::{RngExt, rngs::StdRng};
use std::{
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};
use testkit::{Cluster, Link, Port, Redis, Sentinel, wait_until};

use Fault::*;

const TIMEOUT: Duration = Duration::from_secs(30);

/// No server is ever taken for dead by its peers, so a failover comes only when the judge has been told of it.
const NEVER_DOWN: &str = "120000";

pub enum Deployment {
    Standalone(Redis),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
}

impl Deployment {
    pub fn start(seed: u64) -> Self {
        match seed % 3 {
            1 => Self::Standalone(Redis::start().unwrap()),
            2 => {
                let sentinel = Sentinel::start().unwrap();
                for sentinel in &sentinel.sentinels {
                    run(
                        sentinel,
                        &["SENTINEL", "SET", Sentinel::NAME, "down-after-milliseconds", NEVER_DOWN],
                    );
                    run(sentinel, &["SENTINEL", "SET", Sentinel::NAME, "failover-timeout", "10000"]);
                }
                Self::Sentinel(Box::new(sentinel))
            }
            _ => {
                let cluster = Cluster::start().unwrap();
                cluster
                    .servers
                    .iter()
                    .for_each(|server| server.configure(&[("cluster-node-timeout", NEVER_DOWN)]).unwrap());
                Self::Cluster(cluster)
            }
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Standalone(redis) => redis.url(),
            Self::Sentinel(sentinel) => sentinel.url(),
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        match self {
            Self::Standalone(redis) => vec![redis.addr()],
            Self::Sentinel(sentinel) => {
                sentinel.servers.iter().chain(&sentinel.sentinels).map(Redis::addr).collect()
            }
            Self::Cluster(cluster) => cluster.servers.iter().map(Redis::addr).collect(),
        }
    }

    pub fn faults(&self) -> Vec<Fault> {
        let own: &[_] = match self {
            Self::Standalone(_) => &[Killed, ReadOnly, SavedRestart, Restored, RolledBack],
            Self::Sentinel(_) => &[],
            Self::Cluster(_) => &[SlotMoved],
        };
        [&[Frozen, Full, Flushed, Evicting, Backup, FailedOver], own].concat()
    }

    /// One of the primaries.
    fn primary(&mut self, rng: &mut StdRng) -> &mut Redis {
        let servers = match self {
            Self::Standalone(redis) => return redis,
            Self::Sentinel(sentinel) => return sentinel.primary().unwrap(),
            Self::Cluster(cluster) => &mut cluster.servers,
        };
        let mut primaries: Vec<_> = servers.iter_mut().filter(|server| server.is_primary()).collect();
        primaries.swap_remove(rng.random_range(0..primaries.len()))
    }

    pub fn inflict(&mut self, fault: Fault, world: &World, rng: &mut StdRng) {
        let lasts = between(rng, 200..700);
        match (fault, &mut *self) {
            (Restored, Self::Standalone(redis)) => restore(world, redis, lasts, rng),
            (RolledBack, Self::Standalone(redis)) => {
                redis.save().unwrap();
                sleep(lasts);
                during(world, fault, None, || {
                    redis.roll_back().unwrap();
                    sleep(ms(50));
                });
            }
            (FailedOver, Self::Standalone(redis)) => fail_over_and_back(world, redis, lasts),
            (FailedOver, _) => self.fail_over(world, lasts, rng),
            (SlotMoved, Self::Cluster(cluster)) => during(world, fault, None, || {
                for cache in ["rows", "kept"] {
                    let partition = rng.random_range(0..PARTITIONS);
                    cluster.move_slot_of(&format!("{{{cache}:v2:{partition}/{PARTITIONS}}}")).unwrap();
                }
            }),
            _ => {
                let (primary, lasts) =
                    (self.primary(rng), if fault == Frozen { blip_or_outage(rng) } else { lasts });
                during(world, fault, None, || disturb(primary, fault, lasts));
            }
        }
    }

    /// Kills a primary whose replica is `lag` behind, promotes that, and brings the old one back as its replica.
    fn fail_over(&mut self, world: &World, lag: Duration, rng: &mut StdRng) {
        let primary = self.primary(rng);
        let port = primary.port();
        run(primary, &["ACL", "SETUSER", "default", "-psync", "-sync"]);
        run(primary, &["CLIENT", "KILL", "TYPE", "replica"]);
        sleep(lag);
        let follows =
            |server: &Redis, port: u16| server.info("master_port").is_ok_and(|of| of == port.to_string());
        let servers = match self {
            Self::Sentinel(sentinel) => &sentinel.servers[..],
            Self::Cluster(cluster) => &cluster.servers,
            Self::Standalone(_) => unreachable!("it has no replica"),
        };
        let old = servers.iter().position(|server| server.port() == port).unwrap();
        let new = servers.iter().position(|server| follows(server, port)).unwrap();

        during(world, FailedOver, None, || match self {
            Self::Sentinel(sentinel) => {
                sentinel.servers[old].kill();
                let order =
                    || Ok(sentinel.sentinels[0].run::<()>(&["SENTINEL", "FAILOVER", Sentinel::NAME]).is_ok());
                wait_until("a sentinel to fail over", TIMEOUT, order).unwrap();
                sentinel.wait_for_primary().unwrap();
                sentinel.servers[old].restart().unwrap();
                follow(&sentinel.servers[old], sentinel.servers[new].port());
                sentinel.servers[old].wait_for_sync().unwrap();
            }
            Self::Cluster(cluster) => {
                cluster.servers[old].kill();
                run(&cluster.servers[new], &["CLUSTER", "FAILOVER", "TAKEOVER"]);
                sleep(ms(100));
                cluster.servers[old].restart().unwrap();
                cluster.servers[old].configure(&[("cluster-node-timeout", NEVER_DOWN)]).unwrap();
                cluster.servers[old].wait_for_sync().unwrap();
                cluster.wait_until_serving().unwrap();
            }
            Self::Standalone(_) => {}
        });
    }
}

fn disturb(redis: &mut Redis, fault: Fault, lasts: Duration) {
    match fault {
        Killed => {
            redis.kill();
            sleep(lasts);
            redis.restart().unwrap();
        }
        Frozen => {
            redis.freeze().unwrap();
            sleep(lasts);
            redis.thaw().unwrap();
        }
        ReadOnly => {
            let nobody = Port::reserve().unwrap();
            follow(redis, nobody.number());
            sleep(lasts);
            promote(redis);
        }
        SavedRestart => {
            run(redis, &["CLIENT", "PAUSE", "30000", "WRITE"]);
            redis.save().unwrap();
            redis.restart_from_snapshot().unwrap();
        }
        Backup => {
            redis.back_up().unwrap();
            sleep(ms(50));
        }
        Full => with_memory(redis, 1, "noeviction", || sleep(lasts)),
        Evicting => evict(redis, lasts),
        Flushed => {
            run(redis, &["FLUSHALL"]);
            sleep(ms(50));
        }
        _ => unreachable!("{fault:?} is dealt elsewhere"),
    }
}

/// Another user of the server pushes out entries, versions, leases and the log at random.
fn evict(redis: &Redis, lasts: Duration) {
    let used: u64 = redis.info("used_memory").unwrap().parse().unwrap();
    let (ballast, began) = ("x".repeat(20_000), Instant::now());
    with_memory(redis, used + 50_000, "allkeys-random", || {
        while began.elapsed() < lasts {
            // It is refused if nothing is left to evict, or if the key belongs on another server.
            let _ =
                redis.run::<()>(&["SET", &format!("ballast:{:?}", began.elapsed()), &ballast, "PX", "1000"]);
            sleep(ms(20));
        }
    });
}

/// The first node to reach the restored server is a new one, which cannot tell from its own place that the log went back.
fn restore(world: &World, redis: &mut Redis, age: Duration, rng: &mut StdRng) {
    let newcomer = rng.random_range(0..NODES);
    redis.save().unwrap();
    sleep(age);
    during(world, Restored, None, || {
        let others = || (0..NODES).filter(|&node| node != newcomer);
        redis.kill();
        others().for_each(|node| world.set_link(node, Link::Refuse));
        world.order(newcomer, Order::Crash { away: Duration::ZERO });
        redis.restart_from_snapshot().unwrap();
        sleep(ms(500));
        others().for_each(|node| world.set_link(node, Link::Pass));
    });
}

/// Fails over to a replica that is `lag` behind, and back again, so the nodes find its data at the address they know.
fn fail_over_and_back(world: &World, primary: &Redis, lag: Duration) {
    let replica = during(world, Backup, None, || Redis::replica_of(primary).unwrap());
    sleep(ms(300));
    promote(&replica);
    sleep(lag);
    during(world, FailedOver, None, || {
        follow(primary, replica.port());
        primary.wait_for_sync().unwrap();
        promote(primary);
    });
}

fn with_memory(redis: &Redis, bytes: u64, policy: &str, meanwhile: impl FnOnce()) {
    redis.configure(&[("maxmemory-policy", policy), ("maxmemory", &bytes.to_string())]).unwrap();
    meanwhile();
    redis.configure(&[("maxmemory", "0")]).unwrap();
}

fn follow(redis: &Redis, port: u16) {
    run(redis, &["REPLICAOF", "127.0.0.1", &port.to_string()]);
}

fn promote(redis: &Redis) {
    run(redis, &["REPLICAOF", "NO", "ONE"]);
}

fn run(redis: &Redis, command: &[&str]) {
    redis.run::<()>(command).unwrap();
}
