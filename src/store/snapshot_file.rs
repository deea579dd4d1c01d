//! One cache's [snapshot](super::snapshot) on disk: when it may be read, and what must be in it.
//!
//! The file has a version byte, a BLAKE3 checksum, and then MessagePack.

use super::{
    migrate, packing,
    snapshot::{Snapshot, wall_clock},
    tiers::Store,
};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use std::{
    fs,
    hash::Hash,
    io::{self, Write},
    path::{Path, PathBuf},
};
use tokio::sync::SetOnce;

const VERSION: u8 = 2;

pub struct SnapshotFile<K> {
    cache: String,
    path: PathBuf,
    pack_key: fn(&K) -> Option<Vec<u8>>,
    unpack_key: fn(&[u8]) -> Option<K>,
    restored: SetOnce<()>,
    /// Whether the file has been written. The lock is held while it is written again.
    is_saved: Mutex<bool>,
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> SnapshotFile<K> {
    pub fn new(cache: &str, path: PathBuf) -> Self
    where
        K: Serialize + DeserializeOwned,
    {
        Self {
            cache: cache.into(),
            path,
            // A key that comes back as another, as with a skipped field, would give that one its value.
            pack_key: |key| {
                let packed = packing::pack_checked(key).ok()?;
                packing::unpack::<K>(&packed).is_ok_and(|unpacked| unpacked == *key).then_some(packed)
            },
            unpack_key: |packed| packing::unpack(packed).ok(),
            restored: SetOnce::new(),
            is_saved: Mutex::new(false),
        }
    }

    /// Anything but this cache's own whole snapshot is a cold start. Otherwise the caller must restore it.
    pub fn take(&self) -> Option<Snapshot> {
        let parse = |(version, body): (u8, Bytes)| {
            let snapshot = if version == VERSION {
                rmp_serde::from_slice(&body)
            } else {
                migrate::snapshot::snapshot(&body)
            };
            snapshot.map_err(io::Error::other)
        };
        let problem = match Snapshot::take(&self.path).and_then(parse) {
            // With the clock set back, the deadlines in it would be too far off.
            Ok(snapshot) if snapshot.checked_at > wall_clock().micros => {
                Some("it was written in the future".into())
            }
            Ok(snapshot) if snapshot.cache == self.cache => return Some(snapshot),
            Ok(_) => Some("it is of a cache with another name".into()),
            Err(error) => (error.kind() != io::ErrorKind::NotFound).then(|| error.to_string()),
        };
        if let Some(problem) = problem {
            tracing::warn!(cache = self.cache, path = %self.path.display(), problem, "starting cold, without the snapshot");
        }
        self.finish_restoring();
        None
    }

    pub fn unpack_key(&self, bytes: &[u8]) -> Option<K> {
        (self.unpack_key)(bytes)
    }

    pub fn finish_restoring(&self) {
        let _ = self.restored.set(());
    }

    pub async fn restored(&self) {
        self.restored.wait().await;
    }

    pub fn save<V: Send + Sync + 'static>(&self, store: &Store<K, V>) -> io::Result<()> {
        let (generation, anchor) = (store.table.generation(), wall_clock());
        let entries = store.memory.entries().into_iter().filter_map(|entry| {
            let expiry = store
                .lasting_expiry(&entry)
                .filter(|expiry| entry.kind.is_an_answer() && anchor.moment < expiry.kept_until)?;
            let mut record = Vec::new();
            store.encode(&entry, expiry, anchor).ok()?.write_to(&mut record);
            Some(((self.pack_key)(&entry.key)?.into(), record.into()))
        });
        self.write(store, entries.collect())?;
        *self.is_saved.lock() = true;
        if store.table.generation() != generation {
            self.drop_saved_entries(store);
        }
        Ok(())
    }

    /// Saved entries would undo an invalidation that came after them, so only the unsent invalidations stay.
    pub fn drop_saved_entries<V>(&self, store: &Store<K, V>) {
        let is_saved = self.is_saved.lock();
        if *is_saved && self.write(store, Vec::new()).is_err() {
            let _ = fs::remove_file(&self.path);
        }
    }

    fn write<V>(&self, store: &Store<K, V>, entries: Vec<(Bytes, Bytes)>) -> io::Result<()> {
        let (anchor, redis) = (wall_clock(), store.redis.as_ref());
        let (bookmarks, checked_at) = redis.map_or((Vec::new(), anchor.moment), |redis| redis.bookmarks());
        let snapshot = Snapshot {
            cache: self.cache.clone(),
            checked_at: anchor.to_wall(checked_at),
            bookmarks,
            unsent: redis.map(|redis| redis.unsent().into_iter().collect()).unwrap_or_default(),
            entries,
        };
        snapshot.write(&self.path).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot write the snapshot {}: {error}", self.path.display()),
            )
        })
    }
}

impl Snapshot {
    /// Replaces the file in one step. Only its owner can read it, since keys may hold header values.
    fn write(&self, path: &Path) -> io::Result<()> {
        let body = rmp_serde::to_vec_named(self).map_err(io::Error::other)?;
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        for part in [&[VERSION][..], blake3::hash(&body).as_bytes(), &body] {
            file.write_all(part)?;
        }
        file.persist(&path)?;
        Ok(())
    }

    /// Reads the file and deletes it, so that a crash later is a cold start rather than a return to this state.
    /// Returns its version and its MessagePack.
    fn take(path: &Path) -> io::Result<(u8, Bytes)> {
        let bytes = Bytes::from(fs::read(path)?);
        let (version, body) = match bytes.split_at_checked(1 + blake3::OUT_LEN) {
            Some((&[version @ 1..=VERSION, ref checksum @ ..], body)) if blake3::hash(body) == *checksum => {
                (version, bytes.slice_ref(body))
            }
            _ => {
                return Err(io::Error::other(
                    "the file is damaged, or is not a snapshot that this release knows",
                ));
            }
        };
        fs::remove_file(path)?;
        Ok((version, body))
    }
}
