//! A shared load does not have its caller's address, and a caller whom that harms goes with their own request.

use crate::rig::*;
use axum::{Router, body::Body, extract::ConnectInfo, routing::get};
use http::StatusCode;
use std::{convert::Infallible, net::SocketAddr};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Head, NegativeCacheLayer, SingleFlightLayer};

const INSIDE: &str = "GET /a | x-forwarded-for: 10.0.0.1";
const OUTSIDE: &str = "GET /a | x-forwarded-for: 203.0.113.9";
const NEUTRAL: &str = "192.175.48.100";

/// Answers `refusal` to all but inside callers, which a caller without the header is too.
fn for_insiders(refusal: &'static str) -> Backend {
    Backend::new(move |request, n| match request.headers.get("x-forwarded-for") {
        Some(address) if address != "10.0.0.1" => response(refusal, "refused"),
        _ => response("200", format!("call {n}")),
    })
}

#[tokio::test]
async fn a_page_for_inside_addresses_is_never_shared() {
    for refusal in ["400", "401", "403 | cache-control: max-age=60", "429", "451"] {
        let backend = for_insiders(refusal);
        let coalescing = Node::new(backend.router().layer(SingleFlightLayer::new(&cache().build())));
        for node in [backend.cached(), coalescing] {
            let node = node.on_http1().await;
            let lines = [INSIDE, OUTSIDE, "GET /a", OUTSIDE, INSIDE, OUTSIDE];
            let mut answers = node.crowd(&backend, lines).await;
            for line in lines {
                answers.push(node.send(line).await);
            }
            for (line, answer) in lines.iter().cycle().zip(answers) {
                assert_eq!(answer.status == 200, *line != OUTSIDE, "{refusal}: {line}");
            }
        }
    }
}

#[tokio::test]
async fn a_page_for_inside_connections_is_never_shared() {
    let admin = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| {
        if peer.ip().to_string() == "127.0.0.1" { StatusCode::OK } else { StatusCode::FORBIDDEN }
    };
    let app = Router::new().route("/a", get(admin)).layer(preset(&cache().build()));
    let inside = Node::new(app).on_axum().await;
    let outside = inside.calling_from([127, 0, 0, 2]);
    for _ in 0..3 {
        assert_eq!([inside.send("GET /a").await.status, outside.send("GET /a").await.status], [200, 403]);
    }
}

#[tokio::test]
async fn every_form_of_address_is_made_neutral() {
    for (name, own, neutral) in [
        ("x-forwarded-for", "10.0.0.1,10.0.0.2", "192.175.48.100, 192.175.48.100"),
        ("client-ip", "10.0.0.1:4711", NEUTRAL),
        ("x-client-port", "4711", "49152"),
        ("cloudfront-viewer-address", "10.0.0.1:4711", "192.175.48.100:49152"),
        ("cf-connecting-ipv6", "fd00::1", "2620:4f:8000::100"),
        ("forwarded", "For=\"[::1]\";proto=https, by=a", "For=192.175.48.100;proto=https, by=192.175.48.100"),
    ] {
        let node = Backend::echoing(name, "200").cached();
        assert_eq!(node.send(&format!("GET /a | {name}: {own}")).await.body, neutral);
    }
}

#[tokio::test]
async fn a_refusal_delays_nobody_and_only_a_lasting_one_ends_the_stored_value() {
    for (refusal, then) in [("403", 503), ("429", 200)] {
        let backend = Backend::answering("200 | cache-control: max-age=0, stale-if-error=600");
        let node = backend.cached();
        node.send(OUTSIDE).await;

        backend.now_answers(refusal);
        assert_eq!(node.send(OUTSIDE).await.gist(), (refusal.parse().unwrap(), "call 3"));
        assert_eq!(backend.calls.last("x-forwarded-for").unwrap(), "203.0.113.9");
        backend.now_answers("503");
        assert_eq!((node.send(OUTSIDE).await.status, backend.calls.count()), (then, 4), "{refusal}");
    }
}

