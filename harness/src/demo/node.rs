//! One node of the demo service, in a process of its own.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::Uri;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::transport::Endpoint;
use tower::Layer;
use tower_stampede::{Cache, CacheBuilder, StampedeLayer, Storage};

use super::backend_server::listen;
use super::control::Control;
use super::{Demo, Limit, Protocol, READY_PATH, REPORT_PATH, SEARCH_PREFIX, item, upstream};
use crate::run::Arm;
use crate::scenario::Period;

const CACHE: &str = "catalog";
const GET_PRODUCT: &str = "/shop.Catalog/GetProduct";

/// The hidden `demo-node` command. It gets the same environment as a user's own service.
#[derive(Args)]
pub struct Node {
    arm: Arm,
    backend: SocketAddr,
    /// The `[demo]` table, as TOML.
    demo: String,
    #[arg(long, env = "PORT")]
    port: u16,
    #[arg(long, env = "NODE_INDEX", default_value_t = 0)]
    index: usize,
    #[arg(long, env = "REDIS_URL")]
    redis_url: String,
}

impl Node {
    /// What to pass to this program to make it a node.
    pub fn arguments(demo: &Demo, arm: Arm, backend: SocketAddr) -> Result<[String; 4]> {
        let demo = toml::to_string(demo)?;
        Ok(["demo-node".to_owned(), arm.to_string(), backend.to_string(), demo])
    }

    #[tokio::main(flavor = "current_thread")]
    pub async fn serve(self) -> Result<()> {
        tracing_subscriber::fmt().init();
        let demo: Demo = toml::from_str(&self.demo)?;
        let forward = upstream::http(self.backend, self.index)?;
        let catalog = Router::new()
            .route(&format!("{SEARCH_PREFIX}{{*query}}"), forward.clone())
            .fallback_service(forward.clone());
        let channel = Endpoint::try_from(format!("http://{}", self.backend))?.connect_lazy();
        let catalog = match (self.arm, demo.protocol) {
            (Arm::Protected, Protocol::Http) => {
                catalog.layer(self.protection(Cache::http(CACHE), &demo).await?)
            }
            (Arm::Protected, Protocol::Grpc) => {
                let protection = self.protection(Cache::grpc(CACHE, [GET_PRODUCT]), &demo).await?;
                upstream::grpc(protection.layer(channel))
            }
            (_, Protocol::Http) => self.cache_aside(catalog, &demo),
            (_, Protocol::Grpc) => self.cache_aside(upstream::grpc(channel), &demo),
        };
        // Added after the layers, and so outside them.
        let ready = get(async |uri: Uri| item(&uri.to_string(), 1));
        let app = catalog.route(REPORT_PATH, forward).route(READY_PATH, ready);
        let (_, server) = listen(self.port, app)?;
        Ok(server.await?)
    }

    async fn protection<P>(&self, cache: CacheBuilder<P>, demo: &Demo) -> Result<StampedeLayer<P>>
    where
        P: Storage<Key: Serialize, Value: Serialize + DeserializeOwned>,
    {
        let cache = cache.redis(&self.redis_url)?.max_entries(demo.memory_entries).try_build()?;
        cache.ready().await;
        let window = |period: Option<Period>| period.map_or(Duration::ZERO, |period| period.0);
        Ok(StampedeLayer::new(&cache, demo.ttl.0)
            .stale_while_revalidate(window(demo.stale_while_revalidate))
            .stale_if_error(window(demo.stale_if_error))
            .limit(|limit| match demo.limit {
                Limit::Fixed(calls) => limit.max(calls.0),
                Limit::Default => limit,
            }))
    }

    fn cache_aside(&self, catalog: Router, demo: &Demo) -> Router {
        let control = Control::start(demo, self.redis_url.clone(), self.arm == Arm::Semaphore);
        catalog.layer(from_fn_with_state(control, Control::middleware))
    }
}
