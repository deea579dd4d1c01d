//! Using a cache with no service in front of it. Its loads pass a breaker and a limit, as a layer's do.

use super::{
    admission::AdmittedCall,
    breaker::{CircuitBreakerLayer, Circuits},
    limit::{ConcurrencyLimitLayer, Limiter},
};
use crate::{
    CacheBuilder, CircuitState, LimitState,
    cache::{InvalidateOnDrop, Invalidation, handle::Cache},
    error::Error,
    policy::Lifetime,
    protocol::{
        Blame, Classify, Health,
        keyed::{Key, Keyed, Value},
        plain::Plain,
    },
};
use futures_util::FutureExt;
use std::{
    any::{Any, TypeId},
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    sync::Arc,
};
use tower::BoxError;

/// What the builder was given. The cache holds it without knowing its type.
#[derive(Clone, Default)]
struct Protection {
    circuits: Option<Arc<Circuits>>,
    limiter: Option<Arc<Limiter>>,
}

impl<Req: 'static, K: Key, V: Value> CacheBuilder<Keyed<Req, K, V>> {
    /// The limit of [`get_or_load`](Cache::get_or_load) and the other direct loads. The default is an adaptive one of
    /// the cache's own. Caches and layers that get clones of one limit share it.
    ///
    /// ```
    /// # use tower_stampede::{Cache, ConcurrencyLimitLayer, Values};
    /// let database = ConcurrencyLimitLayer::plain().name("database").max(10);
    /// let users: Cache<Values<u64, String>> = Cache::values("users").limit(database.clone()).build();
    /// let teams: Cache<Values<u64, String>> = Cache::values("teams").limit(database).build();
    /// ```
    pub fn limit<P>(self, limit: ConcurrencyLimitLayer<P>) -> Self {
        limit.limiter.announce();
        self.protect(|protection| protection.limiter = Some(limit.limiter))
    }

    /// The breaker of the direct loads, which can be shared as a [limit](Self::limit) can. The default is one of the
    /// cache's own. The cache says what a failure is.
    pub fn breaker(self, breaker: CircuitBreakerLayer<Plain>) -> Self {
        breaker.circuits.announce();
        self.protect(|protection| protection.circuits = Some(breaker.circuits))
    }

    fn protect(mut self, change: impl FnOnce(&mut Protection)) -> Self {
        let protection = self.direct_protection.get_or_insert_with(|| Box::new(Protection::default()));
        change(protection.downcast_mut().expect("only this file sets it"));
        self
    }
}

