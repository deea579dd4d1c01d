//! A scripted `shop.Catalog` server, and layers on either end of a connection to it.

pub use crate::shared::*;
use futures_util::{StreamExt, future::join_all, stream::BoxStream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use std::sync::{Arc, Mutex};
pub use testkit::shop::{
    GetProductRequest, Product, WatchProductsRequest, catalog_client::CatalogClient,
    catalog_server::CatalogServer,
};
use tokio::task::JoinHandle;
use tonic::{
    Code, Request, Response, Status,
    body::Body,
    codec::CompressionEncoding,
    metadata::MetadataMap,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};
use tower_stampede::{Cache, CacheBuilder, Grpc, StampedeLayer};

pub const GET_PRODUCT: &str = "/shop.Catalog/GetProduct";
pub const ENCODINGS: [CompressionEncoding; 3] =
    [CompressionEncoding::Gzip, CompressionEncoding::Deflate, CompressionEncoding::Zstd];

/// A cache for which no unary call is a stream and no held call is repeated, however busy the machine.
pub fn cache() -> CacheBuilder<Grpc> {
    Cache::grpc("test", [GET_PRODUCT]).stream_after(PATIENCE).hedge(false)
}

pub fn preset(cache: &Cache<Grpc>) -> StampedeLayer<Grpc> {
    StampedeLayer::new(cache, MINUTE).early_refresh(0.0).limit(|limit| limit.max(1000))
}

pub type Pairs = &'static [(&'static str, &'static str)];

fn headers(pairs: Pairs) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// What the server says. A product's version is the number of the call that made it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Script {
    /// An error from the handler, which goes in the headers.
    pub error: Option<Code>,
    pub metadata: Pairs,
    /// These replace trailers of the same name, such as `grpc-status`.
    pub trailers: Pairs,
}

pub const OK: Script = Script { error: None, metadata: &[], trailers: &[] };

pub const fn failing(code: Code) -> Script {
    Script { error: Some(code), ..OK }
}

#[derive(Clone, Default)]
pub struct Shop {
    pub calls: Calls,
    script: Arc<Mutex<Script>>,
}

impl Shop {
    pub fn saying(script: Script) -> Self {
        Self { script: Arc::new(script.into()), ..Self::default() }
    }

    pub fn now_says(&self, script: Script) {
        *self.script.lock().unwrap() = script;
    }

    async fn product(&self, id: u64, metadata: &MetadataMap) -> Result<Response<Product>, Status> {
        let version = self.calls.enter(metadata.as_ref()).await as u64;
        let script = *self.script.lock().unwrap();
        let metadata = MetadataMap::from_headers(headers(script.metadata));
        match script.error {
            Some(code) => Err(Status::with_metadata(code, format!("call {version}"), metadata)),
            None => Ok(Response::from_parts(
                metadata,
                Product { id, version, name: "n".repeat(100) },
                Default::default(),
            )),
        }
    }

    fn service(&self) -> Erased {
        let server = ENCODINGS.into_iter().fold(CatalogServer::new(self.clone()), |server, encoding| {
            server.accept_compressed(encoding).send_compressed(encoding)
        });
        let script = self.script.clone();
        erase(ServiceExt::<http::Request<Body>>::map_response(
            server,
            move |response: http::Response<Body>| {
                let extra = headers(script.lock().unwrap().trailers);
                let amend = move |frame: Frame<_>| match frame.into_trailers() {
                    Ok(mut trailers) => {
                        trailers.extend(extra.clone());
                        Frame::trailers(trailers)
                    }
                    Err(data) => data,
                };
                response.map(|body| body.map_frame(amend))
            },
        ))
    }

    /// A plain channel to a plain server.
    pub fn channel(&self) -> Channel {
        serve(self.service())
    }

    /// A client of this server, with `layer` on the given side of the socket.
    pub fn behind<L>(&self, side: Side, layer: &L) -> Client
    where
        L: Layer<Erased, Service: Erasable<tower_stampede::Body>>,
    {
        let arrivals = Calls::default();
        let guard = |inner| {
            let (guarded, arrivals) = (erase(layer.layer(inner)), arrivals.clone());
            // The message is read first, so that a call which has arrived is in its flight before the next task runs.
            erase(tower::service_fn(move |request: http::Request<Body>| {
                let (guarded, arrivals) = (guarded.clone(), arrivals.clone());
                async move {
                    let (head, body) = request.into_parts();
                    let body = Body::new(body.collect().await?);
                    arrivals.enter(&head.headers).await;
                    guarded.oneshot(http::Request::from_parts(head, body)).await
                }
            }))
        };
        let service = match side {
            Side::Client => guard(erase(self.channel())),
            Side::Server => erase(serve(guard(self.service()))),
        };
        Client { stub: CatalogClient::new(service.clone()), service, arrivals }
    }

    pub fn cached(&self, side: Side) -> Client {
        self.behind(side, &preset(&cache().build()))
    }
}

