//! Carrying memory over to the next process, without Redis.

use crate::{logs::Logs, source::*};
use std::{fs, path::Path, time::Duration};
use tower::Layer;
use tower_stampede::{Cache, StampedeLayer};

async fn start(path: &Path, source: &Source, lifetime: Duration) -> (Cache<Rows>, impl Reader + use<>) {
    let cache = rows().snapshot(path).build();
    cache.ready().await;
    let service = StampedeLayer::new(&cache, lifetime).layer(source.clone());
    (cache, service)
}

#[tokio::test]
async fn valid_entries_come_back_with_their_tags_and_only_once() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Source::default());
    let path = folder.path().join("new folder/rows");
    let (cache, service) = start(&path, &source, MINUTE).await;
    service.read_all(0..4).await;
    service.try_read(ABSENT).await.unwrap();
    [0, 1, 2, 3, ABSENT].into_iter().for_each(|key| source.write(key, 2));
    cache.invalidate(&0).await;
    cache.shutdown().await.unwrap();

    let (cache, service) = start(&path, &source, MINUTE).await;
    assert_eq!(
        (service.read_all(0..4).await, service.try_read(ABSENT).await.unwrap()),
        (vec![2, 1, 1, 1], None)
    );
    cache.invalidate_tag("odd").await;
    assert_eq!(service.read_all(0..4).await, [2, 2, 1, 2]);

    let (after_a_crash, _) = start(&path, &source, MINUTE).await;
    assert_eq!(after_a_crash.stats().entries, 0);
}

#[tokio::test]
async fn time_spent_down_counts_against_the_lifetime() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Source::default());
    let path = folder.path().join("rows");
    let (cache, service) = start(&path, &source, millis(200)).await;
    service.read(1).await;
    cache.shutdown().await.unwrap();
    source.write(1, 2);
    tokio::time::sleep(millis(200)).await;
    assert_eq!(start(&path, &source, MINUTE).await.1.read(1).await, 2);
}

#[tokio::test]
async fn restored_entries_are_fresh_only_as_long_as_those_of_a_node_that_is_cut_off() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Source::default());
    let read_and_stop = async || {
        let cache = rows().snapshot(folder.path().join("rows")).fresh_while_cut_off(secs(2)).build();
        cache.ready().await;
        let version = StampedeLayer::new(&cache, MINUTE).layer(source.clone()).read(1).await;
        cache.shutdown().await.unwrap();
        version
    };
    read_and_stop().await;
    source.write(1, 2);
    assert_eq!(read_and_stop().await, 1);
    tokio::time::sleep(secs(2)).await;
    assert_eq!(read_and_stop().await, 2);
}

#[tokio::test]
async fn an_invalidation_after_the_snapshot_is_not_undone_by_it() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Source::default());
    let path = folder.path().join("rows");
    let (cache, service) = start(&path, &source, MINUTE).await;
    service.read(1).await;
    cache.shutdown().await.unwrap();
    source.write(1, 2);
    cache.invalidate(&1).await;
    assert_eq!(start(&path, &source, MINUTE).await.1.read(1).await, 2);
}

#[tokio::test]
async fn a_damaged_snapshot_is_a_cold_start_and_says_so() {
    let ((logs, _guard), folder, source) = (Logs::capture(), tempfile::tempdir().unwrap(), Source::default());
    let path = folder.path().join("rows");
    let (cache, service) = start(&path, &source, MINUTE).await;
    service.read_all(0..10).await;
    cache.shutdown().await.unwrap();

    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 2] ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() / 2], b""] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(start(&path, &source, MINUTE).await.0.stats().entries, 0);
    }
    assert_eq!(logs.lines_with("starting cold").len(), 3);
}

#[tokio::test]
async fn a_snapshot_that_cannot_be_written_is_an_error_that_names_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().join("rows");
    let error = rows().snapshot(&path).build().shutdown().await.unwrap_err().to_string();
    assert!(error.contains(path.to_str().unwrap()), "{error}");
}
