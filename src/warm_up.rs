//! Filling a cache before its traffic comes, without being a stampede ourselves.

use crate::{
    Error,
    error::{or_panic, require},
};
use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use http_body::Body as HttpBody;
use http_body_util::BodyExt;
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, timeout},
};
use tower::{BoxError, Service, ServiceExt};

/// Sends a list of requests through a service at a set rate, in the background.
///
/// ```
/// # use {axum::{Router, body::Body, http::Request, routing::get}, std::time::Duration};
/// # use tower_stampede::{Cache, StampedeLayer, WarmUp};
/// # #[tokio::main] async fn main() {
/// let cache = Cache::http("catalog").build();
/// let app = Router::new()
///     .route("/products/{id}", get(async || "a product"))
///     .layer(StampedeLayer::new(&cache, Duration::from_secs(60)));
///
/// // With Redis, this lets the warm-up take what other nodes have already loaded.
/// cache.ready().await;
/// let popular = (1..=20).map(|id| {
///     Request::get(format!("/products/{id}")).header("host", "shop.example").body(Body::empty()).unwrap()
/// });
/// let warming = WarmUp::new(500, Duration::from_secs(1)).http(app.clone(), popular);
/// assert_eq!(warming.ready().await.succeeded, 20);
/// # }
/// ```
///
/// A request warms only its own key, so give it the host and the keyed headers that real requests have.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct WarmUp {
    interval: Duration,
    concurrency: usize,
    timeout: Duration,
    deadline: Duration,
}

/// A cheap handle on a [`WarmUp`] that has started. It goes on if every handle is dropped.
#[derive(Clone, Debug)]
pub struct Warming(watch::Receiver<WarmUpProgress>);

/// How far a [`WarmUp`] has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WarmUpProgress {
    /// How many requests there are, if their iterator says.
    pub total: Option<usize>,
    /// Requests that have been started.
    pub sent: usize,
    /// Requests that got a value or an absence.
    pub succeeded: usize,
    /// Requests that failed, were shed, timed out or panicked. They are not sent again.
    pub failed: usize,
}

impl WarmUp {
    /// Starts at most `requests` every `per`, evenly spaced. Time lost to a slow backend is not made up in a burst.
    ///
    /// # Panics
    /// If `requests` or `per` is zero.
    #[track_caller]
    pub fn new(requests: u32, per: Duration) -> Self {
        or_panic(require(requests > 0 && !per.is_zero(), "rate", "must not be zero"));
        let interval = (per / requests).max(Duration::from_nanos(1));
        Self { interval, concurrency: 4, timeout: Duration::from_secs(30), deadline: Duration::MAX }
    }

    /// The most requests in flight. The default is 4. Keep it below the service's concurrency limit.
    ///
    /// # Panics
    /// If `requests` is zero.
    #[track_caller]
    pub fn concurrency(mut self, requests: usize) -> Self {
        or_panic(require(requests > 0, "concurrency", "must not be zero"));
        self.concurrency = requests.min(Semaphore::MAX_PERMITS);
        self
    }

