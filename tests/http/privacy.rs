//! Nothing private is shared, by storing or by coalescing.

use crate::rig::*;
use axum::body::Body;
use http::HeaderMap;
use http_body_util::BodyExt;
use std::future::ready;
use tower_stampede::SingleFlightLayer;

#[tokio::test]
async fn requests_with_credentials_bypass_and_say_why() {
    for (header, reason) in [
        ("authorization: Bearer a", "authorization"),
        ("proxy-authorization: Basic a", "authorization"),
        ("cookie: id=a", "cookie"),
        ("x-api-key: a", "credential"),
        ("x-csrf-token: a", "credential"),
        ("x-auth-user: a", "credential"),
        ("session-id: a", "credential"),
    ] {
        let (cache, backend) =
            (cache().build(), Backend::answering("200 | cache-control: public, max-age=60"));
        let node = backend.behind(&cache).on_http1().await;
        node.send("GET /a").await;

        let answers = node.crowd(&backend, vec![format!("GET /a | {header}"); 5]).await;
        assert_eq!(served(&answers, &format!("fwd=bypass; detail={reason}")), 5, "{header}");
        assert_eq!((distinct_bodies(&answers), cache.stats().bypasses), (5, 5), "{header}");
        assert_eq!(node.send("GET /a").await.body, "call 1", "{header}");
    }
}

#[tokio::test]
async fn a_request_value_marked_sensitive_bypasses() {
    let mut request = request("GET /a | x-customer: ann");
    request.headers_mut().get_mut("x-customer").unwrap().set_sensitive(true);
    let answer = Backend::answering("200").cached().try_send(request).await.unwrap();
    assert_eq!(answer.served(), "fwd=bypass; detail=credential");
}

/// Twenty callers at once and one afterwards get 21 answers, from the preset and from single-flight alone.
async fn assert_unshared(backend: Backend, case: &str) {
    let coalescing = Node::new(backend.router().layer(SingleFlightLayer::new(&cache().build())));
    for node in [backend.behind(&cache().public().build()), coalescing] {
        let node = node.on_http1().await;
        let mut answers = node.crowd(&backend, ["GET /a"; 20]).await;
        answers.push(node.send("GET /a").await);
        assert_eq!(
            (distinct_bodies(&answers), served(&answers, "fwd=miss; detail=private")),
            (21, 21),
            "{case}"
        );
    }
}

#[tokio::test]
async fn a_private_answer_goes_to_its_own_caller_only() {
    for line in [
        "200 | set-cookie: id={n}",
        "200 | set-cookie: id={n} | cache-control: public, max-age=60",
        "200 | cache-control: max-age=60, Private",
        "200 | cache-control: max-age=60 | cache-control: private=\"x\"",
        "200 | cache-control: no-store",
        "200 | authorization: Bearer {n}",
        "200 | authentication-info: nextnonce={n}",
        "200 | x-auth-token: {n}",
        "200 | x-csrf-token: {n}",
        "200 | mcp-session-id: {n}",
        "200 | x-api-key: {n}",
        "200 | content-security-policy: script-src 'nonce-{n}'",
        "200 | cdn-cache-control: max-age=60 | set-cookie: id={n}",
        "200 | vary: accept, *",
        "404 | set-cookie: id={n}",
        "302 | location: /login?state={n}",
        "401",
        "403",
    ] {
        assert_unshared(Backend::answering(line), line).await;
    }
}

#[tokio::test]
async fn a_response_value_marked_sensitive_is_private() {
    let backend = Backend::new(|_, n| {
        let mut response = response("200 | x-ticket: a", n.to_string());
        response.headers_mut().get_mut("x-ticket").unwrap().set_sensitive(true);
        response
    });
    assert_unshared(backend, "sensitive").await;
}

#[tokio::test]
async fn a_cookie_in_the_trailers_is_private() {
    let backend = Backend::new(|_, n| {
        let trailers = HeaderMap::from_iter([(http::header::SET_COOKIE, n.into())]);
        response("200", Body::new(n.to_string().with_trailers(ready(Some(Ok(trailers))))))
    });
    assert_unshared(backend, "trailers").await;
}

#[tokio::test]
async fn waiters_do_not_get_a_failure_that_sets_a_cookie() {
    let backend = Backend::answering("500 | set-cookie: id={n}");
    let answers = backend.cached().on_http1().await.crowd(&backend, ["GET /a"; 20]).await;

    let with_cookie = answers.iter().filter(|answer| answer.headers.contains_key("set-cookie")).count();
    let bad_gateways = answers.iter().filter(|answer| answer.gist() == (502, "")).count();
    assert_eq!((with_cookie, bad_gateways, backend.calls.count()), (1, 19, 1));
}

#[tokio::test]
async fn waiters_for_a_private_answer_go_in_parallel_and_later_callers_do_not_wait() {
    let backend = Backend::answering("200 | set-cookie: id={n}");
    let node = backend.cached().on_http2().await;

    backend.calls.hold();
    let first = node.start(["GET /a"; 100]).await;
    assert_eq!(backend.calls.count(), 1);
    backend.calls.allow(1);
    backend.calls.reach(100).await;
    let later = node.start(["GET /a"; 10]).await;
    assert_eq!(backend.calls.count(), 110);
    backend.calls.release();
    assert_eq!((distinct_bodies(&first.await.unwrap()), distinct_bodies(&later.await.unwrap())), (100, 10));

    backend.now_answers("200");
    assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 111"; 2]);
}

#[tokio::test]
async fn ids_and_counters_go_to_their_own_caller_only() {
    for name in [
        "x-request-id",
        "x-our-trace-id",
        "traceresponse",
        "ratelimit-remaining",
        "x-ratelimit-remaining-tokens",
    ] {
        let backend = Backend::answering(&format!("200 | {name}: 7"));
        let node = backend.cached().on_http1().await;
        let mut answers = node.crowd(&backend, ["GET /a"; 5]).await;
        answers.push(node.send("GET /a").await);
        let with_it = answers.iter().filter(|answer| answer.headers.contains_key(name));
        assert_eq!(with_it.map(Answer::served).collect::<Vec<_>>(), ["fwd=miss; stored"], "{name}");
        assert_eq!(backend.calls.count(), 1, "{name}");
    }
}

#[tokio::test]
async fn a_header_that_only_sounds_secret_is_replayed() {
    for name in [
        "surrogate-key",
        "cache-tag",
        "x-author",
        "x-next-page-token",
        "access-control-allow-credentials",
        "x-design-token",
    ] {
        let node = Backend::answering(&format!("200 | {name}: 7"))
            .behind(&cache().share_header("x-design-*").build());
        node.send("GET /a").await;
        let hit = node.send("GET /a").await;
        assert_eq!((&*hit.body, &*hit.header(name)), ("call 1", "7"), "{name}");
    }
}

#[tokio::test]
async fn another_cookie_beside_a_keyed_one_is_never_shared() {
    let node =
        Backend::echoing("cookie", "200").behind(&cache().key_cookie("session").build()).on_http1().await;
    assert_eq!(node.send_each(["GET /a | cookie: remember_me=ann", "GET /a"]).await, ["remember_me=ann", ""]);
}
