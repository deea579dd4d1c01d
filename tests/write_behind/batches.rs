//! What the sink is given, and when.

use crate::support::*;
use futures_util::future::try_join_all;
use std::time::Duration;

#[tokio::test(start_paused = true)]
async fn the_last_write_to_a_key_wins_and_does_not_delay_its_batch() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open().await;
    write_all(&journal, [(1, 10), (2, 20)]).await;
    pass_millis(990).await;
    write_all(&journal, [(1, 11)]).await;
    assert_eq!(rig.batches().len(), 0);
    pass_millis(20).await;
    assert_eq!(rig.writes(), [[(1, 11), (2, 20)]]);
}

#[tokio::test(start_paused = true)]
async fn merge_gets_the_older_value_first() {
    let rig = Rig::<String>::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.merge(|older, newer| older + &newer)).await.unwrap();
    write_all(&journal, [(1, "a".into())]).await;
    try_join_all(["b", "c"].map(async |text| journal.write(&1, &text.into()).await)).await.unwrap();
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [[(1, "abc".into())]]);
}

#[tokio::test(start_paused = true)]
async fn a_full_batch_goes_at_once_and_the_rest_follow_in_order() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_batch(2).flush_after(HOUR)).await.unwrap();
    try_join_all((1..=5).map(async |key| journal.write(&key, &0).await)).await.unwrap();
    pass_millis(1).await;
    assert_eq!(rig.writes(), [[(1, 0), (2, 0)], [(3, 0), (4, 0)]]);
    journal.flush().await.unwrap();
    assert_eq!(rig.batches().iter().map(|batch| batch.id.sequence).collect::<Vec<_>>(), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_holds_at_most_1_mib_by_default() {
    let rig = Rig::new(Sink::Works);
    let (journal, value) = (rig.open().await, "x".repeat(5000));
    try_join_all((0..1000).map(async |key| journal.write(&key, &value).await)).await.unwrap();
    journal.flush().await.unwrap();
    assert_eq!(rig.writes().iter().map(Vec::len).collect::<Vec<_>>(), [209, 209, 209, 209, 164]);
}

#[tokio::test(start_paused = true)]
async fn a_write_over_the_byte_limit_goes_alone() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_batch_bytes(100)).await.unwrap();
    write_all(&journal, (0..).zip([10, 10, 500, 10].map(|size| "x".repeat(size)))).await;
    journal.flush().await.unwrap();
    assert_eq!(rig.writes().iter().map(Vec::len).collect::<Vec<_>>(), [2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn merging_grows_no_value_past_the_byte_limit() {
    let rig = Rig::<String>::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_batch_bytes(25).merge(|older, newer| older + &newer));
    let (journal, parts) = (journal.await.unwrap(), ["a", "b", "c", "d", "e"].map(|part| part.repeat(10)));
    write_all(&journal, parts.clone().map(|part| (1, part))).await;
    assert_eq!(journal.pending(&1), Some(parts.concat()));
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), parts.chunks(2).map(|pair| [(1, pair.concat())]).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_writes_were_not_merged_is_still_once_in_a_batch() {
    let rig = Rig::<String>::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_batch_bytes(25).merge(|older, _| older.repeat(100)));
    let journal = journal.await.unwrap();
    write_all(&journal, [(1, "a".into()), (1, "b".into())]).await;
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [[(1, "a".into())], [(1, "b".into())]]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_writers_share_a_commit() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open().await;
    try_join_all((0..100).map(async |key| journal.write(&key, &0).await)).await.unwrap();
    let stats = journal.stats();
    assert_eq!((stats.writes, stats.pending, stats.commits), (100, 100, 1));
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_repeated_unchanged_after_an_error_a_panic_or_a_timeout() {
    for fault in [Sink::Fails, Sink::Panics, Sink::Hangs] {
        let rig = Rig::new(fault);
        let journal = rig.open_with(|builder| builder.merge(u64::saturating_add)).await.unwrap();
        write_all(&journal, [(1, 1)]).await;
        pass_millis(1100).await;
        write_all(&journal, [(1, 2), (2, 5), (1, 4)]).await;
        pass_millis(40_000).await;
        rig.set(Sink::Works);
        journal.flush().await.unwrap();

        let mut batches = rig.batches();
        assert_eq!(batches.pop().unwrap().writes, [(1, 6), (2, 5)]);
        assert!(batches.len() >= 2);
        assert_eq!(journal.stats().failures as usize, batches.len() - 1);
        batches.dedup();
        assert_eq!(batches.iter().map(|batch| &batch.writes).collect::<Vec<_>>(), [&[(1, 1)]]);
    }
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_to_ten_seconds() {
    let rig = Rig::new(Sink::Fails);
    let journal = rig.open().await;
    write_all(&journal, [(1, 1)]).await;
    pass_millis(120_000).await;
    let gaps = rig.gaps_between_calls();
    assert!(gaps.len() >= 16, "{gaps:?}");
    for (retry, gap) in gaps.into_iter().enumerate() {
        let longest = Duration::from_millis(10_000.min(250 << retry));
        assert!((longest / 2..=longest + Duration::from_millis(2)).contains(&gap), "retry {retry}: {gap:?}");
    }
    assert_eq!(journal.stats().lag.as_secs(), 120);
}

#[tokio::test(start_paused = true)]
async fn a_batch_keeps_its_id_and_writes_across_a_restart_with_other_settings() {
    let rig = Rig::new(Sink::Hangs);
    let journal = rig.open().await;
    write_all(&journal, [(1, 10), (2, 20)]).await;
    pass_millis(1100).await;
    write_all(&journal, [(1, 11)]).await;
    assert_eq!(abandon(journal).await, 3);

    let journal = rig.open_with(|builder| builder.max_batch(1)).await.unwrap();
    write_all(&journal, [(2, 21)]).await;
    rig.set(Sink::Works);
    journal.flush().await.unwrap();
    let batches = rig.batches();
    assert_eq!(batches[0], batches[1]);
    assert_eq!(rig.writes()[1..], [vec![(1, 10), (2, 20)], vec![(1, 11)], vec![(2, 21)]]);
}

#[tokio::test(start_paused = true)]
async fn copies_of_a_journal_give_their_batches_different_ids() {
    let [original, copy] = [(); 2].map(|()| Rig::new(Sink::Works));
    original.open().await.shutdown(HOUR).await.unwrap();
    std::fs::copy(original.path(), copy.path()).unwrap();
    for rig in [&original, &copy] {
        let journal = rig.open().await;
        write_all(&journal, [(1, 1)]).await;
        journal.flush().await.unwrap();
        assert!(i64::try_from(rig.batches()[0].id.run).is_ok());
    }
    assert_ne!(original.batches()[0].id.to_string(), copy.batches()[0].id.to_string());
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_byte_strings_is_as_large_as_its_limit_in_bytes_allows() {
    for (size, max_batch_bytes) in [(1000, 1 << 20), (5000, 64 << 20)] {
        let rig = Rig::<Vec<u8>>::new(Sink::Works);
        let journal = rig
            .open_with(|builder| builder.flush_after(HOUR).max_batch_bytes(max_batch_bytes))
            .await
            .unwrap();
        let value = vec![1; size];
        futures_util::future::try_join_all((0..1000).map(async |key| journal.write(&key, &value).await))
            .await
            .unwrap();
        journal.shutdown(HOUR).await.unwrap();
        assert_eq!(rig.batches().len(), 1, "{size} bytes each");
    }
}

#[tokio::test(start_paused = true)]
async fn a_merge_builds_no_value_that_takes_too_much_memory() {
    type Objects = Vec<std::collections::BTreeMap<u8, u8>>;
    let rig = Rig::<Objects>::new(Sink::Works);
    let append = |older: Objects, newer| [older, newer].concat();
    let journal =
        rig.open_with(|builder| builder.flush_after(HOUR).max_bytes(16 << 20).merge(append)).await.unwrap();
    write_all(&journal, vec![(1, vec![[(1, 1)].into(); 1000]); 10]).await;
    journal.shutdown(HOUR).await.unwrap();
    assert_eq!(Vec::from_iter(rig.writes().concat().iter().map(|(_, objects)| objects.len())), [2000; 5]);
}
