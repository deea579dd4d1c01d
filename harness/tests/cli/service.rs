//! Stands in for a user's service, or its database. Each path behaves or misbehaves in one way.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, future};

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{any, get, post};
use axum::{Router, serve::ListenerExt};
use testkit::shop::catalog_server::{Catalog, CatalogServer};
use testkit::shop::{GetProductRequest, Product, WatchProductsRequest};
use tokio::time::sleep;
use tonic::{Request, Response, Status};

static IN_FLIGHT: AtomicU32 = AtomicU32::new(0);

#[tokio::main(flavor = "current_thread")]
pub async fn serve() {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let app = Router::new()
        .route("/status/{code}", any(async |Path(code)| StatusCode::from_u16(code).unwrap()))
        .route("/hang", get(future::pending::<()>))
        .route("/query", get(move || query(client.clone())))
        .route("/unless-broken", get(unless_broken))
        .route("/first-50", get(serve_first_50))
        .route("/echo/{text}", get(async |uri: Uri| (StatusCode::NOT_FOUND, uri.to_string())))
        .route("/call", get(call))
        .route("/metrics", get(metrics))
        .route("/login", post(login))
        .route("/note/{key}", get(note))
        .route_service("/shop.Catalog/{method}", CatalogServer::new(Shop));
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{}", env::var("PORT").unwrap())).await;
    axum::serve(listener.unwrap().tap_io(|socket| drop(socket.set_nodelay(true))), app).await.unwrap();
}

/// 504 if the database is silent, and 502 if the connection fails.
async fn query(client: reqwest::Client) -> StatusCode {
    let url = format!("http://127.0.0.1:{}/status/200", env::var("DB_PORT").unwrap());
    match client.get(url).timeout(Duration::from_millis(500)).send().await {
        Ok(answer) => answer.status(),
        Err(error) if error.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
        Err(_) => StatusCode::BAD_GATEWAY,
    }
}

async fn unless_broken() -> StatusCode {
    if fs::exists("broken").unwrap() { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}

async fn serve_first_50() -> StatusCode {
    static REQUEST_COUNT: AtomicU32 = AtomicU32::new(0);
    if REQUEST_COUNT.fetch_add(1, Relaxed) < 50 { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
}

async fn call() {
    IN_FLIGHT.fetch_add(1, Relaxed);
    sleep(Duration::from_secs(1)).await;
    IN_FLIGHT.fetch_sub(1, Relaxed);
}

/// Gets slow under load.
async fn metrics() -> String {
    if IN_FLIGHT.load(Relaxed) > 8 {
        sleep(Duration::from_millis(700)).await;
    }
    format!("in_flight {}\n", IN_FLIGHT.load(Relaxed))
}

/// Takes `NAME:open sesame`.
async fn login(body: String) -> Result<impl IntoResponse, StatusCode> {
    let name = body.strip_suffix(":open sesame").ok_or(StatusCode::FORBIDDEN)?;
    Ok(([("set-cookie", format!("user={name}; Secure"))], format!(r#"{{"token":"of-{name}"}}"#)))
}

/// Adds the path and the credentials to the file `notes`.
async fn note(uri: Uri, headers: HeaderMap) {
    let header = |name| headers.get(name).map_or("-", |value| value.to_str().unwrap());
    let line = format!("{uri} {} {}\n", header("cookie"), header("authorization"));
    fs::File::options().append(true).create(true).open("notes").unwrap().write_all(line.as_bytes()).unwrap();
}

struct Shop;

#[tonic::async_trait]
impl Catalog for Shop {
    type WatchProductsStream = tonic::codegen::BoxStream<Product>;

    async fn get_product(&self, request: Request<GetProductRequest>) -> tonic::Result<Response<Product>> {
        match request.into_inner().id {
            0 => Err(Status::not_found("no such product")),
            id => Ok(Response::new(Product { id, name: format!("product {id}"), version: 1 })),
        }
    }

    async fn update_product(&self, _: Request<Product>) -> tonic::Result<Response<Product>> {
        Err(Status::unavailable("busy"))
    }

    async fn watch_products(
        &self,
        _: Request<WatchProductsRequest>,
    ) -> tonic::Result<Response<Self::WatchProductsStream>> {
        Err(Status::unimplemented("no streams"))
    }
}
