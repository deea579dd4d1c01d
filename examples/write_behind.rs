//! Writes counters and 5 KB pages through write-behind, from one writer and from many, and prints how fast they are acknowledged.
//!
//! `cargo run --release --features write-behind --example write_behind`

use futures_util::future::try_join_all;
use serde::{Serialize, de::DeserializeOwned};
use std::time::{Duration, Instant};
use tower::BoxError;
use tower_stampede::write_behind::{Builder, Error, WriteBehind};

const RUN: Duration = Duration::from_secs(2);
const KEYS: u32 = 10_000;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    println!("Counters");
    measure(1, |builder| builder.merge(u64::saturating_add)).await?;
    println!("\nPages of 5 KB");
    measure("x".repeat(5000), |builder| builder).await
}

async fn measure<V>(value: V, settings: fn(Builder<u32, V>) -> Builder<u32, V>) -> Result<(), BoxError>
where
    V: Clone + Send + Sync + Serialize + DeserializeOwned + 'static,
{
    println!("writers  writes/s  writes/commit  mean wait");
    for writers in [1, 16, 256] {
        let folder = tempfile::tempdir()?;
        let journal = settings(WriteBehind::builder(folder.path().join("journal")));
        let journal = journal.open(async |_| Ok::<_, BoxError>(())).await?;
        let start = Instant::now();
        let writer = async |_| {
            while start.elapsed() < RUN {
                journal.write(&rand::random_range(0..KEYS), &value).await?;
            }
            Ok::<_, Error>(())
        };
        try_join_all((0..writers).map(writer)).await?;

        let (stats, took) = (journal.stats(), start.elapsed());
        let (writes, commits) = (stats.writes as f64, stats.commits as f64);
        let (rate, wait) = (writes / took.as_secs_f64(), (took * writers).div_f64(writes));
        println!("{writers:>7}  {rate:>8.0}  {:>13.1}  {wait:>9.1?}", writes / commits);
        journal.shutdown(Duration::from_secs(10)).await?;
    }
    Ok(())
}
