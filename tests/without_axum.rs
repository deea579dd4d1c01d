//! An Axum router in a program that has switched the `axum` feature off. `scripts/test` builds it that way.
#![cfg(not(feature = "axum"))]

#[path = "cache/logs.rs"]
mod logs;

use axum::{Router, body::Body, extract::Request, routing::get};
use std::time::Duration;
use tower::ServiceExt;
use tower_stampede::{Cache, StampedeLayer};

#[tokio::test]
async fn nested_routers_share_nothing_and_say_why() {
    for cache in [Cache::http("test"), Cache::http("test").public()] {
        let ((logs, _capturing), cache) = (logs::Logs::capture(), cache.build());
        let layer = StampedeLayer::new(&cache, Duration::from_secs(60));
        let routes = |text: &'static str| Router::new().route("/{id}", get(text)).layer(layer.clone());
        let app = routes("top").nest("/users", routes("user")).nest("/products", routes("product"));

        for (path, text) in [("/users/1", "user"), ("/products/1", "product"), ("/1", "top")].repeat(2) {
            let response =
                app.clone().oneshot(Request::get(path).body(Body::empty()).unwrap()).await.unwrap();
            assert_eq!(axum::body::to_bytes(response.into_body(), 99).await.unwrap(), text);
        }
        assert_eq!((cache.stats().bypasses, cache.stats().memory_hits), (4, 1));
        assert_eq!(logs.lines_with("enable the `axum` feature").len(), 1);
    }
}
