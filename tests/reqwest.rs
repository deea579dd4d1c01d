//! The reqwest middleware, against a server on a socket.

#[allow(dead_code)]
#[path = "http/rig.rs"]
mod rig;
#[allow(dead_code)]
#[path = "http/shared.rs"]
mod shared;

use axum::{Router, body::Body, routing::any};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderMap, header};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use rig::*;
use std::{io, time::Duration};
use testkit::{Port, Redis};
use tokio::time::sleep;
use tower_stampede::{Cache, Error, Http, StampedeLayer, StampedeMiddleware};

fn plain() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

fn client_of(stampede: StampedeLayer<Http>, http: reqwest::ClientBuilder) -> ClientWithMiddleware {
    let http = http.build().unwrap();
    ClientBuilder::new(http.clone()).with(StampedeMiddleware::new(stampede, http)).build()
}

fn client(cache: &Cache<Http>) -> ClientWithMiddleware {
    client_of(preset(cache), plain())
}

async fn serve(app: Router) -> String {
    format!("http://{}", Node::new(app).on_http1().await.address())
}

async fn text(client: &ClientWithMiddleware, url: &str) -> String {
    client.get(url).send().await.unwrap().text().await.unwrap()
}

fn own_error(error: &reqwest_middleware::Error) -> Option<&Error> {
    let reqwest_middleware::Error::Middleware(error) = error else { return None };
    error.downcast_ref()
}

#[tokio::test]
async fn a_crowd_makes_one_call_for_a_value_and_for_an_absence() {
    for status in [200, 404] {
        let backend = Backend::answering(&format!("{status} | x-kept: 1"));
        let (url, client) = (serve(backend.router()).await + "/a?b=1#part", client(&cache().build()));
        let mut responses = join_all((0..50).map(|_| client.get(&url).send())).await;
        responses.push(client.get(&url).send().await);
        for response in responses.into_iter().map(Result::unwrap) {
            assert_eq!(
                (response.status().as_u16(), response.url().as_str(), response.content_length()),
                (status, &*url, Some(6))
            );
            assert_eq!(response.headers()["x-kept"], "1");
            assert_eq!(response.text().await.unwrap(), "call 1");
        }
    }
}

#[tokio::test]
async fn a_stale_copy_stands_in_for_a_failure() {
    let (backend, cache) = (Backend::answering("200"), cache().build());
    let (url, client) =
        (serve(backend.router()).await, client_of(preset(&cache).stale_if_error(MINUTE), plain()));
    text(&client, &url).await;
    cache.expire_all().await;
    backend.now_answers("503");
    assert_eq!((text(&client, &url).await, backend.calls.count()), ("call 1".into(), 2));
}

#[tokio::test]
async fn a_dead_host_opens_its_own_circuit() {
    let (dead, alive) = (Port::reserve().unwrap(), serve(Backend::answering("200").router()).await);
    let client =
        client_of(preset(&cache().build()).breaker(|breaker| breaker.consecutive_failures(2)), plain());
    let fail = async |path| client.get(format!("http://{}/{path}", dead.addr())).send().await.unwrap_err();
    assert!(fail(1).await.is_connect() && fail(2).await.is_connect());
    assert!(matches!(own_error(&fail(3).await), Some(Error::CircuitOpen { .. })));
    assert_eq!(text(&client, &alive).await, "call 1");
}

#[tokio::test]
async fn the_limit_sheds_with_an_error() {
    let backend = Backend::answering("200");
    let url = serve(backend.router()).await;
    let client = client_of(preset(&cache().build()).limit(|limit| limit.max(1).queue(0)), plain());
    backend.calls.hold();
    tokio::spawn(client.get(format!("{url}/a")).send());
    backend.calls.reach(1).await;
    assert!(matches!(
        own_error(&client.get(format!("{url}/b")).send().await.unwrap_err()),
        Some(Error::Shed)
    ));
}

#[tokio::test]
async fn clients_with_other_default_credentials_never_share_an_entry() {
    let url = serve(Backend::echoing("authorization", "200").router()).await;
    for cache in [cache().build(), cache().public().trust_vary().ignore_header("*").build()] {
        for user in ["ada", "bob"] {
            let headers = HeaderMap::from_iter([(header::AUTHORIZATION, user.parse().unwrap())]);
            let client = client_of(preset(&cache), plain().default_headers(headers));
            assert_eq!([text(&client, &url).await, text(&client, &url).await], [user; 2]);
        }
        assert_eq!(cache.stats().memory_hits, 2);
    }
}

#[tokio::test]
async fn a_requests_own_credentials_bypass() {
    let (url, client) =
        (serve(Backend::echoing("authorization", "200").router()).await, client(&cache().build()));
    for user in ["ada", "bob"] {
        assert_eq!(
            client.get(&url).bearer_auth(user).send().await.unwrap().text().await.unwrap(),
            format!("Bearer {user}")
        );
    }
    assert_eq!(text(&client, &url).await, "");
}