impl<Req: 'static, K: Key, V: Value> Cache<Keyed<Req, K, V>> {
    /// The value of `key`. On a miss `load` runs, unless a load of that key is under way on any node.
    ///
    /// It gives what `StampedeLayer` gives a service, with the builder's [`breaker`](CacheBuilder::breaker) and
    /// [`limit`](CacheBuilder::limit). `load` runs in a task of its own, so it sees none of its caller's task-locals,
    /// and [may go on](crate::manual::protection#abandoned-loads-and-timeouts) if this future is dropped.
    ///
    /// # Errors
    /// If `load` fails, times out, panics or is rejected and no stale copy may stand in, or if the key is absent.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # async fn name_from_the_database(id: u64) -> io::Result<String> { Ok(format!("product {id}")) }
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let names = Cache::values("names").build();
    /// let name = names.get_or_load(7, Duration::from_secs(60), || name_from_the_database(7)).await?;
    /// assert_eq!(name, "product 7");
    /// # Ok(()) }
    /// ```
    pub async fn get_or_load<F, Fut, E>(
        &self,
        key: K,
        lifetime: impl Into<Lifetime>,
        load: F,
    ) -> Result<V, Error>
    where
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<V, E>> + Send,
        E: Into<BoxError> + 'static,
    {
        self.read_value::<K, K, _, _>((key, |key| key), lifetime, |_| {
            let cache = self.clone();
            async move || cache.protect(cache.0.protocol.clone(), load).await
        })
        .await
    }

    /// As [`get_or_load`](Self::get_or_load), for a borrowed key such as a `&str`. A hit does not copy the key, and
    /// `load` is given its own.
    ///
    /// # Errors
    /// As `get_or_load`.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let lengths = Cache::values("lengths").build();
    /// let load = async |word: String| io::Result::Ok(word.len());
    /// assert_eq!(lengths.get_or_load_ref("tower", Duration::from_secs(60), load).await?, 5);
    /// # Ok(()) }
    /// ```
    pub async fn get_or_load_ref<Q, F, Fut, E>(
        &self,
        key: &Q,
        lifetime: impl Into<Lifetime>,
        load: F,
    ) -> Result<V, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        F: FnOnce(K) -> Fut + Send + 'static,
        Fut: Future<Output = Result<V, E>> + Send,
        E: Into<BoxError> + 'static,
    {
        self.read_value::<&Q, Q, _, _>((key, Q::to_owned), lifetime, |key| {
            let (cache, key) = (self.clone(), key.clone());
            async move || cache.protect(cache.0.protocol.clone(), || load(key)).await
        })
        .await
    }

    /// The values of `keys`, in their order, with one call of `load` for those that no tier has and nobody is loading.
    ///
    /// A key that `load` leaves out is an absence. `load` is called again only for each further 1,000 missing keys,
    /// or for keys whose load elsewhere gave nothing to share. It runs in a task of its own, as `get_or_load`'s does.
    ///
    /// # Errors
    /// Each key has its own result, with the errors of [`get_or_load`](Self::get_or_load). If a call of `load` fails, that
    /// is the failure of every key in the call.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::Cache};
    /// # #[tokio::main] async fn main() {
    /// let squares = Cache::values("squares").build();
    /// let load = async |ids: Vec<u64>| io::Result::Ok(ids.into_iter().map(|id| (id, id * id)));
    /// let found = squares.get_many_or_load([3, 4], Duration::from_secs(60), load).await;
    /// assert_eq!(found.into_iter().flatten().collect::<Vec<_>>(), [9, 16]);
    /// # }
    /// ```
    pub async fn get_many_or_load<F, Fut, Loaded, E>(
        &self,
        keys: impl IntoIterator<Item = K>,
        lifetime: impl Into<Lifetime>,
        load: F,
    ) -> Vec<Result<V, Error>>
    where
        F: Fn(Vec<K>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Loaded, E>> + Send + 'static,
        Loaded: IntoIterator<Item = (K, V)>,
        E: Into<BoxError> + 'static,
    {
        self.read_values(keys, lifetime.into(), || {
            let shared = Arc::new((self.clone(), load));
            Arc::new(move |keys| {
                let shared = shared.clone();
                let call = async move {
                    let (cache, load) = &*shared;
                    let rows = || load(keys).map(|rows| rows.map(FromIterator::from_iter));
                    cache.protect(OfBatch(cache.0.protocol.clone()), rows).await
                };
                call.boxed()
            })
        })
        .await
    }

    /// Awaits `commit`, invalidates `key`, and loads it again so that the next reader finds it.
    ///
    /// What is cached is always what `load` read, so concurrent writers cannot leave the older value behind. A
    /// commit that fails or is dropped may still have been applied, and invalidates too. A failed load leaves a miss.
    ///
    /// # Errors
    /// If `commit` fails.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::Cache};
    /// # #[tokio::main] async fn main() -> Result<(), io::Error> {
    /// let prices = Cache::values("prices").build();
    /// let commit = async { io::Result::Ok(()) }; // UPDATE products SET price = 150 WHERE id = 7
    /// let load = async || io::Result::Ok(150); // SELECT price FROM products WHERE id = 7
    /// prices.write_through(7, Duration::from_secs(60), commit, load).await?;
    /// assert_eq!(prices.get(&7).await, Some(150));
    /// # Ok(()) }
    /// ```
    pub async fn write_through<T, W, F, Fut, E>(
        &self,
        key: K,
        lifetime: impl Into<Lifetime>,
        commit: impl Future<Output = Result<T, W>>,
        load: F,
    ) -> Result<(T, Invalidation), W>
    where
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<V, E>> + Send,
        E: Into<BoxError> + 'static,
    {
        let unfinished = InvalidateOnDrop::new(self, key);
        let committed = commit.await?;
        let key = unfinished.cancel();
        let invalidation = self.invalidate_key(&key).await;
        let _ = self.get_or_load(key, lifetime, load).await;
        Ok((committed, invalidation))
    }

    /// The state of the direct loads' breaker.
    pub fn circuit_state(&self) -> CircuitState {
        self.protection().0.worst()
    }

    /// The direct loads' limit, and the calls within it and waiting for it.
    pub fn limit_state(&self) -> LimitState {
        self.protection().1.state()
    }

    async fn protect<P, Fut, T, E>(&self, protocol: P, load: impl FnOnce() -> Fut) -> Result<T, Error>
    where
        P: Classify<(), T, Error, Response = T, Error = Error>,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let (circuits, limiter) = self.protection();
        let circuit =
            circuits.admit(None, None, false).map_err(|retry_after| Error::CircuitOpen { retry_after })?;
        let limited = async {
            let permit = match limiter.try_enter(|| self.route::<P>()) {
                Ok(permit) => permit,
                Err(id) => Box::pin(limiter.wait(id, self.route::<P>(), None)).await.ok_or(Error::Shed)?,
            };
            AdmittedCall::new(protocol.clone(), async { load().await.map_err(Error::from_backend) }, permit)
                .await
        };
        AdmittedCall::new(protocol.clone(), limited, circuit).await
    }

    /// Each cache that shares a limit has its own usual call time, and another for its batches, whose `P` differs.
    fn route<P: 'static>(&self) -> u64 {
        foldhash::fast::FixedState::default().hash_one((Arc::as_ptr(&self.0).addr(), TypeId::of::<P>()))
    }

    /// The defaults are made at the first direct load, so that a cache which only layers use reports no metrics of them.
    fn protection(&self) -> &(Arc<Circuits>, Arc<Limiter>) {
        let protection = self.0.direct_protection.get_or_init(|given| {
            let given = given
                .and_then(<dyn Any + Send + Sync>::downcast_ref::<Protection>)
                .cloned()
                .unwrap_or_default();
            let circuits = given.circuits.unwrap_or_else(|| CircuitBreakerLayer::for_cache(self).circuits);
            let limiter = given.limiter.unwrap_or_else(|| ConcurrencyLimitLayer::for_cache(self).limiter);
            circuits.announce();
            limiter.announce();
            Box::new((circuits, limiter))
        });
        protection.downcast_ref().expect("only this file sets it")
    }
}

/// Judges a batch's error as its cache judges one key's.
#[derive(Clone)]
struct OfBatch<P>(P);

impl<Req: 'static, K: Key, V: Value, Rows: 'static> Classify<(), Rows, Error> for OfBatch<Keyed<Req, K, V>> {
    type Response = Rows;
    type Error = Error;

    fn adapt(&self, answer: Result<Rows, Error>) -> Result<Rows, Error> {
        answer.map_err(|error| self.0.adapt_error(error))
    }

    fn reject(&self, error: Error) -> Result<Rows, Error> {
        Err(error)
    }

    fn health(&self, reply: &Result<Rows, Error>) -> Option<Health> {
        Some(reply.as_ref().map_or_else(|error| self.0.health_of_error(error), |_| Health::Healthy))
    }

    fn blame(&self, reply: &Result<Rows, Error>) -> Blame {
        Blame::of_result(reply)
    }
}
