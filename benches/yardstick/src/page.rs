//! The request and the response of every HTTP case.

use crate::{
    backend::Loads,
    keys::Keys,
    measure::{Contender, ask, hitting},
};
use axum::{Router, body::Body, routing::get};
use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, header::*};
use http_body_util::BodyExt;
use std::{fmt::Debug, hint::black_box, pin::pin};
use tower::Service;

/// GETs of `/products/{key}` that are answered with a JSON body and four headers.
///
/// It is leaked and its parts are static, so that building a request writes to nothing that threads share.
pub struct Pages {
    uris: Vec<Uri>,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Pages {
    pub fn new(count: usize, size: usize) -> &'static Self {
        Self::with_headers(count, size, &[])
    }

    pub fn with_headers(
        count: usize,
        size: usize,
        headers: &[(&'static str, &'static str)],
    ) -> &'static Self {
        let uris = (0..count).map(|key| Uri::from_static(format!("/products/{key}").leak())).collect();
        let record =
            |id: u32| format!(r#"{{"id":{id},"sku":"{:08x}","stock":true}},"#, id.wrapping_mul(0x9e37_79b9));
        let body = (0..).flat_map(|id| record(id).into_bytes()).take(size).collect();
        Box::leak(Box::new(Self { uris, headers: static_headers(headers), body }))
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    #[inline]
    pub fn request(&self, key: usize) -> Request<Body> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = self.uris[key].clone();
        if !self.headers.is_empty() {
            *request.headers_mut() = self.headers.clone();
        }
        request
    }

    /// As from a real handler, two of the headers are constants, and the others and the body are on the heap.
    pub fn response(&self) -> Response<Bytes> {
        Response::builder()
            .header(CONTENT_TYPE, HeaderValue::from_static("application/json"))
            .header(CACHE_CONTROL, HeaderValue::from_static("public, max-age=3600"))
            .header(ETAG, "\"5d41402abc4b2a76\"")
            .header(LAST_MODIFIED, "Tue, 01 Dec 2026 08:00:00 GMT")
            .body(Bytes::copy_from_slice(&self.body))
            .expect("valid headers")
    }

    /// An application whose handler only clones a ready response.
    pub fn router(&self, loads: Loads) -> Router {
        let ready: &Response<_> = Box::leak(Box::new(self.response()));
        let handler = async move || {
            loads.add();
            ready.clone().map(Body::from)
        };
        Router::new().route("/products/{key}", get(handler))
    }

    /// Reads `response` and checks it.
    #[inline]
    pub async fn read(&self, response: Response<impl http_body::Body<Error: Debug>>) {
        assert!(response.status().is_success() && drain(response).await == self.body.len(), "a wrong answer");
    }

    /// Times hits in the cache that `build` puts before a backend.
    pub fn hits<S, B>(
        &'static self,
        name: &'static str,
        keys: Keys,
        build: impl FnOnce(Loads) -> S,
    ) -> Contender
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Debug> + Clone + Sync + 'static,
        B: http_body::Body<Error: Debug>,
    {
        hitting(name, keys, build, async |service, key| {
            self.read(ask(service, self.request(key)).await).await
        })
    }
}

pub fn static_headers(headers: &[(&'static str, &'static str)]) -> HeaderMap {
    headers
        .iter()
        .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
        .collect()
}

/// Reads `response` to its end without copying it, as a server would, and returns the length of its body.
#[inline]
pub async fn drain(response: Response<impl http_body::Body<Error: Debug>>) -> usize {
    let (head, body) = response.into_parts();
    let (mut body, mut length) = (pin!(body), 0);
    while let Some(frame) = body.frame().await {
        length += frame.expect("a frame").data_ref().map_or(0, Buf::remaining);
    }
    black_box(&head);
    length
}
