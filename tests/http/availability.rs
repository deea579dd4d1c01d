//! An ordinary service behind the preset stays as available as it was without it.

use crate::rig::*;
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Path, RawQuery, Request},
    http::StatusCode,
    routing::{get, post},
};
use futures_util::{StreamExt, future::join_all, stream};
use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::time::{Instant, sleep};
use tower::ServiceBuilder;
use tower_http::limit::RequestBodyLimitLayer;
use tower_stampede::{CircuitState, Http, StampedeLayer};

fn defaults() -> StampedeLayer<Http> {
    StampedeLayer::new(&cache().build(), MINUTE)
}

/// `/sleep/{milliseconds}`, `/upload`, and `/products/{id}`, which is broken for 13, 502 and for a negative page.
fn shop() -> Router {
    let product = async |Path(id): Path<u64>, RawQuery(query): RawQuery| {
        sleep(Duration::from_millis(5)).await;
        let is_broken = id == 13 || query.is_some_and(|query| query.starts_with("page=-"));
        if id == 502 {
            StatusCode::BAD_GATEWAY
        } else if is_broken {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::OK
        }
    };
    Router::new()
        .route("/sleep/{time}", get(async |Path(time)| sleep(Duration::from_millis(time)).await))
        .route("/products/{id}", get(product))
        .route(
            "/upload",
            post(async |body: Bytes| {
                sleep(Duration::from_millis(10)).await;
                body.len().to_string()
            }),
        )
}

/// Sends `line(n)` every `gap`, and returns how many were not answered with 200.
async fn failures(node: &Node, count: u32, gap: Duration, line: impl Fn(u32) -> String) -> usize {
    let mut calls = Vec::new();
    for number in 0..count {
        let (node, request) = (node.clone(), request(&line(number)));
        calls.push(tokio::spawn(async move { node.open(request).await.unwrap().status() }));
        if !gap.is_zero() {
            sleep(gap).await;
        }
    }
    join_all(calls).await.into_iter().filter(|status| *status.as_ref().unwrap() != 200).count()
}

/// Two bytes, with a pause between them.
fn upload(pause: Duration) -> Request {
    let byte = || io::Result::Ok("x");
    let body = stream::iter([byte()]).chain(stream::once(sleep(pause)).map(move |()| byte()));
    request("POST /upload").map(|_| Body::from_stream(body))
}

