//! Opening, flushing and shutting down.

use crate::support::*;
use metrics_exporter_prometheus::PrometheusBuilder;
use std::time::Duration;
use tokio::time::{Instant, timeout};
use tower_stampede::write_behind::{Builder, Error};

#[tokio::test(start_paused = true)]
async fn shutdown_flushes_everything_and_refuses_later_writes() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.flush_after(Duration::MAX)).await.unwrap();
    write_all(&journal, [(1, 1), (2, 2)]).await;
    journal.clone().shutdown(Duration::MAX).await.unwrap();
    assert!(matches!(journal.write(&3, &3).await, Err(Error::Closed)));
    journal.shutdown(HOUR).await.unwrap();

    rig.open().await.shutdown(HOUR).await.unwrap();
    assert_eq!(rig.writes(), [[(1, 1), (2, 2)]]);
}

#[tokio::test(start_paused = true)]
async fn shutdown_gives_up_in_time_and_tells_those_who_wait_for_a_flush() {
    let rig = Rig::new(Sink::Hangs);
    let (journal, start) = (rig.open().await, Instant::now());
    write_all(&journal, [(1, 1)]).await;
    let endings = tokio::join!(journal.flush(), journal.shutdown(Duration::from_secs(5)));
    assert!(matches!(endings, (Err(Error::Unflushed(1)), Err(Error::Unflushed(1)))));
    assert_eq!(start.elapsed().as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_leaves_the_writes_for_the_next_start() {
    let rig = Rig::new(Sink::Works);
    write_all(&rig.open().await, [(1, 1)]).await;
    pass_millis(5000).await;
    assert_eq!(rig.batches().len(), 0);

    let _journal = rig.open().await;
    pass_millis(1).await;
    assert_eq!(rig.writes(), [[(1, 1)]]);
}

#[tokio::test(start_paused = true)]
async fn flush_waits_for_earlier_writes_only() {
    let rig = Rig::new(Sink::Hangs);
    let journal = rig.open_with(|builder| builder.flush_after(HOUR)).await.unwrap();
    journal.flush().await.unwrap();
    write_all(&journal, [(1, 1)]).await;
    let mut flush = std::pin::pin!(journal.flush());
    assert!(timeout(Duration::from_secs(5), &mut flush).await.is_err());
    write_all(&journal, [(2, 2)]).await;
    rig.set(Sink::Works);
    flush.await.unwrap();
    assert_eq!((rig.writes(), journal.stats().pending), (vec![vec![(1, 1)]], 1));
}

#[tokio::test(start_paused = true)]
async fn both_metrics_are_at_zero_once_it_is_open() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let rig = Rig::<u64>::new(Sink::Works);
    let _journal = rig.open().await;
    let page = recorder.handle().render();
    for name in ["pending", "failures_total"] {
        let series = format!("stampede_write_behind_{name}{{journal=\"{}\"}} 0\n", rig.path().display());
        assert!(page.contains(&series), "{page}");
    }
}

#[test]
fn a_handle_that_outlives_its_runtime_fails_instead_of_hanging() {
    let rig = Rig::new(Sink::Works);
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let journal = runtime().block_on(rig.open());
    let error = runtime().block_on(journal.write(&1, &1)).unwrap_err();
    assert!(with_cause(&error).ends_with("its task has ended"), "{error:?}");
}

#[tokio::test]
async fn a_bad_setting_is_named_and_creates_no_file() {
    type Change = fn(Builder<u32, u64>) -> Builder<u32, u64>;
    let changes: [(&str, Change); 4] = [
        ("max_batch", |builder| builder.max_batch(0)),
        ("max_batch_bytes", |builder| builder.max_batch_bytes(0)),
        ("max_bytes", |builder| builder.max_bytes(100)),
        ("sink_timeout", |builder| builder.sink_timeout(Duration::ZERO)),
    ];
    let rig = Rig::new(Sink::Works);
    for (setting, change) in changes {
        assert!(
            matches!(rig.open_with(change).await, Err(Error::Config(error)) if error.setting() == setting)
        );
    }
    assert!(!rig.path().exists());
}
