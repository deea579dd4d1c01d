//! What a cache says about itself.

use crate::{logs::Logs, source::*};
use metrics_exporter_prometheus::PrometheusBuilder;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{StampedeLayer, SwrLayer};
use tracing::{Instrument, Subscriber, span::Id};
use tracing_subscriber::{layer::Context, prelude::*, registry::LookupSpan};

#[tokio::test(start_paused = true)]
async fn stats_and_metrics_agree_on_what_happened() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = paused();
    let service = StampedeLayer::new(&cache, MINUTE).layer(Source::taking(millis(100)));
    service.read_all([1, 1]).await;
    service.read_all([1; 8]).await;

    let stats = cache.stats();
    assert_eq!(
        (stats.hit_ratio(), stats.effective_latency(), stats.loads, stats.redis),
        (0.8, millis(20), 1, None)
    );
    sleep(secs(3)).await;
    let text = recorder.handle().render();
    for line in [
        r#"stampede_requests_total{name="rows",outcome="hit",detail="memory"} 8"#,
        r#"stampede_requests_total{name="rows",outcome="coalesced",detail="collapsed"} 1"#,
        r#"stampede_requests_total{name="rows",outcome="miss",detail="stored"} 1"#,
        r#"stampede_load_seconds_sum{name="rows"} 0.1"#,
        r#"stampede_memory_entries{name="rows"} 1"#,
    ] {
        assert!(text.lines().any(|rendered| rendered == line), "no {line} in\n{text}");
    }
}

#[tokio::test]
async fn a_keyed_cache_that_never_hits_warns_once() {
    let (logs, _guard) = Logs::capture();
    let service = SwrLayer::new(&rows().build(), MINUTE).layer(Source::default());
    service.read_all(0..2500).await;
    let warnings = logs.lines_with("WARN");
    assert!(warnings.len() == 1 && warnings[0].contains("no other request has had"), "{warnings:?}");
}

#[derive(Clone, Default)]
struct Links(Arc<Mutex<Vec<[&'static str; 2]>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Links {
    fn on_follows_from(&self, span: &Id, cause: &Id, context: Context<'_, S>) {
        self.0.lock().push([span, cause].map(|id| context.span(id).unwrap().name()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_is_linked_to_the_request_that_caused_it() {
    let links = Links::default();
    let _guard = tracing_subscriber::registry().with(links.clone()).set_default();
    let service = SwrLayer::new(&paused(), MINUTE).stale_while_revalidate(MINUTE).layer(Source::default());
    service.read(1).await;
    sleep(MINUTE).await;
    service.read(1).instrument(tracing::info_span!("request")).await;
    assert_eq!(*links.0.lock(), [["stampede.refresh", "request"]]);
}
