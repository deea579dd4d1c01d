//! The layers together and alone, what they count as failure, and what `Cache-Status` says of them.

use crate::rig::*;
use tokio::time::advance;
use tower::ServiceBuilder;
use tower_stampede::{
    Cache, CircuitBreakerLayer, ConcurrencyLimitLayer, NegativeCacheLayer, SingleFlightLayer, SwrLayer,
};

/// The preset, and the five layers stacked by hand: a limit of 2 with no queue, and a breaker that opens at 3.
fn both_stacks(backend: &Backend) -> [Node; 2] {
    let (one, other) = (cache().build(), cache().build());
    let preset =
        preset(&one).limit(|limit| limit.max(2).queue(0)).breaker(|breaker| breaker.consecutive_failures(3));
    let by_hand = ServiceBuilder::new()
        .layer(SwrLayer::new(&other, MINUTE))
        .layer(NegativeCacheLayer::new(&other, secs(10)))
        .layer(SingleFlightLayer::new(&other))
        .layer(CircuitBreakerLayer::http().consecutive_failures(3))
        .layer(ConcurrencyLimitLayer::http().max(2).queue(0));
    [Node::new(backend.router().layer(preset)), Node::new(backend.router().layer(by_hand))]
}

#[tokio::test]
async fn a_crowd_makes_one_call_and_each_answer_says_how_it_was_served() {
    for status in ["200", "404"] {
        let backend = Backend::answering(status);
        for (node, calls) in both_stacks(&backend).into_iter().zip(1..) {
            let node = node.on_http1().await;
            let answers = node.crowd(&backend, ["GET /a"; 30]).await;
            assert_eq!(
                (served(&answers, "fwd=miss; stored"), served(&answers, "fwd=miss; collapsed")),
                (1, 29)
            );
            assert_eq!(node.send("GET /a").await.header("cache-status"), "test; hit; detail=memory");
            assert_eq!(backend.calls.count(), calls);
        }
    }
}

#[tokio::test]
async fn a_bypass_is_reported_once_by_a_stack() {
    for node in both_stacks(&Backend::answering("200")) {
        assert_eq!(node.send("GET /a | cookie: a").await.served(), "fwd=bypass; detail=cookie");
        assert_eq!(node.send("HEAD /a").await.served(), "fwd=bypass; detail=partial");
        assert_eq!(node.send("POST /a").await.served(), "fwd=method");
    }
}

#[tokio::test]
async fn a_shed_call_is_a_503_that_is_not_stored_and_hits_go_on() {
    let backend = Backend::answering("200");
    for node in both_stacks(&backend) {
        let node = node.on_http1().await;
        node.send("GET /hot").await;
        backend.calls.hold();
        let running = node.start(["GET /a", "GET /b"]).await;

        for _ in 0..5 {
            let shed = node.send("GET /c").await;
            assert_eq!(
                (shed.status, &*shed.header("retry-after"), &*shed.header("cache-control")),
                (503, "1", "no-store")
            );
        }
        assert_eq!(node.send("GET /hot").await.status, 200);
        backend.calls.release();
        running.await.unwrap();
        assert_eq!(node.send("GET /c").await.status, 200);
    }
}

#[tokio::test]
async fn server_errors_open_the_circuit_and_client_errors_do_not() {
    for (status, calls) in [(500, 3), (503, 3), (400, 100), (401, 100), (404, 100), (429, 100)] {
        let backend = Backend::answering(&status.to_string());
        for node in both_stacks(&backend) {
            let (node, before) = (node.on_http1().await, backend.calls.count());
            for page in 0..100 {
                let answer = node.send(&format!("GET /{page}")).await;
                let expected = if page < calls { (status, false) } else { (503, true) };
                assert_eq!((answer.status, answer.headers.contains_key("retry-after")), expected);
            }
            assert_eq!(backend.calls.count() - before, calls, "{status}");
        }
    }
}

#[tokio::test]
async fn waiters_share_a_failure_which_is_then_forgotten() {
    for status in [503, 408] {
        let backend = Backend::answering(&status.to_string());
        let node = backend.cached().on_http1().await;
        let answers = node.crowd(&backend, ["GET /a"; 20]).await;
        assert!(answers.iter().all(|answer| answer.gist() == (status, "call 1")), "{status}");
        assert_eq!(node.send("GET /a").await.body, "call 2");
    }
}

#[tokio::test]
async fn a_panicking_handler_answers_everyone_with_a_500() {
    let backend = Backend::new(|_, n| if n == 1 { panic!("on purpose") } else { response("200", "") });
    let node = backend.cached().on_http1().await;
    assert!(node.crowd(&backend, ["GET /a"; 5]).await.iter().all(|answer| answer.status == 500));
    assert_eq!(node.send("GET /a").await.status, 200);
}

