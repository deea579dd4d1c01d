//! A backend that costs nothing and counts its loads.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tower::{Service, service_fn};

/// A lifetime that outlasts any run.
pub const HOUR: Duration = Duration::from_secs(3600);

/// Leaked, so that a rival that clones its backend on every call pays nothing for it.
#[derive(Clone, Copy)]
pub struct Loads(&'static AtomicU64);

impl Default for Loads {
    fn default() -> Self {
        Self(Box::leak(Box::default()))
    }
}

impl Loads {
    pub fn add(self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn count(self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Answers with `answer` after yielding once, as a backend that does any I/O must.
    pub async fn yielding<T>(self, answer: T) -> Result<T, Infallible> {
        self.add();
        tokio::task::yield_now().await;
        Ok(answer)
    }

    /// Answers any request with `answer()`. A call counts, and costs, only once it is polled.
    pub fn serving<Req, T>(
        self,
        answer: impl Fn() -> T + Copy + Send + Sync + 'static,
    ) -> impl Service<Req, Response = T, Error = Infallible, Future: Send + 'static> + Clone + Send + Sync + 'static
    where
        Req: 'static,
        T: 'static,
    {
        service_fn(move |_| async move {
            self.add();
            Ok(answer())
        })
    }
}
