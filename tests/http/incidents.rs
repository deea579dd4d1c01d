//! Why a request missed, and switching the cache off.

use crate::rig::*;
use tokio::time::sleep;
use tower_stampede::{KeyState, MissReason};

#[tokio::test(start_paused = true)]
async fn cache_status_says_why_a_request_missed_also_after_the_entry_is_freed() {
    for pause in [secs(0), secs(3)] {
        let cache = cache().build();
        let node = Backend::answering("200 | cache-tag: a").behind(&cache);
        let reason = async || {
            sleep(pause).await;
            node.send("GET /a").await.reason()
        };
        assert_eq!(node.send("GET /a").await.header("cache-status"), "test; fwd=miss; stored; reason=cold");
        assert_eq!(reason().await, "");
        cache.invalidate_tag("a").await;
        assert_eq!(reason().await, "invalidated");
        sleep(MINUTE).await;
        assert_eq!(reason().await, "expired");
    }
}

#[tokio::test]
async fn a_miss_beside_another_key_of_its_path_is_keyed_apart() {
    let node = Backend::answering("200 | vary: user-agent").cached();
    let mut reasons = Vec::new();
    for line in ["GET /a", "GET /a?fbclid=1", "GET /a | x-unknown: 1", "GET /a | user-agent: other", "GET /b"]
    {
        reasons.push(node.send(line).await.reason());
    }
    assert_eq!(reasons, ["cold", "keyed-apart", "keyed-apart", "keyed-apart", "cold"]);
}

#[tokio::test]
async fn evicted_and_uncacheable_keys_say_so() {
    let node = Backend::answering("200").behind(&cache().max_entries(1).build());
    node.send_each(["GET /a", "GET /b"]).await;
    assert_eq!(node.send("GET /a").await.reason(), "evicted");

    let node = Backend::answering("200 | cache-control: private").cached();
    node.send("GET /a").await;
    assert_eq!(node.send("GET /a").await.reason(), "uncacheable");
}

#[tokio::test(start_paused = true)]
async fn explain_shows_the_key_and_the_entry_and_no_credential() {
    let cache = cache().key_header("authorization").key_cookie("user").key_by(|_| Some("hunter2")).build();
    let line = "GET /a?page=2&access_token=hunter2 | host: shop.test | accept: text/html | authorization: hunter2 | cookie: user=hunter2 | x-unknown: hunter2";
    let explained = || cache.explain(&request(line));
    assert!(matches!(explained().state, KeyState::Miss { reason: MissReason::Cold, .. }));
    Backend::answering("200").behind(&cache).send(line).await;
    sleep(secs(10)).await;

    let parts: Vec<_> = explained()
        .key
        .into_iter()
        .map(|part| format!("{}={}", part.name, part.value.split('#').next().unwrap()))
        .collect();
    let expected = [
        "path=/a",
        "host=shop.test",
        "query page=",
        "query access_token=",
        "header accept=text/html",
        "header authorization=",
        "cookie user=",
        "header x-unknown=",
        "other=",
    ];
    assert_eq!(parts, expected);
    let json = serde_json::to_value(explained()).unwrap();
    assert_eq!((json["state"].as_str(), json["fresh_for_seconds"].as_f64()), (Some("fresh"), Some(50.0)));
    assert!(!json.to_string().contains("hunter2"));
    assert_eq!(cache.stats().memory_hits, 0);
}

#[tokio::test]
async fn explain_names_the_cause_and_the_cure_of_a_bypass() {
    let state = cache().build().explain(&request("GET /a | cookie: theme=dark")).state;
    let KeyState::Bypass { reason: "cookie", advice: Some(advice), .. } = state else { panic!("{state:?}") };
    assert!(advice.contains(r#"ignore_cookie("theme")"#) && !advice.contains("dark"), "{advice}");
}

#[tokio::test]
async fn a_cache_that_is_off_bypasses_and_its_writes_still_invalidate() {
    let cache = cache().build();
    let node = Backend::answering("200").behind(&cache);
    node.send_each(["GET /a", "GET /b"]).await;
    cache.set_enabled(false);
    let answer = node.send("GET /a").await;
    assert_eq!((answer.served(), answer.body), ("fwd=bypass; detail=off".into(), "call 3".into()));
    node.send("PUT /b").await;
    cache.set_enabled(true);
    assert_eq!(node.send_each(["GET /a", "GET /b"]).await, ["call 1", "call 5"]);
}

#[tokio::test]
async fn a_client_does_not_learn_what_other_users_have_asked_for() {
    let node = Backend::answering("200").behind(&cache().key_header("authorization").build());
    node.send("GET /a | authorization: ada").await;
    assert_eq!(node.send("GET /a").await.reason(), "cold");
}

#[test]
fn a_cookie_that_is_a_bare_token_is_not_quoted() {
    for token in ["hunter2", "hunter2=="] {
        let explained = cache().build().explain(&request(&format!("GET /a | cookie: {token}")));
        assert!(!format!("{explained:?}").contains("hunter2"), "{explained:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn explain_shows_a_back_off() {
    let cache = cache().build();
    Backend::answering("500").behind(&cache).send_each(["GET /a"; 20]).await;
    assert!(matches!(cache.explain(&request("GET /a")).state, KeyState::Miss { is_backed_off: true, .. }));
}
