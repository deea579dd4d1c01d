//! Leaving the fleet in good order, and carrying memory over to the next process.

use super::handle::{Cache, CacheParts};
use crate::{
    clock::Moment,
    policy::Name,
    protocol::caching::Storage,
    store::{
        entry::Stamp,
        record::Record,
        snapshot::{Snapshot, wall_clock},
    },
};
use std::io;

impl<P: Storage> Cache<P> {
    /// Releases this node's leases, sends its pending invalidations, leaves Redis, and writes the snapshot if one is set.
    ///
    /// Call it once the server has stopped taking requests; the cache then works in memory alone. It waits about a
    /// second for a Redis that does not answer, and up to 10 s for one that has much to be sent.
    ///
    /// # Errors
    /// If the snapshot cannot be written or, with no snapshot to keep them, invalidations are left unsent.
    pub async fn shutdown(&self) -> io::Result<()> {
        let CacheParts { store, snapshot, invalidations, .. } = &*self.0;
        if let Some(snapshot) = snapshot {
            snapshot.restored().await;
        }
        invalidations.take_repeats().for_each(|change| drop(self.apply_once(change, None)));
        if let Some(redis) = &store.redis
            && !redis.leave().await
            && snapshot.is_none()
        {
            return Err(io::Error::other(
                "Redis is down, so other nodes will not hear of this one's last invalidations",
            ));
        }
        let parts = self.0.clone();
        tokio::task::spawn_blocking(move || {
            parts.snapshot.as_ref().map_or(Ok(()), |file| file.save(&parts.store))
        })
        .await?
    }

    /// The entries get generation 0, so every mark that catching up or a caller has made counts against them.
    pub(super) async fn restore(self, snapshot: Snapshot, checked_at: Moment) {
        self.0.store.caught_up().await;
        let parts = self.0.clone();
        let restore = move || {
            let (store, anchor) = (&parts.store, wall_clock());
            let mut dropped = 0;
            for (key, mut record) in snapshot.entries {
                let key = parts.snapshot.as_ref().and_then(|file| file.unpack_key(&key));
                let decoded =
                    Record::read_from(&mut record).ok().and_then(|record| parts.decode(record, anchor).ok());
                let (Some(key), Some(decoded)) = (key, decoded) else {
                    dropped += 1;
                    continue;
                };
                if anchor.moment < decoded.expiry.kept_until {
                    let name = Name::of_key(parts.name_digest(&key));
                    let (stamp, hash) =
                        (Stamp::new(name, 0, checked_at).with_tags(decoded.tags), store.hash(&key));
                    let entry = parts.new_entry(
                        (key, hash),
                        decoded.kind,
                        Some(decoded.value),
                        (stamp, None),
                        decoded.expiry,
                    );
                    store.memory.insert(entry, |_| false);
                }
            }
            if dropped > 0 {
                tracing::warn!(
                    cache = parts.name,
                    dropped,
                    "entries of the snapshot do not come back as they were written, and will be loaded again; \
                     expect that after their type has changed, and for responses that 0.1 stored"
                );
            }
        };
        let _ = tokio::task::spawn_blocking(restore).await;
        self.0.snapshot.as_ref().inspect(|file| file.finish_restoring());
    }
}
