//! Sentinel and Cluster, and failover under load.
#![cfg(any(feature = "sentinel", feature = "cluster"))]

use super::{Node, shares_and_invalidates};
use crate::source::*;
use tower_stampede::RedisLink;

/// Writes and reads on two nodes until `fault` is over and both are back. No read fails, no node ever reads a version
/// that it has invalidated, and afterwards every node, a new one too, has the last version of every key.
async fn survives(url: &str, fault: impl FnOnce() + Send + 'static) {
    const KEYS: u64 = 50;
    let source = Source::taking(millis(1));
    let node = || Node::with(rows().max_entries(KEYS / 2).redis(url).unwrap(), secs(600), &source);
    let nodes = [node().await, node().await];
    let (mut fault, mut running, mut version) = (Some(fault), None, 1);
    while running.as_ref().is_none_or(|fault: &std::thread::JoinHandle<()>| !fault.is_finished())
        || !nodes.iter().all(|node| node.redis().connected)
    {
        version += 1;
        let (key, writer) = (version % KEYS, (version / KEYS % 2) as usize);
        source.write(key, version);
        nodes[writer].cache.invalidate(&key).await;
        let (own, _) = tokio::join!(nodes[writer].read(key), nodes[1 - writer].read_all(0..KEYS));
        assert_eq!(own, version);
        if version == 3 * KEYS {
            running = fault.take().map(std::thread::spawn);
        }
    }
    running.unwrap().join().unwrap();

    let latest: Vec<_> = (0..KEYS).map(|key| version - (version - key) % KEYS).collect();
    let caught_up = async || nodes.iter().all(|node| node.redis().pending_invalidations == 0);
    eventually("every invalidation is sent", caught_up).await;
    tokio::time::sleep(secs(1)).await;
    let newcomer = Node::start(url, &source).await;
    assert!(newcomer.redis().connected);
    for node in nodes.iter().chain([&newcomer]) {
        assert_eq!(node.read_all(0..KEYS).await, latest);
    }
    println!("{} reads and {version} writes, none failed", version * (KEYS + 1));
}

#[cfg(feature = "sentinel")]
#[tokio::test]
async fn sentinel_failover_fails_no_request_and_brings_no_value_back() {
    use std::sync::{Arc, Mutex};
    for kill in [true, false] {
        let sentinel = Arc::new(Mutex::new(testkit::Sentinel::start().unwrap()));
        let (url, servers) = (sentinel.lock().unwrap().url(), sentinel.clone());
        survives(&url, move || {
            let mut sentinel = servers.lock().unwrap();
            let primary = sentinel.primary().unwrap();
            let old = primary.port();
            if kill {
                // The replica falls behind first, so the failover loses invalidations that were acknowledged.
                primary.run::<()>(&["ACL", "SETUSER", "default", "-psync", "-sync"]).unwrap();
                primary.run::<()>(&["CLIENT", "KILL", "TYPE", "replica"]).unwrap();
                std::thread::sleep(millis(300));
                primary.kill();
            } else {
                sentinel.sentinels[0].run::<()>(&["SENTINEL", "FAILOVER", testkit::Sentinel::NAME]).unwrap();
            }
            testkit::wait_until("the failover", secs(30), || Ok(sentinel.primary()?.port() != old)).unwrap();
            std::thread::sleep(secs(2));
        })
        .await;
    }
}

#[cfg(feature = "sentinel")]
#[tokio::test]
async fn a_sentinel_that_names_another_primary_is_outvoted() {
    let (sentinel, other) = (testkit::Sentinel::start().unwrap(), testkit::Redis::start().unwrap());
    let (stale, name) = (&sentinel.sentinels[0], testkit::Sentinel::NAME);
    stale.run::<()>(&["SENTINEL", "REMOVE", name]).unwrap();
    stale.run::<()>(&["SENTINEL", "MONITOR", name, "127.0.0.1", &other.port().to_string(), "2"]).unwrap();
    shares_and_invalidates(|| RedisLink::new(sentinel.url()).unwrap()).await;
    assert_eq!(super::keys(&other, ""), [""; 0]);
}

#[cfg(feature = "cluster")]
#[tokio::test]
async fn a_cluster_spreads_the_keys_and_survives_the_loss_of_a_primary() {
    use std::sync::{Arc, Mutex};
    let cluster = testkit::Cluster::start().unwrap();
    let url = cluster.url();
    shares_and_invalidates(|| RedisLink::new(&url).unwrap()).await;
    assert!(
        cluster
            .servers
            .iter()
            .filter(|server| server.is_primary())
            .all(|primary| !super::keys(primary, "log").is_empty())
    );
    cluster
        .servers
        .iter()
        .filter(|server| server.is_primary())
        .for_each(|primary| primary.run(&["FLUSHALL"]).unwrap());

    let cluster = Arc::new(Mutex::new(cluster));
    let servers = cluster.clone();
    survives(&url, move || {
        let mut cluster = servers.lock().unwrap();
        cluster.servers.iter_mut().find(|server| server.is_primary()).unwrap().kill();
        std::thread::sleep(secs(1));
        cluster.wait_until_serving().unwrap();
    })
    .await;
}