#[tokio::test(start_paused = true)]
async fn five_hundred_distinct_requests_at_once_are_all_served() {
    for time in [200, 2000, 15_000] {
        let node = Node::new(shop().layer(defaults()));
        assert_eq!(failures(&node, 500, Duration::ZERO, |n| format!("GET /sleep/{time}?{n}")).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn quick_and_slow_handlers_are_served_side_by_side() {
    let node = Node::new(shop().layer(defaults()));
    let quick = failures(&node, 6000, Duration::from_millis(10), |n| format!("GET /sleep/5?{n}"));
    let slow = failures(&node, 600, Duration::from_millis(100), |n| format!("GET /sleep/5000?{n}"));
    assert_eq!(tokio::join!(quick, slow), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_that_succeeds_keeps_its_circuit_closed() {
    let node = Node::new(shop().layer(defaults()));
    assert_eq!(failures(&node, 120, secs(1), |n| format!("GET /sleep/15000?{n}")).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_broken_url_that_is_polled_leaves_its_route_open() {
    let bad_lines: [fn(u32) -> String; 4] = [
        |_| "GET /products/13".into(),
        |_| "GET /products/502 | authorization: Bearer b".into(),
        |n| format!("GET /products/1?page=-{n}"),
        |n| format!("GET /products/1?page=-{n} | authorization: Bearer b"),
    ];
    // The healthy traffic is hits, or misses.
    let good_lines: [fn(u32) -> String; 2] =
        [|_| "GET /products/1".into(), |n| format!("GET /products/{}", 100 + n)];
    for (bad, good) in itertools::iproduct!(bad_lines, good_lines) {
        let layer = defaults();
        let node = Node::new(shop().layer(layer.clone()));
        let polling = failures(&node, 4000, Duration::from_millis(20), bad);
        assert_eq!(tokio::join!(polling, failures(&node, 80, secs(1), good)), (4000, 0), "{}", bad(1));
        assert_eq!(node.send("GET /products/2").await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn one_url_that_answers_502_for_an_hour_opens_no_circuit() {
    let (backend, layer) = (Backend::answering("502"), defaults());
    let node = Node::new(backend.router().layer(layer.clone()));
    for _ in 0..3600 {
        node.send("GET /bad").await;
        assert_eq!(layer.circuit_state(), CircuitState::Closed);
        sleep(secs(1)).await;
    }
}

#[tokio::test]
async fn stalled_uploads_hold_no_permit() {
    let layer = defaults().limit(|limit| limit.max(16));
    let limited = ServiceBuilder::new().layer(RequestBodyLimitLayer::new(100)).layer(layer.clone());
    for app in [shop().layer(layer.clone()), shop().layer(limited)] {
        let node = Node::new(app).on_http1().await;
        let stalled = join_all((0..16).map(|_| node.open(upload(10 * PATIENCE))));
        let reads = async {
            node.arrivals.reach(16).await;
            until("the uploads to wait", || layer.limit_state().in_flight == 0).await;
            failures(&node, 20, Duration::ZERO, |n| format!("GET /sleep/1?{n}")).await
        };
        tokio::select! {
            _ = stalled => panic!("the uploads have ended"),
            failures = reads => assert_eq!(failures, 0),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_uploads_are_no_failures_and_take_a_permit_again_for_their_work() {
    let layer = defaults().limit(|limit| limit.max(2)).breaker(|breaker| breaker.slow_call(secs(1)));
    let (node, start) = (Node::new(shop().layer(layer.clone())), Instant::now());
    for answer in join_all((0..20).map(|_| node.try_send(upload(secs(12))))).await {
        assert_eq!(answer.unwrap().gist(), (200, "2"));
    }
    assert_eq!(
        (start.elapsed(), layer.circuit_state()),
        (Duration::from_millis(12_100), CircuitState::Closed)
    );
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_is_too_large_is_still_answered_with_413() {
    let limit = || RequestBodyLimitLayer::new(1);
    let stacked = ServiceBuilder::new().layer(limit()).layer(defaults());
    for app in [shop().layer(defaults()).layer(limit()), shop().layer(stacked)] {
        assert_eq!(Node::new(app).try_send(upload(secs(1))).await.unwrap().status, 413);
    }
}

#[tokio::test(start_paused = true)]
async fn subrequests_through_the_router_borrow_their_handlers_permit_one_at_a_time() {
    // The second kind bypasses the cache.
    for extra in ["", " | authorization: Bearer b"] {
        let this = Arc::new(OnceLock::<Node>::new());
        let own = this.clone();
        let page = async move |Path(id): Path<u64>| {
            let part =
                async |n| own.get().unwrap().send(&format!("GET /sleep/900?{id}-{n}{extra}")).await.status;
            sleep(Duration::from_millis(1)).await;
            StatusCode::from_u16(join_all((0..3).map(part)).await.into_iter().max().unwrap()).unwrap()
        };
        let layer = defaults().limit(|limit| limit.max(16));
        let node = this.get_or_init(|| Node::new(shop().route("/page/{id}", get(page)).layer(layer.clone())));
        let start = Instant::now();
        assert_eq!(failures(node, 16, Duration::ZERO, |n| format!("GET /page/{n}{extra}")).await, 0);
        assert_eq!((start.elapsed(), layer.limit_state().in_flight), (Duration::from_millis(2701), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn uploads_that_arrive_together_pass_twice_the_limit_only_one_by_one() {
    let (calls, layer) = (Calls::default(), defaults().limit(|limit| limit.max(16)));
    let counter = calls.clone();
    let handler = async move |_: Bytes| _ = counter.enter(&Default::default()).await;
    let node = Node::new(Router::new().route("/upload", post(handler)).layer(layer));
    calls.hold();
    tokio::join!(join_all((0..200).map(|_| node.open(upload(Duration::from_millis(100))))), async {
        sleep(secs(10)).await;
        assert!((33..=41).contains(&calls.count()), "{}", calls.count());
        calls.release();
    });
    assert_eq!(calls.count(), 200);
}
