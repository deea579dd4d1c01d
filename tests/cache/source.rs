//! A backend that counts its calls, and the helpers that every test here uses.

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::{
    collections::HashMap,
    ops::Deref,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};
use testkit::CallCounter;
use tokio::{task::JoinHandle, time::sleep};
use tower::{Service, ServiceExt};
use tower_stampede::{Cache, CacheBuilder, Error, Values};

pub const MINUTE: Duration = secs(60);

/// Keys from here up do not exist until they are written.
pub const ABSENT: u64 = 1 << 32;

pub const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

pub const fn millis(n: u64) -> Duration {
    Duration::from_millis(n)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: u64,
    pub version: u64,
}

pub type Rows = Values<u64, Option<Row>>;

/// Odd and even keys have the tags `odd` and `even`.
pub fn rows() -> CacheBuilder<Rows> {
    Cache::values("rows")
        .none_is_absent()
        .failure_if_error(|fault: &Fault| *fault == Fault::Down)
        .version_of(|row| row.as_ref().map(|row: &Row| row.version))
        .tags_of(|row| row.as_ref().map(|row| if row.key % 2 == 1 { "odd" } else { "even" }))
}

pub fn paused() -> Cache<Rows> {
    rows().tokio_clock().build()
}

/// As [`paused`], with a timeout for every load.
pub fn build_with_load_timeout() -> Cache<Rows> {
    rows().tokio_clock().load_timeout(secs(30)).build()
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the source is down")]
    Down,
    #[error("forbidden")]
    Forbidden,
    #[error("never returned, as the source panics instead")]
    Panic,
}

/// Reads a row when it is called, and answers after its delay. Every key starts at version 1.
#[derive(Clone, Default)]
pub struct Source(Arc<Mutex<State>>, CallCounter);

impl Deref for Source {
    type Target = CallCounter;

    fn deref(&self) -> &CallCounter {
        &self.1
    }
}

#[derive(Default)]
struct State {
    versions: HashMap<u64, Option<u64>>,
    delay: Duration,
    fault: Option<Fault>,
}

impl Source {
    pub fn taking(delay: Duration) -> Self {
        let source = Self::default();
        source.take(delay);
        source
    }

    pub fn take(&self, delay: Duration) {
        self.0.lock().delay = delay;
    }

    pub fn fail(&self, fault: impl Into<Option<Fault>>) {
        self.0.lock().fault = fault.into();
    }

    pub fn write(&self, key: u64, version: impl Into<Option<u64>>) {
        self.0.lock().versions.insert(key, version.into());
    }

    pub fn load(&self, key: u64) -> BoxFuture<'static, Result<Option<Row>, Fault>> {
        let state = self.0.lock();
        let version = state.versions.get(&key).copied().unwrap_or((key < ABSENT).then_some(1));
        let (delay, fault, running) = (state.delay, state.fault, self.begin());
        async move {
            let _running = running;
            if !delay.is_zero() {
                sleep(delay).await;
            }
            assert_ne!(fault, Some(Fault::Panic), "the source was told to panic");
            fault.map_or(Ok(version.map(|version| Row { key, version })), Err)
        }
        .boxed()
    }
}

impl Service<u64> for Source {
    type Response = Option<Row>;
    type Error = Fault;
    type Future = BoxFuture<'static, Result<Option<Row>, Fault>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, key: u64) -> Self::Future {
        self.load(key)
    }
}

pub trait Reader:
    Service<u64, Response = Option<Row>, Error = Error, Future: Send> + Clone + Send + 'static
{
    /// The row's version, or `None` if it is absent.
    fn try_read(&self, key: u64) -> BoxFuture<'static, Result<Option<u64>, Error>> {
        let version = move |row: Row| {
            assert_eq!(row.key, key, "another key's row");
            row.version
        };
        self.clone().oneshot(key).map(move |row| Ok(row?.map(version))).boxed()
    }

    fn read(&self, key: u64) -> BoxFuture<'static, u64> {
        self.try_read(key).map(|version| version.expect("a failed read").expect("an absent row")).boxed()
    }

    /// Starts a read, and lets it get as far as it can.
    async fn start(&self, key: u64) -> JoinHandle<Result<Option<u64>, Error>> {
        let read = tokio::spawn(self.try_read(key));
        sleep(millis(1)).await;
        read
    }

    async fn read_all(&self, keys: impl IntoIterator<Item = u64>) -> Vec<u64> {
        join_all(keys.into_iter().map(|key| self.read(key))).await
    }
}

impl<S: Service<u64, Response = Option<Row>, Error = Error, Future: Send> + Clone + Send + 'static> Reader
    for S
{
}

/// As `now_or_never`, for a miss: its load's task gets to run once, but nothing is waited for.
pub async fn at_once<T>(mut future: impl Future<Output = T> + Unpin) -> Option<T> {
    if let Some(output) = (&mut future).now_or_never() {
        return Some(output);
    }
    tokio::task::yield_now().await;
    future.now_or_never()
}

/// Waits for something that another task or process is about to make true.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(millis(5)).await;
        }
    };
    assert!(tokio::time::timeout(secs(30), wait).await.is_ok(), "waited in vain until {what}");
}
