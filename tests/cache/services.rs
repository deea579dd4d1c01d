//! The shapes of service that the layers must fit, and Tower's readiness contract.

use crate::source::*;
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneService};
use tower_stampede::{Cache, CircuitState, Error, NegativeCacheLayer, Stampede, StampedeLayer, SwrLayer};

#[derive(Clone)]
struct Gated(Source, Arc<AtomicBool>);

impl Service<u64> for Gated {
    type Response = Option<Row>;
    type Error = Fault;
    type Future = BoxFuture<'static, Result<Option<Row>, Fault>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if self.1.load(Relaxed) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn call(&mut self, key: u64) -> Self::Future {
        self.0.load(key)
    }
}

#[tokio::test(start_paused = true)]
async fn a_hit_waits_for_neither_readiness_nor_the_limit_nor_the_breaker() {
    let (source, ready) = (Source::default(), Arc::new(AtomicBool::new(true)));
    let layer = StampedeLayer::new(&build_with_load_timeout(), secs(600))
        .limit(|limit| limit.max(1).queue(0))
        .breaker(|breaker| breaker.consecutive_failures(1));
    let service = layer.layer(Gated(source, ready.clone()));
    service.read(1).await;

    ready.store(false, Relaxed);
    let stuck = service.start(2).await;
    assert!(matches!(at_once(service.try_read(3)).await, Some(Err(Error::Shed))));
    assert_eq!(service.read(1).now_or_never(), Some(1));

    assert!(matches!(stuck.await.unwrap(), Err(Error::Timeout)));
    assert_ne!(layer.circuit_state(), CircuitState::Closed);
    assert!(matches!(at_once(service.try_read(3)).await, Some(Err(Error::CircuitOpen { .. }))));
    assert_eq!(service.read(1).now_or_never(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn services_that_must_be_readied_are() {
    let source = Source::taking(millis(10));
    let narrow = ServiceBuilder::new().buffer(1).concurrency_limit(1).service(source.clone());
    let service = SwrLayer::new(&paused(), MINUTE).layer(narrow);
    assert_eq!(service.read_all((0..100).map(|caller| caller % 10)).await, [1; 100]);
    assert_eq!((source.calls(), source.peak()), (10, 1));
}

#[tokio::test(start_paused = true)]
async fn stacked_layers_know_of_each_other_across_a_buffer() {
    let (cache, source) = (paused(), Source::default());
    let service = ServiceBuilder::new()
        .layer(SwrLayer::new(&cache, MINUTE))
        .buffer(1)
        .layer(SwrLayer::new(&cache, MINUTE))
        .layer(NegativeCacheLayer::new(&cache, MINUTE))
        .service(source.clone());
    for _ in 0..2 {
        assert_eq!((service.read(1).await, service.try_read(ABSENT).await.unwrap()), (1, None));
    }
    assert_eq!(source.calls(), 2);
}

#[tokio::test]
async fn a_boxed_service_with_boxed_errors_fits_a_field_and_a_spawned_task() {
    struct Client(Stampede<Rows, BoxCloneService<u64, Option<Row>, BoxError>>);

    let source = Source::default().map_err(BoxError::from).boxed_clone();
    let Client(service) = Client(StampedeLayer::new(&paused(), MINUTE).layer(source));
    let row = tokio::spawn(async move { service.oneshot(7).await });
    assert_eq!(row.await.unwrap().unwrap(), Some(Row { key: 7, version: 1 }));
}

#[tokio::test]
async fn a_closure_with_boxed_errors_fits_a_spawned_task() {
    struct Query {
        name: String,
        cacheable: bool,
    }

    let cache = Cache::keyed_ref("names", |query: &Query| query.cacheable.then_some(&query.name)).build();
    let length = service_fn(async |query: Query| Ok::<_, BoxError>(query.name.len()));
    let service = StampedeLayer::new(&cache, MINUTE).layer(length);
    for cacheable in [true, true, false] {
        let service = service.clone();
        let length =
            tokio::spawn(async move { service.oneshot(Query { name: "four".into(), cacheable }).await });
        assert_eq!(length.await.unwrap().unwrap(), 4);
    }
    cache.invalidate("four").await;
    service.oneshot(Query { name: "four".into(), cacheable: true }).await.unwrap();
    let stats = cache.stats();
    assert_eq!((stats.misses, stats.memory_hits, stats.bypasses), (2, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn get_or_load_takes_an_async_closure_and_may_be_nested() {
    let (cache, source) = (paused(), Source::taking(millis(10)));
    let (inner, db) = (cache.clone(), source.clone());
    let nested = async move || inner.get_or_load(1, MINUTE, async move || db.load(1).await).await;
    let outer = cache.clone();
    let row = tokio::spawn(async move { outer.get_or_load(1, MINUTE, nested).await }).await.unwrap();
    assert_eq!(row.unwrap(), Some(Row { key: 1, version: 1 }));

    let again = cache.get_or_load(1, MINUTE, async || Err(Fault::Down)).await;
    assert_eq!((again.is_ok(), source.calls()), (true, 1));
}