#[tokio::test]
async fn a_key_that_becomes_shareable_is_stored_only_from_a_neutral_load() {
    let backend = Backend::echoing("x-forwarded-for", "200 | cache-control: private");
    let node = backend.cached();
    assert_eq!(node.send_each([INSIDE; 2]).await, [NEUTRAL, "10.0.0.1"]);

    backend.now_answers("200");
    assert_eq!(node.send_each([INSIDE, INSIDE, OUTSIDE]).await, ["call 3", "call 4", "call 4"]);
    assert_eq!(backend.calls.last("x-forwarded-for").unwrap(), NEUTRAL);
}

#[tokio::test]
async fn an_answer_that_depends_on_the_address_and_says_so_is_each_callers_own() {
    let by_address = |head: Head<'_>| Some(head.headers.get("x-forwarded-for")?.to_str().ok()?.to_owned());
    for (cache, answer, calls) in [
        (cache(), "200 | vary: x-forwarded-for", 5),
        (cache(), "200 | vary: x-forwarded-for | cache-control: no-store", 5),
        (cache().key_by(by_address), "200", 2),
        (cache().key_header("x-forwarded-for"), "200", 2),
    ] {
        let backend = Backend::echoing("x-forwarded-for", answer);
        let bodies = backend.behind(&cache.build()).send_each([INSIDE, OUTSIDE, INSIDE, OUTSIDE]).await;
        assert_eq!(bodies, ["10.0.0.1", "203.0.113.9", "10.0.0.1", "203.0.113.9"], "{answer}");
        assert_eq!(backend.calls.count(), calls, "{answer}");
    }
}

#[tokio::test]
async fn a_key_by_that_ignores_the_address_leaves_it_neutral() {
    let node = for_insiders("403").behind(&cache().key_by(|_| Some("one tenant")).build());
    assert_eq!([node.send(INSIDE).await.status, node.send(OUTSIDE).await.status], [200, 403]);
}

#[tokio::test]
async fn the_negative_layer_alone_stores_only_neutral_absences() {
    let alone = |backend: &Backend| {
        Node::new(backend.router().layer(NegativeCacheLayer::new(&cache().build(), MINUTE)))
    };
    let missing = Backend::echoing("x-forwarded-for", "404");
    assert_eq!(alone(&missing).send_each([INSIDE, OUTSIDE]).await, [NEUTRAL; 2]);
    assert_eq!(missing.calls.count(), 1);

    assert_eq!(alone(&for_insiders("403")).send_each([INSIDE, OUTSIDE]).await, ["call 2", "refused"]);
}

#[tokio::test(start_paused = true)]
async fn after_refusing_a_leader_that_cannot_be_rebuilt_callers_go_with_their_own_requests() {
    type Opaque = http_body_util::Either<String, String>;
    let backend = for_insiders("403").router();
    let backend =
        service_fn(move |request: http::Request<Opaque>| backend.clone().oneshot(request.map(Body::new)));
    let service = preset(&cache().build()).layer(backend);

    let mut statuses = Vec::new();
    for _ in 0..4 {
        let request = request(INSIDE).map(|_| Opaque::Left(String::new()));
        let response: Result<_, Infallible> = service.clone().oneshot(request).await;
        statuses.push(response.unwrap().status().as_u16());
    }
    assert_eq!(statuses, [403, 200, 200, 200]);
}

#[tokio::test]
async fn a_stored_refusal_is_not_given_to_a_caller_who_has_what_was_missing() {
    let node = for_insiders("403 | cache-control: max-age=60").cached();
    let posing_as_neutral = format!("GET /a | x-forwarded-for: {NEUTRAL}");
    assert_eq!(
        node.send_each([&posing_as_neutral, INSIDE, &posing_as_neutral]).await,
        ["refused", "call 3", "refused"]
    );
}

#[tokio::test]
async fn a_redirect_for_outsiders_is_not_resent_and_reaches_only_the_first_insider() {
    let node = for_insiders("302 | location: /login").cached();
    assert_eq!(node.send_each([INSIDE; 4]).await, ["refused", "call 2", "call 3", "call 4"]);
}

#[tokio::test]
async fn a_backend_that_believes_only_its_own_proxy_does_not_fill_the_cache_with_a_redirect_loop() {
    let node = for_insiders("308 | location: https://shop.test/a").cached().on_http1().await;
    let line = format!("{INSIDE} | x-forwarded-proto: https");
    assert_eq!(node.send_each([&line, &line]).await, ["call 2", "call 4"]);
}
