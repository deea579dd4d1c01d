//! The journal's file. It stays locked while databases are opened on it and dropped, one after another.

use super::storage::{Overlay, SharedStorage};
use redb::{BackendError, Database, DatabaseError, StorageBackend, backends::FileBackend};
use std::{fs::File, ops::Bound::Unbounded, path::Path, sync::Arc, time::SystemTime};
use tower::BoxError;

/// Records are read only at start, so redb's default of 1 GiB would be wasted.
const PAGE_CACHE: usize = 1 << 20;

/// A file that begins with this holds no writes, whatever follows.
const CLEARED: &[u8] = b"an empty write-behind journal\n";

/// A disk writes this much as one piece. It covers redb's header.
const SECTOR: usize = 512;

pub struct JournalFile {
    file: SharedStorage<FileBackend>,
    created: Option<SystemTime>,
}

impl JournalFile {
    pub fn lock(path: &Path) -> Result<Self, BoxError> {
        let file = File::options().read(true).write(true).open(path)?;
        let metadata = file.metadata()?;
        // redb would make a new database in it.
        if metadata.len() == 0 {
            return Err("it is empty".into());
        }
        let file = FileBackend::new(file);
        match file.try_lock_range(Unbounded, Unbounded) {
            // redb too goes without a lock where the file system has none.
            Ok(true) | Err(BackendError::Unsupported) => {}
            Ok(false) => return Err(DatabaseError::DatabaseAlreadyOpen.into()),
            Err(error) => return Err(error.into()),
        }
        Ok(Self { file: SharedStorage(Arc::new(file)), created: metadata.created().ok() })
    }

    pub fn unlock(&self) -> Result<(), BackendError> {
        self.file.0.close()
    }

    /// `None` where the file system does not keep it.
    pub fn created(&self) -> Option<SystemTime> {
        self.created
    }

    /// Drops the database and gives its room back. A crash leaves the file as it was, or cleared.
    pub fn clear(&self) -> Result<(), BackendError> {
        self.file.write(0, CLEARED)?;
        self.file.sync_data()?;
        self.file.set_len(CLEARED.len() as u64)
    }

    pub fn is_cleared(&self) -> bool {
        let mut start = [0; CLEARED.len()];
        self.file.read(0, &mut start).is_ok() && start == CLEARED
    }

    /// Puts a database in a cleared file. Its header goes last, so the file stays cleared until it is whole.
    pub fn refill(&self, database: &[u8]) -> Result<(), BackendError> {
        let (header, rest) = database.split_at(SECTOR);
        self.file.set_len(database.len() as u64)?;
        self.file.write(SECTOR as u64, rest)?;
        self.file.sync_data()?;
        self.file.write(0, header)?;
        self.file.sync_data()
    }

    pub fn open(&self) -> Result<Database, BoxError> {
        open_checked(self.file.clone())
    }

    /// redb writes to a file to check and repair it. Here those writes stay in memory.
    pub fn open_without_writing(&self) -> Result<Database, BoxError> {
        open_checked(Overlay::new(self.file.clone())?)
    }
}

/// Closing the file is not enough, since a child process shares the lock until it starts its program.
impl Drop for JournalFile {
    fn drop(&mut self) {
        let _ = self.unlock();
    }
}

fn open_checked(storage: impl StorageBackend) -> Result<Database, BoxError> {
    Ok(Database::builder()
        .set_cache_size(PAGE_CACHE)
        .set_check_integrity_on_open(true)
        .create_with_backend(storage)?)
}
