//! Invalidation in all its forms. Each holds on this node at once, and reaches Redis as soon as it can.

use super::{handle::Cache, token::WriteToken};
use crate::{
    clock::Moment,
    policy::{Change, Digest, Name, Strength, mistake_in_tag},
    protocol::caching::{Storage, Target},
    store::invalidations::LocalChange,
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

/// How long a write that was given up may take to be committed, unless `invalidate_again_after` says.
const LATE_COMMIT: Duration = Duration::from_secs(1);

/// An invalidation that holds on this node.
#[derive(Clone, Copy, Debug)]
pub struct Invalidation {
    in_redis: bool,
    token: WriteToken,
}

impl Invalidation {
    /// Whether Redis has it, so that other nodes follow within milliseconds. If not, it is sent when Redis returns.
    pub fn in_redis(&self) -> bool {
        self.in_redis
    }

    /// What [`Cache::observe`] needs to make any node reflect this write.
    pub fn token(&self) -> WriteToken {
        self.token
    }
}

/// An invalidation that already holds on this node. Awaiting it waits, within the Redis budget, until Redis has it.
pub struct PendingInvalidation {
    in_redis: BoxFuture<'static, bool>,
    change: Change,
}

impl Future for PendingInvalidation {
    type Output = Invalidation;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Invalidation> {
        self.in_redis
            .poll_unpin(cx)
            .map(|in_redis| Invalidation { in_redis, token: WriteToken::new(self.change) })
    }
}

impl PendingInvalidation {
    /// All of `each` as one. A token holds one name, and only that of everything covers several.
    fn all_of(mut each: Vec<Self>, strength: Strength) -> Self {
        let change = match each.len() {
            0 => Change::of_tag(Digest::of(b""), strength),
            1 => return each.remove(0),
            _ => Change::of_all(strength),
        };
        // They are sent in order, so once Redis has the last, the others need no wait.
        let in_redis = async move {
            for pending in each.into_iter().rev() {
                if !pending.in_redis.await {
                    return false;
                }
            }
            true
        };
        Self { in_redis: in_redis.boxed(), change }
    }
}

impl fmt::Debug for PendingInvalidation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingInvalidation").finish_non_exhaustive()
    }
}

/// Each of these takes effect on this node when it is called. Awaiting it waits, within the Redis budget, for Redis.
impl<P: Storage> Cache<P> {
    /// No request that starts after this on this node gets a value of `target` whose load began before it.
    ///
    /// The target is a path for HTTP, which covers every host, query and variant; `&key` for [`Keyed`](crate::Keyed);
    /// and `(method, &message)` for gRPC, which covers the whole method unless the cache has its `request_type`.
    /// Call it after the write has been committed.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let (prices, minute) = (Cache::values("prices").build(), Duration::from_secs(60));
    /// prices.get_or_load(7, minute, async || io::Result::Ok(100)).await?;
    /// prices.invalidate(&7).await;
    /// assert_eq!(prices.get_or_load(7, minute, async || io::Result::Ok(150)).await?, 150);
    /// # Ok(()) }
    /// ```
    pub fn invalidate(&self, target: impl Target<P>) -> PendingInvalidation {
        self.invalidate_key(&self.checked(target))
    }

    /// Invalidates each of `targets`, such as `&ids`. They go to Redis together.
    ///
    /// The [token](Invalidation::token) of several targets stands for everything.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let prices = Cache::values("prices").build();
    /// prices.get_or_load(7, Duration::from_secs(60), async || io::Result::Ok(100)).await?;
    /// prices.invalidate_many(&[7, 8, 9]).await;
    /// assert_eq!(prices.get(&7).await, None);
    /// # Ok(()) }
    /// ```
    pub fn invalidate_many(&self, targets: impl IntoIterator<Item: Target<P>>) -> PendingInvalidation {
        let each = targets.into_iter().map(|target| self.invalidate(target)).collect();
        PendingInvalidation::all_of(each, Strength::Invalidate)
    }

