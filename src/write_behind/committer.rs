//! Committing to a disk that can fill or fail, and come back.
//!
//! After a failed commit the backlog is sealed by the plan on disk, so it drains without another. Writes are refused
//! until a later commit succeeds.

use super::{
    Error, group::Group, journal::Journal, plan::Plan, record::Data, shared::JournalState,
    tables::JournalChange,
};
use crate::clock::Moment;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::task::spawn_blocking;
use tower::BoxError;

const MIN_RETRY_WAIT: Duration = Duration::from_secs(1);

/// Each retry checks the whole file, so a large one waits this many times as long as its last attempt took.
const RETRY_WAIT_FACTOR: u32 = 10;

pub struct Committer<V> {
    shared: Arc<JournalState<V>>,
    journal: Arc<Mutex<Journal>>,
    /// The plan on disk, whenever the backlog has open records.
    plan: Plan,
    /// Seals that end here or earlier are on disk.
    saved_seals: u64,
    failure: Option<DiskFailure>,
}

pub struct DiskFailure {
    pub error: Error,
    pub retry_at: Moment,
    /// The records that the failed commit may have changed. The next one writes them again.
    doubtful: Vec<u64>,
}

impl<V: Data> Committer<V> {
    pub fn new(shared: Arc<JournalState<V>>, journal: Journal) -> Self {
        let plan = Plan::new(shared.limits);
        Self { shared, journal: Arc::new(Mutex::new(journal)), plan, saved_seals: 0, failure: None }
    }

    /// Why the last commit failed, if it did.
    pub fn failure(&self) -> Option<&DiskFailure> {
        self.failure.as_ref()
    }

    /// Brings the file up to date with the backlog, and adds `group` to both. It must be empty after a failure.
    pub async fn commit<K: Data + Eq>(&mut self, group: Group) -> Result<(), Error> {
        let (change, started) = (self.change(&group), Moment::now());
        let (plan, numbers) = (change.plan, change.records.iter().map(|(number, _)| *number).collect());
        let Err(cause) = self.with_journal(move |journal| journal.commit(&change)).await else {
            self.keep(group, plan);
            self.saved_seals = self.shared.backlog.lock().open_start();
            self.shared.counts.lock().commits += 1;
            if self.failure.take().is_some() {
                tracing::info!(journal = self.shared.name(), "the write-behind journal takes writes again");
            }
            return Ok(());
        };

        let error = Error::journal(&self.shared.path, cause);
        if self.failure.is_none() {
            tracing::error!(
                journal = self.shared.name(),
                %error,
                cause = error.logged_cause(),
                "write-behind refuses writes, and keeps flushing"
            );
            // A commit can fail and be on disk all the same. A restart would then go by its plan, so this process must too.
            match self.with_journal(Journal::plan).await {
                Ok(Some(on_disk)) if on_disk == plan => self.keep(group, plan),
                _ => group.discard(&self.shared),
            }
            self.shared.backlog.lock().follow::<K>(self.plan);
        }
        self.shared.count_failure();
        let retry_at = Moment::now() + MIN_RETRY_WAIT.max(started.elapsed() * RETRY_WAIT_FACTOR);
        self.failure = Some(DiskFailure { error: error.clone(), retry_at, doubtful: numbers });
        Err(error)
    }

    /// A journal that is not closed cleanly loses nothing: it is repaired when it is next opened.
    pub async fn close(&self) {
        if let Err(error) = self.with_journal(Journal::close).await {
            tracing::warn!(journal = self.shared.name(), %error, "the write-behind journal did not close cleanly");
        }
    }

    fn change(&self, group: &Group) -> JournalChange {
        let backlog = self.shared.backlog.lock();
        let doubtful = self.failure.iter().flat_map(|failure| &failure.doubtful);
        let restored = doubtful.filter_map(|&number| Some((number, backlog.records().get(number)?)));
        let records = restored.chain(group.records.range(..));
        let first_unsaved = backlog.seals().partition_point(|seal| seal.end <= self.saved_seals);
        JournalChange {
            kept: backlog.start()..backlog.end(),
            records: records.map(|(number, record)| (number, record.bytes.clone())).collect(),
            saved_seals: self.saved_seals,
            seals: backlog.seals().range(first_unsaved..).copied().chain(group.seal).collect(),
            plan: Plan::new(self.shared.limits),
        }
    }

    fn keep(&mut self, group: Group, plan: Plan) {
        group.apply_to(&mut self.shared.backlog.lock());
        self.plan = plan;
    }

    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, BoxError> {
        let journal = self.journal.clone();
        blocking(move || work(&mut journal.lock())).await
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, BoxError> + Send + 'static,
) -> Result<T, BoxError> {
    spawn_blocking(work).await?
}
