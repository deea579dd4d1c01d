//! What a full backlog costs in memory.

use crate::{own_process::in_own_process, support::*};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fs, io, time::Duration};
use tower_stampede::write_behind::{Batch, Error, WriteBehind};

const MAX_BYTES: usize = 16 << 20;

/// It is laid out like `serde_json::Value`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Json {
    Number(u64),
    Text(String),
    Object(BTreeMap<String, Json>),
}

fn objects(count: u64) -> Vec<BTreeMap<String, Json>> {
    let object = |id| [("id".into(), Json::Number(id)), ("quantity".into(), Json::Number(1))].into();
    (0..count).map(object).collect()
}

fn status_bytes(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Without the pages of this large program's code, which the kernel maps in as it likes.
fn data_bytes(field: &str) -> usize {
    status_bytes(field) - status_bytes("RssFile:")
}

/// Fills a journal while the sink holds a batch and never answers.
async fn peak_stays_within_twice_max_bytes<V: Value>(value: V) {
    let (folder, before) = (tempfile::tempdir().unwrap(), data_bytes("VmRSS:"));
    let sink = async |_batch: Batch<String, V>| std::future::pending::<io::Result<()>>().await;
    let journal = WriteBehind::builder(folder.path().join("journal")).max_bytes(MAX_BYTES);
    let journal = journal.max_wait(Duration::ZERO).open(sink).await.unwrap();
    for round in 0.. {
        let writes = (0..1000).map(async |key| journal.write(&format!("{round}:{key}"), &value).await);
        if let Some(error) = join_all(writes).await.into_iter().find_map(Result::err) {
            assert!(matches!(error, Error::Full), "{error}");
            break;
        }
    }
    let (grown, stats) = (data_bytes("VmHWM:") - before, journal.stats());
    println!("{} writes took {:.1} MiB", stats.pending, grown as f64 / f64::from(1 << 20));
    assert!(stats.bytes > MAX_BYTES * 99 / 100);
    assert!(grown <= 2 * MAX_BYTES);
}

#[tokio::test(start_paused = true)]
async fn small_objects_take_at_most_twice_max_bytes() {
    if in_own_process("memory::small_objects_take_at_most_twice_max_bytes") {
        peak_stays_within_twice_max_bytes(objects(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn lists_of_small_objects_take_at_most_twice_max_bytes() {
    if in_own_process("memory::lists_of_small_objects_take_at_most_twice_max_bytes") {
        peak_stays_within_twice_max_bytes(objects(60)).await;
    }
}