    /// Invalidates every value that has `tag`. For HTTP and gRPC, commas and spaces separate several tags.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let prices = Cache::values("prices").tags_of(|&price: &u64| (price < 100).then_some("sale")).build();
    /// prices.get_or_load(7, Duration::from_secs(60), async || io::Result::Ok(99)).await?;
    /// prices.invalidate_tag("sale").await;
    /// assert_eq!(prices.get(&7).await, None);
    /// # Ok(()) }
    /// ```
    pub fn invalidate_tag(&self, tag: impl AsRef<str>) -> PendingInvalidation {
        self.apply_to_tags(tag.as_ref(), Strength::Invalidate)
    }

    /// Invalidates everything.
    pub fn invalidate_all(&self) -> PendingInvalidation {
        self.apply(Change::of_all(Strength::Invalidate).into(), None)
    }

    /// Invalidates `target`, and for 60 s stores no value of it older than `version`, or without one.
    ///
    /// An older value, as from a lagging replica, still answers the requests that waited for it.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let rows = Cache::values("rows").version_of(|&(version, _): &(u64, &str)| Some(version)).build();
    /// rows.invalidate_at(&7, 2).await;
    /// let lagging_replica = async || io::Result::Ok((1, "old"));
    /// assert_eq!(rows.get_or_load(7, Duration::from_secs(60), lagging_replica).await?, (1, "old"));
    /// assert_eq!(rows.get(&7).await, None);
    /// # Ok(()) }
    /// ```
    pub fn invalidate_at(&self, target: impl Target<P>, version: u64) -> PendingInvalidation {
        let key = self.checked(target);
        let (name, change) =
            (Name::of_key(self.0.name_digest(&key)), self.change_of(&key, Strength::Invalidate));
        self.0.invalidations.raise_min_version(name, version, Moment::now());
        if change.change.name != name {
            // A tag covers the key, and the minimum version is for the key alone.
            drop(self.apply_once(Change { name, is_key: true, ..change.change }.into(), Some(version)));
            return self.apply(change, None);
        }
        self.apply(change, Some(version))
    }

    /// The soft form of [`invalidate`](Self::invalidate): the old value still serves as stale-if-error.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error, Lifetime}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let (prices, minute) = (Cache::values("prices").build(), Duration::from_secs(60));
    /// let lifetime = Lifetime::new(minute).stale_if_error(minute);
    /// prices.get_or_load(7, lifetime, async || io::Result::Ok(100)).await?;
    /// prices.expire(&7).await;
    /// assert_eq!(prices.get_or_load(7, lifetime, async || Err("the database is down")).await?, 100);
    /// # Ok(()) }
    /// ```
    pub fn expire(&self, target: impl Target<P>) -> PendingInvalidation {
        self.apply(self.change_of(&self.checked(target), Strength::Expire), None)
    }

    /// Expires every value that has `tag`.
    pub fn expire_tag(&self, tag: impl AsRef<str>) -> PendingInvalidation {
        self.apply_to_tags(tag.as_ref(), Strength::Expire)
    }

    /// Expires everything.
    pub fn expire_all(&self) -> PendingInvalidation {
        self.apply(Change::of_all(Strength::Expire).into(), None)
    }

    /// Makes this node reflect the write that `token` came from, even with Redis down.
    ///
    /// The first sight of a token repeats its invalidation, and later ones cost a lookup.
    pub fn observe(&self, token: WriteToken) {
        self.0
            .invalidations
            .observe((token.change, token.nonce), || drop(self.apply_once(token.change.into(), None)));
    }
}

#[cfg(feature = "grpc")]
impl Cache<crate::protocol::grpc::Grpc> {
    /// Invalidates every call of `method`, such as `/shop.Catalog/GetProduct`.
    pub fn invalidate_method(&self, method: &str) -> PendingInvalidation {
        let key = self.checked((method, &()));
        self.apply_to_tag(crate::protocol::grpc::Grpc::method_tag(key.name()), Strength::Invalidate)
    }
}

impl<P: Storage> Cache<P> {
    pub(crate) fn invalidate_key(&self, key: &P::Key) -> PendingInvalidation {
        self.apply(self.change_of(key, Strength::Invalidate), None)
    }

