//! Which requests share an entry, and the options that change that.

use crate::rig::*;
use axum::{Router, body::Body, routing::any_service};
use tower_stampede::{Cache, CacheBuilder, Http};

/// The backend's calls for `one`, `other`, and both again: 1 if they share an entry, 2 if not, 4 if both bypass.
async fn calls(cache: CacheBuilder<Http>, one: &str, other: &str) -> usize {
    let backend = Backend::answering("200");
    backend.behind(&cache.build()).on_http1().await.send_each([one, other, one, other]).await;
    backend.calls.count()
}

fn with(header: &str) -> String {
    format!("GET /a | {header}")
}

#[tokio::test]
async fn requests_that_differ_in_anything_that_may_matter_have_separate_entries() {
    for (one, other) in [
        ("GET /a", "GET /b"),
        ("GET /a", "GET /a/"),
        ("GET /a/b", "GET /a%2Fb"),
        ("GET /a", "GET /a?page=2"),
        ("GET /a?x=1&y=2", "GET /a?y=2&x=1"),
        ("GET /a | host: one.test", "GET /a | host: other.test"),
        ("GET /a | host: one.test", "GET /a | host: one.test:81"),
        ("GET /a | x-forwarded-host: one.test", "GET /a | x-forwarded-host: other.test"),
        ("GET /a | x-forwarded-proto: http", "GET /a | x-forwarded-proto: https"),
        ("GET /a | forwarded: for=a;host=one.test", "GET /a | forwarded: for=a;host=other.test"),
        ("GET /a | x-customer-id: 1", "GET /a | x-customer-id: 2"),
        ("GET /a | x-customer-id: 1", "GET /a"),
        ("GET /a | x-one: 1 | x-one: 2", "GET /a | x-one: 2 | x-one: 1"),
        ("GET /a | x-a: bc", "GET /a | x-ab: c"),
        ("GET /a | x-forwarded-user: ann", "GET /a | x-forwarded-user: bob"),
        ("GET /a | sec-user: ann", "GET /a | sec-user: bob"),
        ("GET /a | accept: text/html", "GET /a | accept: application/json"),
        ("GET /a | accept-language: de", "GET /a | accept-language: fr"),
        ("GET /a | origin: http://one.test", "GET /a | origin: http://other.test"),
        ("GET /a | baggage: tenant.id=1", "GET /a | baggage: tenant.id=2"),
        ("GET /a | connection: accept-language", "GET /a | connection: keep-alive"),
        ("GET /a | x-envoy-internal: true", "GET /a"),
        ("GET /a | x-forwarded-for: 192.0.2.1", "GET /a"),
        ("GET /a | cf-ipcountry: DE", "GET /a | cf-ipcountry: FR"),
    ] {
        assert_eq!(calls(cache(), one, other).await, 2, "{one} and {other}");
    }
}

#[tokio::test]
async fn standard_browser_tracing_proxy_and_cdn_headers_stay_out_of_the_key() {
    for header in [
        "accept-encoding: br | user-agent: a | referer: /b",
        "sec-fetch-mode: cors | sec-ch-ua-mobile: ?0 | priority: u=1",
        "traceparent: 00-1-2-01 | x-request-id: 7",
        "via: 1.1 edge",
        "cf-ray: 7 | cdn-loop: edge",
        "cache-control: no-cache, no-store, max-age=0 | pragma: no-cache",
        "content-length: 0",
    ] {
        assert_eq!(calls(cache(), "GET /a", &with(header)).await, 1, "{header}");
    }
    assert_eq!(calls(cache(), "GET /a | x-a: 1 | x-b: 2", "GET /a | x-b: 2 | x-a: 1").await, 1);
}

#[tokio::test]
async fn header_options_widen_and_narrow_the_key() {
    let cookie = || cache().key_cookie("lang").ignore_cookie("a*");
    for (cache, one, other, expected) in [
        (cache().ignore_header("X-Build"), "x-build: 1", "x-build: 2", 1),
        (cache().ignore_header("x-api-key"), "x-api-key: 1", "x-api-key: 2", 1),
        (cache().key_header("user-agent"), "user-agent: 1", "user-agent: 2", 2),
        (cache().key_header("authorization"), "authorization: ann", "authorization: bob", 2),
        (cache().key_header("authorization"), "authorization: ann | cookie: a=1", "cookie: a=1", 4),
        (cookie(), "cookie: lang=de; ad=1", "cookie: ad=2 | cookie: lang=de", 1),
        (cookie(), "cookie: lang=de", "cookie: lang=fr", 2),
        (cookie(), "cookie: ad=1", "cookie: l%61ng=fr", 2),
        (cookie(), "cookie: ad=1", "dnt: 1", 1),
        (cookie(), "cookie: lang=de; remember_me=ann", "cookie: lang=de", 3),
        (cache().key_cookie("lang").ignore_cookie("*"), "cookie: lang=de; id=1", "cookie: lang=fr", 2),
        (cache().ignore_header("x-b*"), "x-build: 1", "x-branch: 2", 1),
        (cache().ignore_header("x-amz-*"), "x-amz-security-token: 1", "x-amz-date: 2", 3),
        (cache().ignore_header("x-auth-*"), "x-auth-user: 1", "x-auth-email: 2", 1),
        (cache().trust_vary(), "accept-language: de", "accept: text/html", 1),
        (cache().public(), "authorization: ann | cookie: a=1", "x-api-key: bob", 1),
        (cache().public(), "x-customer-id: 1", "x-customer-id: 2", 2),
        (cache().trust_vary(), "x-customer-id: 1", "x-customer-id: 2", 1),
        (cache().trust_vary(), "x-forwarded-host: 1", "x-forwarded-host: 2", 2),
        (cache().trust_vary(), "authorization: ann", "x-api-key: bob", 4),
        (cache().bypass_if(|head| head.headers.contains_key("dnt")), "dnt: 1", "accept: */*", 3),
    ] {
        assert_eq!(calls(cache, &with(one), &with(other)).await, expected, "{one} and {other}");
    }
}

