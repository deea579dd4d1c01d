//! One node of a shop on PostgreSQL. `docs/writes.md` says how to run it.

mod auth;
mod catalog;
mod config;
mod database;
mod outbox;

use axum::{
    Router,
    middleware::from_fn_with_state,
    routing::{get, post},
    serve::ListenerExt,
};
use clap::Parser;
use config::Config;
use database::Database;
use metrics_exporter_prometheus::PrometheusBuilder;
use outbox::Outbox;
use std::{net::Ipv4Addr, num::NonZeroUsize, path::PathBuf};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tower_stampede::{Admin, Cache, StampedeLayer};

#[derive(Parser)]
struct Settings {
    /// The port to serve on, on loopback.
    #[arg(long, env, default_value_t = 3000)]
    port: u16,
    /// Such as "host=/tmp/shop user=shop dbname=postgres".
    #[arg(long, env, hide_env_values = true)]
    database_url: String,
    /// Without it, each node caches alone.
    #[arg(long, env, hide_env_values = true)]
    redis_url: Option<String>,
    /// A file like shop.toml, which is built in. A variable such as SHOP__CACHE__MAX_ENTRIES overrides either.
    #[arg(long)]
    config: Option<PathBuf>,
    /// What clients send after "Authorization: Bearer", or post to /login as a JSON string.
    #[arg(long, env, hide_env_values = true)]
    api_token: String,
    /// What operators send to /_cache after "Authorization: Bearer". Without it there are no such routes.
    #[arg(long, env, hide_env_values = true)]
    admin_token: Option<String>,
    /// Connections for requests. The outbox has one more.
    #[arg(long, env, default_value = "4")]
    pool_size: NonZeroUsize,
    /// Sends every request to the database, for comparison.
    #[arg(long, env)]
    no_layers: bool,
    /// Makes each query this much slower, as a larger catalog would.
    #[arg(long, env, default_value_t = 0)]
    query_delay_ms: u32,
    /// How long rows stay in the outbox, for nodes that are cut off from Redis.
    #[arg(long, env, default_value_t = 60)]
    outbox_seconds: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let settings = Settings::parse();
    let config = Config::read(settings.config.as_deref())?;
    tracing_subscriber::fmt().init();
    let prometheus = PrometheusBuilder::new().install_recorder()?;

    // Public, since the catalog is the same for everyone whom `auth` lets in.
    let mut cache =
        Cache::http("shop").public().bypass_route("/products/{id}/price").config(&config.cache)?;
    if let Some(url) = &settings.redis_url {
        cache = cache.redis(url)?;
    }
    let cache = cache.try_build()?;
    cache.ready().await;

    // Before the first request: Redis may hold pages that changed while no node was running.
    let mut outbox = Outbox::new(database::pool(&settings.database_url, 1)?, &cache, settings.outbox_seconds);
    outbox.catch_up().await?;
    tokio::spawn(outbox.follow());

    // With the limit at the pool's size, no request waits for a connection: the excess queues briefly or is shed.
    let pool_size = settings.pool_size.get();
    let database = Database::new(database::pool(&settings.database_url, pool_size)?, settings.query_delay_ms);
    let stampede = StampedeLayer::new(&cache, config.lifetime)
        .breaker(|breaker| breaker.config(&config.breaker))
        .limit(|limit| limit.max(pool_size).config(&config.limit));
    let admin = settings.admin_token.as_ref().map(|token| {
        Admin::new(token).cache(&cache).limit(stampede.limit_layer()).breaker(stampede.breaker_layer())
    });

    let catalog = catalog::routes(database, config.listing_lifetime);
    let catalog = if settings.no_layers { catalog } else { catalog.route_layer(stampede) };

    // A later layer is further out. A hit skips everything inside the cache, so auth comes after it.
    let token = auth::Token::new(&settings.api_token);
    let app: Router = catalog
        .route_layer(from_fn_with_state(token, auth::require))
        .route("/login", post(auth::log_in).with_state(token))
        .route("/ready", get(async || "ready\n"))
        .route("/metrics", get(async move || prometheus.render()))
        .nest("/_cache", admin.map(Admin::router).unwrap_or_default());

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, settings.port)).await?;
    tracing::info!("serving http://{}", listener.local_addr()?);
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), app)
        .with_graceful_shutdown(async move {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        })
        .await?;
    Ok(cache.shutdown().await?)
}
