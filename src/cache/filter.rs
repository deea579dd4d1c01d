//! Keeping the key filter up to date with scans of the source.

use super::handle::{Cache, CacheParts};
use crate::{
    clock::Moment,
    error::{Error, or_panic, require},
    policy::Name,
    protocol::caching::{Storage, Target},
    store::key_filter::KeyFilter,
};
use parking_lot::Mutex;
use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::{sync::oneshot, time::sleep};
use tower::BoxError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Takes the source's keys during one scan for [`Cache::filter_keys`].
pub struct KeyScan<P: Storage> {
    parts: Arc<CacheParts<P>>,
    names: Arc<Mutex<Vec<Name>>>,
}

impl<P: Storage> KeyScan<P> {
    /// Adds a key that exists, named as for [`Cache::invalidate`].
    pub fn insert(&self, target: impl Target<P>) {
        let key = target.into_key();
        if self.parts.protocol.covering_tag(&key).is_some() {
            self.parts
                .advisor
                .warn("the key filter lets every call of a method through, until it has a `request_type`");
        }
        self.names.lock().push(self.parts.local_name(&key));
    }
}

impl<P: Storage> fmt::Debug for KeyScan<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyScan({} keys)", self.names.lock().len())
    }
}

impl<P: Storage> Cache<P> {
    /// Keeps a Bloom filter of the keys that exist, and answers the others as absent without asking Redis or the backend.
    ///
    /// `scan` gives every key to its [`KeyScan`], and must not read a lagging replica.
    /// It runs now, and again as invalidations pile up, after Redis has
    /// lost its log, and every ten minutes. A key created since a scan began is let through once it is
    /// [invalidated](Self::invalidate), on any node; a tag does not do that. Everything is let through until the
    /// first scan ends and while Redis is down. The future is the first scan's result; a failed scan is tried again.
    ///
    /// # Errors
    /// The first scan's error, as [`Error::Backend`]. [`Error::Panicked`] if that scan never ends: it panics, or another
    /// call of this method replaces it.
    ///
    /// # Panics
    /// Unless `0 < false_positives < 1`, and outside a tokio runtime.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error, KeyScan}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let prices = Cache::values("prices").build();
    /// let scan = async |keys: KeyScan<_>| {
    ///     (1..=3).for_each(|id| keys.insert(&id)); // SELECT id FROM products
    ///     io::Result::Ok(())
    /// };
    /// prices.filter_keys(1e-9, scan).await?;
    ///
    /// let unknown = prices.get_or_load(404, Duration::from_secs(60), async || io::Result::Ok(100)).await;
    /// assert!(matches!(unknown, Err(Error::Absent(_))));
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn filter_keys<F, Fut, E>(
        &self,
        false_positives: f64,
        mut scan: F,
    ) -> impl Future<Output = Result<(), Error>> + use<P, F, Fut, E>
    where
        F: FnMut(KeyScan<P>) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError> + 'static,
    {
        or_panic(require(
            false_positives > 0.0 && false_positives < 1.0,
            "false_positives",
            "must be between 0 and 1",
        ));
        let (report, first_scan) = oneshot::channel();
        let cache = Arc::downgrade(&self.0);
        let scanner = tokio::spawn(async move {
            let mut report = Some(report);
            while let Some(parts) = cache.upgrade() {
                parts.store.caught_up().await;
                let generation = parts.store.table.generation();
                let began = Moment::now();
                let names = Arc::<Mutex<Vec<Name>>>::default();
                let scanned = scan(KeyScan { parts: parts.clone(), names: names.clone() }).await;
                let scanned = scanned.map_err(Error::from_backend);
                match &scanned {
                    Ok(()) => {
                        let filter = KeyFilter::new(&names.lock(), false_positives, generation, began);
                        parts.filters.known_keys.store(Some(Arc::new(filter)));
                    }
                    Err(error) => {
                        let error: &(dyn std::error::Error + 'static) = error;
                        tracing::warn!(cache = parts.name, error, "the scan for the key filter failed");
                    }
                }
                drop((parts, names));
                report.take().map(|report| report.send(scanned));
                // Scans take at most a tenth of the source's time.
                sleep(began.elapsed() * 9).await;
                until_outdated(&cache).await;
            }
        });
        if let Some(earlier) = self.0.filters.scanner.lock().replace(scanner.abort_handle()) {
            earlier.abort();
        }
        async { first_scan.await.unwrap_or(Err(Error::Panicked)) }
    }
}

impl<P: Storage> CacheParts<P> {
    pub(super) fn filter_rules_out(&self, key: &P::Key) -> bool {
        self.filters.known_keys.load().as_ref().is_some_and(|filter| {
            let name = || Name::of_key(self.name_digest(key));
            filter.rules_out(self.local_name(key), name, &self.store.table, &self.store.trust)
                && self.protocol.covering_tag(key).is_none()
        })
    }
}

async fn until_outdated<P: Storage>(cache: &Weak<CacheParts<P>>) {
    loop {
        sleep(CHECK_INTERVAL).await;
        let Some(parts) = cache.upgrade() else { return };
        let (table, trust) = (&parts.store.table, &parts.store.trust);
        let is_outdated =
            parts.filters.known_keys.load().as_ref().is_none_or(|filter| filter.is_outdated(table, trust));
        if is_outdated && trust.is_whole_since(Moment::now()) {
            return;
        }
    }
}
