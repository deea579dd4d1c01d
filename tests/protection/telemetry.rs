//! What a metrics recorder sees.

use crate::backend::{Backend, Job::*, Stack, ms};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower::Layer;
use tower_stampede::{CircuitBreakerLayer, ConcurrencyLimitLayer};

/// Records this thread's metrics while `scenario` runs, and checks that each line is among them.
async fn expect(scenario: impl Future, lines: &[&str]) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let _alive = scenario.await;
    let text = recorder.handle().render();
    for expected in lines {
        assert!(text.lines().any(|line| line == *expected), "no {expected} in\n{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_breaker_reports_its_circuits_and_rejections() {
    let scenario = async {
        let replica = ConcurrencyLimitLayer::plain().layer(Backend::default());
        let breaker = CircuitBreakerLayer::plain().name("db").consecutive_failures(1).fallback(replica);
        let service = breaker.layer(Backend::default());
        service.burst(4, || Fail(0)).await;
        sleep(ms(5000)).await;
        service.run(Fail(0)).await.unwrap_err();
        breaker
    };
    let lines = [
        r#"stampede_circuit_state{name="db",state="open"} 1"#,
        r#"stampede_circuit_state{name="db",state="half_open"} 0"#,
        r#"stampede_circuit_opened_total{name="db"} 1"#,
        r#"stampede_circuit_rejected_total{name="db"} 3"#,
        r#"stampede_fallback_total{name="db"} 3"#,
    ];
    expect(scenario, &lines).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_reports_its_value_its_waits_and_why_it_shed() {
    let scenario = async {
        let limit = ConcurrencyLimitLayer::plain().name("db").max(1).queue(3).max_wait(ms(15));
        limit.layer(Backend::default()).burst(7, || Succeed(10)).await
    };
    let lines = [
        r#"stampede_limit{name="db"} 1"#,
        r#"stampede_queue_wait_seconds_sum{name="db"} 0.01"#,
        r#"stampede_shed_total{name="db",reason="timeout"} 2"#,
        r#"stampede_shed_total{name="db",reason="queue_full"} 3"#,
    ];
    expect(scenario, &lines).await;
}
