//! The settings of a cache for any service, or for none.

use super::CacheBuilder;
use crate::{
    Cache, Error, Keyed, Values,
    policy::Digest,
    protocol::keyed::{Key, Value},
};
use std::{borrow::Cow, error::Error as StdError, time::Duration};

impl<Req: 'static, K: Key, V: Value> Cache<Keyed<Req, K, V>> {
    /// A cache for any service. `key` must cover everything that changes the answer; a key of `None` bypasses.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower::{Layer, service_fn}, tower_stampede::{Cache, StampedeLayer}};
    /// struct GetPrice {
    ///     id: u64,
    /// }
    ///
    /// let cache = Cache::keyed("prices", |query: &GetPrice| Some(query.id)).build();
    /// let backend = service_fn(async |query: GetPrice| io::Result::Ok(query.id * 100));
    /// let prices = StampedeLayer::new(&cache, Duration::from_secs(60)).layer(backend);
    /// ```
    pub fn keyed(
        name: impl Into<String>,
        key: impl Fn(&Req) -> Option<K> + Send + Sync + 'static,
    ) -> CacheBuilder<Keyed<Req, K, V>> {
        CacheBuilder::new(name.into(), Keyed::new(move |request| key(request).map(Cow::Owned)))
    }

    /// As [`keyed`](Self::keyed), for a key that the request lends, such as a `String`. A hit does not clone it.
    pub fn keyed_ref(
        name: impl Into<String>,
        key: impl Fn(&Req) -> Option<&K> + Send + Sync + 'static,
    ) -> CacheBuilder<Keyed<Req, K, V>> {
        CacheBuilder::new(name.into(), Keyed::new(move |request| key(request).map(Cow::Borrowed)))
    }
}

impl<K: Key, V: Value> Cache<Values<K, V>> {
    /// A cache for [`get_or_load`](Self::get_or_load), or for a service whose requests are their own keys.
    ///
    /// ```
    /// # use tower_stampede::{Cache, Values};
    /// let names: Cache<Values<u64, Option<String>>> = Cache::values("names").none_is_absent().max_entries(50_000).build();
    /// ```
    pub fn values(name: impl Into<String>) -> CacheBuilder<Values<K, V>> {
        Cache::keyed_ref(name, |key| Some(key))
    }
}

/// For [`Keyed`] and [`Values`].
impl<Req: 'static, K: Key, V: Value> CacheBuilder<Keyed<Req, K, V>> {
    /// Bounds memory by the sum of `weigh` over the values instead of by their number.
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let pages = Cache::values("pages").max_weight(64 << 20, |_, page: &String| page.len()).build();
    /// pages.get_or_load(7, Duration::from_secs(60), async || io::Result::Ok("x".repeat(500))).await?;
    /// assert_eq!(pages.stats().weight, 500);
    /// # Ok(()) }
    /// ```
    pub fn max_weight(
        mut self,
        weight: u64,
        weigh: impl Fn(&K, &V) -> usize + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules().weigher = Some(Box::new(weigh));
        (self.capacity, self.weighed) = (weight, true);
        self
    }

    /// Takes a value for which `is_absent` holds as an absence.
    pub fn absent_if(mut self, is_absent: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.protocol.rules().absent = Some(Box::new(is_absent));
        self
    }

    /// Takes an error of type `E` for which `is_absent` holds as an absence. Callers get [`Error::Absent`].
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() {
    /// let files = Cache::values("files").absent_if_error(|error: &io::Error| error.kind() == io::ErrorKind::NotFound).build();
    /// let read = async || Err::<String, _>(io::Error::from(io::ErrorKind::NotFound));
    /// assert!(matches!(files.get_or_load(7, Duration::from_secs(60), read).await, Err(Error::Absent(_))));
    /// # }
    /// ```
    pub fn absent_if_error<E: StdError + 'static>(
        mut self,
        is_absent: impl Fn(&E) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules().absent_error =
            Some(Box::new(move |error: &Error| error.downcast_ref().is_some_and(&is_absent)));
        self
    }

    /// Takes a value for which `is_failure` holds as a failure: never stored, and counted by the breaker.
    pub fn failure_if(mut self, is_failure: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.protocol.rules().failure = Some(Box::new(is_failure));
        self
    }

    /// Takes an error of type `E` as a failure only if `is_failure` holds. Any other is a definite answer, like a 403:
    /// it is not stored, it removes the old value, and the breaker does not count it.
    pub fn failure_if_error<E: StdError + 'static>(
        mut self,
        is_failure: impl Fn(&E) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules().failure_error =
            Some(Box::new(move |error: &Error| error.downcast_ref().is_none_or(&is_failure)));
        self
    }

    /// Gives a value its own lifetime, in place of the layer's, where `lifetime` returns one.
    pub fn lifetime_of(mut self, lifetime: impl Fn(&V) -> Option<Duration> + Send + Sync + 'static) -> Self {
        self.protocol.rules().lifetime = Some(Box::new(lifetime));
        self
    }

    /// Gives a value tags, for [`Cache::invalidate_tag`]. One with more than 1,024 is not stored.
    ///
    /// ```
    /// # use tower_stampede::{Cache, Values};
    /// #[derive(Clone)]
    /// struct Product {
    ///     category: u64,
    /// }
    ///
    /// let products: Cache<Values<u64, Product>> =
    ///     Cache::values("products").tags_of(|product: &Product| [format!("category:{}", product.category)]).build();
    /// ```
    pub fn tags_of<T: IntoIterator<Item: AsRef<str>>>(
        mut self,
        tags: impl Fn(&V) -> T + Send + Sync + 'static,
    ) -> Self {
        let names =
            move |value: &V| tags(value).into_iter().map(|tag| Digest::of(tag.as_ref().as_bytes())).collect();
        self.protocol.rules().tags = Some(Box::new(names));
        self
    }

    /// Gives a value its source's version, for [`Cache::invalidate_at`].
    pub fn version_of(mut self, version: impl Fn(&V) -> Option<u64> + Send + Sync + 'static) -> Self {
        self.protocol.rules().version = Some(Box::new(version));
        self
    }

    /// Answers a key that fails `is_valid` as absent, without asking Redis or the backend.
    pub fn valid_if(mut self, is_valid: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.validator = Some(Box::new(is_valid));
        self
    }
}

impl<Req: 'static, K: Key, T: Value> CacheBuilder<Keyed<Req, K, Option<T>>> {
    /// Takes `None` as an absence.
    pub fn none_is_absent(mut self) -> Self {
        self.protocol.rules().absence = Some(|| None);
        self.absent_if(Option::is_none)
    }
}
