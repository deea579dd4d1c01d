//! Two wrappers for redb's storage.

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};
use std::sync::Arc;

/// Storage that outlives its database. It passes on reads and writes, but not locking or closing.
#[derive(Debug)]
pub struct SharedStorage<S>(pub Arc<S>);

impl<S> Clone for SharedStorage<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: StorageBackend> StorageBackend for SharedStorage<S> {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, data)
    }
}

/// It reads from a file, and keeps its few writes in memory.
#[derive(Debug)]
pub struct Overlay<S> {
    file: S,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// How much of the file has never been cut off.
    file_len: u64,
    /// Offsets and data, oldest first.
    writes: Vec<(u64, Vec<u8>)>,
}

impl<S: StorageBackend> Overlay<S> {
    pub fn new(file: S) -> Result<Self, BackendError> {
        let len = file.len()?;
        Ok(Self { file, changes: Mutex::new(Changes { len, file_len: len, writes: Vec::new() }) })
    }
}

impl<S: StorageBackend> StorageBackend for Overlay<S> {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (changes, end) = (self.changes.lock(), offset.saturating_add(out.len() as u64));
        if end > changes.len {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        let (in_file, beyond) = out.split_at_mut((changes.file_len.clamp(offset, end) - offset) as usize);
        self.file.read(offset, in_file)?;
        beyond.fill(0);
        for (at, data) in &changes.writes {
            let (from, to) = (offset.max(*at), end.min(at + data.len() as u64));
            if from < to {
                let relative_to = |start: u64| (from - start) as usize..(to - start) as usize;
                out[relative_to(offset)].copy_from_slice(&data[relative_to(*at)]);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let changes = &mut *self.changes.lock();
        changes.len = len;
        changes.file_len = changes.file_len.min(len);
        for (at, data) in &mut changes.writes {
            data.truncate(len.saturating_sub(*at).try_into().unwrap_or(usize::MAX));
        }
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.changes.lock().writes.push((offset, data.into()));
        Ok(())
    }
}
