//! One node: a thread and a runtime of its own, so that a crash stops every task where it stands.

use crate::{
    judge::{Event, PROBE_EVERY, PULSE_EVERY},
    pages,
    requests::Operation,
    source::{Kind, Row},
    terms::{GRACE, HASTY, KEPT, Key, Node, STEADY, Time, ms},
    world::World,
};
use rand::{SeedableRng, rngs::StdRng};
use std::{
    convert::Infallible,
    panic::resume_unwind,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tower_stampede::{Cache, CacheBuilder, Http, Keyed, RedisLink, Stats};

pub type Request = (Key, crate::source::Plan);
pub type Rows = Keyed<Request, Key, Row>;

/// Several times what a round trip takes on a node that the judge counts as calm.
const PATIENT_BUDGET: Duration = ms(500);
const DEFAULT_BUDGET: Duration = ms(50);
const MAX_OPERATIONS_AT_ONCE: usize = 256;
const TICK: Duration = ms(5);

/// Far longer than any load or fault.
pub const FOR_EVER: Duration = Duration::from_secs(25);

pub enum Order {
    Restart { away: Duration },
    Crash { away: Duration },
    Pause { lasts: Duration },
    Finish,
}

/// A node from one start to the next.
#[derive(Clone)]
pub struct Process {
    pub world: Arc<World>,
    pub node: Node,
    pub rows: Cache<Rows>,
    pub pages: Cache<Http>,
    steady: Cache<Rows>,
    kept: Cache<Rows>,
}

pub fn run(world: &Arc<World>, node: Node, mut orders: UnboundedReceiver<Order>, mut rng: StdRng) {
    let mut warm = false;
    loop {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        world.judge.record(Event::Started { node, warm });
        let order = runtime.block_on(async { Process::start(world, node).live(&mut orders, &mut rng).await });
        drop(runtime);
        let (Order::Restart { away } | Order::Crash { away }) = order else { return };
        warm = matches!(order, Order::Restart { .. });
        std::thread::sleep(away);
    }
}

fn builder(name: &str, node: Node, link: &RedisLink) -> CacheBuilder<Rows> {
    let builder = Cache::keyed(name, |&(key, _): &Request| Some(key))
        .absent_if(|row: &Row| row.kind == Kind::Absence)
        .failure_if(|row| row.kind == Kind::Failure)
        .tags_of(|row| [row.tag().to_string()])
        .version_of(|row| Some(row.version))
        .fresh_while_cut_off(GRACE);
    builder.redis_link(link).redis_budget(budget(node))
}

fn budget(node: Node) -> Duration {
    if node == HASTY { DEFAULT_BUDGET } else { PATIENT_BUDGET }
}

impl Process {
    fn start(world: &Arc<World>, node: Node) -> Self {
        let (link, snapshot) =
            (world.link(node), |name| world.snapshots.path().join(format!("{name}-{node}")));
        let rows = builder("rows", node, &link).max_entries(150).max_absences(100);
        let pages = pages::builder().fresh_while_cut_off(GRACE).redis_link(&link).redis_budget(budget(node));
        let process = Self {
            world: world.clone(),
            node,
            rows: rows.snapshot(snapshot("rows")).build(),
            pages: pages.snapshot(snapshot("pages")).build(),
            steady: builder("steady", node, &link).build(),
            kept: builder("kept", node, &link).max_entries(0).build(),
        };
        process.filter_keys();
        tokio::spawn(process.clone().pulse());
        tokio::spawn(process.clone().probe(builder(&format!("probe-{node}"), node, &link).build()));
        process
    }

    pub fn cache(&self, key: Key) -> &Cache<Rows> {
        match key {
            _ if STEADY.contains(&key) => &self.steady,
            _ if KEPT.contains(&key) => &self.kept,
            _ => &self.rows,
        }
    }

    /// Trades invalidations with every partition, by invalidating names that no value has. True if that worked.
    pub async fn sync(&self, unused_key: Key) -> bool {
        let tags = [
            self.rows.invalidate_tag("unused"),
            self.pages.invalidate_tag("unused"),
            self.kept.invalidate_tag("unused"),
        ];
        drop(self.kept.invalidate(&unused_key));
        futures_util::future::join_all(tags).await.iter().all(|invalidation| invalidation.in_redis())
    }

    fn stats(&self) -> [Stats; 4] {
        [self.rows.stats(), self.pages.stats(), self.steady.stats(), self.kept.stats()]
    }

    pub fn record(&self, event: Event) {
        self.world.judge.record(event);
    }

    async fn live(self, orders: &mut UnboundedReceiver<Order>, rng: &mut StdRng) -> Order {
        let mut operations = JoinSet::new();
        let order = loop {
            match tokio::select! {
                order = orders.recv() => order.unwrap_or(Order::Finish),
                never = self.work(&mut operations, rng) => match never {},
            } {
                Order::Pause { lasts } => std::thread::sleep(lasts),
                order => break order,
            }
        };
        if matches!(order, Order::Finish) {
            operations.join_all().await;
            self.come_to_rest().await;
        } else {
            operations.shutdown().await;
        }
        self.record(Event::Stopping { node: self.node, stats: Box::new(self.rows.stats()) });
        if matches!(order, Order::Restart { .. }) {
            let (rows, pages, steady) =
                tokio::join!(self.rows.shutdown(), self.pages.shutdown(), self.steady.shutdown());
            rows.and(pages).and(steady).unwrap();
        }
        order
    }

    /// Operations arrive at their pace whether or not earlier ones have ended.
    async fn work(&self, operations: &mut JoinSet<()>, rng: &mut StdRng) -> Infallible {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            // With one operation in a tick, even a slow machine answers the probes that some checks depend on in time.
            let is_fault_free = self.world.is_fault_free.load(Relaxed);
            let in_a_tick = if is_fault_free { 1 } else { (TICK * self.world.pace).as_secs() as usize };
            while let Some(ended) = operations.try_join_next() {
                ended.unwrap_or_else(|error| resume_unwind(error.into_panic()));
            }
            for _ in 0..in_a_tick.min(MAX_OPERATIONS_AT_ONCE - operations.len()) {
                operations.spawn(Operation { process: self.clone(), rng: StdRng::from_rng(rng) }.run());
            }
        }
    }

    /// The scan is slow to end, so that keys are created while it runs.
    fn filter_keys(&self) {
        let source = self.world.source.clone();
        drop(self.rows.filter_keys(0.01, move |scan| {
            source.keys().iter().for_each(|key| scan.insert(key));
            async {
                sleep(ms(20)).await;
                Ok::<_, Infallible>(())
            }
        }));
    }

    /// Shows the judge how late this node's tasks run.
    async fn pulse(self) {
        loop {
            self.record(Event::Pulse { node: self.node });
            sleep(PULSE_EVERY).await;
        }
    }

    /// Shows the judge how soon Redis answers, on the very connection that the caches use.
    async fn probe(self, probe: Cache<Rows>) {
        let (node, started) = (self.node, self.world.judge.started(self.node));
        if self.rows.ready().await && self.pages.ready().await && self.kept.ready().await {
            self.record(Event::Synced { node, since: started });
        }
        let connected = |stats: Stats| stats.redis.is_some_and(|redis| redis.connected);
        loop {
            let began = Time::now();
            let answered = probe.invalidate_all().await.in_redis() && self.stats().into_iter().all(connected);
            self.record(Event::Probed { node, began, answered });
            sleep(PROBE_EVERY).await;
        }
    }

    /// With no more requests or faults, nothing may be left in flight, leased or unsent.
    async fn come_to_rest(&self) {
        let left = |stats: Stats| {
            let (flights, redis) = (stats.flights, stats.redis.unwrap());
            flights + redis.leases + redis.pending_invalidations + u64::from(!redis.connected)
        };
        let rest = async {
            while self.stats().into_iter().map(left).sum::<u64>() > 0 {
                sleep(TICK).await;
            }
        };
        assert!(
            timeout(FOR_EVER, rest).await.is_ok(),
            "node {} never came to rest: {:?}",
            self.node,
            self.stats()
        );
    }
}
