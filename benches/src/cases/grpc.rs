//! A unary gRPC hit, as the layer sees it: encoding and decoding the messages is left out.

use super::{OURS, http::plain_hit};
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use std::future::ready;
use tower::Layer;
use tower_stampede::{Cache, StampedeLayer};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    keys::Keys,
    measure::{Case, Contender, ask, hitting},
    page::{drain, static_headers},
};

const METHOD: &str = "/shop.Catalog/GetProduct";
const REPLY: [u8; 1024] = [0; 1024];

pub fn hit(name: &'static str, keys: Keys) -> Case {
    let backend = |loads: Loads| {
        loads.serving(|| {
            let trailers = ready(Some(Ok(static_headers(&[("grpc-status", "0")]))));
            let mut response = Response::new(Full::new(frame(&REPLY)).with_trailers(trailers));
            *response.headers_mut() = static_headers(&[("content-type", "application/grpc")]);
            response
        })
    };
    let cache = Cache::grpc("bench", [METHOD]).build();
    let build = |loads| StampedeLayer::new(&cache, HOUR).layer(backend(loads));
    let ours = hitting(OURS, keys, build, async |service, key| {
        assert_eq!(drain(ask(service, request(key)).await).await, 5 + REPLY.len());
    });
    let bare = Contender::new("no cache", backend(Loads::default()), async move |service, number| {
        drain(ask(service, request(keys.at(number))).await).await
    });
    let rivals = vec![plain_hit("an HTTP hit", keys), bare.floor()];
    Case { name, goal: Goal::lead_on_one_thread(1.0 / 1.5), ours, rivals }
}

fn request(key: usize) -> Request<tonic::body::Body> {
    let mut request = Request::new(tonic::body::Body::new(Full::new(frame(&key.to_be_bytes()))));
    (*request.method_mut(), *request.uri_mut()) = (http::Method::POST, Uri::from_static(METHOD));
    *request.headers_mut() = static_headers(&[("te", "trailers"), ("content-type", "application/grpc")]);
    request
}

/// An uncompressed message, behind its flag and length.
fn frame(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}
