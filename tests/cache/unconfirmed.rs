//! Entries that are within their TTL, on a node that has not reached Redis for longer than the staleness bound.

use crate::source::*;
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::{
    net::TcpSocket,
    sync::Semaphore,
    time::{Instant, sleep},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, CacheBuilder, StampedeLayer, Storage};

const HOUR: Duration = secs(3600);

/// A Redis address that refuses connections. The socket is bound, so that nothing else gets its port.
struct DeadRedis(TcpSocket);

impl DeadRedis {
    fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        Self(socket)
    }

    async fn build<P>(&self, builder: CacheBuilder<P>) -> Cache<P>
    where
        P: Storage<Key: serde::Serialize, Value: serde::Serialize + serde::de::DeserializeOwned>,
    {
        let cache =
            builder.tokio_clock().redis(format!("redis://{}", self.0.local_addr().unwrap())).unwrap().build();
        assert!(!cache.ready().await);
        cache
    }
}

/// Three nodes would reload 130 entries a second, and the backend serves 60.
#[tokio::test(start_paused = true)]
async fn a_long_outage_fails_no_request_and_reloads_yield_to_misses() {
    let (redis, source, pool) = (DeadRedis::new(), Source::taking(millis(100)), Arc::new(Semaphore::new(6)));
    let backend = service_fn(move |key| {
        let (source, pool) = (source.clone(), pool.clone());
        async move {
            let _connection = pool.acquire().await;
            source.load(key).await
        }
    });
    let mut nodes = Vec::new();
    for _ in 0..3 {
        nodes.push(StampedeLayer::new(&redis.build(rows()).await, HOUR).layer(backend.clone()));
    }
    for key in 0..1000 {
        join_all(nodes.iter().map(|node| node.read(key))).await;
    }

    let mut reads = Vec::new();
    for index in 0..28_000_u64 {
        // One request in 200 is for a new key.
        let key = if index % 200 == 0 { 1000 + index } else { index * 7919 % 1000 };
        let (start, read) = (Instant::now(), nodes[index as usize % 3].try_read(key));
        reads.push(tokio::spawn(async move { read.await.map(|_| start.elapsed()) }));
        sleep(millis(2 + index % 2)).await;
    }
    let slowest = join_all(reads).await.into_iter().map(|read| read.unwrap().unwrap()).max().unwrap();
    assert!(slowest <= millis(500), "the slowest read took {slowest:?}");
}

#[tokio::test(start_paused = true)]
async fn an_unconfirmed_entry_is_reloaded_if_possible_and_served_if_not() {
    let (redis, source) = (DeadRedis::new(), Source::taking(millis(10)));
    let cache = redis.build(rows()).await;
    let layer = StampedeLayer::new(&cache, HOUR).limit(|limit| limit.max(1));
    let service = layer.layer(source.clone());
    for key in 1..=4 {
        service.read(key).await;
        source.write(key, 2);
    }
    sleep(secs(31)).await;
    assert_eq!(service.read(1).await, 2, "a permit is free");

    source.fail(Fault::Down);
    assert_eq!(service.read(2).await, 1, "the load fails");

    source.fail(None);
    source.take(secs(10));
    let start = Instant::now();
    assert_eq!((service.read(3).await, start.elapsed()), (1, millis(250)), "the load is slow");
    assert_eq!((service.read(4).await, start.elapsed()), (1, millis(250)), "no permit is free");
    assert_eq!((source.calls(), layer.limit_state().shed), (4 + 3, 0));
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_not_served_once_invalidated_past_its_ttl_or_past_an_explicit_bound() {
    let (redis, source) = (DeadRedis::new(), Source::default());
    let (lenient, strict) =
        (redis.build(rows()).await, redis.build(rows().fresh_while_cut_off(secs(30))).await);
    let [service, strict_service] =
        [&lenient, &strict].map(|cache| StampedeLayer::new(cache, MINUTE).layer(source.clone()));
    service.read_all(1..=3).await;
    strict_service.read(1).await;
    source.fail(Fault::Down);
    sleep(secs(31)).await;
    assert_eq!(service.read_all(1..=3).await, [1; 3]);
    assert!(strict_service.try_read(1).await.is_err());

    lenient.invalidate(&1).await;
    lenient.expire(&2).await;
    assert!(service.try_read(1).await.is_err() && service.try_read(2).await.is_err());
    sleep(secs(30)).await;
    assert!(service.try_read(3).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn cache_status_says_unconfirmed() {
    let (redis, source) = (DeadRedis::new(), Source::default());
    let backend_source = source.clone();
    let backend = service_fn(move |_: http::Request<String>| {
        let load = backend_source.load(1);
        async { load.await.map(|_| http::Response::new(String::from("page"))) }
    });
    let service = StampedeLayer::new(&redis.build(Cache::http("pages")).await, HOUR).layer(backend);
    service.clone().oneshot(http::Request::default()).await.unwrap();
    source.fail(Fault::Down);
    sleep(secs(31)).await;
    let response = service.oneshot(http::Request::default()).await.unwrap();
    assert_eq!(response.headers()["cache-status"], "pages; hit; detail=unconfirmed");
}
