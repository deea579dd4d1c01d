//! A node's handlers, which only pass requests on to the backend.

use std::net::SocketAddr;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, get};
use testkit::shop::GetProductRequest;
use testkit::shop::catalog_client::CatalogClient;
use tonic::Code;
use tonic::client::GrpcService;
use tonic::codegen::StdError;

use super::{NODE_HEADER, item};

/// Forwards any request over HTTP.
pub fn http(backend: SocketAddr, node: usize) -> reqwest::Result<MethodRouter> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    Ok(any(async move |method: Method, uri: Uri| {
        let request = client.request(method, format!("http://{backend}{uri}"));
        let exchange = async {
            let response = request.header(NODE_HEADER, node).send().await?;
            reqwest::Result::Ok((response.status(), Body::from(response.bytes().await?)))
        };
        exchange.await.map_err(|_| StatusCode::BAD_GATEWAY)
    }))
}

/// Answers `/products/{id}` by calling `GetProduct` on `channel`.
pub fn grpc<S>(channel: S) -> Router
where
    S: GrpcService<tonic::body::Body, Future: Send> + Clone + Send + Sync + 'static,
    S::ResponseBody: tonic::codegen::Body<Data = Bytes, Error: Into<StdError> + Send> + Send + 'static,
{
    let client = CatalogClient::new(channel);
    let product = move |Path(id)| {
        let mut client = client.clone();
        async move { render(client.get_product(GetProductRequest { id }).await) }
    };
    Router::new().route("/products/{id}", get(product))
}

fn render(reply: tonic::Result<tonic::Response<testkit::shop::Product>>) -> Response {
    match reply {
        Ok(reply) => {
            let (metadata, product, _) = reply.into_parts();
            let cache_status = metadata.into_headers().remove("cache-status");
            let header = cache_status.map(|status| [("cache-status", status)]);
            (header, item(&product.name, product.version)).into_response()
        }
        Err(status) => match status.code() {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Unavailable | Code::ResourceExhausted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        }
        .into_response(),
    }
}
