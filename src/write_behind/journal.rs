//! An open journal: reading it, and committing to it. Everything here blocks.

use super::{
    backlog::Backlog,
    file::JournalFile,
    plan::{BatchLimits, Plan},
    record::Data,
    storage::SharedStorage,
    tables::{self, JournalChange},
};
use redb::{
    Database, ReadTransaction, ReadableDatabase, StorageBackend, WriteTransaction, backends::InMemoryBackend,
};
use std::{
    hash::Hash,
    io::{ErrorKind, Write},
    path::Path,
    sync::Arc,
    time::SystemTime,
};
use tower::BoxError;

pub struct Journal {
    /// redb refuses all work after an I/O error, so the database is dropped then and opened again when it is needed.
    database: Option<Database>,
    file: JournalFile,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self, BoxError> {
        if !path.try_exists()? {
            create(path)?;
        }
        Ok(Self { database: None, file: JournalFile::lock(path)? })
    }

    /// Every record is sealed, since the last process may have sent it by the plan. `limits` are for a file without one.
    pub fn backlog<K: Data + Hash + Eq, V: Data>(
        &mut self,
        limits: BatchLimits,
    ) -> Result<Backlog, BoxError> {
        let created = self.file.created();
        self.read(|reading| {
            let seals = tables::read_seals(reading)?;
            let mut backlog = tables::read_records::<K, V>(reading)?;
            seals.into_iter().for_each(|seal| backlog.seal(seal));
            let plan = tables::read_plan(reading)?.unwrap_or_else(|| derive_plan(created, &backlog, limits));
            backlog.follow::<K>(plan);
            Ok(backlog)
        })
    }

    pub fn plan(&mut self) -> Result<Option<Plan>, BoxError> {
        self.read(tables::read_plan)
    }

    pub fn commit(&mut self, change: &JournalChange) -> Result<(), BoxError> {
        let committed = self.try_commit(change);
        if committed.is_ok() || !change.kept.is_empty() {
            return committed;
        }
        // redb needs room even to delete, so a journal that has filled its disk could never give any back. The
        // change's own records have not been acknowledged yet.
        self.file.clear()?;
        self.try_commit(change)
    }

    fn try_commit(&mut self, change: &JournalChange) -> Result<(), BoxError> {
        let database = self.take_database()?;
        let writing = database.begin_write()?;
        tables::write(&writing, change)?;
        commit_twice(&database, writing)?;
        self.database = Some(database);
        Ok(())
    }

    pub fn close(&mut self) -> Result<(), BoxError> {
        let closed = self.database.take().map_or(Ok(()), Database::close);
        self.file.unlock()?;
        Ok(closed?)
    }

    /// It works on a disk that takes no writes.
    fn read<T>(&mut self, read: impl FnOnce(&ReadTransaction) -> Result<T, BoxError>) -> Result<T, BoxError> {
        match self.take_database() {
            Ok(database) => read(&self.database.insert(database).begin_read()?),
            Err(_) if self.file.is_cleared() => read(&empty_database(InMemoryBackend::new())?.begin_read()?),
            Err(_) => read(&self.file.open_without_writing()?.begin_read()?),
        }
    }

    fn take_database(&mut self) -> Result<Database, BoxError> {
        if let Some(database) = self.database.take() {
            return Ok(database);
        }
        if self.file.is_cleared() {
            self.file.refill(&empty_file()?)?;
        }
        self.file.open()
    }
}

/// A plan for a file that has none. It is the same at each start, in case the disk is too full to store it. The time
/// tells this file from another node's with equal records.
fn derive_plan(created: Option<SystemTime>, backlog: &Backlog, limits: BatchLimits) -> Plan {
    let Some(created) = created.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) else {
        return Plan::new(limits);
    };
    let mut hasher = blake3::Hasher::new();
    hasher.update(&created.as_nanos().to_le_bytes());
    for number in [limits.writes, limits.bytes, limits.decoded_size, backlog.open_start()] {
        hasher.update(&number.to_le_bytes());
    }
    for (_, record) in backlog.records().range(..) {
        hasher.update(&record.bytes);
    }
    let mut run = [0; 8];
    hasher.finalize_xof().fill(&mut run);
    Plan::with_run(u64::from_le_bytes(run), limits)
}

/// redb keeps its last two commits, and a damaged file can open at the older one without a word. An empty second commit
/// puts the change in both, for the same two syncs as redb's two-phase commit, which one flipped bit still undoes.
fn commit_twice(database: &Database, writing: WriteTransaction) -> Result<(), BoxError> {
    writing.commit()?;
    Ok(database.begin_write()?.commit()?)
}

fn empty_database(storage: impl StorageBackend) -> Result<Database, BoxError> {
    let database = Database::builder().create_with_backend(storage)?;
    let writing = database.begin_write()?;
    tables::create(&writing)?;
    commit_twice(&database, writing)?;
    Ok(database)
}

fn empty_file() -> Result<Vec<u8>, BoxError> {
    let storage = SharedStorage(Arc::new(InMemoryBackend::new()));
    empty_database(storage.clone())?.close()?;
    let mut bytes = vec![0; storage.len()?.try_into()?];
    storage.read(0, &mut bytes)?;
    Ok(bytes)
}

/// Under another name until it is whole, so that an empty or half-made file at `path` can only be a damaged journal.
fn create(path: &Path) -> Result<(), BoxError> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or("it is not the path of a file")?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&empty_file()?)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(&path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => return Err(failed.error.into()),
        _ => {}
    }
    #[cfg(unix)]
    std::fs::File::open(folder)?.sync_all()?;
    Ok(())
}
