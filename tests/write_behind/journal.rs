//! The file: its format, and every way that it can be unfit.

use crate::support::*;
use serde::{Deserialize, Serialize};
use std::{fs, path::Path};
use tower_stampede::write_behind::{BatchId, Error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    cents: u64,
}

/// A batch of keys 1 and 2 that the sink has not taken, and a later write to key 1.
pub fn fixture() -> Vec<u8> {
    lz4_flex::block::decompress_size_prepended(include_bytes!("fixtures/version-1.redb.lz4")).unwrap()
}

pub fn fixture_writes() -> [Vec<(u32, Price)>; 2] {
    [vec![(1, Price { cents: 100 }), (2, Price { cents: 200 })], vec![(1, Price { cents: 150 })]]
}

pub fn holding<V: Value>(file: &[u8]) -> Rig<V> {
    let rig = Rig::new(Sink::Works);
    fs::write(rig.path(), file).unwrap();
    rig
}

async fn drain<V: Value>(rig: &Rig<V>) -> Result<(), Error> {
    rig.open_with(|builder| builder).await?.shutdown(HOUR).await
}

/// The reason that it does not open.
async fn refusal<V: Value>(rig: &Rig<V>) -> String {
    let error = with_cause(&drain(rig).await.unwrap_err());
    let start = format!("cannot use the write-behind journal {}: ", rig.path().display());
    assert_eq!(rig.batches().len(), 0);
    error.strip_prefix(&start).expect(&error).into()
}

fn set(path: &Path, table: &str, value: u64) {
    let database = redb::Database::create(path).unwrap();
    let writing = database.begin_write().unwrap();
    writing.open_table(redb::TableDefinition::<(), u64>::new(table)).unwrap().insert((), value).unwrap();
    writing.commit().unwrap();
}

#[tokio::test]
async fn format_1_is_still_read() {
    let rig = holding::<Price>(&fixture());
    drain(&rig).await.unwrap();
    assert_eq!(rig.writes(), fixture_writes());
    assert_eq!(rig.batches()[0].id, BatchId { run: 728_927_058_160_963_290, sequence: 1 });
}

#[tokio::test(start_paused = true)]
async fn format_1_keeps_its_writes_and_ids_when_it_is_upgraded() {
    let rig = holding::<Price>(&fixture());
    rig.set(Sink::Hangs);
    let journal = rig.open().await;
    write_all(&journal, [(3, Price { cents: 300 })]).await;
    assert_eq!(abandon(journal).await, 4);

    rig.set(Sink::Works);
    drain(&rig).await.unwrap();
    assert_eq!(rig.applied(), [fixture_writes().concat(), vec![(3, Price { cents: 300 })]].concat());
}

#[tokio::test]
async fn format_2_is_read_with_the_ids_of_its_batch_and_its_plan() {
    let file = lz4_flex::block::decompress_size_prepended(include_bytes!("fixtures/version-2.redb.lz4"));
    let rig = holding::<Price>(&file.unwrap());
    drain(&rig).await.unwrap();
    assert_eq!(rig.writes(), fixture_writes());
    let ids = [4_356_799_231_511_565_929, 8_721_411_319_551_396_714].map(|run| BatchId { run, sequence: 1 });
    assert_eq!(Vec::from_iter(rig.batches().iter().map(|batch| batch.id)), ids);
}

#[tokio::test]
async fn a_later_format_is_refused() {
    let rig = holding::<Price>(&fixture());
    set(&rig.path(), "write-behind-format", 3);
    assert_eq!(refusal(&rig).await, "it has format 3, and this build reads formats 1 to 2");
}

#[tokio::test]
async fn another_programs_database_is_refused() {
    let rig = Rig::<Price>::new(Sink::Works);
    set(&rig.path(), "theirs", 1);
    assert!(refusal(&rig).await.starts_with("it is not a write-behind journal"));
}

#[tokio::test]
async fn records_of_another_type_are_refused_and_kept_for_the_build_that_wrote_them() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Renamed {
        pennies: u64,
    }
    let changed = holding::<Renamed>(&fixture());
    let reason = refusal(&changed).await;
    assert!(
        reason.starts_with("record 0 is not a") && reason.contains("missing field `pennies`"),
        "{reason}"
    );

    let original = holding::<Price>(&fs::read(changed.path()).unwrap());
    drain(&original).await.unwrap();
    assert_eq!(original.writes(), fixture_writes());
}

#[tokio::test]
async fn an_empty_cut_or_foreign_file_is_refused_and_left_as_it_is() {
    let whole = fixture();
    for file in [&[], &whole[..100], &whole[..whole.len() / 2], &b"some notes\n"[..]] {
        let rig = holding::<Price>(file);
        refusal(&rig).await;
        assert!(fs::read(rig.path()).unwrap() == file, "a file of {} bytes was changed", file.len());
    }
}

#[tokio::test]
async fn damage_after_a_crash_is_an_error_or_harmless_but_never_a_loss() {
    let live = Rig::<String>::new(Sink::Works);
    let journal = live.open_with(|builder| builder.flush_after(HOUR)).await.unwrap();
    let writes = [(1, "first".to_owned()), (2, "last".to_owned())];
    write_all(&journal, writes.clone()).await;
    let crashed = fs::read(live.path()).unwrap();

    let last_write = crashed.windows(4).position(|bytes| bytes == b"last").unwrap();
    let bytes = (0..320).step_by(3).chain((4096..crashed.len()).step_by(4099)).map(|at| (at, 0xff));
    // This byte says which of redb's last two commits is the current one.
    let bits = (0..8).map(|bit| (9, 1 << bit));
    let mut refused = Vec::new();
    for (at, flip) in bytes.chain(bits).chain([(last_write, 1)]) {
        let mut damaged = crashed.clone();
        damaged[at] ^= flip;
        let rig = holding::<String>(&damaged);
        match drain(&rig).await {
            Ok(()) => assert_eq!(rig.writes().concat(), writes, "byte {at}"),
            Err(_) => refused.push(at),
        }
    }
    assert_eq!(refused.last(), Some(&last_write));
}

#[tokio::test]
async fn a_journal_opens_only_once_at_a_time() {
    let rig = Rig::<u64>::new(Sink::Works);
    let _first = rig.open().await;
    assert!(refusal(&rig).await.contains("already open"));
}

#[tokio::test]
async fn a_value_that_would_not_decode_never_enters() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Lossy {
        #[serde(skip_serializing_if = "String::is_empty")]
        note: String,
    }
    let rig = Rig::new(Sink::Works);
    let journal = rig.open().await;
    let error = journal.write(&1, &Lossy { note: String::new() }).await.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)) && with_cause(&error).contains("`note`"), "{error:?}");
    assert_eq!(journal.stats().pending, 0);
}
