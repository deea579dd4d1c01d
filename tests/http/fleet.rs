//! Nodes that share a real Redis.

use crate::rig::*;
use futures_util::future::join_all;
use testkit::Redis;
use tower_stampede::{Cache, CacheBuilder, Http};

const GET: &str = "GET /a";

async fn join(redis: &Redis, backend: &Backend, cache: CacheBuilder<Http>) -> (Cache<Http>, Node) {
    let cache = cache.redis(redis.url()).unwrap().redis_budget(PATIENCE).build();
    assert!(cache.ready().await);
    let node = backend.behind(&cache).on_http2().await;
    (cache, node)
}

async fn nodes(count: usize, redis: &Redis, backend: &Backend) -> Vec<Node> {
    join_all((0..count).map(async |_| join(redis, backend, cache()).await.1)).await
}

/// Sends `lines` to every node before the backend answers any.
async fn crowd(nodes: &[Node], backend: &Backend, lines: &[&str]) -> Vec<Answer> {
    backend.calls.hold();
    let started = join_all(nodes.iter().map(|node| node.start(lines.to_vec()))).await;
    backend.calls.release();
    join_all(started).await.into_iter().flat_map(Result::unwrap).collect()
}

#[tokio::test]
async fn five_hundred_cold_requests_over_four_nodes_make_one_call() {
    for status in [200, 404] {
        let (redis, backend) =
            (Redis::start().unwrap(), Backend::answering(&format!("{status} | x-kept: 1")));
        let answers = crowd(&nodes(4, &redis, &backend).await, &backend, &[GET; 125]).await;

        let whole = |answer: &&Answer| answer.gist() == (status, "call 1") && answer.header("x-kept") == "1";
        assert_eq!((answers.iter().filter(whole).count(), backend.calls.count()), (500, 1));
        assert_eq!(served(&answers, "hit; detail=redis"), 375);
    }
}

#[tokio::test]
async fn each_variant_loads_once_for_two_nodes() {
    let (redis, backend) =
        (Redis::start().unwrap(), Backend::echoing("accept-language", "200 | vary: accept-language"));
    let languages = ["de", "fr", "en"].repeat(4);
    let lines: Vec<_> =
        languages.iter().map(|language| format!("{GET} | accept-language: {language}")).collect();
    let mut lines: Vec<_> = lines.iter().map(String::as_str).collect();

    let answers = crowd(&nodes(2, &redis, &backend).await, &backend, &lines).await;
    assert_eq!(answers.iter().map(|answer| &*answer.body).collect::<Vec<_>>(), languages.repeat(2));

    // Whichever variant a new node is first asked for, Redis has it.
    lines.truncate(3);
    for (line, language) in lines.into_iter().zip(languages) {
        let answer = nodes(1, &redis, &backend).await[0].send(line).await;
        assert_eq!((&*answer.body, &*answer.served()), (language, "hit; detail=redis"));
    }
    assert_eq!(backend.calls.count(), 3);
}

#[tokio::test]
async fn a_write_on_one_node_reaches_another() {
    let (redis, backend) = (Redis::start().unwrap(), Backend::answering("200"));
    let nodes = nodes(2, &redis, &backend).await;
    assert_eq!(nodes[0].send_each([GET; 2]).await, ["call 1"; 2]);

    nodes[1].send("PUT /a").await;
    let follows = async { while nodes[0].send(GET).await.body == "call 1" {} };
    tokio::time::timeout(PATIENCE, follows).await.unwrap();
    assert_eq!((&*nodes[1].send(GET).await.body, backend.calls.count()), ("call 3", 3));
}

#[tokio::test]
async fn a_private_answer_never_reaches_redis() {
    let (redis, backend) = (Redis::start().unwrap(), Backend::answering("200 | set-cookie: id=secret-{n}"));
    let mut monitor = Monitor::start(&redis).await;

    let answers = crowd(&nodes(2, &redis, &backend).await, &backend, &[GET; 10]).await;
    let commands = monitor.commands(&redis).await;
    assert_eq!(distinct_bodies(&answers), 20);
    assert!(commands.contains("EVALSHA") && !commands.contains("secret") && !commands.contains("call 1"));
}

#[tokio::test]
async fn nothing_of_a_request_reaches_redis_in_the_clear() {
    let (redis, backend) = (Redis::start().unwrap(), Backend::answering("200 | vary: accept"));
    let mut monitor = Monitor::start(&redis).await;
    let keyed = || cache().key_header("authorization").key_cookie("id").key_by(|_| Some("secret"));
    let ((cache, one), (_, other)) =
        (join(&redis, &backend, keyed()).await, join(&redis, &backend, keyed()).await);

    let path = format!("/secret/{}", "long".repeat(500));
    for accept in ["secret-1", "secret-2"] {
        let line = format!(
            "GET {path}?secret | host: secret.test | authorization: secret | cookie: id=secret | x-a: secret | accept: {accept}"
        );
        assert_eq!(one.send(&line).await.body, other.send(&line).await.body);
    }
    cache.invalidate(&path).await;
    cache.invalidate_tag("secret").await;

    let commands = monitor.commands(&redis).await;
    assert!(commands.contains("call 1") && commands.contains("call 2"), "the monitor shows what is stored");
    assert!(!commands.contains("secret") && !commands.contains("longlong"));
}
