//! A stampede of 500 requests on a cold key, with and without the layers.
//!
//! `cargo run --example axum_catalog`

use axum::{Router, body::Body, extract::Path, http::Request, routing::get};
use futures_util::future::try_join_all;
use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use tower::{BoxError, ServiceExt};
use tower_stampede::{Cache, StampedeLayer};

static QUERIES: AtomicUsize = AtomicUsize::new(0);

async fn product(Path(id): Path<u64>) -> String {
    QUERIES.fetch_add(1, Relaxed);
    tokio::time::sleep(Duration::from_millis(100)).await;
    format!("product {id}")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bare = Router::new().route("/products/{id}", get(product));

    // `.redis(url)?` before `.build()` would make it one backend call for a whole fleet.
    let cache = Cache::http("catalog").build();
    let protected = bare.clone().layer(StampedeLayer::new(&cache, Duration::from_secs(60)));

    stampede("without the layers", &bare).await?;
    stampede("cold cache", &protected).await?;
    stampede("warm cache", &protected).await?;
    cache.invalidate("/products/42").await;
    stampede("after invalidate", &protected).await
}

async fn stampede(title: &str, app: &Router) -> Result<(), BoxError> {
    let request = || Request::get("/products/42").body(Body::empty());
    let responses =
        try_join_all((0..500).map(|_| async { Ok::<_, BoxError>(app.clone().oneshot(request()?).await?) }))
            .await?;
    println!("{title}: {} requests, {} backend call(s)", responses.len(), QUERIES.swap(0, Relaxed));

    let mut statuses = BTreeMap::<_, usize>::new();
    for status in responses.iter().filter_map(|response| response.headers().get("cache-status")) {
        *statuses.entry(status.to_str()?).or_default() += 1;
    }
    statuses.iter().for_each(|(status, count)| println!("  {count:>3} x Cache-Status: {status}"));
    Ok(())
}
