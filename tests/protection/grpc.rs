//! Both layers around generated tonic code, over real sockets.

use futures_util::{StreamExt, stream, stream::BoxStream};
use std::time::Duration;
use testkit::shop::{
    GetProductRequest, Product, WatchProductsRequest,
    catalog_client::CatalogClient,
    catalog_server::{Catalog, CatalogServer},
};
use tokio::time::sleep;
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::Layer;
use tower_stampede::{CircuitBreakerLayer, CircuitState, ConcurrencyLimitLayer, Grpc};

const GET: &str = "/shop.Catalog/GetProduct";
const WATCH: &str = "/shop.Catalog/WatchProducts";

struct Shop;

#[tonic::async_trait]
impl Catalog for Shop {
    /// Answers with the status whose number is the id. An error goes in the headers.
    async fn get_product(&self, request: Request<GetProductRequest>) -> Result<Response<Product>, Status> {
        match Code::from_i32(request.get_ref().id as i32) {
            Code::Ok => Ok(Response::new(Product::default())),
            code => Err(Status::new(code, "from the shop")),
        }
    }

    async fn update_product(&self, product: Request<Product>) -> Result<Response<Product>, Status> {
        Ok(Response::new(product.into_inner()))
    }

    type WatchProductsStream = BoxStream<'static, Result<Product, Status>>;

    /// Sends one product, and then fails in the trailers or stays open.
    async fn watch_products(
        &self,
        request: Request<WatchProductsRequest>,
    ) -> Result<Response<Self::WatchProductsStream>, Status> {
        let failure =
            request.metadata().contains_key("fail").then(|| Err(Status::unavailable("from the shop")));
        let items = [Ok(Product::default())].into_iter().chain(failure);
        Ok(Response::new(stream::iter(items).chain(stream::pending()).boxed()))
    }
}

/// A channel to a shop that is served behind `limit`.
async fn shop(limit: ConcurrencyLimitLayer<Grpc>) -> Channel {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let mut server =
        Server::builder().layer(CircuitBreakerLayer::grpc().consecutive_failures(50)).layer(limit);
    tokio::spawn(server.add_service(CatalogServer::new(Shop)).serve_with_incoming(incoming));
    Channel::from_shared(url).unwrap().connect().await.unwrap()
}

fn answering(code: Code) -> GetProductRequest {
    GetProductRequest { id: code as u64 }
}

#[tokio::test]
async fn a_failure_in_the_headers_opens_only_its_methods_circuit() {
    let breaker = CircuitBreakerLayer::grpc().consecutive_failures(2).cooldown(Duration::MAX);
    let mut client = CatalogClient::new(breaker.layer(shop(ConcurrencyLimitLayer::grpc()).await));
    for code in [Code::InvalidArgument, Code::NotFound].repeat(50) {
        assert_eq!(client.get_product(answering(code)).await.unwrap_err().code(), code);
    }
    // The success in between is known only from its trailers.
    for code in [Code::Unavailable, Code::Ok, Code::Unavailable, Code::Internal] {
        assert_eq!(breaker.state_of(GET), CircuitState::Closed);
        assert_eq!(client.get_product(answering(code)).await.is_ok(), code == Code::Ok);
    }
    let rejection = client.get_product(answering(Code::Ok)).await.unwrap_err();
    assert_eq!((rejection.code(), rejection.message()), (Code::Unavailable, "the circuit is open"));
    client.update_product(Product::default()).await.unwrap();
}

#[tokio::test]
async fn a_failure_in_the_trailers_opens_the_circuit_and_a_lasting_stream_closes_it() {
    let breaker = CircuitBreakerLayer::grpc().consecutive_failures(1).cooldown(Duration::from_secs(60));
    let mut client = CatalogClient::new(breaker.layer(shop(ConcurrencyLimitLayer::grpc()).await));
    let skip = async |seconds| {
        tokio::time::pause();
        sleep(Duration::from_secs(seconds)).await;
        tokio::time::resume();
    };

    let mut failing = Request::new(WatchProductsRequest {});
    failing.metadata_mut().insert("fail", 1.into());
    let mut stream = client.watch_products(failing).await.unwrap().into_inner();
    assert_eq!(breaker.state_of(WATCH), CircuitState::Closed);
    while stream.message().await.is_ok() {}
    assert_eq!(breaker.state_of(WATCH), CircuitState::Open);

    skip(60).await;
    let probe = client.watch_products(WatchProductsRequest {}).await.unwrap();
    skip(1).await;
    assert_eq!(breaker.state_of(WATCH), CircuitState::Closed);
    drop(probe);
    assert_eq!(breaker.state_of(WATCH), CircuitState::Closed);
}

#[tokio::test]
async fn a_full_server_answers_resource_exhausted() {
    let limit = ConcurrencyLimitLayer::grpc().max(1).hold_until_body_ends();
    let mut client = CatalogClient::new(ConcurrencyLimitLayer::grpc().layer(shop(limit).await));
    let _stream = client.watch_products(WatchProductsRequest {}).await.unwrap();
    assert_eq!(client.get_product(answering(Code::Ok)).await.unwrap_err().code(), Code::ResourceExhausted);
}

/// A call to `path`, whose `x-code` header says what the backend answers. Without one it hangs.
fn create_call(path: &str, code: Option<Code>) -> http::Request<tonic::body::Body> {
    let mut request = http::Request::post(path).body(tonic::body::Body::empty()).unwrap();
    code.map(|code| request.headers_mut().insert("x-code", (code as i32).into()));
    request
}

/// The default `StampedeLayer`, and a function that returns the code of a call through it.
fn create_default_client() -> impl Fn(&str, Option<Code>) -> tokio::task::JoinHandle<Code> {
    let backend = tower::service_fn(async |request: http::Request<tonic::body::Body>| {
        let Some(code) = request.headers().get("x-code") else { return std::future::pending().await };
        sleep(Duration::from_millis(5)).await;
        Ok::<_, Status>(Status::new(Code::from_bytes(code.as_bytes()), "").into_http::<tonic::body::Body>())
    });
    let cache = tower_stampede::Cache::grpc("test", [GET]).tokio_clock().build();
    let client = tower_stampede::StampedeLayer::new(&cache, Duration::ZERO).layer(backend);
    move |path, code| {
        let call = tower::ServiceExt::oneshot(client.clone(), create_call(path, code));
        tokio::spawn(async { Status::from_header_map(call.await.unwrap().headers()).unwrap().code() })
    }
}

#[tokio::test(start_paused = true)]
async fn health_checks_pass_a_stalled_backends_limit() {
    let call = create_default_client();
    for _ in 0..50 {
        call(WATCH, Some(Code::Ok)).await.unwrap();
    }
    for _ in 0..15 {
        for _ in 0..100 {
            call(WATCH, None);
            sleep(Duration::from_millis(10)).await;
        }
        let start = tokio::time::Instant::now();
        let code = call("/grpc.health.v1.Health/Check", Some(Code::Ok)).await.unwrap();
        assert_eq!((code, start.elapsed()), (Code::Ok, Duration::from_millis(5)));
    }
    assert_eq!(call(WATCH, None).await.unwrap(), Code::ResourceExhausted);
}

#[tokio::test(start_paused = true)]
async fn one_tenant_that_exhausts_its_quota_opens_no_default_circuit() {
    let call = create_default_client();
    for _ in 0..5 {
        for _ in 0..1000 {
            assert_eq!(call(WATCH, Some(Code::ResourceExhausted)).await.unwrap(), Code::ResourceExhausted);
        }
        assert_eq!(call(WATCH, Some(Code::Ok)).await.unwrap(), Code::Ok);
    }
}