#[tonic::async_trait]
impl testkit::shop::catalog_server::Catalog for Shop {
    async fn get_product(&self, request: Request<GetProductRequest>) -> Result<Response<Product>, Status> {
        self.product(request.get_ref().id, request.metadata()).await
    }

    async fn update_product(&self, request: Request<Product>) -> Result<Response<Product>, Status> {
        self.product(request.get_ref().id, request.metadata()).await
    }

    type WatchProductsStream = BoxStream<'static, Result<Product, Status>>;

    /// One product, and then the script's error or else silence.
    async fn watch_products(
        &self,
        request: Request<WatchProductsRequest>,
    ) -> Result<Response<Self::WatchProductsStream>, Status> {
        let version = self.calls.enter(request.metadata().as_ref()).await as u64;
        let error = self.script.lock().unwrap().error.map(|code| Err(Status::new(code, "")));
        let items = [Ok(Product { version, ..Product::default() })].into_iter().chain(error);
        Ok(Response::new(futures_util::stream::iter(items).chain(futures_util::stream::pending()).boxed()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Server,
}

pub const SIDES: [Side; 2] = [Side::Client, Side::Server];

/// One type for every stack, so that a test can run over several. `wiring` has the unerased forms.
pub type Erased = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

pub trait Erasable<B>:
    Service<
        http::Request<Body>,
        Response = http::Response<B>,
        Error: std::error::Error + Send + Sync,
        Future: Send,
    > + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S, B> Erasable<B> for S where
    S: Service<
            http::Request<Body>,
            Response = http::Response<B>,
            Error: std::error::Error + Send + Sync,
            Future: Send,
        > + Clone
        + Send
        + Sync
        + 'static
{
}

fn erase<B>(service: impl Erasable<B>) -> Erased
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError>> + Send + 'static,
{
    let service = service.map_response(|response| response.map(Body::new));
    Erased::new(service.map_err(|error| Status::from_error(Box::new(error))))
}

/// A listener, and a channel to it.
pub fn socket() -> (TcpIncoming, Channel) {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr().unwrap());
    (incoming, Channel::from_shared(url).unwrap().connect_lazy())
}

fn serve(service: Erased) -> Channel {
    let (incoming, channel) = socket();
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    channel
}

pub fn get(id: u64) -> Request<GetProductRequest> {
    get_with(id, &[])
}

pub fn get_with(id: u64, metadata: Pairs) -> Request<GetProductRequest> {
    Request::from_parts(
        MetadataMap::from_headers(headers(metadata)),
        Default::default(),
        GetProductRequest { id },
    )
}

pub type Answer = Result<Response<Product>, Status>;

/// The number of the server's call that an answer came from, or its error.
pub fn gist(answer: &Answer) -> Result<u64, Code> {
    answer.as_ref().map(|response| response.get_ref().version).map_err(Status::code)
}

/// From the headers or the trailers, which tonic merges.
pub fn metadata<'a>(answer: &'a Answer, name: &str) -> &'a str {
    let metadata = answer.as_ref().map_or_else(Status::metadata, Response::metadata);
    metadata.get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn served(answers: &[Answer], how: &str) -> usize {
    answers
        .iter()
        .filter(|answer| split_reason(metadata(answer, "cache-status")).0 == format!("test; {how}"))
        .count()
}

#[derive(Clone)]
pub struct Client {
    pub stub: CatalogClient<Erased>,
    service: Erased,
    arrivals: Calls,
}

impl Client {
    pub async fn call(&self, request: Request<GetProductRequest>) -> Answer {
        tokio::time::timeout(PATIENCE, self.stub.clone().get_product(request)).await.expect("the call hangs")
    }

    pub async fn get(&self, id: u64) -> Result<u64, Code> {
        gist(&self.call(get(id)).await)
    }

    /// As a client of a later version would, whose request has a field that the server does not know.
    pub async fn get_with_another_field(&self, id: u64) -> Result<u64, Code> {
        let mut client = tonic::client::Grpc::new(self.service.clone());
        client.ready().await.unwrap();
        let request = Request::new(Product { id, version: 9, name: String::new() });
        gist(&client.unary(request, GET_PRODUCT.parse().unwrap(), tonic_prost::ProstCodec::default()).await)
    }

    /// Returns once the layer has all the calls.
    pub async fn start(
        &self,
        requests: impl IntoIterator<Item = Request<GetProductRequest>>,
    ) -> JoinHandle<Vec<Answer>> {
        let (client, requests) = (self.clone(), Vec::from_iter(requests));
        let arrived = self.arrivals.count() + requests.len();
        let answers =
            tokio::spawn(
                async move { join_all(requests.into_iter().map(|request| client.call(request))).await },
            );
        self.arrivals.reach(arrived).await;
        answers
    }

    /// Makes `count` calls for product 1 that all arrive before the server answers any.
    pub async fn crowd(&self, shop: &Shop, count: usize) -> Vec<Answer> {
        shop.calls.hold();
        let answers = self.start((0..count).map(|_| get(1))).await;
        shop.calls.release();
        answers.await.unwrap()
    }
}
