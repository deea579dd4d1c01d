//! Both layers in Axum servers and around hyper clients.

use crate::backend::{Backend, HANG, Job, ms};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::Path,
    http::{Method, Request, Response, StatusCode},
    routing::{MethodRouter, any, get},
};
use futures_util::{future::join_all, stream};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use std::{io, net::SocketAddr, time::Duration};
use tokio::{net::TcpListener, sync::watch, time::sleep};
use tower::{Layer, ServiceExt};
use tower_stampede::{Cache, CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, Error, StampedeLayer};

fn request(method: Method, uri: &str) -> Request<Body> {
    Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()
}

async fn fetch(app: &Router, path: &str) -> Response<Body> {
    app.clone().oneshot(request(Method::GET, path)).await.unwrap()
}

async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

fn routes() -> Router {
    let echo = get(async |Path(status): Path<u16>| StatusCode::from_u16(status).unwrap());
    Router::new()
        .route("/a/{status}", echo.clone())
        .route("/b/{status}", echo)
        .route("/endless", get(async || Body::from_stream(stream::pending::<io::Result<Bytes>>())))
        .route("/hang", any(async || Backend::default().work(HANG).await.unwrap()))
}

#[tokio::test]
async fn routes_and_connections_share_one_limit() {
    for with_state in [false, true] {
        let backend = Backend::default();
        let (worker, (release, released)) = (backend.clone(), watch::channel(false));
        let handler = get(async move || {
            let (work, mut released) = (worker.work(Job::Succeed(0)), released);
            released.wait_for(|released| *released).await.unwrap();
            work.await.unwrap()
        });
        let limit = ConcurrencyLimitLayer::http().max(5).max_wait(ms(60_000)).overload_wait(ms(60_000));
        let app =
            Router::new().route("/0", handler.clone()).route("/1", handler.clone()).route("/2", handler);
        let app = app.layer(limit.clone());
        let address = serve(if with_state { app.with_state(()) } else { app }).await;

        let client = Client::builder(TokioExecutor::new()).build_http();
        let calls =
            (0..10).map(|n| client.request(request(Method::GET, &format!("http://{address}/{}", n % 3))));
        let (responses, ()) = tokio::join!(join_all(calls), async {
            while backend.calls() + limit.state().queued < 10 {
                sleep(ms(1)).await;
            }
            release.send_replace(true);
        });
        assert!(responses.into_iter().all(|response| response.unwrap().status() == 200));
        assert_eq!((backend.calls(), backend.peak()), (10, 5));
    }
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn server_errors_open_only_their_own_routes_circuit() {
    let breaker = CircuitBreakerLayer::http();
    let app = routes().layer(breaker.clone());
    // Any client can draw the first two.
    for status in [501, 505].repeat(10).into_iter().chain([500, 502, 503, 504]).chain(506..512) {
        assert_eq!(fetch(&app, &format!("/a/{status}")).await.status(), status);
    }
    let rejection = fetch(&app, "/a/200").await;
    assert_eq!(rejection.status(), 503);
    assert_eq!(rejection.headers()["retry-after"], "5");
    assert!(matches!(rejection.extensions().get(), Some(Error::CircuitOpen { .. })));
    assert_eq!(breaker.state_of("/a/{status}"), CircuitState::Open);
    assert_eq!(fetch(&app, "/b/200").await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn failing_writes_leave_reads_alone() {
    let uploads_break = tower::service_fn(async |request: http::Request<()>| match *request.method() {
        http::Method::GET => Ok(http::Response::new(String::new())),
        _ => Err("the client hung up"),
    });
    let service = tower::Layer::layer(&CircuitBreakerLayer::http().consecutive_failures(1), uploads_break);
    let mut statuses = Vec::new();
    for method in ["PUT", "POST", "GET"] {
        let request = http::Request::builder().method(method).uri("http://upstream.test/").body(()).unwrap();
        statuses.push(service.clone().oneshot(request).await.ok().map(|response| response.status().as_u16()));
    }
    assert_eq!(statuses, [None, Some(503), Some(200)]);
}

#[tokio::test(start_paused = true)]
async fn client_errors_shed_calls_and_long_streams_are_not_failures() {
    let breaker = CircuitBreakerLayer::http().consecutive_failures(1).tokio_clock();
    let app = routes().layer(ConcurrencyLimitLayer::http().max(1)).layer(breaker.clone());
    for status in [400, 404].repeat(100) {
        assert_eq!(fetch(&app, &format!("/a/{status}")).await.status(), status);
    }
    let stream = fetch(&app, "/endless").await;
    sleep(Duration::from_secs(3600)).await;
    drop(stream);

    tokio::spawn(app.clone().oneshot(request(Method::GET, "/hang")));
    sleep(ms(1)).await;
    let shed = fetch(&app, "/a/200").await;
    assert_eq!(shed.status(), 503);
    assert!(matches!(shed.extensions().get(), Some(Error::Shed)));
    assert_eq!(breaker.state(), CircuitState::Closed);
}

#[tokio::test]
async fn a_client_has_one_circuit_for_each_upstream() {
    let (broken, healthy) = (serve(routes()).await, serve(routes()).await);
    let breaker = CircuitBreakerLayer::http().consecutive_failures(1).cooldown(Duration::MAX);
    let client = breaker.layer(Client::builder(TokioExecutor::new()).build_http());
    for (upstream, asked, answered) in [(broken, 500, 500), (broken, 200, 503), (healthy, 200, 200)] {
        let call = client.clone().oneshot(request(Method::GET, &format!("http://{upstream}/a/{asked}")));
        assert_eq!(call.await.unwrap().status(), answered);
    }
}

#[tokio::test(start_paused = true)]
async fn the_permit_ends_at_the_head_unless_it_is_held_for_the_body() {
    let at_head = ConcurrencyLimitLayer::http().max(1);
    let _stream = fetch(&routes().layer(at_head.clone()), "/endless").await;
    assert_eq!(at_head.state().in_flight, 0);

    let held = at_head.hold_until_body_ends();
    let app = routes().route("/short", get(async || "body")).layer(held.clone());
    let stream = fetch(&app, "/endless").await;
    assert_eq!(fetch(&app, "/short").await.status(), 503);
    drop(stream);

    let mut body = fetch(&app, "/short").await.into_body();
    assert_eq!(held.state().in_flight, 1);
    http_body_util::BodyExt::collect(&mut body).await.unwrap();
    assert_eq!(held.state().in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn writes_never_reach_the_fallback() {
    let replica =
        ConcurrencyLimitLayer::http().layer(Router::new().fallback(async || StatusCode::NO_CONTENT));
    let app = routes().layer(ConcurrencyLimitLayer::http().max(1).fallback(replica));
    tokio::spawn(app.clone().oneshot(request(Method::GET, "/hang")));
    sleep(ms(1)).await;
    for (method, status) in [(Method::GET, 204), (Method::POST, 503), (Method::DELETE, 503)] {
        assert_eq!(app.clone().oneshot(request(method, "/hang")).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_handler_gets_the_path_parameters_and_is_asked_every_time() {
    let replica = Backend::default();
    let counter = replica.clone();
    let handler: MethodRouter = get(async move |Path(status): Path<u16>| {
        counter.work(Job::Succeed(0)).await.unwrap();
        (StatusCode::from_u16(status).unwrap(), [("cache-control", "max-age=600")])
    });
    let preset = StampedeLayer::new(&Cache::http("test").build(), ms(60_000))
        .breaker(|breaker| breaker.consecutive_failures(1))
        .fallback(ConcurrencyLimitLayer::http().layer(handler));
    let app = routes().layer(preset);
    for status in [500, 200, 200, 404, 404] {
        assert_eq!(fetch(&app, &format!("/a/{status}")).await.status(), status);
    }
    assert_eq!(replica.calls(), 4);
}
