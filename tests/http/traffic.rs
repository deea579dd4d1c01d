//! What browsers, hosts and gateways really send gets hits.

use crate::rig::*;
use axum::{Router, body::Body};
use std::io::Write;
use tower::ServiceBuilder;
use tower_http::{decompression::RequestDecompressionLayer, timeout::RequestBodyTimeoutLayer};

/// The hits among 40 visitors, for each of whom `{n}` is another number.
async fn hits(backend: &Backend, headers: &str) -> usize {
    let cache = cache().build();
    let node = backend.behind(&cache).on_http1().await;
    for n in 0..40 {
        node.send(&format!("GET /a | {}", headers.replace("{n}", &n.to_string()))).await;
    }
    assert!(cache.stats().entries <= 1, "{headers}");
    cache.stats().memory_hits as usize
}

#[tokio::test]
async fn visitors_with_tracking_cookies_hit_and_the_backend_never_sees_them() {
    for answer in ["200", "200 | vary: Cookie"] {
        for cookies in [
            "_ga=GA1.1.{n}",
            "AWSALB={n}; AWSALBCORS={n}",
            "__cf_bm={n}",
            "_ga_8XK2P1QZ0M={n}; _gid={n}; _fbp={n} | cookie: _hjSessionUser_123={n}; mp_a1b2_mixpanel={\"id\": {n}}",
        ] {
            let backend = Backend::answering(answer);
            assert_eq!(hits(&backend, &format!("cookie: {cookies}")).await, 39, "{cookies}");
            assert_eq!(backend.calls.last("cookie"), None);
        }
    }
}

#[tokio::test]
async fn a_cookie_that_only_resembles_a_tracking_one_bypasses() {
    for name in ["_gateway", "_ga_session", "_GA", "%5Fga", "AWSELBAuthSessionCookie-0", "mp_user"] {
        let backend = Backend::answering("200");
        assert_eq!(hits(&backend, &format!("cookie: _ga=1; {name}=1")).await, 0, "{name}");
    }
}

#[tokio::test]
async fn a_cookie_that_was_removed_is_not_set_anew() {
    let backend = Backend::answering("200 | set-cookie: AWSALB=new; Path=/");
    let node = backend.cached().on_http1().await;
    let newcomer = node.send("GET /a").await;
    assert_eq!(newcomer.header("set-cookie"), "AWSALB=new; Path=/");

    // The first of these still goes alone, with its cookie.
    let mut answers = Vec::new();
    for _ in 0..3 {
        let answer = node.send("GET /a | cookie: AWSALB=old").await;
        answers.push((answer.headers.contains_key("set-cookie"), answer.body));
    }
    assert_eq!(answers, [(true, "call 2".into()), (false, "call 3".into()), (false, "call 3".into())]);
}

#[tokio::test]
async fn the_headers_of_hosts_gateways_and_tracers_hit() {
    for headers in [
        "x-arr-log-id: {n} | client-ip: 192.0.2.{n}:{n} | x-client-port: {n} | x-client-ip: 192.0.2.{n}",
        "x-appgw-trace-id: {n} | x-original-host: shop.test | x-forwarded-for: 192.0.2.{n}:{n}",
        "fly-traceparent: {n} | fly-request-id: {n} | fly-client-ip: 192.0.2.{n} | x-request-start: t={n}",
        "x-kong-request-id: {n} | x-real-ip: 192.0.2.{n}",
        "x-vercel-forwarded-for: 192.0.2.{n} | x-vercel-id: {n}",
        "x-dynatrace: {n} | x-instana-t: {n} | sw8: {n} | elastic-apm-traceparent: {n}",
        "connect-time: {n} | total-route-time: {n} | x-request-id: {n} | via: 1.1 vegur",
        "cloudfront-viewer-address: 192.0.2.{n}:{n} | x-amz-cf-id: {n} | x-amzn-trace-id: Root={n}",
        "rndr-id: {n} | cf-ray: {n} | cf-connecting-ip: 192.0.2.{n} | true-client-ip: 192.0.2.{n}",
        "forwarded: for=192.0.2.{n};proto=https",
        "sentry-trace: {n} | baggage: sentry-trace_id={n},tenant=7,sentry-sample_rand=0.{n}",
        "x-our-own-request-id: {n} | x-mesh-trace-id: {n} | x-edge-traceparent: {n}",
    ] {
        assert_eq!(hits(&Backend::answering("200"), headers).await, 39, "{headers}");
    }
}

