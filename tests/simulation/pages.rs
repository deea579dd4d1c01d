//! Rows as HTTP responses, for the keys that are pages.

use crate::{
    source::{Kind, Plan, Row, Source},
    terms::{Key, Windows},
};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use std::{io, sync::Arc};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_stampede::{Cache, CacheBuilder, Error, Http, NegativeCacheLayer, SwrLayer};

pub fn builder() -> CacheBuilder<Http> {
    Cache::http("pages").ignore_extension::<Plan>().version_header("x-version").max_entries(30)
}

pub fn path(key: Key) -> String {
    format!("/pages/{key}")
}

fn response(row: Row) -> Response<Full<Bytes>> {
    let status = match row.kind {
        Kind::Value => StatusCode::OK,
        Kind::Absence => StatusCode::NOT_FOUND,
        Kind::Failure => StatusCode::SERVICE_UNAVAILABLE,
    };
    let head = Response::builder().status(status).header("cache-tag", row.tag().to_string());
    head.header("x-version", row.version).body(rmp_serde::to_vec(&row).unwrap().into()).unwrap()
}

pub async fn read(cache: &Cache<Http>, source: Arc<Source>, key: Key, plan: Plan) -> Result<Row, Error> {
    let windows = Windows::of(key);
    let backend = service_fn(move |request: Request<String>| {
        let load = source.clone().load(key, *request.extensions().get().unwrap());
        async { load.await.map(response) }
    });
    let service = ServiceBuilder::new()
        .layer(SwrLayer::new(cache, windows.lifetime()))
        .layer(NegativeCacheLayer::new(cache, windows.absent))
        .service(backend);
    let request = Request::get(path(key)).extension(plan).body(String::new()).unwrap();
    let answer =
        service.oneshot(request).await.map_err(|error: io::Error| Error::Backend(Arc::new(error)))?;
    match answer.extensions().get::<Error>() {
        Some(error) => Err(error.clone()),
        None => Ok(rmp_serde::from_slice(&answer.into_body().collect().await.unwrap().to_bytes()).unwrap()),
    }
}
