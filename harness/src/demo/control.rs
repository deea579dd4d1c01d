//! The controls: cache-aside as a careful team writes it without this library.
//!
//! It has the same memory, the same lifetime and the same Redis, with a short timeout and prompt
//! reconnection, and it deletes on write. The second control also bounds its calls to the backend
//! with a semaphore: it waits briefly for a permit, looks into its memory again, and sheds the rest.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use redis::aio::MultiplexedConnection;
use redis::sentinel::Sentinel;
use redis::{Cmd, FromRedisValue};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{Demo, Limit};

const REDIS_TIMEOUT: Duration = Duration::from_millis(50);
/// A little over one call of the default backend.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_millis(250);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Control {
    memory: moka::sync::Cache<String, Bytes>,
    redis: RwLock<Option<MultiplexedConnection>>,
    ttl: Duration,
    permits: Semaphore,
}

impl Control {
    pub fn start(demo: &Demo, redis_url: String, has_semaphore: bool) -> Arc<Self> {
        let permits = match demo.limit {
            _ if !has_semaphore => Semaphore::MAX_PERMITS,
            Limit::Fixed(calls) => calls.0,
            // Its share of the pool, which the team would have to know.
            Limit::Default => (demo.backend_pool.0 / demo.nodes.0).max(1),
        };
        let memory = moka::sync::Cache::builder().max_capacity(demo.memory_entries);
        let control = Arc::new(Self {
            memory: memory.time_to_live(demo.ttl.0).build(),
            redis: RwLock::default(),
            ttl: demo.ttl.0,
            permits: Semaphore::new(permits),
        });
        tokio::spawn(Arc::clone(&control).stay_connected(redis_url));
        control
    }

    pub async fn middleware(State(this): State<Arc<Self>>, request: Request, next: Next) -> Response {
        let key = request.uri().to_string();
        if !request.method().is_safe() {
            let Ok(_permit) = timeout(PERMIT_TIMEOUT, this.permits.acquire()).await else {
                return StatusCode::SERVICE_UNAVAILABLE.into_response();
            };
            let response = next.run(request).await;
            this.redis::<()>(&Cmd::del(&key)).await;
            this.memory.invalidate(&key);
            return response;
        }
        if let Some(body) = this.memory.get(&key) {
            return answer("control; hit; detail=memory", body);
        }
        if let Some(Some(body)) = this.redis::<Option<Vec<u8>>>(&Cmd::get(&key)).await {
            let body = Bytes::from(body);
            this.memory.insert(key, body.clone());
            return answer("control; hit; detail=redis", body);
        }
        let permit = timeout(PERMIT_TIMEOUT, this.permits.acquire()).await;
        // Another request may have loaded it meanwhile.
        if let Some(body) = this.memory.get(&key) {
            return answer("control; hit; detail=memory", body);
        }
        if permit.is_err() {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        let fills = request.method() == Method::GET;
        let response = next.run(request).await;
        if !fills || response.status() != StatusCode::OK {
            return response;
        }
        let Ok(body) = to_bytes(response.into_body(), usize::MAX).await else {
            return StatusCode::BAD_GATEWAY.into_response();
        };
        this.memory.insert(key.clone(), body.clone());
        let store = Cmd::pset_ex(key, &body[..], this.ttl.as_millis() as u64);
        drop(permit);
        tokio::spawn(async move { this.redis::<()>(&store).await });
        answer("control; fwd=miss; stored", body)
    }

    /// `None` if Redis is down, slow or unwilling: the request then goes on to the backend.
    async fn redis<T: FromRedisValue>(&self, command: &Cmd) -> Option<T> {
        let mut connection = self.redis.read().expect("no holder panics").clone()?;
        let reply = timeout(REDIS_TIMEOUT, command.query_async(&mut connection)).await;
        reply.ok()?.ok()
    }

    async fn stay_connected(self: Arc<Self>, url: String) {
        let publish = |connection| *self.redis.write().expect("no holder panics") = connection;
        loop {
            if let Ok(Ok(mut connection)) = timeout(HEARTBEAT_TIMEOUT, connect(&url)).await {
                publish(Some(connection.clone()));
                let ping = Cmd::ping();
                while let Ok(Ok(())) = timeout(HEARTBEAT_TIMEOUT, ping.exec_async(&mut connection)).await {
                    sleep(HEARTBEAT).await;
                }
                publish(None);
            }
            sleep(HEARTBEAT).await;
        }
    }
}

async fn connect(url: &str) -> Result<MultiplexedConnection> {
    let client = match url.strip_prefix("redis+sentinel://") {
        None => redis::Client::open(url)?,
        Some(rest) => {
            let (addrs, name) = rest.split_once('/').context("no primary is named")?;
            let urls = addrs.split(',').map(|addr| format!("redis://{addr}"));
            let mut sentinel = Sentinel::build(urls.collect())?;
            sentinel.async_master_for(name, None).await?
        }
    };
    Ok(client.get_multiplexed_async_connection().await?)
}

fn answer(cache_status: &'static str, body: Bytes) -> Response {
    ([("cache-status", cache_status)], Body::from(body)).into_response()
}
