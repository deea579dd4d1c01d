//! Nodes that share a Redis: how soon they hear from each other, and what they cost it.
//!
//! The nodes are caches in this process, each with connections of its own.

use crate::cases::values::{Numbers, get};
use anyhow::{Result, ensure};
use futures_util::FutureExt;
use std::{
    convert::Infallible,
    thread,
    time::{Duration, Instant},
};
use testkit::Redis;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};
use tower_stampede::Cache;
use yardstick::{
    backend::{HOUR, Loads},
    cells,
    measure::block_on,
    rounds::{median, quantile},
    table::{Table, target},
};

const SAMPLES: u64 = 500;

struct Fleet {
    nodes: Vec<Numbers>,
    redis: Redis,
}

pub fn latencies(sizes: &[usize]) -> Result<bool> {
    let mut table = Table::new(&["Case", "Nodes", "Median, ms", "p99, ms"]);
    for &size in sizes {
        let fleet = Fleet::start(size)?;
        let mut row = |case: &str, times: Vec<Vec<Duration>>| {
            let times = || times.iter().flatten().map(|time| time.as_secs_f64() * 1e3);
            let (median, p99) = (median(times()), quantile(times(), 0.99));
            table.row(
                cells!["{case}", "{size}", "{median:.2}", "{p99:.2}"],
                target("p99 within 5", p99 <= 5.0),
            );
        };
        let wakes = (0..SAMPLES).map(|key| block_on(fleet.wake(key)));
        row("another node's waiter wakes", wakes.collect::<Result<_>>()?);
        row("an invalidation arrives", (0..SAMPLES).map(|key| fleet.arrive(key)).collect::<Result<_>>()?);
    }
    Ok(table.finish())
}

/// Redis's CPU time, system calls included, less what it spends with no clients and on the heartbeats.
pub fn costs(sizes: &[usize]) -> Result<bool> {
    const QUIET: Duration = Duration::from_secs(5);

    let mut table = Table::new(&[
        "Nodes",
        "Connections per node",
        "Idle, µs per node and second",
        "Invalidation, µs per node",
        "Hit, µs",
        "Miss and fill, µs",
    ]);
    let idle_share = |fleet: &Fleet| {
        Ok::<_, anyhow::Error>(fleet.cpu(0.0, || thread::sleep(QUIET))? / QUIET.as_secs_f64())
    };
    let unused = idle_share(&Fleet::start(0)?)?;
    for &size in sizes {
        let (fleet, loads) = (Fleet::start(size)?, Loads::default());
        let connections = (fleet.redis.info("connected_clients")?.parse::<usize>()? - 1) / size;
        let idle = idle_share(&fleet)?;
        let read_all = |node| (0..10 * SAMPLES).for_each(|key| block_on(get(&fleet.nodes[node], key, loads)));
        let miss = fleet.cpu(idle, || read_all(0))? / (10 * SAMPLES) as f64;
        let hit = fleet.cpu(idle, || read_all(1))? / (10 * SAMPLES) as f64;
        ensure!(fleet.nodes[1].stats().redis_hits >= 10 * SAMPLES * 99 / 100, "the hits missed");
        // They are far enough apart that each wakes every node.
        let invalidate = |key| {
            block_on(fleet.nodes[0].invalidate(&key));
            thread::sleep(Duration::from_millis(25));
        };
        let invalidation = fleet.cpu(idle, || (0..100_u64).for_each(invalidate))? / 100.0 / size as f64;
        let idle = (idle - unused) / size as f64;
        table.row(
            cells!["{size}", "{connections}", "{idle:.0}", "{invalidation:.0}", "{hit:.0}", "{miss:.0}"],
            None,
        );
    }
    Ok(table.finish())
}

impl Fleet {
    fn start(size: usize) -> Result<Self> {
        let redis = super::redis(&[])?;
        let join = |_| {
            let node = Cache::values("bench").redis(redis.url())?.build();
            ensure!(block_on(node.ready()), "a node did not reach Redis");
            Ok(node)
        };
        Ok(Self { nodes: (0..size).map(join).collect::<Result<_>>()?, redis })
    }

    /// The first node loads `key` while the others wait. Returns how long after the load's end each has the value.
    async fn wake(&self, key: u64) -> Result<Vec<Duration>> {
        let ((start, started), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let load = async move || {
            let _ = start.send(());
            sleep(Duration::from_millis(5)).await;
            let _ = end.send(Instant::now());
            Ok::<_, Infallible>(key)
        };
        let leader = self.nodes[0].clone();
        tokio::spawn(async move { leader.get_or_load(key, HOUR, load).await });
        started.await?;
        let loads = Loads::default();
        let wait = |node: Numbers| async move {
            get(&node, key, loads).await;
            Instant::now()
        };
        let woken = self.nodes[1..].iter().cloned().map(wait).collect::<JoinSet<_>>().join_all().await;
        let ended = ended.await?;
        ensure!(loads.count() == 0, "a waiter gave up on Redis and loaded: is the machine busy?");
        Ok(woken.into_iter().map(|woken| woken - ended).collect())
    }

    /// The first node invalidates `key`, which all hold. Returns how long each other node goes on serving it.
    fn arrive(&self, key: u64) -> Result<Vec<Duration>> {
        // Only a hit is answered at once. A miss starts a load, which fails so that it stores nothing.
        let serves = |node: &Numbers| {
            node.get_or_load(key, HOUR, async || Err("a probe"))
                .now_or_never()
                .is_some_and(|value| value.is_ok())
        };
        self.nodes.iter().for_each(|node| block_on(get(node, key, Loads::default())));
        let mut serving: Vec<_> = self.nodes[1..].iter().collect();
        ensure!(serving.iter().all(|node| serves(node)), "a node does not hold the key");
        thread::sleep(Duration::from_millis(2));

        let (began, mut times) = (Instant::now(), Vec::new());
        let invalidation = self.nodes[0].invalidate(&key);
        while !serving.is_empty() {
            ensure!(began.elapsed() < Duration::from_secs(10), "an invalidation did not arrive");
            thread::sleep(Duration::from_micros(20));
            times.extend(serving.extract_if(.., |node| !serves(node)).map(|_| began.elapsed()));
        }
        block_on(invalidation);
        Ok(times)
    }

    /// The microseconds of CPU that Redis spends during `work`, beyond `idle` of them each second.
    fn cpu(&self, idle: f64, work: impl FnOnce()) -> Result<f64> {
        let used = || -> Result<f64> {
            let seconds = |field| Ok::<f64, anyhow::Error>(self.redis.info(field)?.parse()?);
            Ok((seconds("used_cpu_sys")? + seconds("used_cpu_user")?) * 1e6)
        };
        let (before, began) = (used()?, Instant::now());
        work();
        Ok(used()? - before - idle * began.elapsed().as_secs_f64())
    }
}
