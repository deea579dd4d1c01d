//! The dashboard, the alert rules and the manual name only metrics that are really emitted.

use axum::{Router, body::Body, routing::get};
use http::Request;
use metrics_exporter_prometheus::PrometheusBuilder;
use regex::Regex;
use std::{collections::BTreeSet, future::pending, time::Duration};
use testkit::Redis;
use tokio::time::sleep;
use tower::{BoxError, ServiceExt};
use tower_stampede::{Cache, StampedeLayer, write_behind::WriteBehind};

const DASHBOARD: &str = include_str!("../monitoring/dashboard.json");
const ALERTS: &str = include_str!("../monitoring/alerts.yml");
const MANUAL: &str = include_str!("../docs/operations.md");
const MINUTE: Duration = Duration::from_secs(60);

fn all(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn call(app: &Router, url: &str) -> impl Future<Output: Send> + use<> {
    app.clone().oneshot(Request::get(url).body(Body::empty()).unwrap())
}

#[tokio::test]
async fn every_named_series_exists_with_its_description_before_the_first_request() {
    let (recorder, redis, folder) =
        (PrometheusBuilder::new().build_recorder(), Redis::start().unwrap(), tempfile::tempdir().unwrap());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = Cache::http("pages").redis(redis.url()).unwrap().build();
    let _app: Router = Router::new().route("/", get(async || "")).layer(StampedeLayer::new(&cache, MINUTE));
    let journal = WriteBehind::<u8, u8>::builder(folder.path().join("journal"));
    let _journal = journal.open(async |_| Ok::<_, BoxError>(())).await.unwrap();
    let emitted = recorder.handle().render();

    let dashboard: serde_json::Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| target["expr"].as_str().unwrap().to_owned())
        .chain(all("expr: (.*)", ALERTS))
        .collect();
    assert!(queries.len() > 20);
    for query in queries {
        let names = all(r"(stampede_\w+)", &query);
        let series_of = |name: &String| {
            emitted.lines().filter(|line| line.starts_with(&format!("{name}{{"))).collect::<String>()
        };
        assert!(names.iter().all(|name| !series_of(name).is_empty()), "{query}\n{emitted}");

        let series: String = names.iter().map(series_of).collect();
        let grouped = all(r"by \(([^)]*)\)", &query).into_iter().collect::<Vec<_>>().join(", ");
        for label in all(r"(\w+)", &grouped).into_iter().filter(|label| label != "job") {
            assert!(series.contains(&format!("{label}=")), "no label {label} for {query}");
        }
        for matcher in all(r#"(\w+!?=~?"[^"$]+)""#, &query) {
            let (label, values) = matcher.split_once('"').unwrap();
            let label = label.trim_end_matches(['!', '=', '~']);
            assert!(
                values.split('|').all(|value| series.contains(&format!("{label}=\"{value}\""))),
                "no {matcher} for {query}"
            );
        }
    }

    let families = all(r"# TYPE (\w+)", &emitted);
    assert_eq!(all(r"# HELP (\w+)", &emitted), families);
    assert_eq!(all(r"`(stampede_\w+)", MANUAL), families);
}

#[tokio::test(start_paused = true)]
async fn routes_invalidations_and_calls_in_flight_are_counted() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = Cache::http("pages").build();
    let app = Router::new()
        .route("/products/{id}", get(async || ""))
        .route("/slow/{id}", get(pending::<()>))
        .layer(
            StampedeLayer::new(&cache, MINUTE)
                .limit(|limit| limit.max(2).max_wait(MINUTE).rate(1_000_000, MINUTE)),
        );
    for url in ["/products/1", "/products/2", "/products/1", "/products/1", "/products/2"] {
        call(&app, url).await;
    }
    cache.invalidate_many(["/a", "/b"]).await;
    cache.invalidate_tag("a").await;
    (0..5).for_each(|id| drop(tokio::spawn(call(&app, &format!("/slow/{id}")))));
    sleep(Duration::from_secs(2)).await;

    let emitted = recorder.handle().render();
    for line in [
        r#"stampede_route_requests_total{name="pages",route="/products/{id}",outcome="hit"} 3"#,
        r#"stampede_route_requests_total{name="pages",route="/products/{id}",outcome="miss"} 2"#,
        r#"stampede_invalidations_total{name="pages",scope="key"} 2"#,
        r#"stampede_invalidations_total{name="pages",scope="tag"} 1"#,
        r#"stampede_invalidations_total{name="pages",scope="all"} 0"#,
        r#"stampede_in_flight{name="pages"} 2"#,
        r#"stampede_queued{name="pages"} 3"#,
    ] {
        assert!(emitted.lines().any(|emitted| emitted == line), "no {line} in\n{emitted}");
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_that_callers_make_up_cannot_grow_the_route_label() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = Cache::http("pages").build();
    let app = Router::new().fallback(async || "").layer(StampedeLayer::new(&cache, MINUTE));
    for host in 0..300 {
        call(&app, &format!("http://{host}.test/")).await;
    }
    sleep(Duration::from_secs(2)).await;
    let emitted = recorder.handle().render();
    assert_eq!(all(r#"route="([^"]*)""#, &emitted).len(), 127);
    assert!(emitted.contains(r#"route="other",outcome="miss"} 174"#));
}

#[tokio::test]
async fn reads_and_syncs_in_redis_are_timed() {
    let (recorder, redis) = (PrometheusBuilder::new().build_recorder(), Redis::start().unwrap());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache: Cache<tower_stampede::Values<u8, u8>> =
        Cache::values("rows").redis(redis.url()).unwrap().redis_budget(MINUTE).build();
    assert!(cache.ready().await && cache.get(&1).await.is_none());
    let timed = all(
        r#"stampede_redis_seconds_count\{name="rows",operation="(\w+)"\} [1-9]"#,
        &recorder.handle().render(),
    );
    assert_eq!(Vec::from_iter(timed), ["read", "sync"]);
}
