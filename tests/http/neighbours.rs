//! tower-http's layers, inside the cache and outside it.

use crate::rig::*;
use axum::Router;
use http::StatusCode;
use std::{io::Read, time::Duration};
use testkit::CallCounter;
use tower::ServiceBuilder;
use tower_http::{compression::CompressionLayer, cors::CorsLayer, timeout::TimeoutLayer, trace::TraceLayer};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Inside,
    Outside,
}

fn app_with(side: Side, backend: &Backend, neighbour: impl Fn(Router) -> Router) -> Router {
    let layer = preset(&cache().build());
    match side {
        Side::Inside => neighbour(backend.router()).layer(layer),
        Side::Outside => neighbour(backend.router().layer(layer)),
    }
}

async fn beside(side: Side, backend: &Backend, neighbour: impl Fn(Router) -> Router) -> Node {
    Node::new(app_with(side, backend, neighbour)).on_http1().await
}

fn decoded(answer: &Answer) -> String {
    let mut plain = String::new();
    flate2::read::GzDecoder::new(&answer.bytes[..]).read_to_string(&mut plain).unwrap();
    plain
}

#[tokio::test]
async fn each_caller_gets_the_encoding_that_it_accepts() {
    let page = "all work and no play ".repeat(100);
    for (side, calls) in [(Side::Inside, 2), (Side::Outside, 1)] {
        let body = page.clone();
        let backend = Backend::new(move |_, _| response("200 | content-type: text/plain", body.clone()));
        let node = beside(side, &backend, |app| app.layer(CompressionLayer::new())).await;

        for _cold_then_warm in 0..2 {
            for pair in
                node.crowd(&backend, ["GET /a | accept-encoding: gzip", "GET /a"].repeat(5)).await.chunks(2)
            {
                assert_eq!((decoded(&pair[0]), &pair[1].body), (page.clone(), &page), "{side:?}");
            }
        }
        assert_eq!(node.send("GET /a | range: bytes=4-7").await.gist(), (206, "work"), "{side:?}");
        assert_eq!(backend.calls.count(), calls, "{side:?}");
    }
}

#[tokio::test]
async fn each_origin_gets_its_own_cors_headers() {
    for side in [Side::Inside, Side::Outside] {
        let cors =
            CorsLayer::new().allow_origin(["http://a.test", "http://b.test"].map(|url| url.parse().unwrap()));
        let backend = Backend::answering("200");
        let node = beside(side, &backend, |app| app.layer(cors.clone())).await;

        for (line, allowed) in [
            ("GET /a", ""),
            ("GET /a | origin: http://a.test", "http://a.test"),
            ("GET /a | origin: http://b.test", "http://b.test"),
            ("GET /a | origin: http://c.test", ""),
            ("OPTIONS /a | origin: http://b.test | access-control-request-method: GET", "http://b.test"),
        ]
        .repeat(2)
        {
            assert_eq!(
                node.send(line).await.header("access-control-allow-origin"),
                allowed,
                "{side:?}: {line}"
            );
        }
        assert_eq!(backend.calls.count(), 4, "{side:?}");
    }
}

#[tokio::test]
async fn a_trace_sees_requests_outside_and_loads_inside() {
    for (side, expected) in [(Side::Inside, 1), (Side::Outside, 3)] {
        let traced = CallCounter::default();
        let counter = traced.clone();
        let trace =
            TraceLayer::new_for_http().on_request(move |_: &axum::extract::Request, _: &tracing::Span| {
                drop(counter.begin());
            });
        let node = beside(side, &Backend::answering("200"), |app| app.layer(trace.clone())).await;
        assert_eq!(node.send_each(["GET /a"; 3]).await, ["call 1"; 3]);
        assert_eq!(traced.calls(), expected, "{side:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_never_stored_and_only_one_inside_ends_the_load() {
    for status in [StatusCode::REQUEST_TIMEOUT, StatusCode::GATEWAY_TIMEOUT] {
        for (side, then) in [(Side::Inside, "call 2"), (Side::Outside, "call 1")] {
            let (backend, timeout) = (
                Backend::answering("200"),
                TimeoutLayer::with_status_code(status, Duration::from_millis(300)),
            );
            let node = Node::new(app_with(side, &backend, |app| app.layer(timeout)));

            backend.calls.hold();
            assert_eq!(node.send("GET /a").await.status, status.as_u16(), "{side:?}");
            backend.calls.release();
            assert_eq!(node.send("GET /a").await.gist(), (200, then), "{side:?}");
        }
    }
}

/// In one `ServiceBuilder` nothing converts the bodies between layers, as a router does.
#[tokio::test]
async fn all_of_them_stack_on_both_sides_in_one_builder() {
    let timeout = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, PATIENCE);
    let neighbours = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(CompressionLayer::new())
        .layer(CorsLayer::permissive())
        .layer(timeout);
    let stack = neighbours.clone().layer(preset(&cache().build())).layer(neighbours);
    let node = Node::new(Backend::answering("200").router().layer(stack));
    assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 1"; 2]);
}
