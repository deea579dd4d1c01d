//! Runs one workload against a modelled backend on paused time, and counts the requests served within their deadline.

use axum::{
    Router,
    body::Body,
    extract::{Path, Request},
    http::StatusCode,
    routing::get,
};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use testkit::CallCounter;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tower::ServiceExt;
use tower_stampede::{Cache, StampedeLayer};

/// Conditions change at this second.
pub const ONSET: f64 = 6.0;

const ROUTES: [&str; 2] = ["main", "other"];

#[derive(Clone, Copy)]
pub enum Protection {
    None,
    Defaults,
    /// This many calls at once on each node. A caller waits up to 100 ms for a permit.
    Semaphore(usize),
}

/// What the backend does with one call.
#[derive(Clone, Copy)]
pub struct Call {
    /// The median.
    pub seconds: f64,
    /// A call's time is multiplied or divided by up to this factor.
    pub spread: f64,
    pub status: u16,
    pub capacity: Capacity,
}

/// What happens when more calls are in flight than [`Workload::pool_size`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capacity {
    Unlimited,
    /// Further calls wait for a connection.
    Pool,
    /// Every call is slower, and the throughput falls.
    Thrashing,
}

impl Call {
    pub fn taking(seconds: f64) -> Self {
        Self { seconds, spread: 1.28, status: 200, capacity: Capacity::Unlimited }
    }

    pub fn on_pool(seconds: f64) -> Self {
        Self { capacity: Capacity::Pool, ..Self::taking(seconds) }
    }

    pub fn failing(status: u16) -> Self {
        Self { status, ..Self::taking(0.002) }
    }
}

#[derive(Clone, Copy)]
pub enum Arrivals {
    /// Poisson arrivals, at one rate before [`ONSET`] and at another from then on.
    Rate { before: f64, after: f64 },
    /// This many requests at [`ONSET`].
    Burst(usize),
    /// From [`ONSET`] on, this many clients each send a request as soon as their last one has ended.
    Clients(usize),
}

/// One source of requests.
pub struct Client {
    pub arrivals: Arrivals,
    /// It is given the time in seconds.
    pub get_call: Box<dyn Fn(f64) -> Call + Send + Sync>,
    pub has_own_route: bool,
    /// All its requests are for one key. Otherwise each has its own.
    pub has_one_key: bool,
    pub is_counted: bool,
}

impl Client {
    pub fn new(arrivals: Arrivals, get_call: impl Fn(f64) -> Call + Send + Sync + 'static) -> Self {
        Self {
            arrivals,
            get_call: Box::new(get_call),
            has_own_route: false,
            has_one_key: false,
            is_counted: true,
        }
    }

    pub fn steady(rate: f64, call: Call) -> Self {
        Self::new(Arrivals::Rate { before: rate, after: rate }, move |_| call)
    }
}

pub struct Workload {
    pub clients: Vec<Client>,
    pub node_count: usize,
    pub pool_size: usize,
    /// False if the backend completes a call whose handler has been dropped.
    pub is_cancellable: bool,
    pub deadline_seconds: f64,
    /// Earlier requests are not counted.
    pub count_from_second: f64,
    pub duration_seconds: f64,
}

impl Workload {
    pub fn new(clients: impl Into<Vec<Client>>) -> Self {
        Self {
            clients: clients.into(),
            node_count: 1,
            pool_size: 12,
            is_cancellable: true,
            deadline_seconds: 1.0,
            count_from_second: ONSET,
            duration_seconds: 26.0,
        }
    }
}

struct Run {
    workload: Arc<Workload>,
    start: Instant,
    pool: Semaphore,
    calls: CallCounter,
    rng: Mutex<StdRng>,
    request_count: AtomicUsize,
    served_count: AtomicUsize,
}

