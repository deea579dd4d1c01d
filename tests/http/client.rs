//! The layers around a hyper-util client.

use crate::rig::*;
use axum::body::Body;
use futures_util::future::join_all;
use hyper_util::{
    client::legacy::{Client, Error, connect::HttpConnector},
    rt::TokioExecutor,
};
use std::net::SocketAddr;
use testkit::Port;
use tower::{Layer, ServiceExt};
use tower_stampede::{CircuitBreakerLayer, CircuitState, Http, Stampede, StampedeLayer};

struct Api(Stampede<Http, Client<HttpConnector, Body>>);

impl Api {
    fn new(layer: &StampedeLayer<Http>) -> Self {
        Self(layer.layer(Client::builder(TokioExecutor::new()).build_http()))
    }

    async fn send(&self, method: &str, upstream: SocketAddr) -> Result<Answer, Error> {
        let response = self.0.clone().oneshot(request(&format!("{method} http://{upstream}/a"))).await?;
        Ok(Answer::read(response.map(Body::new)).await.unwrap())
    }
}

async fn upstream(backend: &Backend) -> SocketAddr {
    Node::new(backend.router()).on_http1().await.address()
}

#[tokio::test]
async fn a_client_coalesces_stores_by_upstream_and_invalidates() {
    let (api, backend) = (Api::new(&preset(&cache().build())), Backend::answering("200"));
    let (one, other) = (upstream(&backend).await, upstream(&backend).await);

    let answers = join_all((0..100).map(|_| api.send("GET", one))).await;
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap().body == "call 1"));
    for (method, upstream, call) in [("GET", other, 2), ("GET", one, 1), ("PUT", one, 3), ("GET", one, 4)] {
        assert_eq!(api.send(method, upstream).await.unwrap().body, format!("call {call}"));
    }
}

#[tokio::test]
async fn a_client_revalidates() {
    let backend = Backend::answering("200 | etag: \"v1\" | cache-control: max-age=0");
    let (api, upstream) = (Api::new(&preset(&cache().build())), upstream(&backend).await);
    api.send("GET", upstream).await.unwrap();
    backend.now_answers("304");
    assert_eq!(
        (api.send("GET", upstream).await.unwrap().gist(), backend.calls.count()),
        ((200, "call 1"), 2)
    );
}

#[tokio::test]
async fn the_leader_gets_the_clients_own_error_and_only_that_upstream_is_cut_off() {
    let api = Api::new(&preset(&cache().build()).breaker(|breaker| breaker.consecutive_failures(1)));
    let port = Port::reserve().unwrap();

    let answers = join_all((0..5).map(|_| api.send("GET", port.addr()))).await;
    assert!(answers[0].as_ref().unwrap_err().is_connect());
    assert!(answers[1..].iter().all(|answer| matches!(answer.as_ref().unwrap().status, 502 | 503)));
    assert_eq!(api.send("GET", port.addr()).await.unwrap().status, 503);
    assert_eq!(api.send("GET", upstream(&Backend::answering("200")).await).await.unwrap().status, 200);
}

#[tokio::test]
async fn a_circuits_name_has_no_password() {
    let breaker = CircuitBreakerLayer::http().consecutive_failures(1);
    let service = breaker.layer(Backend::answering("500").router());
    service.oneshot(request("GET http://ann:secret@shop.test:81/a")).await.unwrap();
    assert_eq!(breaker.state_of("shop.test:81"), CircuitState::Open);
}