/// `/latest` leads to a page that may be kept for a year.
fn redirecting() -> Backend {
    Backend::new(|request, n| match request.uri.path() {
        "/latest" => response("302 | location: /v1", ""),
        _ => response(
            "200 | cache-control: max-age=31536000 | stampede-final-url: http://forged.test/",
            format!("call {n}"),
        ),
    })
}

#[tokio::test]
async fn nodes_share_entries_if_they_are_told_to() {
    let (redis, url) = (Redis::start().unwrap(), serve(Backend::answering("200").router()).await);
    for (name, body) in [("rates", "call 1"), ("rates", "call 1"), ("other", "call 2")] {
        let (cache, http) =
            (cache().redis(redis.url()).unwrap().redis_budget(PATIENCE).build(), plain().build().unwrap());
        assert!(cache.ready().await);
        let client = ClientBuilder::new(http.clone())
            .with(StampedeMiddleware::new(preset(&cache), http).shared_as(name))
            .build();
        assert_eq!(text(&client, &url).await, body);
        cache.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_redirected_answer_reaches_its_waiters_with_its_url_and_is_not_stored() {
    let (url, client) = (serve(redirecting().router()).await, client(&cache().build()));
    let (latest, v1) = (format!("{url}/latest"), format!("{url}/v1"));
    for response in join_all((0..3).map(|_| client.get(&latest).send())).await.into_iter().map(Result::unwrap)
    {
        assert_eq!((response.url().as_str(), response.headers().get("stampede-final-url")), (&*v1, None));
        assert_eq!(response.text().await.unwrap(), "call 2");
    }
    assert_eq!(
        [text(&client, &latest).await, text(&client, &v1).await, text(&client, &v1).await],
        ["call 4", "call 5", "call 5"]
    );
    assert_eq!(client.get(&v1).send().await.unwrap().url().as_str(), v1);
}

#[tokio::test]
async fn a_write_that_is_redirected_invalidates_both_paths_whatever_it_ends_with() {
    let backend = Backend::new(|request, n| match (request.method.as_str(), request.uri.path()) {
        ("POST", _) => response("303 | location: /list", ""),
        (_, path) => response(if path == "/list" { "404" } else { "200" }, format!("call {n}")),
    });
    let (url, client) = (serve(backend.router()).await, client(&cache().build()));
    let read =
        async || [text(&client, &format!("{url}/item")).await, text(&client, &format!("{url}/list")).await];
    read().await;
    client.post(format!("{url}/item")).send().await.unwrap();
    assert_eq!(read().await, ["call 5", "call 6"]);
}

const SHORT: Duration = Duration::from_millis(50);

#[tokio::test]
async fn a_waiter_outlasts_its_leaders_timeout_and_its_own_overrides_the_clients() {
    let backend = Backend::answering("200");
    let (url, client) =
        (serve(backend.router()).await, client_of(preset(&cache().build()), plain().timeout(SHORT)));
    backend.calls.hold();
    let impatient = tokio::spawn(client.get(&url).timeout(SHORT).send());
    let patient = tokio::spawn(client.get(&url).timeout(PATIENCE).send());
    let error = impatient.await.unwrap().unwrap_err();
    assert!(error.is_timeout() && error.url().is_some(), "{error:?}");

    sleep(3 * SHORT).await;
    backend.calls.release();
    assert_eq!(patient.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_timeout_frees_the_limit_and_is_a_timeout_for_every_waiter() {
    let backend = Backend::answering("200");
    let (url, stampede) = (serve(backend.router()).await, preset(&cache().build()));
    backend.calls.hold();
    for (of_the_client, of_the_request) in [(SHORT, None), (PATIENCE, Some(SHORT))] {
        let client = client_of(stampede.clone(), plain().timeout(of_the_client));
        let send = |_| {
            of_the_request.into_iter().fold(client.get(&url), |request, time| request.timeout(time)).send()
        };
        assert!(
            join_all((0..3).map(send)).await.iter().all(|answer| answer.as_ref().unwrap_err().is_timeout())
        );
        let freed = until("the limit to be free", || stampede.limit_state().in_flight == 0);
        tokio::time::timeout(secs(5), freed).await.unwrap();
    }
}

#[tokio::test]
async fn a_stream_flows_until_the_requests_timeout() {
    let endless =
        || Body::from_stream(stream::iter([io::Result::Ok(Bytes::from("first"))]).chain(stream::pending()));
    let url = serve(
        Backend::new(move |_, _| response("200 | content-type: text/event-stream", endless())).router(),
    )
    .await;
    let mut response = client(&cache().build()).get(url).timeout(secs(1)).send().await.unwrap();
    assert_eq!(response.chunk().await.unwrap().unwrap(), "first");
    assert!(response.chunk().await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn bodies_of_requests_arrive_and_a_write_invalidates_its_path() {
    let (url, cache) = (serve(Router::new().fallback(any(async |body: String| body))).await, cache().build());
    let client = client(&cache);
    let streamed = |text: &'static str| {
        reqwest::Body::wrap(http_body_util::StreamBody::new(stream::iter([io::Result::Ok(
            http_body::Frame::data(Bytes::from(text)),
        )])))
    };
    text(&client, &url).await;
    for request in
        [client.get(&url).body("one"), client.put(&url).body("one"), client.put(&url).body(streamed("one"))]
    {
        assert_eq!(request.send().await.unwrap().text().await.unwrap(), "one");
    }
    client.get(&url).body(streamed("one")).send().await.unwrap();
    text(&client, &url).await;
    let stats = cache.stats();
    assert_eq!((stats.bypasses, stats.misses, stats.memory_hits), (4, 2, 0));
}

#[tokio::test]
async fn an_impatient_caller_opens_no_circuit_for_the_others() {
    let backend = Backend::answering("200");
    let url = serve(backend.router()).await;
    let client =
        client_of(preset(&cache().build()).breaker(|breaker| breaker.consecutive_failures(2)), plain());
    backend.calls.hold();
    for path in 0..4 {
        assert!(client.get(format!("{url}/{path}")).timeout(SHORT).send().await.unwrap_err().is_timeout());
    }
    backend.calls.release();
    assert_eq!(client.get(&url).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_waiter_outlasts_a_leader_that_times_out_during_the_body() {
    let backend = Backend::new(|_, n| match n {
        1 => response("200", Body::from_stream(stream::pending::<io::Result<Bytes>>())),
        _ => response("200", "whole"),
    });
    let (url, client) = (serve(backend.router()).await, client(&cache().build()));
    let (_, patient) = tokio::join!(biased; client.get(&url).timeout(4 * SHORT).send(), text(&client, &url));
    assert_eq!(patient, "whole");
}

#[tokio::test]
async fn a_write_that_is_redirected_to_itself_invalidates_although_that_fails() {
    let backend = Backend::new(|_, n| {
        response(["200", "303 | location: /cart", "500", "200"][n - 1], format!("call {n}"))
    });
    let (url, client) = (serve(backend.router()).await + "/cart", client(&cache().build()));
    text(&client, &url).await;
    assert_eq!(client.post(&url).send().await.unwrap().status(), 500);
    assert_eq!(text(&client, &url).await, "call 4");
}

#[tokio::test]
async fn a_write_that_a_gateway_gave_up_on_is_invalidated_again() {
    let backend = Backend::answering("504");
    let (url, client) = (serve(backend.router()).await, client(&cache().build()));
    client.put(&url).send().await.unwrap();
    backend.now_answers("200");
    assert_eq!([text(&client, &url).await, text(&client, &url).await], ["call 2"; 2]);
    sleep(Duration::from_millis(1500)).await;
    assert_eq!(text(&client, &url).await, "call 3");
}

#[tokio::test]
async fn a_call_that_outlasts_the_default_load_timeout_is_served_within_its_own() {
    let backend = Backend::answering("200");
    let (url, client) = (serve(backend.router()).await, client(&cache().build()));
    backend.calls.hold();
    let respond_late = async {
        backend.calls.reach(1).await;
        tokio::time::pause();
        sleep(secs(32)).await;
        tokio::time::resume();
        backend.calls.release();
    };
    let (response, ()) = tokio::join!(client.get(&url).timeout(secs(120)).send(), respond_late);
    assert_eq!(response.unwrap().text().await.unwrap(), "call 1");
}

#[derive(Clone)]
struct UserId(u64);

#[tokio::test]
async fn rules_see_the_requests_extensions_and_an_unknown_one_causes_no_bypass() {
    let backend = Backend::answering("200");
    let cache = cache()
        .user_by(|head| head.extensions.get::<UserId>().map(|user| user.0))
        .bypass_if(|head| head.extensions.get::<bool>() == Some(&true))
        .ignore_header("authorization");
    let (url, client) = (serve(backend.router()).await, client(&cache.build()));
    for (user_id, bypasses, expected_body) in
        [(1, false, "call 1"), (2, false, "call 2"), (1, false, "call 1"), (1, true, "call 3")]
    {
        let request =
            client.get(&url).bearer_auth(user_id).with_extension(UserId(user_id)).with_extension(bypasses);
        assert_eq!(request.send().await.unwrap().text().await.unwrap(), expected_body);
    }
}

#[tokio::test]
async fn the_programs_own_referer_and_user_agent_are_sent_and_may_be_echoed() {
    for name in ["referer", "user-agent"] {
        let backend = Backend::echoing(name, "200");
        let (url, client) = (serve(backend.router()).await, client(&cache().build()));
        for _ in 0..2 {
            let response = client.get(&url).header(name, "https://app.test").send().await.unwrap();
            assert_eq!(response.text().await.unwrap(), "https://app.test");
        }
        assert_eq!(backend.calls.count(), 1);
    }
}
