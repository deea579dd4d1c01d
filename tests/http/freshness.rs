//! What is stored, for how long, and when it may be served stale.

use crate::rig::*;
use std::time::{Duration, SystemTime};
use tokio::time::{advance, sleep};

fn date(from_now: i64) -> String {
    let (now, distance) = (SystemTime::now(), secs(from_now.unsigned_abs()));
    httpdate::fmt_http_date(if from_now < 0 { now - distance } else { now + distance })
}

/// The whole seconds for which `node` answers from its first call, up to 200.
async fn lifetime(node: Node, backend: &Backend) -> u64 {
    node.send("GET /a").await;
    advance(Duration::from_millis(1)).await;
    for age in 0..200 {
        node.send("GET /a").await;
        if backend.calls.count() > 1 {
            return age;
        }
        advance(secs(1)).await;
    }
    200
}

async fn assert_lifetime(line: &str, seconds: u64) {
    let backend = Backend::answering(line);
    assert_eq!(lifetime(backend.cached(), &backend).await, seconds, "{line}");
}

#[tokio::test(start_paused = true)]
async fn the_responses_own_lifetime_overrides_the_layers() {
    let (now, later) = (SystemTime::now() + secs(3600), secs(20));
    let expires =
        format!("date: {} | expires: {}", httpdate::fmt_http_date(now), httpdate::fmt_http_date(now + later));
    for (line, seconds) in [
        ("200", 60),
        ("200 | cache-control: public", 60),
        ("200 | cache-control: max-age=5", 5),
        ("200 | cache-control: max-age=90", 90),
        ("200 | cache-control: max-age=90, s-maxage=7", 7),
        ("200 | cache-control: max-age=0, s-maxage=7", 7),
        ("200 | cache-control: max-age=99999999999999999999999", 200),
        ("200 | cache-control: max-age=30 | age: 25", 5),
        ("200 | cache-control: max-age=30 | age: 99999999999999999999999", 0),
        (&format!("200 | cache-control: max-age=30 | date: {}", date(-40)), 0),
        (&format!("200 | {expires}"), 20),
        (&format!("200 | {expires} | cache-control: max-age=5"), 5),
        (&format!("200 | expires: {}", date(-1)), 0),
        ("200 | cache-control: max-age=0", 0),
        ("200 | cache-control: no-cache, max-age=30", 0),
        ("200 | pragma: no-cache", 0),
    ] {
        assert_lifetime(line, seconds).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_malformed_header_means_not_fresh() {
    for header in [
        "cache-control: max-age=soon",
        "cache-control: max-age=-5",
        "cache-control: s-maxage=1.5, max-age=30",
        "expires: 0",
        "expires: tomorrow",
        "vary: not a name",
    ] {
        assert_lifetime(&format!("200 | {header}"), 0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_age_counts_and_an_invalid_one_is_ignored() {
    for (age, seconds) in
        [("10, 20", 20), ("10 | age: 20", 20), ("old", 30), ("-5", 30), ("5.0", 30), ("5;a=b", 30)]
    {
        assert_lifetime(&format!("200 | cache-control: max-age=30 | age: {age}"), seconds).await;
    }
}

#[tokio::test(start_paused = true)]
async fn cdn_cache_control_comes_before_cache_control_and_expires() {
    for (targeted, general, seconds) in [
        ("max-age=90", "cache-control: no-store", 90),
        ("max-age=90", "cache-control: private, no-cache, s-maxage=5", 90),
        ("other=(1 2), max-age=90;a=b | cdn-cache-control: more", "expires: 0", 90),
        ("max-age=0", "cache-control: max-age=90", 0),
        ("no-store", "cache-control: max-age=90", 0),
        ("private", "cache-control: max-age=90", 0),
        ("no-cache", "cache-control: max-age=90", 0),
        // Without a lifetime, it sets aside the other headers' lifetimes but not their prohibitions.
        ("stale-if-error=5", "cache-control: max-age=5 | expires: 0", 60),
        ("stale-if-error=5", "cache-control: private", 0),
        // A malformed or empty field is ignored.
        ("max-age=90, &&", "cache-control: max-age=5", 5),
        ("Max-Age=90", "cache-control: no-store", 0),
        ("", "cache-control: max-age=5", 5),
        ("Private", "cache-control: max-age=5", 0),
    ] {
        assert_lifetime(&format!("200 | cdn-cache-control: {targeted} | {general}"), seconds).await;
    }
}

#[tokio::test]
async fn a_stored_response_gets_a_date_if_it_has_none() {
    let node = Backend::answering("200").cached();
    let (miss, hit) = (node.send("GET /a").await.header("date"), node.send("GET /a").await.header("date"));
    assert!(httpdate::parse_http_date(&miss).unwrap().elapsed().unwrap() < PATIENCE);
    assert_eq!(hit, miss);

    let dated = date(5);
    assert_eq!(
        Backend::answering(&format!("200 | date: {dated}")).cached().send("GET /a").await.header("date"),
        dated
    );
}

#[tokio::test(start_paused = true)]
async fn each_status_is_stored_as_it_may_be() {
    let classes = [
        (&[200, 203, 204, 300, 301, 308, 405, 414][..], 60, 5),
        (&[404, 410], 10, 5),
        (&[201, 202, 302, 303, 307, 400, 401, 403], 0, 5),
        (&[206, 304, 408, 412, 416, 429, 500, 501, 502, 503, 504], 0, 0),
    ];
    for (statuses, by_default, with_max_age) in classes {
        for status in statuses {
            assert_lifetime(&status.to_string(), by_default).await;
            assert_lifetime(&format!("{status} | cache-control: max-age=5"), with_max_age).await;
        }
    }
    assert_lifetime("299 | cache-control: max-age=5, must-understand", 0).await;
}

#[tokio::test(start_paused = true)]
async fn an_estimate_is_a_tenth_of_the_time_unmodified_up_to_the_longest() {
    let sent = "200 | date: Fri, 01 Jan 2100 12:00:00 GMT | last-modified: Fri, 01 Jan 2100";
    for (rest, seconds) in
        [("11:55:00 GMT", 30), ("01:00:00 GMT", 100), ("11:55:00 GMT | cache-control: max-age=5", 5)]
    {
        let backend = Backend::answering(&format!("{sent} {rest}"));
        let node = backend.behind(&cache().estimate_lifetimes(secs(100)).build());
        assert_eq!(lifetime(node, &backend).await, seconds, "{rest}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hit_says_its_age() {
    let node = Backend::answering("200 | cache-control: max-age=60 | age: 10").cached();
    node.send("GET /a").await;
    advance(secs(7)).await;
    assert_eq!(node.send("GET /a").await.header("age"), "17");
}

/// How a request at `age` is served by a failing backend, if the layer allows 10 s and 100 s of staleness.
async fn served_while_failing(control: &str, age: u64) -> String {
    let backend = Backend::answering(&format!("200 | cache-control: {control}"));
    let layer = preset(&cache().build()).stale_while_revalidate(secs(10)).stale_if_error(secs(100));
    let node = Node::new(backend.router().layer(layer));
    node.send("GET /a").await;
    backend.now_answers("503");
    advance(secs(age)).await;
    node.send("GET /a").await.served()
}

#[tokio::test(start_paused = true)]
async fn the_response_grants_and_forbids_staleness() {
    let (stale, on_error, failed) =
        ("hit; detail=stale", "hit; detail=stale-if-error", "fwd=miss; detail=failed");
    for (control, age, expected) in [
        ("max-age=5", 6, stale),
        ("max-age=5", 16, on_error),
        ("max-age=5", 106, failed),
        ("max-age=5, stale-while-revalidate=30", 34, stale),
        ("max-age=5, stale-while-revalidate=0", 6, on_error),
        ("max-age=5, stale-if-error=500", 504, on_error),
        ("max-age=5, stale-if-error=20", 26, failed),
        ("max-age=5, must-revalidate", 6, failed),
        ("max-age=5, proxy-revalidate, stale-if-error=60", 6, failed),
        ("s-maxage=5", 6, failed),
        ("s-maxage=5, stale-while-revalidate=30", 6, stale),
        ("no-cache", 1, failed),
    ] {
        assert_eq!(served_while_failing(control, age).await, expected, "{control} at {age} s");
    }
}

#[tokio::test(start_paused = true)]
async fn stale_hits_share_one_refresh() {
    let backend = Backend::answering("200 | cache-control: max-age=5, stale-while-revalidate=30");
    let node = backend.cached();
    node.send("GET /a").await;
    advance(secs(6)).await;

    assert_eq!(served(&node.crowd(&backend, ["GET /a"; 50]).await, "hit; detail=stale"), 50);
    sleep(secs(1)).await;
    assert_eq!((&*node.send("GET /a").await.body, backend.calls.count()), ("call 2", 2));
}

const STALE_IF_ERROR: &str = "200 | cache-control: max-age=0, stale-if-error=600";

#[tokio::test]
async fn a_definite_answer_ends_the_stale_copy_and_a_failure_does_not() {
    for (status, first, then) in
        [(404, 404, 404), (403, 403, 503), (500, 200, 200), (408, 200, 200), (429, 429, 200)]
    {
        let backend = Backend::answering(STALE_IF_ERROR);
        let node = backend.cached().on_http1().await;
        node.send("GET /a").await;

        backend.now_answers(&status.to_string());
        assert_eq!(node.send("GET /a").await.status, first, "{status}");
        backend.now_answers("503");
        assert_eq!(node.send("GET /a").await.status, then, "{status}");
    }
}

#[tokio::test]
async fn a_failure_after_an_invalidation_is_not_hidden_but_one_after_an_expiry_is() {
    let (cache, backend) =
        (cache().build(), Backend::answering("200 | cache-control: max-age=60, stale-if-error=600"));
    let node = backend.behind(&cache).on_http1().await;
    node.send_each(["GET /a", "GET /b"]).await;
    backend.now_answers("503");

    cache.invalidate("/a").await;
    cache.expire("/b").await;
    assert_eq!(node.send("GET /a").await.gist(), (503, "call 3"));
    assert_eq!(node.send("GET /b").await.gist(), (200, "call 2"));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_hangs_past_every_window_leaves_no_old_value() {
    let backend = Backend::answering("200 | cache-control: max-age=0, stale-while-revalidate=2");
    let node = backend.behind(&cache().load_timeout(secs(3)).build());
    node.send("GET /a").await;
    backend.calls.hold();

    assert_eq!(node.send("GET /a").await.gist(), (200, "call 1"));
    sleep(secs(2)).await;
    assert_eq!(node.send("GET /a").await.gist(), (504, ""));
}
