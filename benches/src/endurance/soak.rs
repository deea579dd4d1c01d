//! Two nodes under churn, cancellations, backend failures and Redis faults, and what they hold afterwards.

use super::{pace, resident};
use anyhow::{Result, ensure};
use axum::body::Body;
use bytes::Bytes;
use cpu_time::ProcessTime;
use futures_util::FutureExt;
use http::{Method, Request, Response, StatusCode};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{
    convert::Infallible,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};
use testkit::{Redis, wait_until};
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, Http, StampedeLayer, Stats};
use yardstick::{
    backend::Loads,
    cells,
    keys::Keys,
    measure::block_on,
    page::{Pages, drain},
    table::{Table, target},
};

/// The default of each node, in MiB.
const ROOM: f64 = 64.0;
const TAGS: u64 = 1000;
const FAULT: Duration = Duration::from_secs(3);
const RESPITE: Duration = Duration::from_secs(5);

static TEXT: LazyLock<&Pages> = LazyLock::new(|| Pages::new(0, 1 << 16));

type Step = fn(&mut Redis) -> Result<()>;

/// How each fault begins and ends.
const FAULTS: [(Step, Step); 5] = [
    (|redis| redis.freeze(), |redis| redis.thaw()),
    (|redis| redis.run(&["FLUSHALL"]), |_| Ok(())),
    (
        |redis| redis.run(&["CONFIG", "SET", "maxmemory", "1"]),
        |redis| redis.run(&["CONFIG", "SET", "maxmemory", "128mb"]),
    ),
    (|redis| redis.run(&["CLIENT", "KILL", "TYPE", "normal"]), |_| Ok(())),
    (
        |redis| {
            redis.kill();
            Ok(())
        },
        Redis::restart,
    ),
];

pub fn run(duration: Duration) -> Result<bool> {
    let mut redis = crate::remote::redis(&["--maxmemory", "128mb", "--maxmemory-policy", "allkeys-lru"])?;
    let keys = Keys::zipf(100_000);
    let join = || Ok::<_, anyhow::Error>(Cache::http("soak").redis(redis.url())?.build());
    let caches = [join()?, join()?];
    ensure!(caches.iter().all(|cache| block_on(cache.ready())), "a node did not reach Redis");
    let layers = caches.each_ref().map(|cache| {
        let minute = Duration::from_secs(60);
        StampedeLayer::new(cache, minute).stale_while_revalidate(minute).stale_if_error(10 * minute)
    });
    // A limit starts the task that publishes its gauges with its first call, and keeps it.
    for (node, layer) in layers.iter().enumerate() {
        let request = Request::get(format!("/{node}")).body(Body::empty())?;
        block_on(async { layer.layer(service_fn(backend)).oneshot(request).await })?;
    }
    let tasks = || Handle::current().metrics().num_alive_tasks();
    thread::sleep(Duration::from_secs(1));
    let (idle, idle_tasks, cpu) = (resident(), tasks(), ProcessTime::now());

    let end = Instant::now() + duration;
    let (faults, (requests, wrong)) = thread::scope(|scope| {
        let faults = scope.spawn(|| misbehave(&mut redis, end));
        let counts = block_on(churn(&caches, &layers, keys, duration));
        (faults.join().expect("no panic"), counts)
    });
    let (faults, cores) = (faults?, cpu.elapsed().div_duration_f64(duration));

    let sum = |figure: fn(Stats) -> u64| caches.iter().map(|cache| figure(cache.stats())).sum::<u64>();
    let left = || {
        let permits =
            layers.iter().map(|layer| layer.limit_state()).map(|limit| limit.in_flight + limit.queued);
        [
            ("Tasks beyond an idle process's", tasks().saturating_sub(idle_tasks) as u64),
            ("Flights", sum(|stats| stats.flights)),
            ("Permits and places in the queue", permits.sum::<usize>() as u64),
            ("Leases", sum(|stats| stats.redis.map_or(0, |redis| redis.leases))),
            ("Unsent invalidations", sum(|stats| stats.redis.map_or(0, |redis| redis.pending_invalidations))),
        ]
    };
    // What does not drain in this time is reported below.
    let _ = wait_until("quiet", Duration::from_secs(5), || Ok(left().iter().all(|(_, count)| *count == 0)));

    let duration = humantime::format_duration(duration);
    let mut table =
        Table::new(&[&format!("After {duration}, {requests} requests and {faults} Redis faults"), "Figure"]);
    let (evictions, growth) =
        (sum(|stats| stats.evictions), (resident() - idle) / (ROOM * caches.len() as f64));
    table.row(cells!["Cores used", "{cores:.2}"], None);
    table.row(cells!["Evictions", "{evictions}"], target("some, so memory was full", evictions > 0));
    table.row(
        cells!["Resident memory above idle / `max_bytes`", "{growth:.2}"],
        target("at most 1.3", growth <= 1.3),
    );
    for (what, count) in [("Bodies of the wrong length", wrong)].into_iter().chain(left()) {
        table.row(cells!["{what}", "{count}"], target("none", count == 0));
    }
    Ok(table.finish())
}

