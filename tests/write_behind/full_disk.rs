//! A disk that fills and gets room again. A limit on the size of files stands in for it.

use crate::{
    journal::{Price, fixture, fixture_writes, holding},
    own_process::in_own_process,
    support::*,
};
use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{fs, time::Duration};
use tower_stampede::write_behind::{Builder, Error, WriteBehind};

/// Writes at or beyond `size` fail. At 0 not even an overwrite works, as on a full copy-on-write file system.
fn limit_files_to(size: u64) {
    setrlimit(Resource::Fsize, Rlimit { current: Some(size), ..getrlimit(Resource::Fsize) }).unwrap();
}

fn make_room() {
    let maximum = getrlimit(Resource::Fsize).maximum;
    setrlimit(Resource::Fsize, Rlimit { current: maximum, maximum }).unwrap();
}

fn counting(builder: Builder<u32, u64>) -> Builder<u32, u64> {
    builder.merge(u64::saturating_add).max_batch(100)
}

/// Adds 1 to each key, and returns those that were acknowledged.
async fn count(journal: &WriteBehind<u32, u64>, keys: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let writes = keys.into_iter().map(async |key| match journal.write(&key, &1).await {
        Ok(()) => Some(key),
        Err(Error::Journal { .. }) => None,
        Err(other) => panic!("{other}"),
    });
    join_all(writes).await.into_iter().flatten().collect()
}

/// Each key as often as the sink counted it, in order.
fn counted(rig: &Rig) -> Vec<u32> {
    let mut keys: Vec<_> =
        rig.applied().into_iter().flat_map(|(key, count)| vec![key; count as usize]).collect();
    keys.sort();
    keys
}

/// A journal with the keys below 250, whose sink hangs and whose disk has just refused a write.
async fn stuck() -> (Rig, WriteBehind<u32, u64>) {
    let rig = Rig::new(Sink::Hangs);
    let journal = rig.open_with(counting).await.unwrap();
    assert_eq!(count(&journal, 0..250).await.len(), 250);
    pass_millis(1).await;
    limit_files_to(0);
    assert_eq!(count(&journal, 200..300).await.len(), 0);
    (rig, journal)
}

#[tokio::test(start_paused = true)]
async fn it_drains_while_the_disk_is_full_and_takes_writes_once_there_is_room() {
    if !in_own_process("full_disk::it_drains_while_the_disk_is_full_and_takes_writes_once_there_is_room") {
        return;
    }
    let (rig, journal) = stuck().await;
    assert_eq!((journal.pending(&249), journal.pending(&250)), (Some(1), None));
    rig.set(Sink::Works);
    journal.flush().await.unwrap();
    assert_eq!(counted(&rig), Vec::from_iter(0..250));
    pass_millis(5000).await;
    assert_eq!(count(&journal, [250]).await.len(), 0);
    assert!(with_cause(&rig.open_with(counting).await.unwrap_err()).contains("already open"));

    make_room();
    pass_millis(1100).await;
    assert_eq!(count(&journal, [250]).await, [250]);
    journal.shutdown(HOUR).await.unwrap();
    assert_eq!(counted(&rig), Vec::from_iter(0..251));
    assert_eq!(rig.open().await.stats().pending, 0);
}

#[tokio::test(start_paused = true)]
async fn restarts_on_a_full_disk_drain_it_and_count_nothing_twice() {
    if !in_own_process("full_disk::restarts_on_a_full_disk_drain_it_and_count_nothing_twice") {
        return;
    }
    let (rig, journal) = stuck().await;
    assert_eq!(abandon(journal).await, 250);
    rig.set(Sink::Works);
    for max_batch in [100, 7] {
        let journal = rig.open_with(|builder| counting(builder).max_batch(max_batch)).await.unwrap();
        journal.shutdown(HOUR).await.unwrap();
        assert_eq!(counted(&rig), Vec::from_iter(0..250));
    }

    make_room();
    let journal = rig.open_with(counting).await.unwrap();
    assert_eq!(count(&journal, [249]).await, [249]);
    journal.shutdown(HOUR).await.unwrap();
    assert_eq!(counted(&rig), Vec::from_iter((0..250).chain([249])));
}

#[tokio::test(start_paused = true)]
async fn a_journal_that_took_all_the_room_gives_it_back_once_it_is_drained() {
    if !in_own_process("full_disk::a_journal_that_took_all_the_room_gives_it_back_once_it_is_drained") {
        return;
    }
    let rig = Rig::new(Sink::Hangs);
    let (journal, value) = (rig.open().await, "x".repeat(1000));
    write_all(&journal, (0..500).map(|key| (key, value.clone()))).await;
    limit_files_to(128 << 10);
    rig.set(Sink::Works);
    journal.flush().await.unwrap();
    pass_millis(1100).await;
    write_all(&journal, [(500, value)]).await;
    assert_eq!(abandon(journal).await, 1);

    rig.open().await.shutdown(HOUR).await.unwrap();
    assert_eq!(rig.applied().len(), 501);
}

