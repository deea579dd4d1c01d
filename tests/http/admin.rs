//! `Admin`, over a socket.

use crate::rig::*;
use axum::{Router, routing::any_service};
use serde_json::{Value, json};
use testkit::Redis;
use tower_stampede::{Admin, Cache, CacheBuilder, Http, Values};

const CHANGES: [&str; 5] = [
    "/caches/test/purge?all=true",
    "/caches/test/off",
    "/limits/test/1",
    "/breakers/test/open",
    "/caches/unknown/off",
];

async fn node(backend: &Backend, cache: CacheBuilder<Http>) -> Node {
    let (cache, rows) = (cache.build(), Cache::<Values<u64, u64>>::values("rows").build());
    cache.ready().await;
    let stampede = preset(&cache);
    // The token is as a file has it.
    let admin = Admin::new("hunter2\n")
        .cache(&cache)
        .cache(&rows)
        .limit(stampede.limit_layer())
        .breaker(stampede.breaker_layer());
    let routes = Router::new()
        .route("/a", any_service(backend.router()))
        .route("/b", any_service(backend.router()))
        .route("/odd/{name}", any_service(backend.router()));
    Node::new(routes.route_layer(stampede).nest("/_cache", admin.router())).on_axum().await
}

async fn ask(node: &Node, method: &str, path: &str) -> (u16, Value) {
    let answer = node.send(&format!("{method} /_cache{path} | authorization: Bearer hunter2")).await;
    assert_eq!(answer.header("cache-control"), "no-store");
    (answer.status, serde_json::from_str(&answer.body).unwrap())
}

#[tokio::test]
async fn nothing_is_shown_or_changed_without_the_token() {
    let node = node(&Backend::answering("200"), cache()).await;
    node.send("GET /a").await;
    let requests = CHANGES
        .map(|path| format!("POST /_cache{path}"))
        .into_iter()
        .chain(["GET /_cache", "GET /_cache/caches/test/explain?url=/a"].map(Into::into));
    for request in requests {
        for credentials in [
            "x-none: 1",
            "authorization: Bearer",
            "authorization: Bearer hunter",
            "authorization: hunter2",
            "authorization: Basic hunter2",
        ] {
            assert_eq!(
                node.send(&format!("{request} | {credentials}")).await.status,
                401,
                "{request} | {credentials}"
            );
        }
    }
    assert_eq!(node.send("GET /a").await.served(), "hit; detail=memory");
}

#[test]
#[should_panic(expected = "invalid `bearer_token`")]
fn an_empty_token_is_refused() {
    drop(Admin::new(" \n"));
}

#[tokio::test]
async fn a_purge_on_one_node_reaches_the_other() {
    let (redis, backend) = (Redis::start().unwrap(), Backend::answering("200 | cache-tag: sale"));
    let shared = || cache().redis(redis.url()).unwrap().redis_budget(PATIENCE);
    let (one, other) = (node(&backend, shared()).await, node(&backend, shared()).await);
    for (query, scope) in [
        ("path=/a", json!({ "path": "/a" })),
        ("tag=sale", json!({ "tag": "sale" })),
        ("all=true", json!("all")),
    ] {
        let before = other.send("GET /a").await.body;
        assert_eq!(
            ask(&one, "POST", &format!("/caches/test/purge?{query}")).await,
            (200, json!({ "purged": scope, "in_redis": true }))
        );
        let changed = async { while other.send("GET /a").await.body == before {} };
        tokio::time::timeout(PATIENCE, changed).await.expect(query);
    }
}

