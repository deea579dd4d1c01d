//! A sink that falls behind slows the writers down, and no room is ever lost.

use crate::support::*;
use futures_util::{FutureExt, future::try_join_all};
use std::time::Duration;
use tokio::time::Instant;
use tower_stampede::write_behind::{Builder, Error, WriteBehind};

/// A small key and value take 131 bytes.
const PLACES: u32 = 10;

fn small(builder: Builder<u32, u64>) -> Builder<u32, u64> {
    builder.max_bytes(PLACES as usize * 131).flush_after(HOUR)
}

async fn writes_until_full(journal: &WriteBehind<u32, u64>) -> u32 {
    for key in 0..100 {
        match journal.write(&key, &0).await {
            Err(Error::Full) => return key,
            other => other.unwrap(),
        }
    }
    panic!("it never filled up");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_finds_no_room_in_time_is_refused_and_not_kept() {
    let rig = Rig::new(Sink::Fails);
    let (journal, start) = (rig.open_with(small).await.unwrap(), Instant::now());
    assert_eq!(writes_until_full(&journal).await, PLACES);
    assert_eq!(start.elapsed().as_secs(), 10);
    assert_eq!((journal.pending(&PLACES), journal.stats().bytes), (None, 1310));
}

#[tokio::test(start_paused = true)]
async fn more_writers_than_room_all_get_through_without_waiting_for_the_timer() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(small).await.unwrap();
    try_join_all((0..100).map(async |key| journal.write(&key, &0).await)).await.unwrap();
    journal.flush().await.unwrap();
    assert_eq!(rig.writes().concat().len(), 100);
    assert!(rig.writes().iter().all(|batch| batch.len() <= PLACES as usize));
}

#[tokio::test(start_paused = true)]
async fn with_no_wait_a_write_is_refused_only_for_lack_of_room() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_wait(Duration::ZERO)).await.unwrap();
    let writes = try_join_all((0..500).map(async |key| journal.write(&key, &0).await)).await;
    assert_eq!(writes.unwrap().len(), 500);
}

#[tokio::test(start_paused = true)]
async fn replaced_dropped_and_refused_writes_give_their_room_back() {
    let rig = Rig::new(Sink::Works);
    let merge = |older, newer| if newer == 13 { panic!("unlucky") } else { u64::max(older, newer) };
    let journal = rig.open_with(|builder| small(builder).merge(merge)).await.unwrap();
    for value in 14..44 {
        write_all(&journal, [(1, value)]).await;
        assert!(journal.write(&1, &0).now_or_never().is_none());
        let refused = journal.write(&1, &13).await.unwrap_err();
        assert_eq!(with_cause(&refused), "the write cannot be journalled: the merge function panicked");
    }
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [[(1, 43)]]);
    rig.set(Sink::Fails);
    assert_eq!(writes_until_full(&journal).await, PLACES);
}

#[tokio::test(start_paused = true)]
async fn a_journal_over_a_lowered_bound_is_flushed_whole_and_then_keeps_to_it() {
    let rig = Rig::new(Sink::Hangs);
    let journal = rig.open().await;
    write_all(&journal, (0..30).map(|key| (key, 0))).await;
    abandon(journal).await;

    let journal = rig.open_with(small).await.unwrap();
    assert_eq!(writes_until_full(&journal).await, 0);
    rig.set(Sink::Works);
    journal.flush().await.unwrap();
    assert_eq!(rig.writes().pop().unwrap().len(), 30);
    rig.set(Sink::Fails);
    assert_eq!(writes_until_full(&journal).await, PLACES);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_could_never_fit_is_refused_at_once() {
    let rig = Rig::<String>::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.max_bytes(1024)).await.unwrap();
    let refused = journal.write(&1, &"x".repeat(400)).now_or_never().unwrap().unwrap_err();
    assert!(with_cause(&refused).ends_with("it takes 533 bytes, over half of `max_bytes`"), "{refused:?}");
}

#[tokio::test(start_paused = true)]
async fn shutdown_releases_the_writers_that_wait_for_room() {
    let rig = Rig::new(Sink::Fails);
    let journal = rig.open_with(small).await.unwrap();
    writes_until_full(&journal).await;
    let (waiter, left) = tokio::join!(journal.write(&99, &0), abandon(journal.clone()));
    assert!(matches!(waiter, Err(Error::Closed)));
    assert_eq!(left, PLACES as usize);
}
