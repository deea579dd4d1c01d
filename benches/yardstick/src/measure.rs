//! Times one call of each contender, in this process.

use crate::{
    backend::Loads,
    cells,
    goal::Goal,
    keys::Keys,
    rounds::{interleave, median, ratio},
    table::Table,
};
use std::{
    fmt::Debug,
    hint::black_box,
    num::NonZeroUsize,
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::unconstrained,
};
use tower::{Service, ServiceExt};

/// Calls between two readings of the clock.
const BATCH: u64 = 256;

/// The distance between the first call numbers of two runs: no number comes twice, and no two threads go through
/// their keys in step.
const STRIDE: u64 = 0x9e37_79b9;

/// How the cases that time one call are run.
#[derive(clap::Args)]
pub struct Timing {
    /// Of the cases that time one call, run only those whose name contains this
    #[arg(long, default_value = "", hide_default_value = true)]
    pub only: String,
    /// The numbers of threads to try
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    pub threads: Vec<NonZeroUsize>,
    /// How often each contender's call is timed
    #[arg(long, default_value = "21")]
    pub rounds: NonZeroUsize,
    /// The milliseconds that a contender gets in each of those rounds
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub slice: u64,
}

/// One path through our code, and through each rival's.
pub struct Case {
    pub name: &'static str,
    pub goal: Goal,
    pub ours: Contender,
    pub rivals: Vec<Contender>,
}

/// One implementation of a case.
pub struct Contender {
    name: &'static str,
    /// Makes calls on this thread for about the given time, and returns how many it made a second.
    run: Box<Run>,
    is_floor: bool,
    has_own_runtime: bool,
    /// A backend that no timed call may reach.
    spared: Option<Loads>,
}

type Run = dyn Fn(&Executor, &Barrier, Duration) -> f64 + Sync;

/// Where a thread's calls run.
enum Executor<'a> {
    Shared(&'a Handle),
    Own(Runtime),
}

impl Executor<'_> {
    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        match self {
            Self::Shared(runtime) => runtime.block_on(future),
            Self::Own(runtime) => runtime.block_on(future),
        }
    }
}

/// A runtime on which a spawned task runs on the thread that waits for it, as on a server's worker.
pub fn one_thread_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().expect("a runtime")
}

impl Contender {
    /// Each thread gets a clone of `state`, and calls `call` with it and the number of the call.
    pub fn new<S: Clone + Sync + 'static, T>(
        name: &'static str,
        state: S,
        call: impl AsyncFn(&mut S, u64) -> T + Sync + 'static,
    ) -> Self {
        let next = AtomicU64::new(0);
        let run = move |runtime: &Executor, start: &Barrier, slice| {
            let (mut state, first) = (state.clone(), next.fetch_add(STRIDE, Relaxed));
            start.wait();
            // Forced yields would slow only those contenders that use tokio's own primitives.
            runtime.block_on(unconstrained(async {
                let (began, mut calls) = (Instant::now(), 0);
                while began.elapsed() < slice {
                    for number in first + calls..first + calls + BATCH {
                        black_box(call(black_box(&mut state), black_box(number)).await);
                    }
                    calls += BATCH;
                }
                calls as f64 / began.elapsed().as_secs_f64()
            }))
        };
        Self { name, run: Box::new(run), is_floor: false, has_own_runtime: false, spared: None }
    }

    /// Makes this no rival, but the work that every contender does besides being a cache.
    pub fn floor(self) -> Self {
        Self { is_floor: true, ..self }
    }

    /// Gives each thread a [`one_thread_runtime`]. Otherwise a call that spawns a task would time the waking of a thread.
    pub fn spawning(self) -> Self {
        Self { has_own_runtime: true, ..self }
    }

    /// Ends the program if a timed call adds to `loads`.
    pub fn sparing(self, loads: Loads) -> Self {
        Self { spared: Some(loads), ..self }
    }

    /// The nanoseconds that a call takes on each of `threads` busy threads.
    fn time(&self, runtime: &Handle, threads: usize, slice: Duration) -> f64 {
        let (start, loads) = (Barrier::new(threads), self.spared.map(Loads::count));
        let executor = || {
            if self.has_own_runtime { Executor::Own(one_thread_runtime()) } else { Executor::Shared(runtime) }
        };
        let per_second: f64 = thread::scope(|scope| {
            let workers: Vec<_> =
                (0..threads).map(|_| scope.spawn(|| (self.run)(&executor(), &start, slice))).collect();
            workers.into_iter().map(|worker| worker.join().expect("a contender panicked")).sum()
        });
        assert_eq!(self.spared.map(Loads::count), loads, "{} missed where it should hit", self.name);
        1e9 * threads as f64 / per_second
    }
}

