//! Which answers are failures, and what the breaker, the limit and a stale copy make of them.

use crate::rig::*;
use futures_util::future::join_all;
use std::time::Duration;
use tonic::Code;
use tower::{Layer, ServiceExt};
use tower_stampede::{CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer};

const UNAVAILABLE_IN_TRAILERS: Script = Script { trailers: &[("grpc-status", "14")], ..OK };

#[tokio::test]
async fn the_servers_failures_open_the_circuit_and_the_callers_errors_do_not() {
    for side in SIDES {
        for (script, code, calls) in [
            (failing(Code::Unavailable), Code::Unavailable, 3),
            (UNAVAILABLE_IN_TRAILERS, Code::Unavailable, 3),
            (failing(Code::Internal), Code::Internal, 3),
            (failing(Code::InvalidArgument), Code::InvalidArgument, 100),
            (failing(Code::NotFound), Code::NotFound, 100),
        ] {
            let (shop, breaker) = (Shop::saying(script), CircuitBreakerLayer::grpc().consecutive_failures(3));
            let preset = preset(&cache().build()).breaker(|breaker| breaker.consecutive_failures(3));
            for client in [shop.behind(side, &breaker), shop.behind(side, &preset)] {
                let before = shop.calls.count();
                for id in 0..100 {
                    assert_eq!(client.get(id).await, Err(if id < calls { code } else { Code::Unavailable }));
                }
                assert_eq!((shop.calls.count() - before) as u64, calls, "{side:?}: {script:?}");
            }
            assert_eq!(breaker.state_of("/shop.Catalog/UpdateProduct"), CircuitState::Closed);
        }
    }
}

#[tokio::test]
async fn waiters_share_an_absence_or_a_failure_and_only_the_absence_is_stored() {
    for side in SIDES {
        for (script, code, then) in [
            (failing(Code::NotFound), Code::NotFound, Err(Code::NotFound)),
            (Script { trailers: &[("grpc-status", "5")], ..OK }, Code::NotFound, Err(Code::NotFound)),
            (failing(Code::Internal), Code::Internal, Ok(2)),
            (UNAVAILABLE_IN_TRAILERS, Code::Unavailable, Ok(2)),
        ] {
            let shop = Shop::saying(script);
            let client = shop.cached(side);
            let answers = client.crowd(&shop, 20).await;
            assert_eq!(answers.iter().map(gist).collect::<Vec<_>>(), [Err(code); 20], "{side:?}: {script:?}");

            shop.now_says(OK);
            assert_eq!(client.get(1).await, then, "{side:?}: {script:?}");
        }
    }
}

#[tokio::test]
async fn a_stale_copy_hides_a_failure_but_no_definite_answer_and_no_invalidation() {
    let down = failing(Code::Unavailable);
    for side in SIDES {
        for (script, invalidated, first, then) in [
            (down, false, Ok(1), Ok(1)),
            (UNAVAILABLE_IN_TRAILERS, false, Ok(1), Ok(1)),
            (failing(Code::NotFound), false, Err(Code::NotFound), Err(Code::NotFound)),
            (failing(Code::PermissionDenied), false, Err(Code::PermissionDenied), Err(Code::Unavailable)),
            (down, true, Err(Code::Unavailable), Err(Code::Unavailable)),
        ] {
            let (cache, shop) = (cache().build(), Shop::default());
            let client = shop.behind(side, &preset(&cache).stale_if_error(MINUTE));
            client.get(1).await.unwrap();
            if invalidated { cache.invalidate_all() } else { cache.expire_all() }.await;

            shop.now_says(script);
            assert_eq!(client.get(1).await, first, "{side:?}: {script:?}");
            shop.now_says(down);
            assert_eq!(client.get(1).await, then, "{side:?}: {script:?}");
        }
    }
}

#[tokio::test]
async fn a_stream_that_fails_counts_for_the_breaker_and_a_long_one_does_not() {
    for side in SIDES {
        for (script, state) in [(failing(Code::Unavailable), CircuitState::Open), (OK, CircuitState::Closed)]
        {
            let slow = Duration::from_secs(1);
            let layer =
                preset(&cache().build()).breaker(|breaker| breaker.consecutive_failures(1).slow_call(slow));
            let mut client = Shop::saying(script).behind(side, &layer);

            let mut stream = client.stub.watch_products(WatchProductsRequest {}).await.unwrap().into_inner();
            let read = async { while let Ok(Some(_)) = stream.message().await {} };
            assert_eq!(tokio::time::timeout(slow * 2, read).await.is_ok(), script.error.is_some());
            drop(stream);
            assert_eq!((client.get(1).await.err(), layer.circuit_state()), (script.error, state), "{side:?}");
        }
    }
}

#[tokio::test]
async fn the_limit_sheds_with_resource_exhausted_and_can_count_open_streams() {
    for side in SIDES {
        let (shop, limit) =
            (Shop::default(), ConcurrencyLimitLayer::grpc().max(1).queue(0).hold_until_body_ends());
        let mut client = shop.behind(side, &limit);

        let stream = client.stub.watch_products(WatchProductsRequest {}).await.unwrap();
        assert_eq!(client.get(1).await, Err(Code::ResourceExhausted), "{side:?}");
        drop(stream);
        until("the stream's permit", || limit.state().in_flight == 0).await;
        assert_eq!([client.get(1).await, client.get(1).await], [Ok(2), Ok(3)], "{side:?}");
    }
}