    /// Gives up on one request after this long. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Ends the whole warm-up after this long, so that a slow backend cannot keep a node out of service.
    pub fn give_up_after(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Starts on an HTTP service, reading each body to its end. A status of 400 or more fails, but for 404 and 410.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn http<S, B, R>(
        self,
        service: S,
        requests: impl IntoIterator<Item = Request<B>, IntoIter: Send + 'static>,
    ) -> Warming
    where
        S: Service<Request<B>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
        B: Send + 'static,
        R: HttpBody + Send + 'static,
    {
        self.start(requests.into_iter(), move |request| {
            service.clone().oneshot(request).map(Result::ok).then(is_good_response)
        })
    }

    /// Starts on any other service, such as a `service_fn` over a gRPC client. Every error but [`Error::Absent`] fails.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower::{Layer, service_fn}, tower_stampede::{Cache, StampedeLayer, WarmUp}};
    /// # #[tokio::main] async fn main() {
    /// let cache = Cache::values("prices").build();
    /// let backend = service_fn(async |id: u64| io::Result::Ok(id * 100));
    /// let prices = StampedeLayer::new(&cache, Duration::from_secs(60)).layer(backend);
    /// WarmUp::new(500, Duration::from_secs(1)).plain(prices, 1..=20).ready().await;
    /// assert_eq!(cache.get(&7).await, Some(700));
    /// # }
    /// ```
    pub fn plain<S, Req>(
        self,
        service: S,
        requests: impl IntoIterator<Item = Req, IntoIter: Send + 'static>,
    ) -> Warming
    where
        S: Service<Req, Future: Send, Error: Into<BoxError>> + Clone + Send + 'static,
        Req: Send + 'static,
    {
        self.start(requests.into_iter(), move |request| {
            let answer = service.clone().oneshot(request);
            answer.map(|answer| matches!(answer.map_err(Error::from_backend), Ok(_) | Err(Error::Absent(_))))
        })
    }

    fn start<Req: Send, Fut: Future<Output = bool> + Send + 'static>(
        self,
        requests: impl Iterator<Item = Req> + Send + 'static,
        mut send: impl FnMut(Req) -> Fut + Send + 'static,
    ) -> Warming {
        let (least, most) = requests.size_hint();
        let total = most.filter(|&most| most == least);
        let (progress, watcher) = watch::channel(WarmUpProgress { total, ..WarmUpProgress::default() });
        let run = async move {
            let (places, mut calls) = (Arc::new(Semaphore::new(self.concurrency)), JoinSet::new());
            let mut pace = interval(self.interval);
            pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
            for request in requests {
                let place = places.clone().acquire_owned().await;
                pace.tick().await;
                let (tally, call) = (Tally::start(&progress), timeout(self.timeout, send(request)));
                calls.spawn(async move {
                    tally.end(call.await == Ok(true));
                    drop(place);
                });
                while calls.try_join_next().is_some() {}
            }
            while calls.join_next().await.is_some() {}
        };
        tokio::spawn(timeout(self.deadline, run));
        Warming(watcher)
    }
}

impl Warming {
    /// The counts so far.
    pub fn progress(&self) -> WarmUpProgress {
        *self.0.borrow()
    }

    /// Whether the warm-up has ended, whatever failed: the answer for a readiness probe.
    pub fn is_ready(&self) -> bool {
        self.0.has_changed().is_err()
    }

    /// Waits until [`is_ready`](Self::is_ready), and returns the final counts.
    pub async fn ready(&self) -> WarmUpProgress {
        let _ = self.0.clone().wait_for(|_| false).await;
        self.progress()
    }
}

/// Counts one request when it is dropped, so that a panic or the deadline is a failure too.
struct Tally {
    /// The warm-up has ended when the last sender is gone.
    progress: watch::Sender<WarmUpProgress>,
    succeeded: bool,
}

impl Tally {
    fn start(progress: &watch::Sender<WarmUpProgress>) -> Self {
        progress.send_modify(|progress| progress.sent += 1);
        Self { progress: progress.clone(), succeeded: false }
    }

    fn end(mut self, succeeded: bool) {
        self.succeeded = succeeded;
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.progress.send_modify(|progress| {
            *if self.succeeded { &mut progress.succeeded } else { &mut progress.failed } += 1;
        });
    }
}

async fn is_good_response(response: Option<Response<impl HttpBody>>) -> bool {
    let Some((head, body)) = response.map(Response::into_parts) else { return false };
    let mut body = pin!(body);
    while let Some(is_whole) = body.frame().await.map(|frame| frame.is_ok()) {
        if !is_whole {
            return false;
        }
        // An endless body that is always ready must not outlast the timeout.
        tokio::task::coop::consume_budget().await;
    }
    head.status.as_u16() < 400 || matches!(head.status, StatusCode::NOT_FOUND | StatusCode::GONE)
}