#[tokio::test(start_paused = true)]
async fn a_drained_journal_with_no_room_for_an_empty_database_still_opens() {
    if !in_own_process("full_disk::a_drained_journal_with_no_room_for_an_empty_database_still_opens") {
        return;
    }
    let (rig, journal) = stuck().await;
    limit_files_to(4096);
    rig.set(Sink::Works);
    journal.shutdown(HOUR).await.unwrap();

    let journal = rig.open().await;
    assert_eq!((journal.stats().pending, count(&journal, [250]).await.len()), (0, 0));
    make_room();
    pass_millis(1100).await;
    assert_eq!(count(&journal, [250]).await, [250]);
    journal.shutdown(HOUR).await.unwrap();
    assert_eq!(counted(&rig), Vec::from_iter(0..251));
}

#[tokio::test(start_paused = true)]
async fn a_journal_of_format_1_drains_on_a_full_disk_with_the_same_ids_each_time() {
    if !in_own_process("full_disk::a_journal_of_format_1_drains_on_a_full_disk_with_the_same_ids_each_time") {
        return;
    }
    let rig = holding::<Price>(&fixture());
    limit_files_to(0);
    let has_creation_time = fs::metadata(rig.path()).unwrap().created().is_ok();
    for _ in 0..if has_creation_time { 2 } else { 1 } {
        rig.open().await.shutdown(HOUR).await.unwrap();
        assert_eq!(rig.applied(), fixture_writes().concat());
    }
}

#[tokio::test(start_paused = true)]
async fn refused_writes_give_their_room_back() {
    if !in_own_process("full_disk::refused_writes_give_their_room_back") {
        return;
    }
    let rig = Rig::new(Sink::Hangs);
    let ten_places = |builder| counting(builder).max_bytes(1310).max_wait(Duration::ZERO);
    let journal = rig.open_with(ten_places).await.unwrap();
    count(&journal, 0..2).await;
    limit_files_to(0);
    for _ in 0..5 {
        assert_eq!(count(&journal, 0..8).await.len(), 0);
    }
    make_room();
    pass_millis(1100).await;
    assert_eq!(count(&journal, 10..18).await.len(), 8);
    assert!(matches!(journal.write(&18, &1).await, Err(Error::Full)));
}

/// The limit moves through the file, so commits fail at many different points.
#[tokio::test(start_paused = true)]
async fn wherever_a_commit_fails_no_write_is_lost_or_counted_twice() {
    if !in_own_process("full_disk::wherever_a_commit_fails_no_write_is_lost_or_counted_twice") {
        return;
    }
    let mut failures = 0;
    for pages in 1..40 {
        let rig = Rig::<Vec<u32>>::new(Sink::Hangs);
        let appending =
            |builder: Builder<_, _>| builder.merge(|older, newer| [older, newer].concat()).max_batch(20);
        let (journal, mut acknowledged) = (rig.open_with(appending).await.unwrap(), Vec::new());
        for round in 0..12 {
            match round {
                2 | 9 => limit_files_to(pages * 4096),
                6 if pages % 2 == 0 => make_room(),
                _ => {}
            }
            let serials = round * 200..(round + 1) * 200;
            let writes = serials
                .map(async |serial| journal.write(&(serial % 700), &vec![serial]).await.map(|()| serial));
            acknowledged.extend(join_all(writes).await.into_iter().flatten());
            // For odd limits, the file stays as the first failed commit left it.
            if pages % 2 == 1 && journal.stats().failures > 0 {
                limit_files_to(0);
                break;
            }
            pass_millis(600).await;
        }
        failures += usize::from(acknowledged.len() < 2400);
        rig.set(Sink::Works);
        // The flush is not recorded, so the next start repeats it.
        limit_files_to(0);
        journal.shutdown(HOUR).await.unwrap();
        make_room();
        rig.open_with(appending).await.unwrap().shutdown(HOUR).await.unwrap();

        let mut serials: Vec<_> = rig.applied().into_iter().flat_map(|(_, serials)| serials).collect();
        serials.sort();
        assert_eq!(
            serials.windows(2).find(|pair| pair[0] == pair[1]),
            None,
            "counted twice at {pages} pages"
        );
        let lost = acknowledged.iter().find(|serial| serials.binary_search(serial).is_err());
        assert_eq!(lost, None, "lost at {pages} pages");
    }
    assert!(failures >= 10, "only {failures} limits made a commit fail");
}
