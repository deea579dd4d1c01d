//! Writing memory to a file at shutdown, and reading it at the next start.

use super::values::{Numbers, get};
use anyhow::{Result, ensure};
use std::time::Instant;
use tower_stampede::Cache;
use yardstick::{backend::Loads, cells, table::Table};

pub async fn run() -> Result<bool> {
    let mut table =
        Table::new(&["Entries in a snapshot", "Bytes each", "Write, ns each", "Restore, ns each"]);
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("snapshot");
    for entries in [1000, 10_000, 100_000, 1_000_000] {
        let build = || -> Numbers { Cache::values("bench").max_entries(entries).snapshot(&path).build() };
        let each = |began: Instant| began.elapsed().as_nanos() / u128::from(entries);
        let (old, loads) = (build(), Loads::default());
        for key in 0..entries {
            get(&old, key, loads).await;
        }
        let began = Instant::now();
        old.shutdown().await?;
        let (write, bytes) = (each(began), path.metadata()?.len() / entries);

        let began = Instant::now();
        let new = build();
        new.ready().await;
        let restore = each(began);
        ensure!(new.stats().entries == entries, "{} of {entries} entries came back", new.stats().entries);
        table.row(cells!["{entries}", "{bytes}", "{write}", "{restore}"], None);
    }
    Ok(table.finish())
}
