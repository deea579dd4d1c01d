//! Calls that hang or stall must not take the permits of the others, unless the user has set a bound.

use crate::rig::*;
use axum::{
    Router,
    body::Body,
    extract::{Path, Request},
    routing::{get, post},
};
use http_body_util::BodyExt;
use std::{convert::Infallible, future::pending, time::Duration};
use testkit::CallCounter;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{ConcurrencyLimitLayer, Http, StampedeLayer};

const CALL_TIME: Duration = Duration::from_millis(5);

fn create_default_layer() -> StampedeLayer<Http> {
    StampedeLayer::new(&cache().build(), MINUTE)
}

/// Sends 100 requests one after the other, and returns the time of the slowest.
async fn measure_slowest(send: impl AsyncFn(u32) -> u16) -> Duration {
    let mut slowest = Duration::ZERO;
    for index in 0..100 {
        let start = Instant::now();
        assert_eq!(send(index).await, 200);
        slowest = slowest.max(start.elapsed());
    }
    slowest
}

#[tokio::test(start_paused = true)]
async fn a_hung_upstream_host_delays_no_call_to_another() {
    let client = create_default_layer().layer(service_fn(async |request: Request| {
        if request.uri().host() == Some("hung.test") {
            pending::<()>().await;
        }
        sleep(CALL_TIME).await;
        Ok::<_, Infallible>(response("200", ""))
    }));
    for index in 0..5000 {
        tokio::spawn(client.clone().oneshot(request(&format!("GET http://hung.test/{index}"))));
    }
    sleep(Duration::from_millis(50)).await;
    let send = async |index| {
        let response = client.clone().oneshot(request(&format!("GET http://healthy.test/{index}"))).await;
        response.unwrap().status().as_u16()
    };
    assert_eq!(measure_slowest(send).await, CALL_TIME);
}

#[tokio::test(start_paused = true)]
async fn uploads_that_stall_in_another_task_delay_no_read() {
    // A proxy's client reads the body in its connection's task, where the limit cannot see it wait.
    let forward = async |body: Body| _ = tokio::spawn(body.collect()).await;
    let app =
        Router::new().route("/upload", post(forward)).route("/{id}", get(async || sleep(CALL_TIME).await));
    let node = Node::new(app.layer(create_default_layer()));
    for _ in 0..100 {
        let (node, stalled) = (node.clone(), futures_util::stream::pending::<std::io::Result<String>>());
        tokio::spawn(
            async move { node.open(request("POST /upload").map(|_| Body::from_stream(stalled))).await },
        );
    }
    sleep(Duration::from_millis(50)).await;
    assert_eq!(
        measure_slowest(async |index| node.send(&format!("GET /{index}")).await.status).await,
        CALL_TIME
    );
}

/// `/hung/{id}` never responds, and `/sleep/{milliseconds}` counts its calls.
fn create_node(limit: ConcurrencyLimitLayer<Http>, calls: &CallCounter) -> Node {
    let calls = calls.clone();
    let counted_sleep = async move |Path(millis)| {
        let _in_flight = calls.begin();
        sleep(Duration::from_millis(millis)).await;
    };
    let app =
        Router::new().route("/hung/{id}", get(pending::<()>)).route("/sleep/{millis}", get(counted_sleep));
    Node::new(app.layer(limit))
}

#[tokio::test(start_paused = true)]
async fn a_range_that_the_user_sets_bounds_every_route() {
    let calls = CallCounter::default();
    let node = create_node(ConcurrencyLimitLayer::http().adaptive(2..=40), &calls);
    measure_slowest(async |_| node.send("GET /sleep/5").await.status).await;
    let _hung = node.start((0..100).map(|id| format!("GET /hung/{id}"))).await;
    sleep(secs(2)).await;
    assert!(tokio::time::timeout(secs(1), node.send("GET /sleep/5")).await.is_err());
    assert_eq!(calls.calls(), 100);
}

#[tokio::test(start_paused = true)]
async fn an_exempt_route_is_limited_again_once_its_own_calls_hang() {
    let limit = ConcurrencyLimitLayer::http();
    let node = create_node(limit.clone(), &CallCounter::default());
    let _hung = node.start((0..100).map(|id| format!("GET /hung/{id}"))).await;
    sleep(Duration::from_millis(50)).await;
    measure_slowest(async |_| node.send("GET /sleep/5").await.status).await;

    let counted_before = limit.state().in_flight + limit.state().queued;
    let mut slow_calls = Vec::new();
    for _ in 0..50 {
        slow_calls.push(node.start(["GET /sleep/60000"]).await);
        // A caller who leaves early does not show that the route is quick.
        let _ = tokio::time::timeout(CALL_TIME, node.send("GET /sleep/60000")).await;
    }
    let uncounted = 50 - (limit.state().in_flight + limit.state().queued - counted_before);
    assert!((4..=6).contains(&uncounted), "{uncounted} calls were exempt");
}

#[tokio::test(start_paused = true)]
async fn the_caller_of_a_hung_call_gets_another_attempts_response_only_if_that_has_no_variants() {
    for (line, is_served) in [("200", true), ("200 | vary: x-theme", false)] {
        let calls = CallCounter::default();
        let handler = async move || {
            if calls.begin().number() == 1 {
                pending::<()>().await;
            }
            response(line, "")
        };
        let app = Router::new().route("/", get(handler));
        let node = Node::new(app.layer(StampedeLayer::new(&cache().hedge(true).build(), MINUTE)));
        let hung = node.start(["GET / | x-theme: dark"]).await;
        assert_eq!(node.send("GET / | x-theme: dark").await.status, 200);
        assert_eq!(tokio::time::timeout(secs(1), hung).await.is_ok(), is_served);
    }
}
