//! Validators, HEAD and ranges: the caller's, and the cache's own.

use crate::rig::*;
use http::{Method, request::Parts};
use tower_stampede::SingleFlightLayer;

const PAGE: &str = "200 | etag: \"v1\" | last-modified: Mon, 01 Jan 2024 00:00:00 GMT | content-type: text/plain \
    | content-digest: sha-256=:a:";

/// A backend that honours whatever it is asked, as a file server does.
fn file(request: &Parts, control: &str) -> axum::response::Response {
    let has = |name| request.headers.contains_key(name);
    match () {
        () if has("if-none-match") => response(&format!("304 | etag: \"v1\" | cache-control: {control}"), ""),
        () if has("range") => response("206 | content-range: bytes 0-1/10 | cache-control: max-age=60", "01"),
        () if request.method == Method::HEAD => response(PAGE, ""),
        () => response(&format!("{PAGE} | cache-control: {control}"), "0123456789"),
    }
}

#[tokio::test]
async fn a_stored_response_answers_validators_and_ranges() {
    let backend = Backend::new(|request, _| file(request, "max-age=60"));
    let node = backend.cached().on_http1().await;
    node.send("GET /a").await;

    let whole = (200, "0123456789");
    for (headers, gist, span) in [
        ("if-none-match: \"v1\"", (304, ""), ""),
        ("if-none-match: \"v0\", W/\"v1\"", (304, ""), ""),
        ("if-none-match: *", (304, ""), ""),
        ("if-none-match: \"v0\"", whole, ""),
        ("if-modified-since: Mon, 01 Jan 2024 00:00:00 GMT", (304, ""), ""),
        ("if-modified-since: Sun, 31 Dec 2023 00:00:00 GMT", whole, ""),
        ("if-modified-since: yesterday", whole, ""),
        ("if-none-match: \"v0\" | if-modified-since: Mon, 01 Jan 2024 00:00:00 GMT", whole, ""),
        ("range: bytes=2-4", (206, "234"), "bytes 2-4/10"),
        ("range: bytes=-2", (206, "89"), "bytes 8-9/10"),
        ("range: bytes=7-99", (206, "789"), "bytes 7-9/10"),
        ("range: bytes=10-", (416, ""), "bytes */10"),
        ("range: bytes=0-1,4-5", whole, ""),
        ("range: bytes=2-4 | if-none-match: \"v1\"", (304, ""), ""),
        ("range: bytes=2-4 | if-range: \"v1\"", (206, "234"), "bytes 2-4/10"),
        ("range: bytes=2-4 | if-range: Mon, 01 Jan 2024 00:00:00 GMT", (206, "234"), "bytes 2-4/10"),
        ("range: bytes=2-4 | if-range: \"v0\"", whole, ""),
        ("range: bytes=2-4 | if-range: W/\"v1\"", whole, ""),
    ] {
        let answer = node.send(&format!("GET /a | {headers}")).await;
        assert_eq!((answer.gist(), &*answer.header("content-range")), (gist, span), "{headers}");
        assert_eq!(answer.header("etag"), "\"v1\"", "{headers}");
        assert_eq!(answer.headers.contains_key("content-digest"), gist == whole, "{headers}");
        assert_eq!(answer.headers.contains_key("content-type"), !gist.1.is_empty(), "{headers}");
    }
    let head = node.send("HEAD /a").await;
    assert_eq!((head.gist(), &*head.header("content-length")), ((200, ""), "10"));
    assert_eq!(backend.calls.count(), 1);
}

#[tokio::test]
async fn a_precondition_on_the_current_state_goes_to_the_backend() {
    let node = Backend::answering(PAGE).cached();
    let lines = ["GET /a", "GET /a | if-match: \"v1\"", "GET /a | if-unmodified-since: now", "GET /a"];
    assert_eq!(node.send_each(lines).await, ["call 1", "call 2", "call 3", "call 1"]);
}

const PARTIAL_CALLERS: [(&str, u16); 3] =
    [("HEAD /a", 200), ("GET /a | if-none-match: \"v1\"", 304), ("GET /a | range: bytes=0-1", 206)];

#[tokio::test]
async fn plain_gets_behind_a_partial_leader_get_a_whole_200() {
    for (leader, status) in PARTIAL_CALLERS {
        let backend = Backend::new(|request, _| file(request, "max-age=60"));
        let coalescing = Node::new(backend.router().layer(SingleFlightLayer::new(&cache().build())));
        for node in [backend.cached(), coalescing] {
            let (node, before) = (node.on_http1().await, backend.calls.count());
            backend.calls.hold();
            let first = node.start([leader]).await;
            let plain = node.start(["GET /a"; 10]).await;
            backend.calls.release();

            assert_eq!(first.await.unwrap()[0].status, status, "{leader}");
            assert!(
                plain.await.unwrap().iter().all(|answer| answer.gist() == (200, "0123456789")),
                "{leader}"
            );
            assert_eq!(backend.calls.count() - before, if status == 304 { 1 } else { 2 }, "{leader}");
        }
    }
}

#[tokio::test]
async fn plain_gets_after_a_partial_refresher_get_a_whole_200() {
    for (refresher, status) in PARTIAL_CALLERS {
        let backend = Backend::new(|request, _| file(request, "max-age=0, stale-while-revalidate=600"));
        let cache = cache().build();
        let node = backend.behind(&cache).on_http1().await;
        node.send("GET /a").await;

        assert_eq!(node.send(refresher).await.status, status, "{refresher}");
        until("the refresh", || cache.stats().flights == 0).await;
        assert_eq!(backend.calls.count(), if status == 304 { 2 } else { 1 }, "{refresher}");
        assert_eq!(node.send("GET /a").await.gist(), (200, "0123456789"), "{refresher}");
    }
}

