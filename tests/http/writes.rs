//! Invalidation: by unsafe methods, by path, by tag and by version.

use crate::rig::*;

const READS: [&str; 3] = ["GET /shop/a", "GET /shop/b", "GET /c"];

/// Which of [`READS`] are loaded again after a write to the first.
async fn reloaded(method: &str, answer: &str) -> [bool; 3] {
    let backend = Backend::answering("200");
    let node = backend.cached().on_http1().await;
    let before = node.send_each(READS).await;

    backend.now_answers(answer);
    let write = node.send(&format!("{method} /shop/a?x=1 | authorization: ann")).await;
    assert_eq!(write.served(), "fwd=method");
    backend.now_answers("200");
    let after = node.send_each(READS).await;
    [0, 1, 2].map(|read| before[read] != after[read])
}

#[tokio::test]
async fn a_successful_write_invalidates_its_path_and_the_locations_on_its_host() {
    for (method, answer, expected) in [
        ("PUT", "200", [true, false, false]),
        ("PATCH", "204", [true, false, false]),
        ("DELETE", "204", [true, false, false]),
        ("PURGE", "200", [true, false, false]),
        ("POST", "201 | location: b", [true, true, false]),
        ("POST", "303 | location: /c?new#top | content-location: ./b", [true, true, true]),
        ("POST", "201 | location: https://SHOP.test/c", [true, false, true]),
        ("POST", "201 | location: http://other.test/c", [true, false, false]),
        ("POST", "201 | location: http://[", [true, false, false]),
        ("POST", "403 | location: /c", [false; 3]),
        ("PUT", "500", [false; 3]),
        ("PUT", "408", [true, false, false]),
        ("PUT", "504 | location: /c", [true, false, false]),
        ("OPTIONS", "200", [false; 3]),
    ] {
        assert_eq!(reloaded(method, answer).await, expected, "{method} answered {answer}");
    }
}

#[tokio::test]
async fn a_write_ends_an_absence() {
    let backend = Backend::answering("404");
    let node = backend.cached();
    assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 1"; 2]);
    backend.now_answers("200");
    assert_eq!(node.send_each(["PUT /a", "GET /a"]).await, ["call 2", "call 3"]);
}

#[tokio::test]
async fn a_path_covers_every_host_query_variant_and_spelling() {
    let reads = [
        "GET /caf%C3%A9",
        "GET /c%61f%c3%a9",
        "GET /caf%C3%A9?page=2",
        "GET /caf%C3%A9 | host: other.test",
        "GET /caf%C3%A9 | accept: text/html",
        "GET /caf%C3%A9 | x-customer-id: 7",
        "GET /caf%C3%A9/menu",
    ];
    for target in
        ["/café", "café", "/caf%C3%A9?page=9", "https://shop.test/caf%C3%A9#top", "https://shop.test/café"]
    {
        let (cache, backend) = (cache().build(), Backend::answering("200 | vary: accept"));
        let node = backend.behind(&cache);
        node.send_each(reads).await;
        cache.invalidate(target).await;
        assert_eq!(node.send_each(reads).await[6], "call 7", "{target}");
        assert_eq!(backend.calls.count(), 13, "{target}");
    }
}

#[tokio::test]
async fn tags_come_from_cache_tag_and_surrogate_key() {
    for (header, calls) in [
        ("cache-tag: a,shoes, b", 2),
        ("surrogate-key: a shoes", 2),
        ("cache-tag: a | cache-tag: shoes", 2),
        ("cache-tag: shoe", 1),
    ] {
        let (cache, backend) = (cache().build(), Backend::answering(&format!("200 | {header}")));
        let node = backend.behind(&cache);
        node.send("GET /a").await;
        cache.invalidate_tag("shoes").await;
        node.send_each(["GET /a"; 2]).await;
        assert_eq!(backend.calls.count(), calls, "{header}");
    }
}

#[tokio::test]
async fn a_version_older_than_the_write_is_not_stored() {
    let cache = cache().version_header("etag").build();
    let node = Backend::answering("200 | etag: \"{n}\"").behind(&cache);
    cache.invalidate_at("/a", 3).await;
    assert_eq!(node.send_each(["GET /a"; 4]).await, ["call 1", "call 2", "call 3", "call 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_given_up_is_invalidated_again_in_case_it_commits_late() {
    for (answer, later) in [("504", "call 3"), ("204", "call 2")] {
        let backend = Backend::answering(answer);
        let node = backend.cached();
        node.send("PUT /a").await;
        backend.now_answers("200");
        assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 2"; 2]);
        tokio::time::sleep(std::time::Duration::from_millis(1001)).await;
        assert_eq!(node.send_each(["GET /a"; 2]).await, [later; 2], "{answer}");
    }
}
