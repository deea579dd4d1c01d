//! Several nodes on real Redis servers.

mod connecting;
mod distance;
mod exactness;
mod faults;
mod formats;
mod leases;
mod missed;
mod repositories;
mod runtimes;
mod serialization;
mod sharing;
mod topologies;
mod upkeep;

use crate::source::*;
use std::{ops::Deref, time::Duration};
use testkit::Redis;
use tower::Layer;
use tower_stampede::{Cache, CacheBuilder, Cached, Lifetime, RedisLink, RedisStats, SwrLayer};

/// So that a busy machine does not make a node go without Redis, where the budget is not the subject.
const PATIENT: Duration = secs(2);

struct Node {
    cache: Cache<Rows>,
    service: Cached<Rows, Source>,
}

impl Node {
    async fn start(url: &str, source: &Source) -> Self {
        Self::with(rows().redis(url).unwrap().redis_budget(PATIENT), MINUTE, source).await
    }

    /// It does not hedge, so that counts of loads hold however slow the machine is.
    async fn with(cache: CacheBuilder<Rows>, lifetime: impl Into<Lifetime>, source: &Source) -> Self {
        Self::from_cache(cache.hedge(false).build(), lifetime, source).await
    }

    async fn from_cache(cache: Cache<Rows>, lifetime: impl Into<Lifetime>, source: &Source) -> Self {
        cache.ready().await;
        let service = SwrLayer::new(&cache, lifetime.into().absent_for(MINUTE)).layer(source.clone());
        Self { cache, service }
    }

    async fn several<const N: usize>(url: &str, lifetime: impl Into<Lifetime>, source: &Source) -> [Self; N] {
        let lifetime = lifetime.into();
        let node = |_| Self::with(rows().redis(url).unwrap().redis_budget(PATIENT), lifetime, source);
        let nodes = futures_util::future::join_all((0..N).map(node)).await;
        nodes.try_into().unwrap_or_else(|_| unreachable!())
    }

    fn redis(&self) -> RedisStats {
        self.cache.stats().redis.unwrap()
    }

    /// Reads `key`, and waits for Redis to have what was loaded.
    async fn fill(&self, key: u64) -> Option<u64> {
        let version = self.try_read(key).await.unwrap();
        self.settle().await;
        version
    }

    async fn settle(&self) {
        eventually("its leases have ended", async || self.redis().leases == 0).await;
    }

    async fn wait_for_link(&self, up: bool) {
        eventually("the link changes", async || self.redis().connected == up).await;
    }

    /// Far sooner than any lifetime would bring it about.
    async fn comes_to_read(&self, key: u64, version: u64) {
        eventually("the new version is read", async || self.try_read(key).await.unwrap() == Some(version))
            .await;
    }
}

impl Deref for Node {
    type Target = Cached<Rows, Source>;

    fn deref(&self) -> &Self::Target {
        &self.service
    }
}

fn keys(redis: &Redis, kind: &str) -> Vec<String> {
    redis.run(&["KEYS", &format!("stampede:*:{kind}*")]).unwrap()
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// One node fills, another hits, and an invalidation crosses between them.
async fn shares_and_invalidates(link: impl Fn() -> RedisLink) {
    let source = Source::default();
    let node = async || Node::with(rows().redis_link(&link()).redis_budget(PATIENT), MINUTE, &source).await;
    let (one, other) = (node().await, node().await);
    one.read_all(0..40).await;
    one.settle().await;
    assert_eq!((other.read_all(0..40).await, source.calls()), (vec![1; 40], 40));
    (0..40).for_each(|key| source.write(key, 2));
    assert!(one.cache.invalidate_tag("odd").await.in_redis() && one.cache.invalidate(&0).await.in_redis());
    for key in (1..40).step_by(2).chain([0]) {
        other.comes_to_read(key, 2).await;
    }
    assert_eq!(source.calls(), 40 + 21);
}
