//! Steady load through the HTTP preset while Redis misbehaves. The requests are calls in this process.

pub mod frozen;
pub mod soak;

use std::time::Duration;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::TaskTracker;

/// Requests a second.
const RATE: u32 = 2000;

/// Starts requests at [`RATE`] whether or not earlier ones have ended, and then waits for them. Each is given the time
/// at which it was due.
async fn pace<F>(duration: Duration, mut request: impl FnMut(Instant) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (requests, mut due) = (TaskTracker::new(), Instant::now());
    let end = due + duration;
    while due < end {
        sleep_until(due).await;
        requests.spawn(request(due));
        due += Duration::from_secs(1) / RATE;
    }
    requests.close();
    requests.wait().await;
}

/// The resident memory of this process, in MiB.
fn resident() -> f64 {
    memory_stats::memory_stats().expect("a platform that reports memory").physical_mem as f64
        / f64::from(1 << 20)
}
