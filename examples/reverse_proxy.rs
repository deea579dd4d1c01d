//! A caching reverse proxy: `StampedeLayer` around a hyper-util client, with lifetimes from response headers only.
//!
//! `cargo run --release --example reverse_proxy -- --listen 127.0.0.1:8080 --upstream http://127.0.0.1:3000`

use axum::{
    body::Body,
    extract::Request,
    http::{StatusCode, Uri, Version},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use clap::Parser;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use std::{convert::Infallible, net::SocketAddr, time::Duration};
use tower::{BoxError, Layer, ServiceExt, make::Shared, service_fn, util::Either};
use tower_stampede::{Cache, StampedeLayer, SwrLayer, remove_hop_by_hop};

#[derive(Parser)]
struct Options {
    /// Where to take requests
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Where to send them, such as http://127.0.0.1:3000
    #[arg(long, value_name = "URL", value_parser = origin)]
    upstream: Uri,
    /// Share the cache with other proxies
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Plain RFC 9111: trust Vary and estimate lifetimes from Last-Modified, with no breaker, limit or absence lifetime
    #[arg(long)]
    rfc_only: bool,
}

fn origin(url: &str) -> Result<Uri, &'static str> {
    let is_origin = |url: &Uri| url.scheme_str() == Some("http") && url.path() == "/";
    url.parse().ok().filter(is_origin).ok_or("expected http://host[:port]")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let Options { listen, upstream, redis, rfc_only } = Options::parse();
    tracing_subscriber::fmt().init();

    let mut cache = Cache::http("proxy");
    if let Some(url) = redis {
        cache = cache.redis(url)?;
    }
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    let client = if rfc_only {
        let cache = cache.trust_vary().estimate_lifetimes(Duration::from_secs(24 * 60 * 60)).build();
        Either::Left(SwrLayer::new(&cache, Duration::ZERO).layer(client))
    } else {
        Either::Right(StampedeLayer::new(&cache.build(), Duration::ZERO).layer(client))
    };

    let proxy = service_fn(move |request| {
        let (client, request) = (client.clone(), aim(request, &upstream));
        async move {
            let Some(request) = request else { return Ok(StatusCode::BAD_REQUEST.into_response()) };
            let answer = client.oneshot(request).await;
            let Ok(mut response) = answer.inspect_err(|error| tracing::warn!(?error, "the upstream failed"))
            else {
                return Ok(StatusCode::BAD_GATEWAY.into_response());
            };
            remove_hop_by_hop(response.headers_mut());
            *response.version_mut() = Version::HTTP_11;
            Ok::<Response, Infallible>(response.into_response())
        }
    });
    let listener =
        tokio::net::TcpListener::bind(listen).await?.tap_io(|socket| drop(socket.set_nodelay(true)));
    Ok(axum::serve(listener, Shared::new(proxy)).await?)
}

/// Points the request at the upstream. Its `Host` stays as the client sent it.
fn aim(mut request: Request, upstream: &Uri) -> Option<Request> {
    let mut url = upstream.clone().into_parts();
    url.path_and_query = Some(request.uri().path_and_query()?.clone());
    *request.uri_mut() = Uri::from_parts(url).ok()?;
    *request.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(request.headers_mut());
    Some(request)
}
