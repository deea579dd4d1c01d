//! Warm-up: its pace, its bounds, and what it counts.

use axum::{Router, body::Body, extract::Path, routing::get};
use futures_util::{future::pending, stream};
use http::{Request, StatusCode};
use parking_lot::Mutex;
use std::{io, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_stampede::{Cache, ConcurrencyLimitLayer, StampedeLayer, WarmUp, WarmUpProgress};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

type Starts = Arc<Mutex<Vec<u128>>>;

/// A service that takes as many milliseconds as it is asked to, and when each of its calls began.
fn sleeper() -> (BoxCloneService<u64, (), io::Error>, Starts) {
    let (origin, starts) = (Instant::now(), Starts::default());
    let noted = starts.clone();
    let service = service_fn(move |millis| {
        noted.lock().push(origin.elapsed().as_millis());
        async move {
            sleep(Duration::from_millis(millis)).await;
            Ok(())
        }
    });
    (service.boxed_clone(), starts)
}

fn gets(paths: impl IntoIterator<Item: ToString>) -> Vec<Request<Body>> {
    let get = |path: String| Request::get(format!("/{path}")).body(Body::empty()).unwrap();
    paths.into_iter().map(|path| get(path.to_string())).collect()
}

fn counts(progress: WarmUpProgress) -> (usize, usize, usize) {
    (progress.sent, progress.succeeded, progress.failed)
}

#[tokio::test(start_paused = true)]
async fn warmed_keys_are_hits() {
    let cache = Cache::http("catalog").tokio_clock().build();
    let app = Router::new().route("/{id}", get(async || "a product")).layer(StampedeLayer::new(&cache, HOUR));
    let progress = WarmUp::new(100, SECOND).http(app.clone(), gets(0..50)).ready().await;
    assert_eq!((progress.total, counts(progress)), (Some(50), (50, 50, 0)));
    for request in gets(0..50) {
        app.clone().oneshot(request).await.unwrap();
    }
    assert_eq!((cache.stats().loads, cache.stats().memory_hits), (50, 50));
}

#[tokio::test(start_paused = true)]
async fn requests_are_evenly_spaced_and_readiness_waits_for_the_last_answer() {
    let (service, starts) = sleeper();
    let warming = WarmUp::new(10, SECOND).plain(service, [0, 0, 0, 500]);
    sleep(Duration::from_millis(700)).await;
    assert_eq!(*starts.lock(), [0, 100, 200, 300]);
    assert_eq!((warming.is_ready(), counts(warming.progress())), (false, (4, 3, 0)));
    assert_eq!(counts(warming.clone().ready().await), (4, 4, 0));
    assert!(warming.is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_rate_finer_than_the_timer_is_kept() {
    let (service, starts) = sleeper();
    WarmUp::new(5000, SECOND).concurrency(64).plain(service, vec![0; 5001]).ready().await;
    assert_eq!(starts.lock().last(), Some(&1000));
}

#[tokio::test(start_paused = true)]
async fn a_slow_backend_gets_bounded_concurrency_and_no_burst_afterwards() {
    let (service, starts) = sleeper();
    WarmUp::new(10, SECOND).concurrency(2).plain(service, [1000, 1000, 0, 0, 0]).ready().await;
    assert_eq!(*starts.lock(), [0, 100, 1000, 1100, 1200]);
}

#[tokio::test(start_paused = true)]
async fn statuses_that_warm_nothing_are_failures() {
    let app = Router::new().route("/{status}", get(async |Path(code)| StatusCode::from_u16(code).unwrap()));
    let warm =
        async |statuses| counts(WarmUp::new(10, SECOND).http(app.clone(), gets(statuses)).ready().await);
    assert_eq!(warm([200, 301, 404, 410]).await, (4, 4, 0));
    assert_eq!(warm([401, 429, 500, 503]).await, (4, 0, 4));
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_a_stall_and_a_panic_fail_alone() {
    let broken = || Body::from_stream(stream::iter([Ok("half"), Err(io::Error::other("reset"))]));
    let app = Router::new()
        .route("/broken", get(async move || broken()))
        .route("/endless", get(async || Body::from_stream(stream::pending::<io::Result<String>>())))
        .route("/stalled", get(pending::<()>))
        .route("/panics", get(async || -> () { panic!("the handler panics") }))
        .route("/fine", get(async || ()));
    let (requests, start) = (gets(["broken", "endless", "stalled", "panics", "fine"]), Instant::now());
    let warming = WarmUp::new(100, SECOND).timeout(2 * SECOND).http(app, requests);
    assert_eq!((counts(warming.ready().await), start.elapsed().as_secs()), ((5, 1, 4), 2));
}

#[tokio::test(start_paused = true)]
async fn shed_requests_are_failures() {
    let warm_up = WarmUp::new(100, SECOND);
    let plain = ConcurrencyLimitLayer::plain().max(1).queue(0).layer(sleeper().0);
    assert_eq!(counts(warm_up.plain(plain, [500; 3]).ready().await), (3, 1, 2));

    let http = Router::new().route("/{id}", get(async || sleep(SECOND).await));
    let http = http.layer(ConcurrencyLimitLayer::http().max(1).queue(0));
    assert_eq!(counts(warm_up.http(http, gets(0..3)).ready().await), (3, 1, 2));
}

#[tokio::test(start_paused = true)]
async fn an_absence_succeeds_and_another_error_fails() {
    let is_absent = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    let cache = Cache::values("files").absent_if_error(is_absent).tokio_clock().build();
    let backend = service_fn(async |kind: io::ErrorKind| Err::<(), _>(io::Error::from(kind)));
    let service = StampedeLayer::new(&cache, HOUR).layer(backend);
    let warming = WarmUp::new(10, SECOND).plain(service, [io::ErrorKind::NotFound, io::ErrorKind::TimedOut]);
    assert_eq!(counts(warming.ready().await), (2, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn giving_up_ends_an_endless_list_and_its_calls() {
    let (service, starts) = sleeper();
    let warm_up = WarmUp::new(10, SECOND).give_up_after(Duration::from_millis(1050));
    let progress = warm_up.plain(service, std::iter::repeat(190)).ready().await;
    assert_eq!((progress.total, counts(progress)), (None, (11, 9, 2)));
    sleep(HOUR).await;
    assert_eq!(starts.lock().len(), 11);
}

#[tokio::test(start_paused = true)]
async fn it_goes_on_without_its_handle_and_an_empty_list_is_ready() {
    let (service, starts) = sleeper();
    drop(WarmUp::new(10, SECOND).plain(service.clone(), [0; 3]));
    assert_eq!(counts(WarmUp::new(1, HOUR).plain(service, []).ready().await), (0, 0, 0));
    sleep(SECOND).await;
    assert_eq!(starts.lock().len(), 3);
}

#[test]
#[should_panic(expected = "invalid `rate`: must not be zero")]
fn a_rate_of_zero_is_refused() {
    let _ = WarmUp::new(0, SECOND);
}
