//! A route that gets few hits says why, and so does an invalidation that cannot match.

use crate::{logs::Logs, rig::*};
use axum::{Extension, Router, routing::any_service};
use std::ops::Range;

#[derive(Clone)]
struct Pool;

/// `{n}` in `line` stands for each of the numbers in turn.
async fn send_many(node: &Node, line: &str, numbers: Range<usize>) {
    for n in numbers {
        node.send(&line.replace("{n}", &format!("secret-{n}"))).await;
    }
}

#[tokio::test]
async fn a_poor_hit_ratio_is_reported_once_with_its_cause_and_cure_and_no_value() {
    for (line, answer, cure) in [
        ("GET /a | accept: */* | x-visit: {n}", "200", ".ignore_header(\"x-visit\")"),
        ("GET /a | cookie: _ga=1; theme={n}", "200", ".ignore_cookie(\"theme\")"),
        ("GET /a | authorization: {n}", "200", ".key_header(\"authorization\")"),
        ("GET /a?page=1&fbclid={n}", "200", ".ignore_query(\"fbclid\")"),
        ("GET /a?{n}", "200", ".ignore_query(\"*\")"),
        ("GET /a | cookie: {n}=1", "200", "many different names"),
        ("GET /a | baggage: tenant=1,visit={n}", "200", "member `visit`"),
        ("GET /a | user-agent: {n}", "200 | vary: user-agent", "varies on `user-agent`"),
        ("GET /a", "200 | x-debug-token: secret", ".share_header(\"x-debug-token\")"),
        ("GET /a", "200 | set-cookie: id=secret", "`set-cookie`"),
        ("GET /a", "200 | cache-control: no-store", "CDN-Cache-Control"),
        ("GET /a", "302", "a 302"),
        ("GET /a | x-real-ip: {n}", "429", "rate limit"),
    ] {
        let ((logs, _capturing), node) = (Logs::capture(), Backend::answering(answer).cached());
        // One hit does not hide the problem.
        send_many(&node, line, 0..1).await;
        send_many(&node, line, 0..2500).await;
        let warnings = logs.lines_with("WARN");
        assert!(warnings.len() == 1 && warnings[0].contains(cure), "{line}, {answer}: {warnings:?}");
        assert_eq!(logs.lines_with("secret-"), [""; 0]);
    }
}

#[tokio::test]
async fn an_unknown_extension_is_named() {
    let (logs, _capturing) = Logs::capture();
    let app = Backend::answering("200").router().layer(preset(&cache().build())).layer(Extension(Pool));
    send_many(&Node::new(app), "GET /a", 0..1000).await;
    assert_eq!(logs.lines_with(".ignore_extension::<http::advice::Pool>()").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn each_route_is_judged_by_its_own_recent_requests() {
    let (logs, _capturing) = Logs::capture();
    let backend = any_service(Backend::answering("200 | cache-control: max-age=9999").router());
    let app = Router::new().route("/good", backend.clone()).route("/poor/{id}", backend);
    let node = Node::new(app.layer(preset(&cache().build())));
    let traffic = async |numbers: Range<usize>| {
        for n in numbers {
            node.send_each(["GET /good", "GET /good", "GET /good | cookie: session=1"]).await;
            node.send(&format!("GET /poor/1 | x-visit: {n}")).await;
        }
    };

    let names_the_poor_route =
        || Vec::from_iter(logs.lines_with("WARN").iter().map(|line| line.contains("/poor/{id}")));

    traffic(0..2000).await;
    assert_eq!(names_the_poor_route(), [true]);
    tokio::time::sleep(secs(600)).await;
    traffic(2000..3000).await;
    assert_eq!(names_the_poor_route(), [true, true]);
}

#[tokio::test]
async fn an_invalidation_that_looks_like_a_pattern_says_why_it_is_none() {
    for (path, warnings) in
        [("/products/*", 1), ("/products/{id}", 1), ("/products/:id", 1), ("/products/1", 0)]
    {
        let ((logs, _capturing), cache) = (Logs::capture(), cache().build());
        tokio::join!(cache.invalidate(path), cache.expire(path));
        assert_eq!(logs.lines_with("use `invalidate_tag`").len(), warnings, "{path}");
    }
    for (tag, warning) in [("product:*", "a tag is taken literally"), (" ", "the tag is empty")] {
        let (logs, _capturing) = Logs::capture();
        cache().build().invalidate_tag(tag).await;
        assert_eq!(logs.lines_with(warning).len(), 1, "{tag}");
        let rows = tower_stampede::Cache::<tower_stampede::Values<u64, u64>>::values("rows").build();
        rows.invalidate_tag(tag).await;
        assert_eq!(logs.lines_with(warning).len(), 2, "{tag}");
    }
}

#[tokio::test]
async fn a_list_of_tags_invalidates_each_and_so_does_its_token() {
    let backend = Backend::new(|request, n| {
        response(&format!("200 | cache-tag: {}", &request.uri.path()[1..]), n.to_string())
    });
    let (here, elsewhere) = (cache().build(), cache().build());
    let (node, other_node) = (backend.behind(&here), backend.behind(&elsewhere));
    assert_eq!(node.send_each(["GET /a", "GET /b", "GET /c"]).await, ["1", "2", "3"]);
    assert_eq!(other_node.send_each(["GET /a", "GET /b"]).await, ["4", "5"]);

    elsewhere.observe(here.invalidate_tag("a b").await.token());
    assert_eq!(node.send_each(["GET /a", "GET /b", "GET /c"]).await, ["6", "7", "3"]);
    assert_eq!(other_node.send_each(["GET /a", "GET /b"]).await, ["8", "9"]);
}
