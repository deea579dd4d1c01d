//! A journal's folder, and a sink that records what it is given.

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::HashMap, fmt::Debug, io, path::PathBuf, sync::Arc, time::Duration};
use tempfile::TempDir;
use tokio::{sync::watch, time::Instant};
use tower_stampede::write_behind::{Batch, Builder, Error, WriteBehind};

pub const HOUR: Duration = Duration::from_secs(3600);

pub trait Value: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {}

impl<V: Clone + Send + Sync + Serialize + DeserializeOwned + 'static> Value for V {}

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    Works,
    Fails,
    Panics,
    /// Until it is set to something else.
    Hangs,
}

type Calls<V> = Arc<Mutex<Vec<(Instant, Batch<u32, V>)>>>;

pub struct Rig<V = u64> {
    folder: TempDir,
    sink: watch::Sender<Sink>,
    calls: Calls<V>,
}

impl<V: Value> Rig<V> {
    pub fn new(sink: Sink) -> Self {
        Self { folder: TempDir::new().unwrap(), sink: watch::Sender::new(sink), calls: Calls::default() }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("journal")
    }

    pub fn set(&self, sink: Sink) {
        self.sink.send_replace(sink);
    }

    pub async fn open(&self) -> WriteBehind<u32, V> {
        self.open_with(|builder| builder).await.unwrap()
    }

    pub async fn open_with(
        &self,
        settings: impl FnOnce(Builder<u32, V>) -> Builder<u32, V>,
    ) -> Result<WriteBehind<u32, V>, Error> {
        let (sink, calls) = (self.sink.subscribe(), self.calls.clone());
        let sink = move |batch| {
            calls.lock().push((Instant::now(), batch));
            let mut sink = sink.clone();
            async move {
                tokio::task::yield_now().await;
                match sink.wait_for(|&sink| sink != Sink::Hangs).await.map(|sink| *sink) {
                    Ok(Sink::Works) => Ok(()),
                    Ok(Sink::Panics) => panic!("the sink panics"),
                    _ => Err(io::Error::other("the sink fails")),
                }
            }
        };
        settings(WriteBehind::builder(self.path())).open(sink).await
    }

    /// Every call of the sink, repeats included.
    pub fn batches(&self) -> Vec<Batch<u32, V>> {
        self.calls.lock().iter().map(|(_, batch)| batch.clone()).collect()
    }

    pub fn writes(&self) -> Vec<Vec<(u32, V)>> {
        self.batches().into_iter().map(|batch| batch.writes).collect()
    }

    /// The writes that a sink applies if it drops repeats as the manual says. No id may have two contents.
    pub fn applied(&self) -> Vec<(u32, V)>
    where
        V: Debug + PartialEq,
    {
        let (mut contents, mut highest, mut applied) = (HashMap::new(), HashMap::new(), Vec::new());
        for Batch { id, writes, .. } in self.batches() {
            assert_eq!(*contents.entry(id).or_insert_with(|| writes.clone()), writes, "batch {id}");
            let highest = highest.entry(id.run).or_insert(0);
            if id.sequence > *highest {
                *highest = id.sequence;
                applied.extend(writes);
            }
        }
        applied
    }

    pub fn gaps_between_calls(&self) -> Vec<Duration> {
        self.calls.lock().windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
    }
}

pub async fn write_all<V: Value>(journal: &WriteBehind<u32, V>, writes: impl IntoIterator<Item = (u32, V)>) {
    for (key, value) in writes {
        journal.write(&key, &value).await.unwrap();
    }
}

/// The error's message and then its source's, as a report shows them.
pub fn with_cause(error: &Error) -> String {
    format!("{error}: {}", std::error::Error::source(error).expect("it has a cause"))
}

pub async fn pass_millis(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

/// Shuts down at once, and says how many writes that left.
pub async fn abandon<V: Value>(journal: WriteBehind<u32, V>) -> usize {
    match journal.shutdown(Duration::ZERO).await {
        Err(Error::Unflushed(left)) => left,
        other => panic!("{other:?}"),
    }
}
