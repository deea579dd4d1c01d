//! `get`, `invalidate_many` and `invalidations_via` across nodes.

use super::*;
use std::{io, sync::Arc};
use testkit::{Link, Proxy};
use tower_stampede::Values;

#[tokio::test]
async fn get_finds_another_nodes_value_and_takes_no_lease() {
    let (redis, source) = (Redis::start().unwrap(), Source::default());
    let [one, other] = Node::several(&redis.url(), MINUTE, &source).await;
    one.fill(1).await;
    one.fill(2).await;
    assert_eq!(
        (other.cache.get(&1).await, other.cache.get(&3).await),
        (Some(Some(Row { key: 1, version: 1 })), None)
    );
    assert_eq!((keys(&redis, "lease").len(), source.calls()), (0, 2));

    assert!(one.cache.invalidate_many(&[1, 2]).await.in_redis());
    assert_eq!(other.cache.get(&2).await, None);
    eventually("the other node has heard", async || other.cache.get(&1).await.is_none()).await;
}

/// It cannot be serialized.
struct Connection(u64);

type Connections = Cache<Values<String, Arc<Connection>>>;

fn connections(url: &str) -> Connections {
    Cache::values("connections")
        .invalidations_via(&RedisLink::new(url).unwrap())
        .redis_budget(PATIENT)
        .build()
}

async fn connect(cache: &Connections, tenant: &str, number: u64) -> u64 {
    let load = async move |_| io::Result::Ok(Arc::new(Connection(number)));
    cache.get_or_load_ref(tenant, MINUTE, load).await.unwrap().0
}

#[tokio::test]
async fn values_that_stay_in_memory_are_invalidated_on_every_node() {
    let redis = Redis::start().unwrap();
    let (one, other) = (connections(&redis.url()), connections(&redis.url()));
    assert!(one.ready().await && other.ready().await);
    assert_eq!(
        [connect(&one, "a", 1).await, connect(&other, "a", 2).await, connect(&other, "b", 3).await],
        [1, 2, 3]
    );

    assert!(one.invalidate("a").await.in_redis());
    eventually("the other node loads anew", async || connect(&other, "a", 4).await == 4).await;
    assert_eq!(connect(&other, "b", 5).await, 3);
    let unusable_values = other.stats().redis.unwrap().unusable_values;
    assert_eq!((keys(&redis, "entry").len(), keys(&redis, "lease").len(), unusable_values), (0, 0, 0));
}

#[tokio::test]
async fn a_value_that_was_loaded_before_its_node_reached_redis_is_invalidated_too() {
    let redis = Redis::start().unwrap();
    let (one, network) = (connections(&redis.url()), Proxy::start(redis.addr()).unwrap());
    assert!(one.ready().await);
    network.set(Link::Delay(millis(100)));
    let late = connections(&network.url());
    assert_eq!(connect(&late, "a", 1).await, 1);
    assert!(one.invalidate("a").await.in_redis());

    eventually("it is connected", async || late.ready().await).await;
    assert_eq!(connect(&late, "a", 2).await, 2);
}
