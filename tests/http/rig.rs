//! A scripted backend and nodes in front of it.
//!
//! Messages are written on one line: `GET /a | accept: text/html`, or `200 | cache-control: max-age=5`. A backend's
//! body is `call N`, so a body shows which call it came from.

pub use crate::shared::*;
use axum::{Router, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, HeaderName, Uri, request::Parts};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinHandle,
    time::timeout,
};
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};
use tower_stampede::{Cache, CacheBuilder, Http, StampedeLayer};

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A cache for which no ordinary body is a stream and no held call is repeated, however busy the machine.
pub fn cache() -> CacheBuilder<Http> {
    Cache::http("test").tokio_clock().stream_after(PATIENCE).hedge(false)
}

pub fn preset(cache: &Cache<Http>) -> StampedeLayer<Http> {
    StampedeLayer::new(cache, MINUTE).jitter(0.0).early_refresh(0.0).limit(|limit| limit.max(1000))
}

fn parse(line: &str) -> (&str, HeaderMap) {
    let mut parts = line.split(" | ");
    let first = parts.next().unwrap();
    let headers = parts.map(|header| header.split_once(": ").unwrap());
    (
        first,
        headers.map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect(),
    )
}

pub fn request(line: &str) -> Request {
    let (first, headers) = parse(line);
    let (method, uri) = first.split_once(' ').unwrap();
    let mut request = Request::builder().method(method).uri(uri).body(Body::empty()).unwrap();
    *request.headers_mut() = headers;
    request
}

pub fn response(line: &str, body: impl Into<Body>) -> Response {
    let (status, headers) = parse(line);
    let mut response = Response::builder().status(status).body(body.into()).unwrap();
    *response.headers_mut() = headers;
    response
}

type Script = Arc<dyn Fn(&Parts, usize) -> Response + Send + Sync>;

#[derive(Clone)]
pub struct Backend {
    pub calls: Calls,
    script: Arc<Mutex<Script>>,
}

impl Backend {
    pub fn new(script: impl Fn(&Parts, usize) -> Response + Send + Sync + 'static) -> Self {
        Self { calls: Calls::default(), script: Arc::new(Mutex::new(Arc::new(script))) }
    }

    /// `{n}` in `line` stands for the call's number.
    pub fn answering(line: &str) -> Self {
        let line = line.to_owned();
        Self::new(move |_, n| {
            let has_body = !line.starts_with("204") && !line.starts_with("304");
            let body = if has_body { format!("call {n}") } else { String::new() };
            response(&line.replace("{n}", &n.to_string()), body)
        })
    }

    /// Answers with one of the request's headers.
    pub fn echoing(name: &'static str, line: &'static str) -> Self {
        Self::new(move |request, _| response(line, text(&request.headers, name)))
    }

    pub fn now_answers(&self, line: &str) {
        *self.script.lock().unwrap() = Self::answering(line).script.lock().unwrap().clone();
    }

    pub fn router(&self) -> Router {
        let Self { calls, script } = self.clone();
        Router::new().fallback(async move |request: Request| {
            let (head, _) = request.into_parts();
            let number = calls.enter(&head.headers).await;
            let script = script.lock().unwrap().clone();
            script(&head, number)
        })
    }

    /// A node with the preset in front of this backend.
    pub fn behind(&self, cache: &Cache<Http>) -> Node {
        Node::new(self.router().layer(preset(cache)))
    }

    /// The same, with a cache of its own.
    pub fn cached(&self) -> Node {
        self.behind(&cache().build())
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub trailers: HeaderMap,
    pub bytes: Bytes,
    pub body: String,
}

/// All the lines of a header, joined; empty if there are none.
fn text(headers: &HeaderMap, name: &str) -> String {
    headers.get_all(name).iter().map(|line| line.to_str().unwrap()).collect::<Vec<_>>().join(", ")
}

impl Answer {
    pub async fn read(response: Response) -> Result<Self, BoxError> {
        let (head, body) = response.into_parts();
        let body = timeout(PATIENCE, body.collect()).await.expect("the body hangs")?;
        let (trailers, bytes) = (body.trailers().cloned().unwrap_or_default(), body.to_bytes());
        let body = String::from_utf8_lossy(&bytes).into();
        Ok(Self { status: head.status.as_u16(), headers: head.headers, trailers, bytes, body })
    }

    pub fn header(&self, name: &str) -> String {
        text(&self.headers, name)
    }

    /// `Cache-Status`, without the cache's name and the [reason](Self::reason).
    pub fn served(&self) -> String {
        split_reason(&self.header("cache-status")).0.replace("test; ", "")
    }

    /// Why it missed. It is empty for a hit or a bypass.
    pub fn reason(&self) -> String {
        split_reason(&self.header("cache-status")).1.into()
    }

