//! Backend calls on recorded traffic, against plain LRU.

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use lru::LruCache;
use std::{
    collections::HashSet,
    fs::File,
    io,
    path::{Path, PathBuf},
};
use tower_stampede::Cache;
use yardstick::{
    backend::{HOUR, Loads},
    cells,
    measure::one_thread_runtime,
    table::{Table, target},
};

pub fn run(traces: &[PathBuf]) -> Result<bool> {
    ensure!(!traces.is_empty(), "name a file with one key on each line, with --trace");
    let mut table = Table::new(&["Trace", "Entries", "Misses, %", "LRU's, %", "Ratio"]);
    let mut ratios = Vec::new();
    for path in traces {
        let text = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let keys: Vec<_> = text.leak().split_whitespace().collect();
        let name = path.file_prefix().unwrap_or_default().display();
        for percent in [2, 10] {
            let entries = (keys.iter().collect::<HashSet<_>>().len() * percent / 100).max(1);
            let [ours, lru] = [our_misses(&keys, entries), lru_misses(&keys, entries)?]
                .map(|misses| 100.0 * misses as f64 / keys.len() as f64);
            let ratio = ours / lru;
            table.row(
                cells!["{name}", "{entries}", "{ours:.1}", "{lru:.1}", "{ratio:.3}"],
                target("at most 1", ratio <= 1.0),
            );
            ratios.push(ratio);
        }
    }
    let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
    table.row(cells!["mean", "", "", "", "{mean:.3}"], target("at most 0.95", mean <= 0.95));
    Ok(table.finish())
}

fn read(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    if path.extension().is_some_and(|extension| extension == "gz") {
        return io::read_to_string(MultiGzDecoder::new(file));
    }
    io::read_to_string(file)
}

fn our_misses(keys: &[&'static str], entries: usize) -> u64 {
    let (cache, loads) = (Cache::values("bench").max_entries(entries as u64).build(), Loads::default());
    one_thread_runtime().block_on(async {
        for &key in keys {
            cache.get_or_load(key, HOUR, move || loads.yielding(())).await.expect("an answer");
        }
    });
    loads.count()
}

fn lru_misses(keys: &[&str], entries: usize) -> Result<u64> {
    let mut cache = LruCache::new(entries.try_into()?);
    Ok(keys.iter().filter(|&&key| cache.put(key, ()).is_none()).count() as u64)
}
