//! What a handler and its route say about caching.

use crate::rig::*;
use axum::{Router, body::Body, response::IntoResponse, routing::get};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{StatusCode, header};
use std::time::Duration;
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{
    Cache, CacheBuilder, Http, Invalidates, Lifetime, NegativeCacheLayer, SingleFlightLayer, SwrLayer, Tags,
};

fn stating(line: &'static str, lifetime: Lifetime) -> Backend {
    Backend::new(move |_, n| {
        (lifetime.jitter(0.0), Tags::new(["a", "b c"]), response(line, format!("call {n}"))).into_response()
    })
}

#[tokio::test(start_paused = true)]
async fn a_handlers_lifetime_replaces_the_layers_and_that_of_its_headers() {
    for (line, seconds) in [
        ("200", 5),
        ("200", 300),
        ("200 | cache-control: max-age=30", 5),
        ("200 | cache-control: max-age=0", 300),
        ("404", 5),
    ] {
        let node = stating(line, Lifetime::new(secs(seconds))).cached();
        node.send("GET /a").await;
        sleep(secs(seconds - 1)).await;
        assert_eq!(node.send("GET /a").await.body, "call 1", "{line}");
        sleep(secs(1)).await;
        assert_eq!(node.send("GET /a").await.body, "call 2", "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_stale_window_holds() {
    let node = stating("200", Lifetime::new(secs(5)).stale_while_revalidate(secs(5))).cached();
    node.send("GET /a").await;
    sleep(secs(6)).await;
    assert_eq!(node.send("GET /a").await.served(), "hit; detail=stale");
}

#[tokio::test]
async fn a_lifetime_makes_nothing_shareable_that_was_not() {
    for line in [
        "200 | cache-control: private",
        "200 | cache-control: no-store",
        "200 | set-cookie: a=1",
        "403",
        "302",
        "500",
    ] {
        let node = stating(line, Lifetime::new(MINUTE)).cached();
        assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 1", "call 2"], "{line}");
    }
}

#[tokio::test]
async fn a_handlers_terms_reach_the_cache_and_not_the_client() {
    let cache = cache().build();
    let node = stating("200", Lifetime::new(MINUTE)).behind(&cache).on_http1().await;
    let names = |answer: Answer| {
        let mut names: Vec<_> = answer.headers.keys().map(|name| name.to_string()).collect();
        names.sort();
        names
    };
    let plain = Backend::answering("200").cached().on_http1().await;
    assert_eq!(names(node.send("GET /a").await), names(plain.send("GET /a").await));

    for (tag, body) in [("other", "call 1"), ("a", "call 2"), ("c", "call 3"), ("b c", "call 4")] {
        cache.invalidate_tag(tag).await;
        assert_eq!(node.send("GET /a").await.body, body, "{tag}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_304_without_the_tags_does_not_make_a_copy_lose_them() {
    let backend = Backend::new(|request, n| match request.headers.contains_key(header::IF_NONE_MATCH) {
        true => StatusCode::NOT_MODIFIED.into_response(),
        false => (Tags::new(["a"]), response("200 | etag: \"1\"", format!("call {n}"))).into_response(),
    });
    let cache = cache().build();
    let node = backend.behind(&cache);
    node.send("GET /a").await;
    sleep(MINUTE).await;
    node.send("GET /a").await;
    cache.invalidate_tag("a").await;
    assert_eq!(node.send("GET /a").await.body, "call 3");
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_keeps_its_handlers_terms() {
    let backend = Backend::new(|_, n| {
        let late = stream::once(sleep(secs(1)))
            .map(move |()| Ok::<_, std::io::Error>(Bytes::from(format!("call {n}"))));
        (Lifetime::new(MINUTE), Tags::new(["a"]), Body::from_stream(late)).into_response()
    });
    let cache = cache().stream_after(Duration::from_millis(100)).build();
    let node = backend.behind(&cache);
    node.send("GET /a").await;
    sleep(secs(1)).await;
    assert_eq!(node.send("GET /a").await.body, "call 1");
    cache.invalidate_tag("a").await;
    assert_eq!(node.send("GET /a").await.body, "call 2");
}

#[tokio::test(start_paused = true)]
async fn tags_pass_through_a_coalescing_layer() {
    let (backend, cache) = (stating("404", Lifetime::new(MINUTE)), cache().build());
    let node = Node::new(
        backend.router().layer(SingleFlightLayer::new(&cache)).layer(NegativeCacheLayer::new(&cache, MINUTE)),
    );
    node.crowd(&backend, ["GET /a"; 5]).await;
    cache.invalidate_tag("a").await;
    assert_eq!(node.send("GET /a").await.body, "call 2");
}

#[tokio::test]
async fn a_handler_speaks_only_to_the_nearest_cache() {
    let inner = cache().build();
    let routes = stating("200", Lifetime::new(MINUTE)).router().layer(preset(&inner));
    let node = Node::new(routes.layer(SwrLayer::new(&Cache::http("outer").build(), Duration::ZERO)));
    node.send("GET /a").await;
    inner.invalidate("/a").await;
    assert_eq!(node.send("GET /a").await.body, "call 2");
}

#[tokio::test]
async fn a_route_opts_out_by_its_template_its_path_or_a_prefix_wherever_the_layer_is() {
    let routes = ["/api/users/{user}/feed", "/ready", "/debug/*", "/files/{*rest}", "/@{user}"];
    let cache = routes.into_iter().fold(cache(), |cache, route| cache.bypass_route(route)).build();
    let api =
        Router::new().route("/users/{id}/feed", get(async || "")).route("/users/{id}", get(async || ""));
    let nested = Router::new()
        .nest("/api", api.clone().layer(preset(&cache)))
        .fallback(get(async || "").layer(preset(&cache)));
    let outside = Router::new().fallback_service(preset(&cache).layer(Router::new().nest("/api", api)));
    let paths = [
        ("/api/users/1/feed", true),
        ("/api/users/1", false),
        ("/ready?full", true),
        ("/%72eady", true),
        ("/ready2", false),
        ("/debug/a/b", true),
        ("/debug", false),
        ("/@ada", true),
        ("/ada", false),
        ("/files/a/b", true),
    ];
    for node in [nested, outside].map(Node::new) {
        for (path, bypasses) in paths {
            let served = node.send(&format!("GET {path}")).await.served();
            assert_eq!(served == "fwd=bypass; detail=rule", bypasses, "{path}: {served}");
        }
    }
}

#[test]
fn what_is_no_route_is_refused() {
    for route in ["", "ready", "/a*b", "/a?b=1", "/users/:id", "/*/a", "/a{b"] {
        assert_eq!(
            Cache::http("test").bypass_route(route).try_build().unwrap_err().setting(),
            "bypass_route",
            "{route}"
        );
    }
}

#[tokio::test]
async fn a_write_can_invalidate_nothing() {
    let backend = Backend::answering("200");
    let node = backend
        .behind(&cache().on_write("/*", Invalidates::Nothing).on_write("/a", Invalidates::Path).build());
    let bodies =
        node.send_each(["GET /search", "GET /a", "POST /search", "POST /a", "GET /search", "GET /a"]).await;
    assert_eq!(bodies[4..], ["call 1", "call 5"]);
}

/// The user is in `x-user`. The cookie `theme` is in the key too, and names nobody.
fn with_users() -> CacheBuilder<Http> {
    let cache = cache().ignore_header("x-user").key_cookie("theme");
    cache.user_by(|head| Some(head.headers.get("x-user")?.to_str().ok()?.to_owned()))
}

#[test]
fn what_needs_a_user_is_refused_without_one() {
    assert_eq!(cache().store_private().try_build().unwrap_err().setting(), "store_private");
    assert_eq!(cache().on_write("/a", Invalidates::OwnEntry).try_build().unwrap_err().setting(), "on_write");
}

#[tokio::test]
async fn a_write_can_invalidate_only_its_users_entries() {
    let node = Backend::answering("200 | location: /cart")
        .behind(&with_users().on_write("/cart", Invalidates::OwnEntry).build());
    let reads = [
        "GET /cart | x-user: ada",
        "GET /%63art?full | cookie: theme=dark | x-user: ada",
        "GET /cart | x-user: bob",
    ];
    node.send_each(reads).await;
    node.send("PUT /cart | content-type: text/plain | x-other: 1 | x-user: ada").await;
    assert_eq!(node.send_each(reads).await, ["call 5", "call 6", "call 3"]);

    node.send("PUT /cart").await;
    assert_eq!(node.send(reads[2]).await.body, "call 8", "an anonymous write invalidates the path");
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_write_invalidates_its_users_entry() {
    let backend = Backend::answering("200");
    let node = backend.behind(&with_users().on_write("/cart", Invalidates::OwnEntry).build());
    let reads = ["GET /cart | x-user: ada", "GET /cart | x-user: bob"];
    node.send_each(reads).await;
    backend.calls.hold();
    let write = node.start(["PUT /cart | x-user: ada"]).await;
    backend.calls.reach(3).await;
    write.abort();
    write.await.unwrap_err();
    backend.calls.release();
    assert_eq!(node.send_each(reads).await, ["call 4", "call 2"]);
}

#[tokio::test]
async fn a_users_write_lets_a_new_path_through_the_key_filter() {
    let cache = with_users().on_write("/orders/{id}", Invalidates::OwnEntry).build();
    cache
        .filter_keys(0.01, async |keys| {
            keys.insert("/orders/1");
            std::io::Result::Ok(())
        })
        .await
        .unwrap();
    let node = Backend::answering("200").behind(&cache);
    assert_eq!(node.send("GET /orders/2 | x-user: ada").await.status, 404);
    node.send("PUT /orders/2 | x-user: ada").await;
    assert_eq!(node.send("GET /orders/2 | x-user: ada").await.status, 200);
}

#[tokio::test]
async fn tags_and_users_reach_a_node_with_newer_rules_through_redis() {
    let (redis, backend) = (testkit::Redis::start().unwrap(), stating("200", Lifetime::new(secs(3600))));
    let [old, new] = [with_users(), with_users().on_write("/cart", Invalidates::OwnEntry)]
        .map(|cache| cache.redis(redis.url()).unwrap().redis_budget(PATIENCE).build());
    assert!(old.ready().await && new.ready().await);
    let reads = ["GET /cart | x-user: ada", "GET /cart | x-user: bob"];
    backend.behind(&old).send_each(reads).await;
    old.shutdown().await.unwrap();

    let node = backend.behind(&new);
    node.send("PUT /cart | x-user: ada").await;
    assert_eq!(node.send_each(reads).await, ["call 4", "call 2"]);
    let state = new.explain(&request(reads[1])).state;
    assert!(
        matches!(state, tower_stampede::KeyState::Fresh { fresh_for, .. } if fresh_for > secs(3500)),
        "{state:?}"
    );
    new.invalidate_tag("a").await;
    assert_eq!(node.send(reads[1]).await.body, "call 5");
}

#[tokio::test]
async fn a_private_answer_is_stored_only_when_asked_and_only_for_a_user() {
    let (ada, private) = ("GET /me | x-user: ada", "200 | cache-control: private, max-age=60");
    let cases = [
        (with_users().store_private(), ada, private, true),
        (with_users(), ada, private, false),
        (with_users().store_private(), "GET /me | cookie: theme=dark | x-unnamed: 1", private, false),
        (with_users().store_private(), "GET /me | x-user: ", private, false),
        (with_users().store_private(), ada, "200 | cache-control: private, no-store", false),
        (with_users().store_private(), ada, "200 | cache-control: private | set-cookie: a=1", false),
    ];
    for (cache, request, answer, is_stored) in cases {
        let node = Backend::answering(answer).behind(&cache.build());
        let [first, again, other] = node.send_each([request, request, "GET /me | x-user: bob"]).await;
        assert_eq!((first == again, first == other), (is_stored, false), "{request}: {answer}");
    }
}
