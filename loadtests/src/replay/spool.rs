//! A list in a temporary file. The file has no name, so even a killed process leaves nothing behind.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const CANNOT_WRITE: &str = "cannot write a temporary file (TMPDIR says where)";

pub(super) struct SpoolWriter<T> {
    file: BufWriter<File>,
    len: u64,
    item: PhantomData<T>,
}

impl<T: Serialize> SpoolWriter<T> {
    pub fn new() -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile().context(CANNOT_WRITE)?);
        Ok(Self { file, len: 0, item: PhantomData })
    }

    pub fn push(&mut self, item: &T) -> Result<()> {
        self.len += 1;
        rmp_serde::encode::write(&mut self.file, item).context(CANNOT_WRITE)
    }

    pub fn finish(self) -> Result<Spool<T>> {
        let file = self.file.into_inner().context(CANNOT_WRITE)?;
        Ok(Spool { file: Arc::new(Mutex::new(file)), len: self.len, item: PhantomData })
    }
}

/// Clones share the file.
#[derive(Clone, Debug)]
pub(super) struct Spool<T> {
    file: Arc<Mutex<File>>,
    len: u64,
    item: PhantomData<T>,
}

impl<T: DeserializeOwned> Spool<T> {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = io::Result<T>> + Send + use<T> {
        let mut bytes = BufReader::new(Cursor { file: self.file.clone(), offset: 0 });
        (0..self.len).map(move |_| rmp_serde::from_read(&mut bytes).map_err(io::Error::other))
    }
}

/// One reader's own position in the shared file.
struct Cursor {
    file: Arc<Mutex<File>>,
    offset: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.offset))?;
        let count = file.read(buffer)?;
        self.offset += count as u64;
        Ok(count)
    }
}