#[tokio::test]
async fn a_mistake_is_named_and_changes_nothing() {
    let node = node(&Backend::answering("200"), cache()).await;
    node.send("GET /a").await;
    let mistakes = [
        ("/caches/test/purge", 400, "exactly one"),
        ("/caches/test/purge?path=/a&all=true", 400, "exactly one"),
        ("/caches/test/purge?pth=/a", 400, "pth"),
        ("/caches/test/purge?path=", 400, "must be a path"),
        ("/caches/test/purge?path=a", 400, "must be a path"),
        ("/caches/test/purge?tag=,", 400, "empty"),
        ("/caches/test/explain", 405, "GET"),
        ("/caches/test/purge?path=/products/*", 400, "literally"),
        ("/caches/test/purge?path=/products/%7Bid%7D", 400, "literally"),
        ("/caches/rows/purge?path=/a", 400, "HTTP cache"),
        ("/caches/pages/purge?all=true", 404, "test"),
        ("/caches/test/off?path=/a", 400, "path"),
        ("/limits/test/0", 400, "from 1 up"),
        ("/breakers/test/shut", 400, "closed"),
        ("/breakers/test/open?route=/a", 400, "circuit"),
        ("/breakers/test/open?circuit=/aa", 404, "/a"),
    ];
    for (path, status, cause) in mistakes {
        let (answered, body) = ask(&node, "POST", path).await;
        assert!(
            answered == status && body["error"].as_str().unwrap().contains(cause),
            "{path}: {answered} {body}"
        );
    }
    assert_eq!(node.send_each(["GET /a", "GET /b"]).await, ["call 1", "call 2"]);
}

#[tokio::test]
async fn the_switch_the_limit_and_the_circuits_act_and_are_shown() {
    let node = node(&Backend::answering("200"), cache()).await;
    node.send("GET /a").await;
    for path in ["/caches/test/off", "/limits/test/3", "/breakers/test/open?circuit=/a"] {
        assert_eq!(ask(&node, "POST", path).await.0, 200, "{path}");
    }
    assert_eq!([node.send("GET /a").await.status, node.send("GET /b").await.status], [503, 200]);
    let (_, all) = ask(&node, "GET", "").await;
    assert_eq!(
        [&all["caches"]["test"]["enabled"], &all["limits"]["test"]["limit"], &all["breakers"]["test"]["/a"]],
        [&json!(false), &json!(3), &json!({ "state": "open", "mode": "open" })]
    );

    assert_eq!(ask(&node, "POST", "/limits/test/auto").await.1["limit"], 1000);
    ask(&node, "POST", "/breakers/test/auto").await;
    assert_eq!(node.send("GET /a").await.status, 200);
    ask(&node, "POST", "/caches/test/on").await;
    assert_eq!(node.send("GET /a").await.body, "call 1");
}

#[tokio::test]
async fn forcing_every_circuit_covers_routes_that_have_had_no_call() {
    let node = node(&Backend::answering("200"), cache()).await;
    ask(&node, "POST", "/breakers/test/open").await;
    assert_eq!(node.send("GET /b").await.served(), "detail=circuit-open");
}

#[tokio::test]
async fn explain_finds_the_operators_entry_and_shows_no_body_or_credential_of_others() {
    let node = node(&Backend::answering("200 | x-kept: call"), cache().key_header("authorization")).await;
    node.send_each([
        "GET /a?page=2&b=1",
        "GET /a?next=users-own&users-own== | authorization: Bearer users-own",
        "GET /b",
    ])
    .await;
    let (_, explained) = ask(&node, "GET", "/caches/test/explain?url=/a?page=2&b=1").await;
    assert_eq!(
        (&explained["request"]["state"], explained["entries"].as_array().unwrap().len()),
        (&json!("fresh"), 2),
        "{explained}"
    );
    assert!(
        ["call", "users-own", "hunter2"].iter().all(|secret| !explained.to_string().contains(secret)),
        "{explained}"
    );
}

#[tokio::test]
async fn a_path_is_purged_as_it_is_requested_or_percent_encoded() {
    let node = node(&Backend::answering("200"), cache()).await;
    for path in ["/odd/c++", "/odd/a%3Fb", "/odd/a%2520b"] {
        for given in [path.to_owned(), form_urlencoded::byte_serialize(path.as_bytes()).collect()] {
            node.send(&format!("GET {path}")).await;
            ask(&node, "POST", &format!("/caches/test/purge?path={given}")).await;
            assert_eq!(node.send(&format!("GET {path}")).await.reason(), "invalidated", "{given}");
        }
    }
}
