//! A tonic client that makes one call for 500, remembers NOT_FOUND, and forgets what it updates.
//!
//! `cargo run --example tonic_client --features grpc`

use futures_util::future::try_join_all;
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use testkit::shop::{
    GetProductRequest, Product, WatchProductsRequest,
    catalog_client::CatalogClient,
    catalog_server::{Catalog, CatalogServer},
};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tower::{BoxError, Layer};
use tower_stampede::{Cache, StampedeLayer};

const GET_PRODUCT: &str = "/shop.Catalog/GetProduct";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let channel = Channel::from_shared(start_server()?)?.connect().await?;

    // Only the listed methods are cached; every call gets the breaker and the limit.
    let cache = Cache::grpc("catalog", [GET_PRODUCT]).build();
    let protected = StampedeLayer::new(&cache, Duration::from_secs(60)).layer(channel);
    // The interceptor is outside the cache, so its credentials are part of the key.
    let mut client = CatalogClient::with_interceptor(protected, |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", "Bearer demo".parse().expect("ASCII"));
        Ok(request)
    });

    let get = |id| {
        let mut client = client.clone();
        async move { client.get_product(GetProductRequest { id }).await }
    };
    let products = try_join_all((0..500).map(|_| get(42))).await?;
    println!("{} calls for product 42, {} reached the server", products.len(), READS.swap(0, Relaxed));

    let codes = [get(0).await, get(0).await].map(|missing| missing.err().map(|status| status.code()));
    println!("2 calls for product 0 got {codes:?}, {} reached the server", READS.swap(0, Relaxed));

    client.update_product(Product { id: 42, ..Product::default() }).await?;
    cache.invalidate((GET_PRODUCT, &GetProductRequest { id: 42 })).await;
    let product = client.get_product(GetProductRequest { id: 42 }).await?.into_inner();
    println!("after an update, product 42 is at version {}", product.version);
    Ok(())
}

static READS: AtomicU64 = AtomicU64::new(0);
static VERSION: AtomicU64 = AtomicU64::new(1);

struct Shop;

#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(&self, request: Request<GetProductRequest>) -> Result<Response<Product>, Status> {
        READS.fetch_add(1, Relaxed);
        tokio::time::sleep(Duration::from_millis(100)).await;
        match request.into_inner().id {
            0 => Err(Status::not_found("no such product")),
            id => Ok(Response::new(Product {
                id,
                name: format!("product {id}"),
                version: VERSION.load(Relaxed),
            })),
        }
    }

    async fn update_product(&self, request: Request<Product>) -> Result<Response<Product>, Status> {
        Ok(Response::new(Product { version: VERSION.fetch_add(1, Relaxed) + 1, ..request.into_inner() }))
    }

    type WatchProductsStream = futures_util::stream::Empty<Result<Product, Status>>;

    async fn watch_products(
        &self,
        _: Request<WatchProductsRequest>,
    ) -> Result<Response<Self::WatchProductsStream>, Status> {
        Ok(Response::new(futures_util::stream::empty()))
    }
}

fn start_server() -> Result<String, BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    tokio::spawn(Server::builder().serve_with_incoming(CatalogServer::new(Shop), incoming));
    Ok(url)
}
