//! Without the `snapshot` feature this type has no values, so that its callers need no `cfg`.

use super::{snapshot::Snapshot, tiers::Store};
use std::{convert::Infallible, io, marker::PhantomData};

pub struct SnapshotFile<K>(Infallible, PhantomData<K>);

impl<K> SnapshotFile<K> {
    pub fn take(&self) -> Option<Snapshot> {
        match self.0 {}
    }

    pub fn unpack_key(&self, _: &[u8]) -> Option<K> {
        match self.0 {}
    }

    pub fn finish_restoring(&self) {
        match self.0 {}
    }

    pub async fn restored(&self) {
        match self.0 {}
    }

    pub fn save<V>(&self, _: &Store<K, V>) -> io::Result<()> {
        match self.0 {}
    }

    pub fn drop_saved_entries<V>(&self, _: &Store<K, V>) {
        match self.0 {}
    }
}