#[tokio::test]
async fn query_options_drop_and_sort_parameters() {
    for (cache, one, other, expected) in [
        (cache().ignore_query("utm"), "?id=1&utm=a", "?utm=b&id=1", 1),
        (cache().ignore_query("utm"), "?%75tm=a", "", 1),
        (cache().ignore_query("utm"), "?utm2=a", "?utm2=b", 2),
        (cache().ignore_query("utm_*"), "?id=1&utm_source=a", "?utm_medium=b&id=1", 1),
        (cache().sort_query(), "?x=1&y=2", "?y=2&x=1", 1),
        (cache().sort_query(), "?x=1&x=2", "?x=2&x=1", 2),
        (cache().sort_query(), "?x=1&y=2", "?x=1%26y=2", 2),
    ] {
        let (one, other) = (format!("GET /a{one}"), format!("GET /a{other}"));
        assert_eq!(calls(cache, &one, &other).await, expected, "{one} and {other}");
    }

    let backend = Backend::new(|request, _| response("200", request.uri.to_string()));
    let node = backend.behind(&cache().ignore_query("utm").sort_query().build());
    assert_eq!(node.send("GET /a?y=2&utm=a&x=1").await.body, "/a?y=2&utm=a&x=1");
}

#[tokio::test]
async fn key_by_reads_an_identity_from_the_extensions_and_bypasses_without_one() {
    #[derive(Clone)]
    struct Tenant(u32);
    let cache = cache().key_by(|head| Some(head.extensions.get::<Tenant>()?.0)).build();
    let node = Backend::answering("200").behind(&cache);

    for (tenant, call) in [(Some(1), 1), (Some(2), 2), (Some(1), 1), (None, 3), (None, 4)] {
        let mut request = request("GET /a");
        tenant.map(|tenant| request.extensions_mut().insert(Tenant(tenant)));
        assert_eq!(node.try_send(request).await.unwrap().body, format!("call {call}"));
    }
}

#[tokio::test]
async fn nested_routers_key_and_invalidate_by_the_full_path() {
    let (cache, backend) = (cache().build(), Backend::answering("200"));
    let inner = || Router::new().route("/{id}", any_service(backend.router())).layer(preset(&cache));
    let node = Node::new(Router::new().nest("/users", inner()).nest("/orders", inner())).on_http1().await;
    let both = ["GET /users/1", "GET /orders/1"];

    assert_eq!(node.send_each(both).await, ["call 1", "call 2"]);
    cache.invalidate("/users/1").await;
    assert_eq!(node.send_each(both).await, ["call 3", "call 2"]);
    node.send("PUT /orders/1").await;
    assert_eq!(node.send_each(both).await, ["call 3", "call 5"]);
}

#[tokio::test]
async fn the_scheme_and_the_host_of_an_absolute_url_are_in_the_key() {
    let node = Backend::answering("200").cached();
    let urls =
        ["GET http://one.test/", "GET https://one.test/", "GET http://other.test/", "GET / | host: one.test"];
    assert_eq!(node.send_each(urls).await, ["call 1", "call 2", "call 3", "call 1"]);
}

#[tokio::test]
async fn a_get_with_a_body_bypasses() {
    let node = || Backend::answering("200").cached();
    let streamed = Body::from_stream(futures_util::stream::iter([Ok::<_, std::io::Error>("query")]));
    for (node, body) in [(node().on_http1().await, Body::from("query")), (node().on_http2().await, streamed)]
    {
        node.send("GET /a").await;
        let answer = node.try_send(request("GET /a").map(|_| body)).await.unwrap();
        assert_eq!((&*answer.body, &*answer.served()), ("call 2", "fwd=bypass; detail=stream"));
    }
}

#[tokio::test]
async fn a_key_over_16_kib_bypasses() {
    let long = format!("GET /a?{}", "x".repeat(17_000));
    assert_eq!(Backend::answering("200").cached().send(&long).await.served(), "fwd=bypass; detail=too-large");
}

#[tokio::test]
async fn an_impossible_path_is_answered_without_the_backend() {
    let backend = Backend::answering("200");
    let node = backend.behind(&cache().valid_if(|path| path[1..].parse::<u32>().is_ok()).build());

    let refused = node.send("GET /wp-admin").await;
    assert_eq!((refused.status, &*refused.served()), (404, "hit; detail=impossible-key"));
    assert_eq!(node.send_each(["GET /42", "GET /%342"]).await, ["call 1", "call 2"]);
}

#[test]
fn a_bad_setting_is_named() {
    let http = || Cache::http("test");
    for (builder, setting) in [
        (http().ignore_header("x y"), "ignore_header"),
        (http().key_header(""), "key_header"),
        (http().key_cookie("a=b"), "key_cookie"),
        (http().ignore_cookie("a*b"), "ignore_cookie"),
        (http().ignore_header("*-id"), "ignore_header"),
        (http().ignore_query("*_id"), "ignore_query"),
        (http().ignore_query("utm_source="), "ignore_query"),
        (http().version_header("é"), "version_header"),
        (http().max_body(usize::MAX), "max_body"),
    ] {
        assert!(builder.try_build().unwrap_err().to_string().contains(setting), "{setting}");
    }
}
