//! A backend that is really down opens the circuit, and one that fails for a key or asks for a pause is left alone.

use crate::rig::*;
use axum::{Router, body::Body, routing::get};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};
use tower_stampede::{CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, StampedeLayer};

#[tokio::test(start_paused = true)]
async fn an_outage_opens_the_circuit_of_a_cold_node_and_of_a_warm_one() {
    // An answer of `None` never comes, so its load times out after 2 s.
    for (answer, is_warm, most_seconds) in [
        (Some("500"), true, 1),
        (Some("503"), false, 1),
        (Some("408"), true, 1),
        (None, false, 3),
        (None, true, 3),
    ] {
        let (backend, cache) = (Backend::answering("200"), cache().load_timeout(secs(2)).build());
        let layer = StampedeLayer::new(&cache, secs(5));
        let node = Node::new(backend.router().layer(layer.clone()));
        if is_warm {
            for page in 0..50 {
                node.send(&format!("GET /{page}")).await;
            }
            sleep(MINUTE).await;
            node.send("GET /hot").await;
        }
        answer.map_or_else(|| backend.calls.hold(), |line| backend.now_answers(line));
        let start = Instant::now();
        for page in (0..50).cycle().take_while(|_| layer.circuit_state() == CircuitState::Closed) {
            assert!(
                start.elapsed() <= secs(most_seconds) + Duration::from_millis(50),
                "{answer:?}, warm: {is_warm}"
            );
            node.start([format!("GET /{page}"), "GET /hot".into()]).await;
            sleep(Duration::from_millis(20)).await;
        }

        backend.now_answers("200");
        backend.calls.release();
        sleep(secs(10)).await;
        assert_eq!((node.send("GET /new").await.status, layer.circuit_state()), (200, CircuitState::Closed));
    }
}

