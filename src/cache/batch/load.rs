//! The task of a batch: it asks Redis about all its keys, and calls the loader once for those that remain.

use crate::{
    cache::{
        attempts::{
            Demand,
            supervisor::{Deadline, Interruption, supervise},
        },
        call::{Backend, Call},
        context::{LoadContext, LoadingKey, Notes, Subject},
        handle::Cache,
        load::{LeaseStep, Load},
    },
    clock::Moment,
    error::Error,
    protocol::{
        Classify,
        keyed::{Key, Keyed, Value},
    },
    telemetry::RouteLabel,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use std::{collections::HashMap, pin::pin, sync::Arc, task::Waker};
use tracing::Instrument;

pub type KeyLoad<Req, K, V> = Box<Load<Keyed<Req, K, V>>>;
pub type Rows<K, V> = HashMap<K, V, foldhash::fast::RandomState>;
pub type LoadMany<K, V> = dyn Fn(Vec<K>) -> BoxFuture<'static, Result<Rows<K, V>, Error>> + Send + Sync;

/// The user's loader.
#[derive(Clone)]
pub struct BatchLoader<K, V> {
    pub load: Arc<LoadMany<K, V>>,
    /// The value that stands for a key which the loader left out.
    pub absence: Option<fn() -> V>,
}

impl<K: Key, V: Value> BatchLoader<K, V> {
    pub fn take(&self, rows: &mut Result<Rows<K, V>, Error>, key: &K) -> Result<V, Error> {
        let row = rows.as_mut().map_err(|error| error.clone())?.remove(key);
        row.or_else(|| self.absence.map(|absence| absence())).ok_or(Error::Absent(None))
    }

    pub fn call_for(&self, key: &K) -> Call<Self> {
        Call { request: key.clone(), backend: self.clone() }
    }
}

/// A key that cannot go with the others is a batch of one.
impl<K: Key, V: Value> Backend for BatchLoader<K, V> {
    type Request = K;
    type Response = V;
    type Error = Error;

    async fn call(&mut self, key: K) -> Result<V, Error> {
        let mut rows = (self.load)(vec![key.clone()]).await;
        self.take(&mut rows, &key)
    }
}

/// As [`Load::spawn`], for many keys.
pub async fn load_all<Req: 'static, K: Key, V: Value>(
    cache: Cache<Keyed<Req, K, V>>,
    loads: Vec<KeyLoad<Req, K, V>>,
    loader: BatchLoader<K, V>,
    context: LoadContext,
) {
    if cache.0.store.shared_tier().is_none() {
        return call_backend(loads, loader, context).await;
    }
    let (mut ours, mut asking, began) = (Vec::new(), Vec::new(), Moment::now());
    for mut load in loads {
        match load.redis_lookup(&cache.0) {
            Some(lookup) => asking.push((load, lookup)),
            None => ours.push(load),
        }
    }
    loop {
        // The questions share a connection, so they go out together.
        let questions: Vec<_> =
            asking.iter_mut().map(|(load, lookup)| load.ask_redis(lookup, |_| true, began).boxed()).collect();
        let steps = join_all(questions).await;
        for ((load, lookup), step) in std::mem::take(&mut asking).into_iter().zip(steps) {
            match step {
                LeaseStep::CallBackend => ours.push(load),
                LeaseStep::Wait => asking.push((load, lookup)),
                LeaseStep::Finish(result) => _ = load.finish(result),
            }
        }
        let call = call_backend(std::mem::take(&mut ours), loader.clone(), context.clone());
        if asking.is_empty() {
            return call.await;
        }
        // The node that holds the other leases may be waiting for ours.
        tokio::spawn(call.in_current_span());
        join_all(asking.iter_mut().map(|(_, lookup)| lookup.pause().boxed()).collect::<Vec<_>>()).await;
    }
}

async fn call_backend<Req: 'static, K: Key, V: Value>(
    mut loads: Vec<KeyLoad<Req, K, V>>,
    loader: BatchLoader<K, V>,
    context: LoadContext,
) {
    let Some(cache) = loads.first().map(|load| load.query.cache.clone()) else { return };
    let mut keys: Vec<LoadingKey> =
        loads.iter().map(|load| (load.query.id, load.query.clone() as _)).collect();
    keys.sort_unstable_by_key(|key| key.0);
    let mut context = context.enter(Subject::Batch(keys), true);
    context.is_background |= loads.iter().all(|load| load.is_refresh());

    let (keys, began) = (loads.iter().map(|load| load.query.key.clone()).collect(), Moment::now());
    loads.iter_mut().for_each(|load| _ = load.begin_call(began));
    let load_timeout = cache.0.settings.load_timeout;
    let is_optional = loads.iter().all(|load| load.is_optional());
    let ended = {
        let context = context.calling::<()>(load_timeout.map(|timeout| (began, timeout)), is_optional);
        let calling = pin!(Some(context.scope(async { (loader.load)(keys).await })));
        let get_demand = |waker: &Waker| {
            loads.iter().map(|load| load.get_demand(Some(waker))).fold(Demand::Superseded, Ord::max)
        };
        supervise(
            calling,
            cache.0.route_loads(RouteLabel::NONE),
            Deadline::new(load_timeout, began),
            is_optional,
            get_demand,
        )
        .await
    };
    let mut rows = match ended {
        Ok(rows) => rows,
        Err(Interruption::Failed(error)) => Err(error),
        Err(interruption) => {
            return loads.into_iter().for_each(|load| _ = load.interrupt(interruption.clone()));
        }
    };

    let (protocol, now) = (&cache.0.protocol, Moment::now());
    let do_not_store = context.take_notes().provenance.do_not_store;
    cache.0.telemetry.load_time(now.since(began));
    let is_one_of_many = loads.len() > 1;
    for mut load in loads {
        load.is_one_of_many = is_one_of_many;
        let reply = Classify::<(), V, Error>::adapt(protocol, loader.take(&mut rows, &load.query.key));
        let mut notes = Notes::default();
        notes.provenance.do_not_store = do_not_store;
        load.store(protocol.outcome(&reply, false), notes, false, began..now);
    }
}