#[tokio::test]
async fn a_known_id_reaches_the_backend_and_an_unknown_one_only_if_it_is_missed() {
    let backend = Backend::answering("200");
    backend.cached().send("GET /a | x-request-id: 1 | x-order-request-id: 2").await;
    assert_eq!(
        ["x-request-id", "x-order-request-id"].map(|name| backend.calls.last(name)),
        [Some("1".into()), None]
    );

    let strict = Backend::new(|request, _| match request.headers.get("x-order-request-id") {
        Some(id) => response("200", id.to_str().unwrap().to_owned()),
        None => response("400", ""),
    });
    let lines = ["GET /a | x-order-request-id: 1", "GET /a | x-order-request-id: 2"];
    assert_eq!(strict.cached().send_each(lines).await, ["1", "2"]);
}

fn streamed(text: &'static str) -> Body {
    Body::from_stream(futures_util::stream::iter([Ok::<_, std::io::Error>(text)]))
}

#[tokio::test]
async fn http2_behind_a_body_timeout_hits_unless_there_is_a_body() {
    let timeout = RequestBodyTimeoutLayer::new(PATIENCE);
    let echo = || Router::new().fallback(async |body: String| format!("body {body:?}"));
    let apart = echo().layer(preset(&cache().build())).layer(timeout.clone());
    let in_one_stack = echo().layer(ServiceBuilder::new().layer(timeout).layer(preset(&cache().build())));
    for app in [apart, in_one_stack] {
        let node = Node::new(app).on_http2().await;
        for served in ["fwd=miss; stored", "hit; detail=memory"] {
            let with_a_body = node.try_send(request("GET /a").map(|_| streamed("query"))).await.unwrap();
            assert_eq!(
                (&*with_a_body.body, &*with_a_body.served()),
                ("body \"query\"", "fwd=bypass; detail=stream")
            );
            let plain = node.send("GET /a").await;
            assert_eq!((&*plain.body, &*plain.served()), ("body \"\"", served));
        }
    }
}

#[tokio::test]
async fn a_body_whose_length_an_outer_layer_removed_still_bypasses() {
    let echo = Router::new().fallback(async |body: String| body);
    let node = Node::new(echo.layer(preset(&cache().build())).layer(RequestDecompressionLayer::new()))
        .on_http1()
        .await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(b"query").unwrap();
    let compressed = request("GET /a | content-encoding: gzip").map(|_| gzip.finish().unwrap().into());
    assert_eq!(node.try_send(compressed).await.unwrap().body, "query");
    assert_eq!(node.send("GET /a").await.body, "");
}

#[tokio::test]
async fn ranges_from_the_start_share_one_load() {
    for (range, length) in [("0-", 200_000), ("0-524287", 200_000), ("0-999", 1000)] {
        let backend = Backend::new(|_, _| response("200", vec![7; 200_000]));
        let node = backend.cached().on_http1().await;
        for answer in node.crowd(&backend, vec![format!("GET /a | range: bytes={range}"); 100]).await {
            assert_eq!((answer.status, answer.bytes.len()), (206, length));
            assert_eq!(answer.header("content-range"), format!("bytes 0-{}/200000", length - 1));
        }
        assert_eq!((backend.calls.count(), backend.calls.last("range")), (1, None), "{range}");
    }
}

#[tokio::test]
async fn a_range_of_a_file_that_is_too_large_to_store_is_still_a_range() {
    for (range, span, calls) in [("0-", "0-9/10", 1), ("0-3", "0-3/10", 2), ("4-", "0-3/10", 1)] {
        let backend = Backend::new(|request, _| match request.headers.contains_key("range") {
            true => response("206 | content-range: bytes 0-3/10", "0123"),
            false => response("200", "0123456789"),
        });
        let node = backend.behind(&cache().max_body(5).build()).on_http1().await;
        let answer = node.send(&format!("GET /a | range: bytes={range}")).await;
        assert_eq!((answer.status, answer.header("content-range")), (206, format!("bytes {span}")));
        assert_eq!(backend.calls.count(), calls, "{range}");
    }
}

#[tokio::test]
async fn a_range_whose_body_breaks_off_is_not_sent_again() {
    for control in ["no-cache", "max-age=0"] {
        let backend = Backend::new(move |_, n| {
            let broken = futures_util::stream::iter([Err::<String, _>(std::io::Error::other("reset"))]);
            let body = if n == 1 { Body::from("whole") } else { Body::from_stream(broken) };
            response(&format!("200 | etag: \"v1\" | cache-control: {control}"), body)
        });
        let node = backend.cached();
        node.send("GET /a").await;
        assert!(node.try_send(request("GET /a | range: bytes=0-99")).await.is_err());
        assert_eq!(backend.calls.count(), 2, "{control}");
    }
}

#[tokio::test]
async fn an_ignored_cookie_reaches_the_backend_and_can_be_cleared() {
    let backend = Backend::echoing("cookie", "200 | set-cookie: remember=; Max-Age=0");
    let answer =
        backend.behind(&cache().ignore_cookie("*").build()).send("GET /logout | cookie: remember=1").await;
    assert_eq!((&*answer.body, &*answer.header("set-cookie")), ("remember=1", "remember=; Max-Age=0"));
}
