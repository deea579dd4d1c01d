//! One run: starts Redis, the nodes and the faults, stops them, and gives the verdict.

use crate::{
    coverage,
    deployment::Deployment,
    faults,
    judge::{Judge, Mark, Tally},
    node::{self, Order},
    source::Source,
    terms::{Key, NODES, Node, PARTITIONS, Time, ms},
};
use parking_lot::Mutex;
use rand::{SeedableRng, rngs::StdRng};
use std::{
    collections::HashMap,
    mem::DropGuard,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, ScopedJoinHandle},
    time::Instant,
};
use testkit::{Link, Proxy};
use tokio::sync::mpsc;
use tower_stampede::{RedisLink, WriteToken};

pub struct World {
    pub judge: Arc<Judge>,
    pub source: Arc<Source>,
    url: String,
    /// Each node reaches each server, by its port, through a proxy of its own.
    proxies: Vec<HashMap<u16, Proxy>>,
    pub snapshots: tempfile::TempDir,
    /// Operations a second on each node.
    pub pace: u32,
    /// What a user who has just written carries to the next node.
    pub last_write: Mutex<Option<Write>>,
    /// Set for the run's last phase, which has no random faults and a low rate.
    pub is_fault_free: AtomicBool,
    /// Set when a thread has panicked.
    is_aborted: AtomicBool,
    orders: Vec<mpsc::UnboundedSender<Order>>,
}

#[derive(Clone, Copy)]
pub struct Write {
    pub key: Key,
    pub mark: Mark,
    pub issued: Time,
    /// For the rows and for the pages.
    pub tokens: [Option<WriteToken>; 2],
}

impl World {
    pub fn link(&self, node: Node) -> RedisLink {
        let proxies: HashMap<_, _> =
            self.proxies[node].iter().map(|(&port, proxy)| (port, proxy.addr())).collect();
        let link = RedisLink::builder(&self.url).unwrap().partitions(PARTITIONS);
        link.resolver(move |_, port| std::future::ready(Ok(vec![proxies[&port]]))).build().unwrap()
    }

    pub fn set_link(&self, node: Node, link: Link) {
        self.proxies[node].values().for_each(|proxy| proxy.set(link));
    }

    /// Returns early if the run has failed. It has no timeout, so that a slow machine only makes a run longer.
    pub fn wait_until(&self, is_done: impl Fn(&Tally) -> bool) {
        while !self.judge.tally(&is_done) && self.judge.breach().is_none() && !self.is_aborted.load(Relaxed) {
            thread::sleep(ms(5));
        }
    }

    /// Runs one thread's `work`, and aborts the run if that panics.
    fn abort_on_panic(&self, work: impl FnOnce()) {
        let _guard = DropGuard::new((), |()| _ = self.is_aborted.fetch_or(thread::panicking(), Relaxed));
        work();
    }

    /// A node that has panicked takes no orders, and fails the run when its thread is joined.
    pub fn order(&self, node: Node, order: Order) {
        let _ = self.orders[node].send(order);
    }
}

/// Runs at least `operations` and every fault, and then produces whatever else a run must cover.
pub fn simulate(seed: u64, operations: u64, pace: u32) {
    println!("seed {seed}: to repeat, run `scripts/simulate {operations} {seed}`");
    let (mut redis, judge) = (Deployment::start(seed), Arc::new(Judge::default()));
    let faults = redis.faults();
    let proxy = |server: std::net::SocketAddr| (server.port(), Proxy::start(server).unwrap());
    let (orders, inboxes): (Vec<_>, Vec<_>) = (0..NODES).map(|_| mpsc::unbounded_channel()).unzip();
    let world = &Arc::new(World {
        source: Arc::new(Source::new(judge.clone())),
        judge: judge.clone(),
        url: redis.url(),
        proxies: (0..NODES).map(|_| redis.addresses().into_iter().map(proxy).collect()).collect(),
        snapshots: tempfile::tempdir().unwrap(),
        pace,
        last_write: Mutex::default(),
        is_fault_free: false.into(),
        is_aborted: false.into(),
        orders,
    });

    let (began, mut seeds) = (Instant::now(), StdRng::seed_from_u64(seed));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (node, orders) in inboxes.into_iter().enumerate() {
            let rng = StdRng::from_rng(&mut seeds);
            threads.push(scope.spawn(move || world.abort_on_panic(|| node::run(world, node, orders, rng))));
        }
        let [for_redis, for_nodes, for_hasty] = [(); 3].map(|()| StdRng::from_rng(&mut seeds));
        threads.push(
            scope.spawn(|| world.abort_on_panic(|| faults::trouble_redis(world, &mut redis, for_redis))),
        );
        threads.push(scope.spawn(|| world.abort_on_panic(|| faults::trouble_nodes(world, for_nodes))));
        threads
            .push(scope.spawn(|| world.abort_on_panic(|| faults::trouble_the_hasty_node(world, for_hasty))));

        world.wait_until(|tally| tally.operations() >= operations && tally.has_seen_every_fault(&faults));
        world.is_fault_free.store(true, Relaxed);
        let troublemakers: Vec<_> = threads.drain(NODES..).map(ScopedJoinHandle::join).collect();
        coverage::complete_coverage(world);
        (0..NODES).for_each(|node| world.order(node, Order::Finish));
        assert!(troublemakers.iter().all(Result::is_ok), "seed {seed}: a fault could not be dealt");
    });

    judge.tally(|tally| println!("seed {seed} on {}, {:.1?}\n{tally}", world.url, began.elapsed()));
    if let Some(breach) = judge.breach() {
        panic!("seed {seed}: {breach}");
    }
    assert_eq!(judge.tally(Tally::find_uncovered), [""; 0], "seed {seed}: the run never saw these");
}