/// Takes Redis through the faults in turn, and returns how many there were. It is healthy at `end`.
fn misbehave(redis: &mut Redis, end: Instant) -> Result<usize> {
    let mut count = 0;
    while Instant::now() + RESPITE + FAULT < end {
        let (begin, heal) = FAULTS[count % FAULTS.len()];
        thread::sleep(RESPITE);
        begin(redis)?;
        thread::sleep(FAULT);
        heal(redis)?;
        count += 1;
    }
    Ok(count)
}

/// Returns the numbers of requests and of wrong answers.
async fn churn(
    caches: &[Cache<Http>; 2],
    layers: &[StampedeLayer<Http>; 2],
    keys: Keys,
    duration: Duration,
) -> (u64, u64) {
    let sites = layers.each_ref().map(|layer| layer.layer(service_fn(backend)));
    let (mut random, mut sent, wrong) = (StdRng::seed_from_u64(1), 0, Loads::default());
    pace(duration, |_| {
        sent += 1;
        // The popular keys move on every few seconds.
        let (node, key) = (random.random_range(..2_usize), keys.at(sent) as u64 + sent / 10_000 * 100);
        if random.random_ratio(1, 1000) {
            drop(caches[node].invalidate_tag((key % TAGS).to_string()));
        }
        let method = if random.random_ratio(1, 100) { Method::PUT } else { Method::GET };
        let patience = Duration::from_millis(if random.random_ratio(1, 50) { 1 } else { 60_000 });
        let request = Request::builder().method(method).uri(format!("/{key}")).body(Body::empty());
        let answer = timeout(patience, sites[node].clone().oneshot(request.expect("a valid URI")).boxed());
        async move {
            if let Ok(Ok(response)) = answer.await
                && response.status().is_success()
                && drain(response).await != size(key)
            {
                wrong.add();
            }
        }
    })
    .await;
    (sent, wrong.count())
}

/// From 128 B to 64 KiB.
fn size(key: u64) -> usize {
    128 << (key % 10)
}

/// Takes 1 to 10 ms. One key in 23 is absent, one in 7 is short-lived, and one call in 100 fails.
async fn backend(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let key: u64 = request.uri().path()[1..].parse().expect("a number");
    sleep(Duration::from_millis(rand::random_range(1..=10))).await;
    let status = match key {
        _ if rand::random_ratio(1, 100) => StatusCode::INTERNAL_SERVER_ERROR,
        _ if key.is_multiple_of(23) => StatusCode::NOT_FOUND,
        _ => StatusCode::OK,
    };
    let mut response = Response::builder().status(status).header("cache-tag", key % TAGS);
    if key.is_multiple_of(7) {
        response = response.header("cache-control", "max-age=1, stale-while-revalidate=60");
    }
    Ok(response.body(Bytes::copy_from_slice(&TEXT.body()[..size(key)]).into()).expect("valid headers"))
}
