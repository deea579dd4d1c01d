//! Times calls that wait for a server, from one task or many.

use crate::{backend::Loads, keys::Keys, measure::block_on, others::http::Site, page::Pages};
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::task::JoinSet;
use tower::ServiceExt;

/// One way to read a key that a server holds.
pub struct Reader {
    pub name: &'static str,
    keys: Keys,
    loads: Loads,
    read: Arc<dyn Fn(usize) -> BoxFuture<'static, ()> + Send + Sync>,
}

impl Reader {
    /// Reads every key once. After that, `read` must leave `loads` alone.
    pub fn new<F>(
        name: &'static str,
        keys: Keys,
        loads: Loads,
        read: impl Fn(usize) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        (0..keys.count).for_each(|key| block_on(read(key)));
        Self { name, keys, loads, read: Arc::new(move |key| read(key).boxed()) }
    }

    /// Reads through the cache that `build` puts before a backend.
    pub fn of_site<S: Site>(
        name: &'static str,
        keys: Keys,
        pages: &'static Pages,
        build: impl FnOnce(Loads) -> S,
    ) -> Self {
        let loads = Loads::default();
        let site = build(loads);
        Self::new(name, keys, loads, move |key| {
            let answer = site.clone().oneshot(pages.request(key));
            async move {
                let response = answer.await.expect("an answer");
                pages.read(response).await
            }
        })
    }

    /// The reads a second that `callers` tasks make, each starting its next as its last one ends.
    pub fn rate(&self, callers: usize, slice: Duration) -> f64 {
        // A stall of the machine can outlast a cache's patience with the server. Such a round does not count.
        let attempt = |_| {
            let (before, began) = (self.loads.count(), Instant::now());
            let crowd: JoinSet<_> = (0..callers).map(|_| self.read_until(began + slice)).collect();
            let reads: u64 = block_on(crowd.join_all()).into_iter().sum();
            (self.loads.count() == before).then(|| reads as f64 / began.elapsed().as_secs_f64())
        };
        (0..5).find_map(attempt).unwrap_or_else(|| panic!("{} missed where it should hit", self.name))
    }

    fn read_until(&self, end: Instant) -> impl Future<Output = u64> + use<> {
        let (keys, read, first) = (self.keys, self.read.clone(), u64::from(rand::random::<u32>()));
        async move {
            let mut reads = 0;
            while Instant::now() < end {
                read(keys.at(first + reads)).await;
                reads += 1;
            }
            reads
        }
    }
}
