//! Open-loop traffic and backends for it, with their figures drawn at random.

use crate::backend::ms;
use futures_util::future::{BoxFuture, FutureExt, join_all};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{borrow::Cow, convert::Infallible, ops::Range, sync::Arc, time::Duration};
use testkit::CallCounter;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, sleep_until},
};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_stampede::{Classify, ConcurrencyLimitLayer, Error, Health};

/// Runs `case` on paused time for a few seeds, or for those of `LIMIT_SEEDS=100..200`. Each gets a fresh runtime.
pub fn for_each_seed(case: impl AsyncFn(&mut StdRng) -> Result<(), String>) {
    let seeds = std::env::var("LIMIT_SEEDS").unwrap_or("0..2".into());
    let (first, end) = seeds.split_once("..").expect("LIMIT_SEEDS is a range");
    let run = |seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let result = runtime.unwrap().block_on(case(&mut StdRng::seed_from_u64(seed)));
        result.err().map(|problem| format!("seed {seed}: {problem}"))
    };
    let failures: Vec<_> = (first.parse().unwrap()..end.parse().unwrap()).filter_map(run).collect();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}

pub fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    holds.then_some(()).ok_or_else(problem)
}

/// Each order of magnitude in `range` is as likely as another.
pub fn draw(rng: &mut StdRng, range: Range<f64>) -> f64 {
    rng.random_range(range.start.ln()..range.end.ln()).exp()
}

pub fn lognormal(rng: &mut StdRng, sigma: f64) -> f64 {
    let normal = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt()
        * (std::f64::consts::TAU * rng.random::<f64>()).cos();
    (sigma * normal).exp()
}

/// A request says its route, and the seconds that it takes when it is alone.
#[derive(Clone, Copy)]
pub struct Call {
    pub route: u8,
    pub seconds: f64,
}

pub fn taking(seconds: f64) -> Call {
    Call { route: 0, seconds }
}

#[derive(Clone)]
pub struct Routes;

impl Classify<Call, (), Infallible> for Routes {
    type Response = ();
    type Error = Error;

    fn adapt(&self, _: Result<(), Infallible>) -> Result<(), Error> {
        Ok(())
    }

    fn reject(&self, error: Error) -> Result<(), Error> {
        Err(error)
    }

    fn health(&self, _: &Result<(), Error>) -> Option<Health> {
        Some(Health::Healthy)
    }

    fn circuit<'a>(&self, call: &'a Call) -> Option<Cow<'a, str>> {
        Some(call.route.to_string().into())
    }
}

pub type Node = BoxCloneSyncService<Call, (), Error>;

/// As the harness's demo backend: a pool, which a queue makes up to three times slower.
#[derive(Clone)]
pub struct Database {
    pool: Arc<Semaphore>,
    size: usize,
    counter: CallCounter,
    /// Calls that begin then make no progress until it ends.
    stall: Option<Range<Instant>>,
}

impl Database {
    pub fn with_pool(size: usize) -> Self {
        Self { pool: Semaphore::new(size).into(), size, counter: CallCounter::default(), stall: None }
    }

    pub fn unbounded() -> Self {
        Self::with_pool(1_000_000)
    }

    pub fn stalling(self, seconds: Range<f64>) -> Self {
        let at = |second| Instant::now() + Duration::from_secs_f64(second);
        Self { stall: Some(at(seconds.start)..at(seconds.end)), ..self }
    }

    pub fn peak(&self) -> usize {
        self.counter.peak()
    }

    pub fn work(&self, seconds: f64) -> BoxFuture<'static, Result<(), Infallible>> {
        let this = self.clone();
        async move {
            let _in_flight = this.counter.begin();
            let _connection = this.pool.acquire().await;
            if let Some(stall) = this.stall.filter(|stall| stall.contains(&Instant::now())) {
                sleep_until(stall.end).await;
            }
            let queued = this.counter.in_flight().saturating_sub(this.size);
            let slowdown = (1.0 + queued as f64 / (10 * this.size) as f64).min(3.0);
            sleep(ms((1000.0 * seconds * slowdown).round() as u64)).await;
            Ok(())
        }
        .boxed()
    }

    pub fn behind(&self, limit: &ConcurrencyLimitLayer<Routes>) -> Node {
        let this = self.clone();
        Node::new(limit.layer(service_fn(move |call: Call| this.work(call.seconds))))
    }

    /// A node with the default limit.
    pub fn node(&self) -> Node {
        self.behind(&ConcurrencyLimitLayer::new(Routes))
    }
}

#[derive(Clone, Copy)]
struct Answer {
    arrived: f64,
    took: Duration,
    is_served: bool,
}

pub struct Answers(Vec<Answer>);

impl Answers {
    /// Those that arrived from this second on.
    pub fn from(&self, second: f64) -> Self {
        Self(self.0.iter().filter(|answer| answer.arrived >= second).copied().collect())
    }

    pub fn served(&self) -> usize {
        self.0.iter().filter(|answer| answer.is_served).count()
    }

    pub fn shed(&self) -> usize {
        self.0.len() - self.served()
    }

    pub fn slowest(&self) -> f64 {
        self.0.iter().map(|answer| answer.took).max().unwrap_or_default().as_secs_f64()
    }

    /// With this many `hits`, which take no time.
    pub fn p99(&self, hits: usize) -> f64 {
        let mut times: Vec<_> = self.0.iter().map(|answer| answer.took).collect();
        times.sort_unstable();
        times[times.len() - 1 - (times.len() + hits) / 100].as_secs_f64()
    }
}

/// Offers Poisson arrivals at `rate(second)` for `seconds`, each to any of the `nodes`.
pub async fn offer(
    rng: &mut StdRng,
    nodes: &[Node],
    seconds: f64,
    rate: impl Fn(f64) -> f64,
    mut call: impl FnMut(&mut StdRng, f64) -> Call,
) -> Answers {
    let mut arrivals = Vec::new();
    let mut second = 0.0;
    while second < seconds {
        arrivals.push((second, rng.random_range(0..nodes.len()), call(rng, second)));
        second -= (1.0 - rng.random::<f64>()).ln() / rate(second);
    }
    send(nodes, arrivals).await
}

pub async fn at_once(node: &Node, calls: impl IntoIterator<Item = Call>) -> Answers {
    send(std::slice::from_ref(node), calls.into_iter().map(|call| (0.0, 0, call)).collect()).await
}

async fn send(nodes: &[Node], arrivals: Vec<(f64, usize, Call)>) -> Answers {
    let (start, answers, mut tasks) = (Instant::now(), Arc::new(Mutex::new(Vec::new())), Vec::new());
    for (arrived, node, call) in arrivals {
        let due = start + ms((1000.0 * arrived) as u64);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let (call, answers) = (nodes[node].clone().oneshot(call), answers.clone());
        tasks.push(tokio::spawn(async move {
            let is_served = call.await.is_ok();
            answers.lock().push(Answer { arrived, took: due.elapsed(), is_served });
        }));
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    Answers(std::mem::take(&mut answers.lock()))
}