/// Has `get` load every key into the cache that `build` puts before a backend, and times it once all of them hit.
pub fn hitting<S: Clone + Sync + 'static, T>(
    name: &'static str,
    keys: Keys,
    build: impl FnOnce(Loads) -> S,
    get: impl AsyncFn(&mut S, usize) -> T + Sync + 'static,
) -> Contender {
    let loads = Loads::default();
    let mut cache = build(loads);
    one_thread_runtime().block_on(async {
        for key in 0..keys.count {
            get(&mut cache, key).await;
        }
    });
    assert_eq!(loads.count(), keys.count as u64, "{name} did not load each key once");
    Contender::new(name, cache, async move |cache, number| get(cache, keys.at(number)).await).sparing(loads)
}

/// Times each case as it comes, and says whether every target was met.
pub fn race(cases: impl IntoIterator<Item = Case>, options: &Timing) -> bool {
    let mut table = Table::new(&["Case", "Threads", "Ours, ns", "Others, ns", "Lead"]);
    for case in cases.into_iter().filter(|case| case.name.contains(&options.only)) {
        for threads in &options.threads {
            case.report(threads.get(), options, &mut table);
        }
    }
    table.finish()
}

impl Case {
    fn report(&self, threads: usize, options: &Timing, table: &mut Table) {
        let (runtime, slice) = (Handle::current(), Duration::from_millis(options.slice));
        let contenders: Vec<_> = [&self.ours].into_iter().chain(&self.rivals).collect();
        let rounds = interleave(&contenders, options.rounds.get(), |one| one.time(&runtime, threads, slice));
        let (name, others) = (self.name, self.rivals.iter().zip(&rounds[1..]));

        let floor = others.clone().find(|(other, _)| other.is_floor);
        let floors = floor.map(|(_, floor)| ratio(&rounds[0], floor));
        let floor = floor.filter(|_| self.goal.subtracts_the_floor(threads));
        let net = |times: &[f64]| -> Vec<_> {
            let floor = |round: usize| floor.map_or(0.0, |(_, floor)| floor[round]);
            times.iter().enumerate().map(|(round, time)| (time - floor(round)).max(0.0)).collect()
        };
        let rivals = others.clone().filter(|(other, _)| !other.is_floor);
        let lead = rivals.map(|(_, times)| ratio(&net(times), &net(&rounds[0]))).reduce(f64::min);
        let goal = self.goal.judge(threads, lead, floors);
        let lead = match (lead, floor) {
            (None, _) => String::new(),
            (Some(f64::INFINITY), _) => "under the floor".into(),
            (Some(lead), Some(_)) => format!("{lead:.2}x above the floor"),
            (Some(lead), None) => format!("{lead:.2}x"),
        };
        let ours = median(rounds[0].clone());
        let others = others.map(|(other, times)| format!("{} {:.0}", other.name, median(times.clone())));
        let others = others.collect::<Vec<_>>().join("; ");
        table.row(cells!["{name}", "{threads}", "{ours:.0}", "{others}", "{lead}"], goal);
    }
}

/// Readies `service` and calls it, as a server's loop would.
pub async fn ask<S: Service<Req, Error: Debug>, Req>(service: &mut S, request: Req) -> S::Response {
    service.ready().await.expect("ready").call(request).await.expect("an answer")
}

/// Waits for `future` on the program's runtime.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    Handle::current().block_on(future)
}
