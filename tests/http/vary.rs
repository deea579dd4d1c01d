//! One URL with several representations.

use crate::rig::*;

fn in_charset(charset: impl std::fmt::Display) -> String {
    format!("GET /a | accept-charset: {charset}")
}

fn polyglot() -> Backend {
    Backend::echoing("accept-charset", "200 | vary: Accept-Charset")
}

#[tokio::test]
async fn waiters_recheck_vary_and_each_variant_loads_once() {
    let backend = polyglot();
    let node = backend.cached().on_http1().await;
    let charsets = ["utf-8", "utf-16", "latin1", "koi8-r", "big5", "ascii"].repeat(5);

    for _cold_then_warm in 0..2 {
        let answers = node.crowd(&backend, charsets.iter().map(in_charset)).await;
        assert_eq!(answers.iter().map(|answer| &*answer.body).collect::<Vec<_>>(), charsets);
        assert_eq!(backend.calls.count(), 6);
    }
}

#[tokio::test]
async fn variants_match_only_where_the_headers_mean_the_same() {
    for (response, one, other, calls) in [
        ("vary: accept-encoding", "accept-encoding: gzip, br", "accept-encoding: GZIP,br", 1),
        ("vary: accept-encoding", "accept-encoding: gzip", "accept-encoding: br", 2),
        ("vary: accept", "accept: a, b", "accept: a | accept: b", 1),
        ("vary: accept", "accept: a", "dnt: 1", 2),
        ("vary: accept", "accept: ", "dnt: 1", 2),
        ("vary: accept | vary: origin", "accept: a | origin: a", "accept: a | origin: b", 2),
        ("vary: accept, origin", "accept: a", "origin: a", 2),
        // The backend negotiated, and forgot to say so.
        ("content-encoding: br", "accept-encoding: br", "dnt: 1", 2),
        ("content-language: de", "accept-language: de", "accept-language: fr", 2),
        ("access-control-allow-origin: a", "origin: a", "origin: b", 2),
    ] {
        let backend = Backend::answering(&format!("200 | {response}"));
        let (one, other) = (format!("GET /a | {one}"), format!("GET /a | {other}"));
        // Without `trust_vary`, `Accept` is in the key as it was sent.
        let cache = if response.starts_with("vary") { cache().trust_vary() } else { cache() };
        backend.behind(&cache.build()).on_http1().await.send_each([&one, &other, &one, &other]).await;
        assert_eq!(backend.calls.count(), calls, "{response}: {one} and {other}");
    }
}

#[tokio::test]
async fn a_public_cache_still_honours_vary_on_credentials() {
    let node = Backend::echoing("cookie", "200 | vary: cookie").behind(&cache().public().build());
    let lines = ["GET /a | cookie: ann", "GET /a | cookie: bob", "GET /a", "GET /a | cookie: ann"];
    assert_eq!(node.send_each(lines).await, ["ann", "bob", "", "ann"]);
}

#[tokio::test(start_paused = true)]
async fn a_popular_variant_is_coalesced_and_stored_however_many_came_first() {
    let (cache, backend) =
        (cache().max_entries(200).build(), Backend::echoing("user-agent", "200 | vary: user-agent"));
    let node = backend.behind(&cache);
    for rare in 0..1000 {
        assert_eq!(node.send(&format!("GET /a | user-agent: {rare}")).await.body, rare.to_string());
    }
    assert!(cache.stats().entries <= 200);

    let answers = node.crowd(&backend, ["GET /a | user-agent: popular"; 50]).await;
    assert!(answers.iter().all(|answer| answer.body == "popular"));
    assert_eq!(backend.calls.count(), 1001);
}

#[tokio::test(start_paused = true)]
async fn a_stale_copy_of_one_variant_does_not_answer_for_another() {
    let backend =
        Backend::answering("200 | vary: accept-charset | cache-control: max-age=0, stale-if-error=600");
    let node = backend.cached();
    node.send(&in_charset("big5")).await;
    backend.now_answers("503");

    let answers = node.crowd(&backend, ["big5", "utf-8"].map(in_charset)).await;
    assert_eq!((answers[0].gist(), answers[1].status), ((200, "call 1"), 503));
}
