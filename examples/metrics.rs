//! Serves a protected route, and the layers' metrics as Prometheus text.
//!
//! `cargo run --example metrics [ADDR]`, then `curl localhost:3000/products/1 localhost:3000/metrics`.
//! Set `REDIS_URL` to see the link's metrics too.

use axum::{Router, extract::Path, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use std::{env, time::Duration};
use tower::BoxError;
use tower_stampede::{Cache, StampedeLayer};

async fn product(Path(id): Path<u64>) -> String {
    tokio::time::sleep(Duration::from_millis(20)).await;
    format!("product {id}\n")
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    let prometheus = PrometheusBuilder::new().install_recorder()?;

    let mut cache = Cache::http("catalog");
    if let Ok(url) = env::var("REDIS_URL") {
        cache = cache.redis(url)?;
    }
    let cache = cache.build();
    let stampede = StampedeLayer::new(&cache, Duration::from_secs(60));

    // Routes added after `layer` are outside it.
    let stats = cache.clone();
    let app = Router::new()
        .route("/products/{id}", get(product))
        .layer(stampede)
        .route("/metrics", get(async move || prometheus.render()))
        .route("/stats", get(async move || format!("{:#?}\n", stats.stats())));

    let listener =
        tokio::net::TcpListener::bind(env::args().nth(1).unwrap_or("127.0.0.1:3000".into())).await?;
    println!("serving http://{}/products/1, /metrics and /stats", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async { tokio::signal::ctrl_c().await.unwrap_or(()) })
        .await?;
    Ok(cache.shutdown().await?)
}