#[tokio::test]
async fn a_shed_call_is_not_stored_and_hits_go_on() {
    for side in SIDES {
        let shop = Shop::default();
        let client = shop.behind(side, &preset(&cache().build()).limit(|limit| limit.max(1).queue(0)));
        client.get(1).await.unwrap();
        shop.calls.hold();
        let running = client.start([get(2)]).await;

        assert_eq!([client.get(1).await, client.get(3).await], [Ok(1), Err(Code::ResourceExhausted)]);
        shop.calls.release();
        running.await.unwrap();
        assert_eq!(client.get(3).await, Ok(3), "{side:?}");
    }
}

#[tokio::test]
async fn a_server_that_is_down_is_unavailable_to_leader_and_waiters() {
    let port = testkit::Port::reserve().unwrap();
    let channel =
        tonic::transport::Channel::from_shared(format!("http://{}", port.addr())).unwrap().connect_lazy();
    let client = CatalogClient::new(preset(&cache().build()).layer(channel));

    let calls = (0..5).map(async |_| gist(&client.clone().get_product(get(1)).await));
    assert_eq!(futures_util::future::join_all(calls).await, [Err(Code::Unavailable); 5]);
}

#[tokio::test]
async fn a_plain_http_route_on_a_grpc_server_is_not_failing_for_want_of_trailers() {
    let breaker = CircuitBreakerLayer::grpc().consecutive_failures(1);
    let app = axum::Router::new().fallback(async || "ok").layer(breaker.clone());
    let response = app.oneshot(http::Request::new(String::new())).await.unwrap();
    assert_eq!(axum::body::to_bytes(response.into_body(), 2).await.unwrap(), "ok");
    assert_eq!(breaker.state(), CircuitState::Closed);
}

#[tokio::test]
async fn a_dropped_probe_and_then_a_hung_one_leave_the_circuit_open() {
    let moment = Duration::from_millis(100);
    let breaker = CircuitBreakerLayer::grpc().consecutive_failures(1).cooldown(moment).slow_call(moment * 5);
    let breaker = breaker.circuit_by(|_: &http::Request<tonic::body::Body>| None);
    let shop = Shop::saying(failing(Code::Unavailable));
    let mut client = shop.behind(Side::Client, &breaker);
    client.get(1).await.unwrap_err();
    shop.now_says(OK);
    until("the cooldown's end", || breaker.state() == CircuitState::HalfOpen).await;

    drop(client.stub.watch_products(WatchProductsRequest {}).await.unwrap());
    shop.calls.hold();
    let _hung = client.start([get(1)]).await;
    shop.calls.reach(3).await;
    tokio::time::sleep(moment * 12).await;
    assert_ne!(breaker.state(), CircuitState::Closed);
}

#[tokio::test]
async fn a_servers_own_timeout_is_a_failure_that_waiters_share() {
    let (shop, (incoming, channel)) = (Shop::default(), socket());
    shop.calls.hold();
    let mut server = tonic::transport::Server::builder().timeout(Duration::from_millis(200));
    tokio::spawn(server.add_service(CatalogServer::new(shop.clone())).serve_with_incoming(incoming));
    let layer = preset(&cache().build());
    let client = CatalogClient::new(layer.layer(channel));
    let call = async |id| gist(&client.clone().get_product(get(id)).await);

    assert_eq!(join_all([1; 30].map(call)).await, [Err(Code::Cancelled); 30]);
    assert_eq!(shop.calls.count(), 1);
    // These five rounds of 200 ms make the outage long enough to open the circuit.
    for round in 1..=5 {
        join_all([2 * round, 2 * round + 1].map(call)).await;
    }
    assert_eq!(layer.circuit_state(), CircuitState::Open);
}

#[tokio::test]
async fn a_proxys_429_pauses_its_key_and_the_stale_copy_serves() {
    let (shop, cache) = (Shop::default(), cache().build());
    let (incoming, to_proxy) = socket();
    let (proxy_calls, refuse) = (Calls::default(), [("retry-after", "30")]);
    let calls = proxy_calls.clone();
    let proxy = axum::Router::new().fallback(async move |headers| {
        calls.enter(&headers).await;
        (http::StatusCode::TOO_MANY_REQUESTS, refuse)
    });
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(proxy, incoming));
    let layer = preset(&cache).stale_if_error(MINUTE);
    CatalogClient::new(layer.layer(shop.channel())).get_product(get(1)).await.unwrap();
    cache.expire_all().await;

    let mut client = CatalogClient::new(layer.layer(to_proxy));
    for _ in 0..150 {
        assert_eq!(gist(&client.get_product(get(1)).await), Ok(1));
        assert_eq!(gist(&client.get_product(get(2)).await), Err(Code::Unavailable));
    }
    assert_eq!(proxy_calls.count(), 2);
}