    pub fn gist(&self) -> (u16, &str) {
        (self.status, &self.body)
    }
}

type Dialler = BoxCloneSyncService<Uri, TokioIo<TcpStream>, std::io::Error>;

/// Every node goes by one name, as behind a load balancer.
fn client(server: SocketAddr, source: Ipv4Addr, http2: bool) -> Client<Dialler, Body> {
    let dialler = tower::service_fn(move |_| async move {
        let socket = TcpSocket::new_v4()?;
        socket.bind((source, 0).into())?;
        let socket = socket.connect(server).await?;
        socket.set_nodelay(true).map(|()| TokioIo::new(socket))
    });
    Client::builder(TokioExecutor::new()).http2_only(http2).build(Dialler::new(dialler))
}

/// An app, called directly (as paused time needs) or over a socket.
#[derive(Clone)]
pub struct Node {
    app: Router,
    socket: Option<(SocketAddr, Client<Dialler, Body>)>,
    pub arrivals: Calls,
}

impl Node {
    pub fn new(app: Router) -> Self {
        Self { app, socket: None, arrivals: Calls::default() }
    }

    pub async fn on_http1(self) -> Self {
        self.listen(false).await
    }

    /// One socket, however many requests.
    pub async fn on_http2(self) -> Self {
        self.listen(true).await
    }

    async fn listen(self, http2: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, node) = (listener.local_addr().unwrap(), self.clone());
        let service = TowerToHyperService::new(tower::service_fn(move |request: Request<_>| {
            let node = node.clone();
            async move {
                node.arrivals.enter(request.headers()).await;
                node.app.oneshot(request.map(Body::new)).await
            }
        }));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let (server, service) = (auto::Builder::new(TokioExecutor::new()), service.clone());
                tokio::spawn(async move {
                    server.serve_connection_with_upgrades(TokioIo::new(socket), service).await
                });
            }
        });
        Self { socket: Some((address, client(address, Ipv4Addr::LOCALHOST, http2))), ..self }
    }

    /// Served by `axum::serve`, with connect info.
    pub async fn on_axum(self) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let app = self.app.clone().into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { socket: Some((address, client(address, Ipv4Addr::LOCALHOST, false))), ..self }
    }

    /// The same node, for a caller at another loopback address.
    pub fn calling_from(&self, source: [u8; 4]) -> Self {
        Self { socket: Some((self.address(), client(self.address(), source.into(), false))), ..self.clone() }
    }

    pub fn address(&self) -> SocketAddr {
        self.socket.as_ref().expect("a node on a socket").0
    }

    /// Returns at the response's head.
    pub async fn open(&self, mut request: Request) -> Result<Response, BoxError> {
        let Some((_, client)) = &self.socket else {
            self.arrivals.enter(request.headers()).await;
            return Ok(self.app.clone().oneshot(request).await?);
        };
        *request.uri_mut() = format!("http://shop.test{}", request.uri()).parse()?;
        Ok(timeout(PATIENCE, client.request(request)).await.expect("the head hangs")?.map(Body::new))
    }

    pub async fn try_send(&self, request: Request) -> Result<Answer, BoxError> {
        Answer::read(self.open(request).await?).await
    }

    pub async fn send(&self, line: &str) -> Answer {
        self.try_send(request(line)).await.unwrap()
    }

    pub async fn send_each<const N: usize>(&self, lines: [&str; N]) -> [String; N] {
        let mut bodies = Vec::new();
        for line in lines {
            bodies.push(self.send(line).await.body);
        }
        bodies.try_into().unwrap()
    }

    /// Returns once the node has all the requests. On one thread, each has by then joined or started its flight.
    pub async fn start(&self, lines: impl IntoIterator<Item: Into<String>>) -> JoinHandle<Vec<Answer>> {
        let (node, lines) = (self.clone(), lines.into_iter().map(Into::into).collect::<Vec<String>>());
        let arrived = self.arrivals.count() + lines.len();
        let answers = tokio::spawn(async move { join_all(lines.iter().map(|line| node.send(line))).await });
        self.arrivals.reach(arrived).await;
        answers
    }

    /// Sends requests that all arrive before the backend answers any.
    pub async fn crowd(
        &self,
        backend: &Backend,
        lines: impl IntoIterator<Item: Into<String>>,
    ) -> Vec<Answer> {
        backend.calls.hold();
        let answers = self.start(lines).await;
        backend.calls.release();
        answers.await.unwrap()
    }
}

/// How many of `answers` say that they were served this way.
pub fn served(answers: &[Answer], how: &str) -> usize {
    answers.iter().filter(|answer| answer.served() == how).count()
}

pub fn distinct_bodies(answers: &[Answer]) -> usize {
    answers.iter().map(|answer| &answer.body).collect::<std::collections::HashSet<_>>().len()
}
