//! Polling with a deadline.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Blocks until `done` returns true, asking every 10 ms.
///
/// Fails with the first error of `done`, or with one that names `what` once `limit` has passed.
pub fn wait_until(what: &str, limit: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        ensure!(start.elapsed() < limit, "waited {limit:?} for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