    /// For a write whose end was not seen. Its commit may still be on its way, behind the next load of the key.
    pub(super) fn invalidate_unfinished(&self, key: &P::Key) -> PendingInvalidation {
        let change = self.change_of(key, Strength::Invalidate);
        if self.0.settings.invalidate_again_after.is_none() {
            self.apply_again(change, Moment::now() + LATE_COMMIT);
        }
        self.apply(change, None)
    }

    /// The key of `target`, after a warning if the user seems to have meant something else.
    fn checked(&self, target: impl Target<P>) -> P::Key {
        let key = target.into_key();
        if let Some(mistake) = self.0.protocol.mistake_in(&key) {
            self.warn_of(mistake);
        }
        key
    }

    fn warn_of(&self, mistake: &str) {
        self.0.advisor.warn(&format!("an invalidation may have matched nothing: {mistake}"));
    }

    fn change_of(&self, key: &P::Key, strength: Strength) -> LocalChange {
        // A write may create its path, and only the path's own invalidation lets it through a key filter.
        let users_tag = || self.0.protocol.users_tag(key).filter(|_| self.0.filters.scanner.lock().is_none());
        match self.0.protocol.covering_tag(key).or_else(users_tag) {
            Some(tag) => Change::of_tag(tag, strength).into(),
            None => LocalChange {
                change: Change::of_key(self.0.name_digest(key), strength),
                alias: self.0.alias(self.0.store.hash(key)),
            },
        }
    }

    fn apply_to_tags(&self, text: &str, strength: Strength) -> PendingInvalidation {
        if let Some(mistake) = mistake_in_tag(text) {
            self.warn_of(mistake);
        }
        let tags = self.0.protocol.tags(text);
        PendingInvalidation::all_of(
            tags.into_iter().map(|tag| self.apply_to_tag(tag, strength)).collect(),
            strength,
        )
    }

    fn apply_to_tag(&self, tag: Digest, strength: Strength) -> PendingInvalidation {
        self.apply(Change::of_tag(tag, strength).into(), None)
    }

    fn apply(&self, change: LocalChange, min_version: Option<u64>) -> PendingInvalidation {
        self.0.telemetry.invalidated(change.change);
        if let Some(delay) = self.0.settings.invalidate_again_after {
            self.apply_again(change, Moment::now() + delay);
        }
        PendingInvalidation { in_redis: self.apply_once(change, min_version).boxed(), change: change.change }
    }

    /// The future says whether Redis has the change.
    pub(super) fn apply_once(
        &self,
        change: LocalChange,
        min_version: Option<u64>,
    ) -> impl Future<Output = bool> + use<P> {
        self.start_maintenance(self.0.store.clock.roughly());
        let in_redis = self.0.store.invalidate(change, min_version);
        if let Some(snapshot) = &self.0.snapshot {
            snapshot.drop_saved_entries(&self.0.store);
        }
        in_redis
    }

    fn apply_again(&self, change: LocalChange, due: Moment) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if !self.0.invalidations.schedule_repeat(change, due) {
            return;
        }
        let parts = Arc::downgrade(&self.0);
        runtime.spawn(async move {
            let mut next = Some(due);
            while let Some(due) = next {
                tokio::time::sleep(due.since(Moment::now())).await;
                let Some(cache) = parts.upgrade().map(Cache) else { return };
                drop(cache.apply_once(change, None));
                next = cache.0.invalidations.next_repeat(change, due);
            }
        });
    }
}

/// A write in progress. If its caller goes away it may still have been committed, so dropping this invalidates.
pub struct InvalidateOnDrop<'a, P: Storage> {
    cache: &'a Cache<P>,
    key: Option<P::Key>,
}

impl<'a, P: Storage> InvalidateOnDrop<'a, P> {
    pub fn new(cache: &'a Cache<P>, key: P::Key) -> Self {
        Self { cache, key: Some(key) }
    }

    /// The write has ended, and its caller does the invalidating.
    pub fn cancel(mut self) -> P::Key {
        self.key.take().expect("only this takes the key")
    }
}

impl<P: Storage> Drop for InvalidateOnDrop<'_, P> {
    fn drop(&mut self) {
        if let Some(key) = &self.key {
            drop(self.cache.invalidate_unfinished(key));
        }
    }
}