#[tokio::test]
async fn revalidation_sends_the_stored_validators_and_takes_the_new_headers() {
    let backend =
        Backend::answering(&format!("{PAGE} | cache-control: max-age=0 | x-kept: 1 | x-changed: 1"));
    let node = backend.cached().on_http1().await;
    node.send("GET /a").await;
    backend.now_answers("304 | cache-control: max-age=60 | x-changed: 2 | content-length: 0");

    let mut answers = node.crowd(&backend, ["GET /a | if-none-match: \"v0\""; 10]).await;
    answers.push(node.send("GET /a").await);
    assert_eq!(backend.calls.last("if-none-match").unwrap(), "\"v1\"");
    assert_eq!(backend.calls.last("if-modified-since").unwrap(), "Mon, 01 Jan 2024 00:00:00 GMT");
    for answer in answers {
        assert_eq!(
            (answer.gist(), &*answer.header("x-kept"), &*answer.header("x-changed")),
            ((200, "call 1"), "1", "2")
        );
        assert_eq!(answer.headers.get_all("cache-status").iter().count(), 1);
    }
    assert_eq!(backend.calls.count(), 2);
}

#[tokio::test]
async fn no_cache_is_revalidated_for_every_caller() {
    let backend = Backend::answering(&format!("{PAGE} | cache-control: no-cache"));
    let node = backend.cached().on_http1().await;
    node.send("GET /a").await;
    backend.now_answers("304");

    let answers = node.crowd(&backend, ["GET /a"; 5]).await;
    assert!(answers.iter().all(|answer| answer.gist() == (200, "call 1")));
    assert_eq!(backend.calls.count(), 6);
    backend.now_answers("403");
    assert_eq!(node.send("GET /a").await.gist(), (403, "call 7"));
}

#[tokio::test]
async fn a_cookie_on_a_304_goes_to_its_own_caller_only() {
    let backend = Backend::answering(&format!("{PAGE} | cache-control: max-age=0"));
    let node = backend.cached().on_http1().await;
    node.send("GET /a").await;

    backend.now_answers("304 | cache-control: max-age=60 | set-cookie: id=ann");
    let ann = node.send("GET /a").await;
    assert_eq!((ann.gist(), &*ann.header("set-cookie")), ((200, "call 1"), "id=ann"));
    backend.now_answers("200");
    let bob = node.send("GET /a").await;
    assert_eq!((bob.gist(), &*bob.header("set-cookie")), ((200, "call 3"), ""));
}

#[tokio::test]
async fn an_absence_is_not_made_into_a_304() {
    let node = Backend::answering("404 | etag: \"v1\"").cached();
    node.send("GET /a").await;
    assert_eq!(node.send("GET /a | if-none-match: *").await.gist(), (404, "call 1"));
}

#[tokio::test]
async fn a_304_for_another_version_renews_nothing_and_the_page_is_loaded_again() {
    for other in ["etag: \"v2\"", "last-modified: Tue, 02 Jan 2024 00:00:00 GMT"] {
        let backend =
            Backend::new(move |request, n| match request.headers.contains_key("if-modified-since") {
                true => response(&format!("304 | {other} | cache-control: max-age=60"), ""),
                false => response(&format!("{PAGE} | cache-control: max-age=0"), format!("call {n}")),
            });
        let node = backend.cached().on_http1().await;
        node.send("GET /a").await;
        let answers = node.crowd(&backend, ["GET /a"; 10]).await;
        assert!(answers.iter().all(|answer| answer.gist() == (200, "call 3")), "{other}");
    }
}

#[tokio::test]
async fn a_304_that_matches_our_tag_but_names_another_is_believed_once_and_updates_nothing() {
    let backend = Backend::new(|request, n| match request.headers.contains_key("if-none-match") {
        true => response("304 | etag: \"v2\" | cache-control: max-age=60 | x-changed: 1", ""),
        false => {
            response("200 | etag: \"v1\" | cache-control: max-age=0, stale-if-error=60", format!("call {n}"))
        }
    });
    let node = backend.cached();
    node.send("GET /a").await;
    let second = node.send("GET /a").await;
    assert_eq!(
        (second.gist(), &*second.header("etag"), &*second.header("x-changed")),
        ((200, "call 1"), "\"v1\"", "")
    );
    assert_eq!(node.send("GET /a").await.body, "call 3");
}

#[tokio::test(start_paused = true)]
async fn a_load_that_replaces_a_stale_copy_says_so() {
    let backend = Backend::new(|request, _| file(request, "max-age=0"));
    let node = backend.cached();
    assert_eq!(node.send("GET /a").await.served(), "fwd=miss; stored");
    let answers = node.crowd(&backend, ["GET /a"; 3]).await;
    assert_eq!(["fwd=stale; stored", "fwd=stale; collapsed"].map(|how| served(&answers, how)), [1, 2]);
}

#[tokio::test]
async fn an_ignored_condition_is_ignored_by_a_head_and_beside_another_condition() {
    for (ignored, headers) in [
        ("if-none-match", "if-none-match: *"),
        ("if-none-match", "if-none-match: * | if-modified-since: Thu, 01 Jan 1970 00:00:00 GMT"),
        ("range", "range: bytes=0-3 | if-none-match: \"other\""),
    ] {
        let node = Backend::answering(PAGE).behind(&cache().ignore_header(ignored).build());
        node.send("GET /a").await;
        for method in ["GET", "HEAD"] {
            assert_eq!(
                node.send(&format!("{method} /a | {headers}")).await.status,
                200,
                "{method} {headers}"
            );
        }
    }
}