pub fn count_served(workload: &Arc<Workload>, protection: Protection, seed: u64) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let run = Arc::new(Run {
            workload: workload.clone(),
            start: Instant::now(),
            pool: Semaphore::new(workload.pool_size),
            calls: CallCounter::default(),
            rng: StdRng::seed_from_u64(seed).into(),
            request_count: 0.into(),
            served_count: 0.into(),
        });
        let nodes: Arc<[Router]> = (0..workload.node_count).map(|_| run.build_node(protection)).collect();
        let mut tasks = JoinSet::new();
        for (client_index, client) in workload.clients.iter().enumerate() {
            let repeats = matches!(client.arrivals, Arrivals::Clients(_));
            for second in run.draw_start_times(client.arrivals) {
                let (run, nodes) = (run.clone(), nodes.clone());
                tasks.spawn(async move {
                    sleep_until(run.start + Duration::from_secs_f64(second)).await;
                    while run.send_request(&nodes, client_index).await && repeats {}
                });
            }
        }
        tasks.join_all().await;
        run.served_count.load(Relaxed)
    })
}

impl Run {
    fn get_time(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    fn draw_start_times(&self, arrivals: Arrivals) -> Vec<f64> {
        match arrivals {
            Arrivals::Burst(count) | Arrivals::Clients(count) => vec![ONSET; count],
            Arrivals::Rate { before, after } => {
                let mut rng = self.rng.lock();
                let draw_next = |&second: &f64| {
                    let rate = if second < ONSET { before } else { after };
                    let next = second - (1.0 - rng.random::<f64>()).ln() / rate;
                    (next < self.workload.duration_seconds).then_some(next)
                };
                std::iter::successors(Some(if before > 0.0 { 0.0 } else { ONSET }), draw_next).collect()
            }
        }
    }

    /// Returns whether the run goes on. After a failure it first waits for a second.
    async fn send_request(&self, nodes: &[Router], client_index: usize) -> bool {
        let (client, request_index) =
            (&self.workload.clients[client_index], self.request_count.fetch_add(1, Relaxed));
        let (route, key) =
            (ROUTES[usize::from(client.has_own_route)], if client.has_one_key { 0 } else { request_index });
        let request = Request::get(format!("/{route}/{client_index}/{key}")).body(Body::empty()).unwrap();
        let is_counted = client.is_counted && self.get_time() >= self.workload.count_from_second;
        let node = nodes[self.rng.lock().random_range(0..nodes.len())].clone();
        match timeout(Duration::from_secs_f64(self.workload.deadline_seconds), node.oneshot(request)).await {
            Ok(Ok(response)) if response.status() == 200 => {
                _ = self.served_count.fetch_add(is_counted.into(), Relaxed)
            }
            _ => sleep(Duration::from_secs(1)).await,
        }
        self.get_time() < self.workload.duration_seconds
    }

    fn build_node(self: &Arc<Self>, protection: Protection) -> Router {
        let permit_count =
            if let Protection::Semaphore(count) = protection { count } else { Semaphore::MAX_PERMITS };
        let (run, permits) = (self.clone(), Arc::new(Semaphore::new(permit_count)));
        let handler = get(async move |Path((client_index, _key)): Path<(usize, usize)>| {
            match timeout(Duration::from_millis(100), permits.acquire()).await {
                Ok(_permit) if run.workload.is_cancellable => run.call_backend(client_index).await,
                Ok(_permit) => tokio::spawn(run.call_backend(client_index)).await.unwrap(),
                Err(_) => StatusCode::SERVICE_UNAVAILABLE,
            }
        });
        let add_route =
            |router: Router, route| router.route(&format!("/{route}/{{client}}/{{key}}"), handler.clone());
        let router = ROUTES.into_iter().fold(Router::new(), add_route);
        match protection {
            Protection::Defaults => router.layer(StampedeLayer::new(
                &Cache::http("test").tokio_clock().build(),
                Duration::from_secs(1),
            )),
            Protection::None | Protection::Semaphore(_) => router,
        }
        .with_state(())
    }

    async fn call_backend(self: Arc<Self>, client_index: usize) -> StatusCode {
        let call = (self.workload.clients[client_index].get_call)(self.get_time());
        let _connection = if call.capacity == Capacity::Pool { self.pool.acquire().await.ok() } else { None };
        let _in_flight = (call.capacity == Capacity::Thrashing).then(|| self.calls.begin());
        let slowdown = (self.calls.in_flight() as f64 / self.workload.pool_size as f64).max(1.0).powf(1.2);
        let seconds = call.seconds * slowdown * call.spread.powf(self.rng.lock().random_range(-1.0..1.0));
        sleep(Duration::from_secs_f64(seconds)).await;
        StatusCode::from_u16(call.status).unwrap()
    }
}
