//! A read of one key whose backend is a closure, or that has none.

use super::{
    attempts::LoadTiming,
    call::{Backend, Call, Mode, Policy},
    context::{self, LoadContext, Provenance},
    handle::Cache,
    load::Load,
    lookup::Query,
    request::answer_later,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{Lifetime, Served},
    protocol::{
        caching::Audience,
        keyed::{Key, Keyed, StoredResult, Value},
    },
    store::tiers::EntryState,
    telemetry::RouteLabel,
};
use std::{borrow::Borrow, hash::Hash, time::Duration};

struct Loader<F>(Option<F>);

impl<F, Fut, V, E> Backend for Loader<F>
where
    F: FnOnce() -> Fut + Send + 'static,
    Fut: Future<Output = Result<V, E>> + Send,
    V: 'static,
{
    type Request = ();
    type Response = V;
    type Error = E;

    fn call(&mut self, (): ()) -> impl Future<Output = Result<V, E>> + Send {
        self.0.take().expect("a keyed request is never resent")()
    }
}

impl<Req: 'static, K: Key, V: Value> Cache<Keyed<Req, K, V>> {
    /// The value of `key`, if memory or Redis has a fresh one. It loads nothing, and is not counted in [`stats`](Self::stats).
    ///
    /// ```
    /// # use {std::{io, time::Duration}, tower_stampede::{Cache, Error}};
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// let ids = Cache::values("ids").build();
    /// assert_eq!(ids.get("ada").await, None);
    /// ids.get_or_load("ada".to_owned(), Duration::from_secs(60), async || io::Result::Ok(7)).await?;
    /// assert_eq!(ids.get("ada").await, Some(7));
    /// # Ok(()) }
    /// ```
    pub async fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let value_of = |stored: &Option<_>| match stored {
            Some(StoredResult::<V>::Value(value)) => Some(value.clone()),
            _ => None,
        };
        if self.0.is_off() {
            return None;
        }
        let (store, id) = (&self.0.store, self.0.key_id(key));
        let previous = {
            let guard = store.memory.guard();
            match store.memory.get(key, id.0, &guard).map(|entry| (entry, store.state_of(entry))) {
                Some((entry, EntryState::Hit { served: Served::Memory, .. })) => {
                    return value_of(&entry.value);
                }
                _ if store.shared_tier().is_none() => return None,
                Some((entry, EntryState::Hit { .. } | EntryState::Expired)) => Some(entry.clone()),
                _ => None,
            }
        };
        let query = Query::new(self, &Policy::direct(Duration::ZERO.into()), key.to_owned(), id);
        let timing = LoadTiming::new(RouteLabel::NONE, previous.as_deref());
        let load =
            Load::new(&query, Audience::Caller, previous, timing, LoadContext::default(), Moment::now());
        value_of(&Box::pin(load.find_in_redis()).await?.value)
    }

    /// `into_owned` and `loader` are called only if the read or a refresh may need what they make.
    pub(crate) async fn read_value<T: Borrow<Q>, Q: Hash + Eq + ?Sized, F, Fut>(
        &self,
        (key, into_owned): (T, impl FnOnce(T) -> K),
        lifetime: impl Into<Lifetime>,
        loader: impl FnOnce(&K) -> F,
    ) -> Result<V, Error>
    where
        K: Borrow<Q>,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<V, Error>> + Send,
    {
        let policy = || Policy::direct(lifetime.into().or_default_absence());
        let call = |key: &K| Call { request: (), backend: Loader(Some(loader(key))) };
        let read = {
            let (id, guard) = (self.0.key_id::<Q>(key.borrow()), self.0.store.memory.guard());
            match self.try_hit::<Q, (), V, Error>(Mode::DIRECT, (key.borrow(), id), &(), &guard) {
                // Making the policy would take as long as the rest of such a hit.
                Some(hit) if !hit.may_be_due() => {
                    let mut reply = hit.reply::<(), V, Error>(&self.0.protocol, &());
                    context::report_reply(id, Provenance::stored(hit.stored_until()), &mut reply);
                    return reply;
                }
                Some(hit) => {
                    let key = &hit.entry.key;
                    self.answer_with(hit, &policy(), id, &(), || call(key))
                }
                None => {
                    let key = into_owned(key);
                    let call = call(&key);
                    answer_later(Query::new(self, &policy(), key, id), (), call)
                }
            }
        };
        read.await
    }
}