#[tokio::test]
async fn refused_connections_open_the_circuit() {
    // It is bound, so that nothing else gets its port, and does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let layer = StampedeLayer::new(&cache().build(), MINUTE);
    let client = layer.layer(Client::builder(TokioExecutor::new()).build_http::<Body>());
    let start = Instant::now();
    for page in (0..).take_while(|_| layer.circuit_state() == CircuitState::Closed) {
        assert!(page <= 10, "ten keys have failed, over a second");
        let line = format!("GET http://{}/{page}", socket.local_addr().unwrap());
        sleep(Duration::from_millis(110)).await;
        client.clone().oneshot(request(&line)).await.unwrap_err();
    }
    assert!(start.elapsed() >= secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_breaker_counts_every_failure_whatever_the_page() {
    let breaker = CircuitBreakerLayer::http();
    let payments = breaker.layer(Backend::answering("500").router());
    let page = async move || {
        payments.oneshot(request("GET /pay")).await.unwrap();
        [("cache-control", "no-store")]
    };
    let node = Node::new(Router::new().route("/", get(page)).layer(preset(&cache().build())));
    node.send_each(["GET /"; 10]).await;
    assert_eq!(breaker.state(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_keeps_failing_is_backed_off_until_it_is_invalidated() {
    let (backend, cache) = (Backend::answering("500"), cache().build());
    let node = backend.behind(&cache);
    // Retries reach the backend for a second: three at once, and the rest after ever longer pauses.
    let start = Instant::now();
    assert_eq!(node.send_each(["GET /a"; 4]).await, [1, 2, 3, 4].map(|call| format!("call {call}")));
    assert_eq!(start.elapsed(), Duration::ZERO);
    while start.elapsed() < secs(1) {
        assert_eq!(node.send("GET /a").await.served(), "fwd=miss; detail=failed");
    }
    assert_eq!(
        (backend.calls.count(), &*node.send("GET /a").await.served()),
        (10, "fwd=miss; detail=backed-off")
    );
    for _ in 0..2000 {
        assert_eq!(node.send("GET /a").await.status, 500);
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(backend.calls.count(), 17);

    backend.now_answers("200");
    cache.invalidate("/a").await;
    assert_eq!(node.send("GET /a").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_429_with_retry_after_pauses_its_key_and_stale_copies_serve() {
    let (backend, cache) = (Backend::answering("200"), cache().build());
    for (layer, path, status) in [
        (preset(&cache), "GET /none", 429),
        (preset(&cache).stale_if_error(MINUTE), "GET /on-error", 200),
        (preset(&cache).stale_while_revalidate(MINUTE), "GET /stale", 200),
    ] {
        let node = Node::new(backend.router().layer(layer));
        backend.now_answers("200");
        node.send(path).await;
        sleep(MINUTE).await;
        backend.now_answers("429 | retry-after: 2 | cache-control: no-store");
        let before = backend.calls.count();
        for _ in 0..300 {
            let answer = node.send(path).await;
            assert_eq!((answer.status, answer.headers.contains_key("retry-after")), (status, status == 429));
            sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(backend.calls.count() - before, 2, "{path}");
    }
}

#[tokio::test]
async fn a_429_for_a_load_without_its_callers_address_pauses_nothing() {
    let backend = Backend::answering("429 | retry-after: 60");
    let node = backend.cached().on_axum().await;
    assert_eq!(node.send("GET /a").await.status, 429);
    backend.now_answers("200");
    assert_eq!(node.send("GET /a").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_rejection_says_whether_the_circuit_or_the_limit_made_it() {
    let backend = Backend::answering("503");
    let breaker = |breaker: CircuitBreakerLayer<_>| breaker.consecutive_failures(1);
    let limit = |limit: ConcurrencyLimitLayer<_>| limit.max(1).queue(0);
    let preset = preset(&cache().build()).breaker(breaker).limit(limit);
    let alone = (breaker(CircuitBreakerLayer::http()), limit(ConcurrencyLimitLayer::http()));
    for (app, name) in [(backend.router().layer(preset), "test"), (backend.router().layer(alone), "stampede")]
    {
        let node = Node::new(app);
        let rejections = async || {
            let answers = [node.send("GET /b").await, node.send("GET /b | authorization: Bearer b").await];
            answers.map(|answer| answer.header("cache-status"))
        };
        backend.calls.hold();
        let running = node.start(["GET /a"]).await;
        assert_eq!(rejections().await, [(); 2].map(|()| format!("{name}; detail=shed")));
        backend.calls.release();
        running.await.unwrap();
        assert_eq!(rejections().await, [(); 2].map(|()| format!("{name}; detail=circuit-open")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_for_one_kind_of_client_pauses_the_key_for_no_other() {
    for line in ["500", "429 | retry-after: 60"] {
        let backend = Backend::new(move |request, _| {
            response(if request.headers["user-agent"] == "bot" { line } else { "200" }, "")
        });
        let node = backend.cached();
        node.send_each(["GET /a | user-agent: bot"; 20]).await;
        assert_eq!(node.send("GET /a | user-agent: bot").await.served(), "fwd=miss; detail=backed-off");
        assert_eq!(node.send("GET /a | user-agent: browser").await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_url_does_not_keep_the_circuit_of_a_recovered_backend_open() {
    let bad_lines: [fn(u32) -> String; 2] = [|_| "GET /502".into(), |n| format!("GET /500?{n}")];
    for bad in bad_lines {
        let backend = Backend::new(|request, _| response(&request.uri.path()[1..], ""));
        let layer = StampedeLayer::new(&cache().build(), MINUTE);
        let node = Node::new(backend.router().layer(layer.clone()));
        for page in 0..=10 {
            sleep(Duration::from_millis(100)).await;
            node.send(&format!("GET /503?{page}")).await;
        }
        assert_eq!(layer.circuit_state(), CircuitState::Open);
        for tick in 0..600 {
            node.send(&if tick % 50 == 37 { format!("GET /200?{tick}") } else { bad(tick) }).await;
            sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(layer.circuit_state(), CircuitState::Closed, "{}", bad(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_with_one_key_gets_to_its_fallback_and_a_fallbacks_failure_pauses_nothing() {
    let (backend, replica) = (Backend::answering("503"), Backend::answering("429 | retry-after: 60"));
    let layer = StampedeLayer::new(&cache().build(), MINUTE)
        .fallback(ConcurrencyLimitLayer::http().layer(replica.router()));
    let node = Node::new(backend.router().layer(layer));
    let start = Instant::now();
    while node.send("GET /feed").await.status == 503 {
        assert!(start.elapsed() < secs(10));
        sleep(Duration::from_millis(100)).await;
    }
    backend.now_answers("200");
    sleep(secs(5)).await;
    assert_eq!((replica.calls.count(), node.send("GET /feed").await.status), (1, 200));
}

#[tokio::test(start_paused = true)]
async fn a_very_slow_bypass_does_not_excuse_the_timeouts_of_loads() {
    let (backend, cache) = (Backend::answering("200"), cache().load_timeout(secs(30)).build());
    let layer = StampedeLayer::new(&cache, MINUTE);
    let node = Node::new(backend.router().layer(layer.clone()));
    backend.calls.hold();
    let slow = node.start(["GET /a | authorization: Bearer b"]).await;
    sleep(secs(40)).await;
    backend.calls.allow(1);
    slow.await.unwrap();
    let _earlier = node.start((0..10).map(|page| format!("GET /{page}"))).await;
    sleep(secs(1)).await;
    node.send("GET /later").await;
    assert_eq!(layer.circuit_state(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn bad_logins_and_long_polls_that_disconnect_leave_a_quiet_route_available() {
    for method in ["GET", "POST"] {
        let (backend, layer) = (Backend::answering("500"), StampedeLayer::new(&cache().build(), MINUTE));
        let node = Node::new(backend.router().layer(layer.clone()));
        for attempt in 0..50 {
            node.send(&format!("{method} /login?{attempt}")).await;
            sleep(secs(1)).await;
        }
        backend.calls.hold();
        for poll in 0..12 {
            assert!(
                tokio::time::timeout(secs(15), node.send(&format!("{method} /poll?{poll}"))).await.is_err()
            );
        }
        sleep(MINUTE).await;
        assert_eq!(layer.circuit_state(), CircuitState::Closed);
        backend.now_answers("200");
        backend.calls.release();
        assert_eq!(node.send(&format!("{method} /valid")).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_probes_after_a_fifth_of_the_outage_and_at_least_every_five_seconds() {
    for (outage_seconds, max_millis) in [(2, 410), (10, 2010), (100, 5010)] {
        let backend = Backend::answering("503");
        let node = Node::new(backend.router().layer(StampedeLayer::new(&cache().build(), MINUTE)));
        let recovery = Instant::now() + secs(outage_seconds);
        for page in 0.. {
            if Instant::now() == recovery {
                assert!(backend.calls.count() <= 101 + 35, "{} calls", backend.calls.count());
                backend.now_answers("200");
            }
            if node.send(&format!("GET /{page}")).await.status == 200 {
                break;
            }
            assert!(recovery.elapsed() < Duration::from_millis(max_millis));
            sleep(Duration::from_millis(10)).await;
        }
    }
}
