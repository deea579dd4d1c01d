//! What requests see while Redis keeps its connections open and answers nothing.

use super::{RATE, pace, resident};
use anyhow::{Result, ensure};
use axum::body::Body;
use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, StampedeLayer};
use yardstick::{
    backend::HOUR,
    cells,
    keys::Keys,
    measure::block_on,
    others::http::Site,
    page::{Pages, drain},
    rounds::quantile,
    table::{Table, Target, target},
};

const KEYS: usize = 100_000;
/// Far less than the keys need, so that about half of the requests go past memory.
const ROOM: u64 = 2 << 20;
const BACKEND: Duration = Duration::from_millis(5);
/// Until the link is known to be down, requests wait for Redis and hold memory. That takes about a second.
const SETTLING: Duration = Duration::from_secs(3);

pub fn run() -> Result<bool> {
    let redis = crate::remote::redis(&[])?;
    let (keys, pages) = (Keys::zipf(KEYS), Pages::new(KEYS, 1024));
    let cache = Cache::http("bench").max_bytes(ROOM).redis(redis.url())?.build();
    ensure!(block_on(cache.ready()), "the cache did not reach Redis");
    let backend = service_fn(move |_| async move {
        sleep(BACKEND).await;
        Ok::<_, Infallible>(pages.response().map(Body::from))
    });
    let site = StampedeLayer::new(&cache, HOUR).layer(backend);
    let mut load = Load { keys, pages, sent: 0, samples: Arc::default() };
    let mut phase = |seconds| {
        let before = cache.stats().redis_hits;
        let phase = block_on(load.run(&site, seconds));
        Phase { redis_hits: cache.stats().redis_hits - before, ..phase }
    };
    // Fills memory.
    phase(5);
    let mut table = Table::new(&[
        "Redis is",
        "Requests",
        "Failed",
        "Redis hits",
        "p99, ms",
        "Slowest, ms",
        "MiB after 3 s",
        "Peak MiB since",
    ]);

    let healthy = phase(10);
    healthy.report("healthy", &mut table, target("none fails", healthy.failed == 0));
    redis.freeze()?;
    let frozen = phase(30);
    let held = frozen.failed == 0 && frozen.p99 <= healthy.p99 + 60.0 && frozen.peak <= frozen.settled + 1.0;
    frozen.report(
        "frozen",
        &mut table,
        target("none fails, p99 within 60 ms, memory grows under 1 MiB", held),
    );
    redis.thaw()?;
    let back = phase(5);
    back.report(
        "back",
        &mut table,
        target("none fails, Redis is used", back.failed == 0 && back.redis_hits > 0),
    );
    Ok(table.finish())
}

struct Load {
    keys: Keys,
    pages: &'static Pages,
    sent: u64,
    /// For each request that succeeded, the milliseconds from when it was due to its last byte.
    samples: Arc<Mutex<Vec<f32>>>,
}

struct Phase {
    requests: u64,
    failed: u64,
    redis_hits: u64,
    p99: f64,
    slowest: f64,
    /// Resident memory once the phase is [`SETTLING`] old, and the most of it since.
    settled: f64,
    peak: f64,
}

impl Load {
    async fn run(&mut self, site: &impl Site, seconds: u64) -> Phase {
        let (first, pages, began, mut memory) = (self.sent, self.pages, Instant::now(), Vec::new());
        pace(Duration::from_secs(seconds), |due| {
            self.sent += 1;
            if self.sent.is_multiple_of(u64::from(RATE / 10)) && due >= began + SETTLING {
                memory.push(resident());
            }
            let answer = site.clone().oneshot(pages.request(self.keys.at(self.sent)));
            let samples = self.samples.clone();
            async move {
                let response = answer.await.expect("an answer");
                if response.status().is_success() && drain(response).await == pages.body().len() {
                    samples.lock().expect("no panic").push(due.elapsed().as_secs_f32() * 1e3);
                }
            }
        })
        .await;
        let samples: Vec<_> = self.samples.lock().expect("no panic").drain(..).map(f64::from).collect();
        let (requests, at) = (self.sent - first, |share| quantile(samples.iter().copied(), share));
        Phase {
            requests,
            failed: requests - samples.len() as u64,
            redis_hits: 0,
            p99: at(0.99),
            slowest: at(1.0),
            settled: memory[0],
            peak: quantile(memory, 1.0),
        }
    }
}

impl Phase {
    fn report(&self, state: &str, table: &mut Table, target: Target) {
        let Self { requests, failed, redis_hits, p99, slowest, settled, peak } = self;
        let cells = cells![
            "{state}",
            "{requests}",
            "{failed}",
            "{redis_hits}",
            "{p99:.1}",
            "{slowest:.1}",
            "{settled:.1}",
            "{peak:.1}"
        ];
        table.row(cells, target);
    }
}