#[tokio::test]
async fn requests_that_arrive_as_a_flight_ends_make_no_second_call() {
    let backend = Backend::answering("200");
    let node = backend.cached().on_http2().await;
    for page in 0..30 {
        let line = format!("GET /{page}");
        let staggered = (0..30).map(async |turns| {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            node.send(&line).await
        });
        backend.calls.hold();
        tokio::join!(futures_util::future::join_all(staggered), async {
            while node.arrivals.count() <= page * 31 {
                tokio::task::yield_now().await;
            }
            backend.calls.release();
        });
    }
    assert_eq!(backend.calls.count(), 30);
}

#[tokio::test]
async fn single_flight_alone_coalesces_and_stores_nothing() {
    let (cache, backend) = (cache().build(), Backend::answering("200 | cache-control: max-age=60"));
    let node = Node::new(backend.router().layer(SingleFlightLayer::new(&cache))).on_http1().await;

    let answers = node.crowd(&backend, ["GET /a"; 30]).await;
    assert_eq!(
        (served(&answers, "fwd=miss; detail=unstored"), served(&answers, "fwd=miss; collapsed")),
        (1, 29)
    );
    assert_eq!((&*node.send("GET /a").await.body, cache.stats().entries), ("call 2", 0));
}

#[tokio::test(start_paused = true)]
async fn the_negative_layer_alone_stores_absences_and_nothing_else() {
    for (line, second) in [
        ("404", "call 1"),
        ("410", "call 1"),
        ("200", "call 2"),
        ("503", "call 2"),
        ("404 | set-cookie: a", "call 2"),
    ] {
        let backend = Backend::answering(line);
        let node = Node::new(backend.router().layer(NegativeCacheLayer::new(&cache().build(), secs(10))));
        assert_eq!(node.send_each(["GET /a"; 2]).await, ["call 1", second], "{line}");
        advance(secs(11)).await;
        assert_ne!(node.send("GET /a").await.body, second, "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn cache_status_keeps_the_members_of_caches_nearer_the_backend() {
    let (cache, backend) = (cache().build(), Backend::answering("200 | cache-status: origin; hit"));
    let outer_single_flight = backend.router().layer(preset(&cache)).layer(SingleFlightLayer::new(&cache));
    let node = Node::new(outer_single_flight);

    let answers = node.crowd(&backend, ["GET /a"; 3]).await;
    assert_eq!(served(&answers, "origin; hit, fwd=miss; collapsed"), 2);
    assert_eq!(backend.behind(&cache).send("GET /a").await.served(), "origin; hit, hit; detail=memory");
}

#[tokio::test]
async fn any_name_makes_a_valid_cache_status() {
    for (name, member) in [("shop-v2", "shop-v2"), ("a b;\"", "a%20b%3B%22"), ("2nd", "\"2nd\"")] {
        let answer = Backend::answering("200").behind(&Cache::http(name).build()).send("PUT /a").await;
        assert_eq!(answer.header("cache-status"), format!("{member}; fwd=method"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_answered_403_and_then_hangs_has_a_deadline_and_frees_its_permit() {
    let (backend, layer) = (Backend::answering("403"), preset(&cache().load_timeout(secs(5)).build()));
    let node = Node::new(backend.router().layer(layer.clone()));
    node.send("GET /a").await;
    backend.calls.hold();
    assert_eq!((node.send("GET /a").await.status, layer.limit_state().in_flight), (504, 0));

    assert!(tokio::time::timeout(secs(1), node.send("GET /a")).await.is_err());
    until("the load has ended with its caller", || layer.limit_state().in_flight == 0).await;
    assert_eq!(backend.calls.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_response_is_not_stored_although_a_task_is_spawned_in_between() {
    use axum::{extract::Request, middleware::Next};
    use tower::Layer;
    let (primary, limit) = (Backend::answering("200"), tower_stampede::ConcurrencyLimitLayer::http);
    let replica = limit().layer(axum::routing::get("from the replica"));
    let spawn = async |request: Request, next: Next| tokio::spawn(next.run(request)).await.unwrap();
    let app = primary
        .router()
        .layer(limit().max(1).queue(0).fallback(replica))
        .layer(axum::middleware::from_fn(spawn));
    let node = Node::new(app.layer(preset(&cache().build())));

    primary.calls.hold();
    let busy = node.start(["GET /busy"]).await;
    primary.calls.reach(1).await;
    assert_eq!(node.send("GET /a").await.body, "from the replica");
    primary.calls.release();
    busy.await.unwrap();
    assert_eq!(node.send_each(["GET /a", "GET /busy"]).await, ["call 2", "call 1"]);
}
