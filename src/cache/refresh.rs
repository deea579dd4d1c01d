//! Loads that nobody waits for. A hit has no more use for its request and its service, and gives them to one.

use super::{
    attempts::LoadTiming,
    call::{Backend, Call, Policy, Serves},
    context::{KeyId, LoadContext},
    flight::SharedEntry,
    handle::Cache,
    load::Load,
    lookup::Query,
    plans::RefreshKind,
};
use crate::{clock::Moment, protocol::caching::Storage, single_flight::Role, telemetry::RouteLabel};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tokio::runtime::Handle;
use tracing::{Id, Span};

/// The query that refreshes `entry`, which may be a variant of the key `id`.
#[cold]
pub fn query<P: Storage>(
    cache: &Cache<P>,
    policy: &Policy,
    id: KeyId,
    entry: &SharedEntry<P>,
) -> Arc<Query<P>> {
    Arc::new(Query { cache: cache.clone(), policy: *policy, key: entry.key.clone(), hash: entry.hash, id })
}

#[cold]
pub fn start<P: Serves<B>, B: Backend>(
    query: Arc<Query<P>>,
    due: &SharedEntry<P>,
    kind: RefreshKind,
    caller: P::Caller,
    call: Call<B>,
) {
    if Handle::try_current().is_err() {
        return;
    }
    match kind {
        RefreshKind::Now => spawn(&query, due.clone(), caller, call, Span::current().id()),
        RefreshKind::Ahead => plan(query, due, move |query, entry| spawn(query, entry, caller, call, None)),
    }
}

/// Calls `refresh` just before `due` expires, if it is still its key's entry then.
pub fn plan<P: Storage>(
    query: Arc<Query<P>>,
    due: &SharedEntry<P>,
    refresh: impl FnOnce(&Arc<Query<P>>, SharedEntry<P>) + Send + 'static,
) {
    let (cache, entry) = (query.cache.clone(), Arc::downgrade(due));
    let (max_keys, at) = (query.policy.lifetime.refresh_ahead, due.expiry.refresh_ahead_at());
    let timer = async move {
        tokio::time::sleep(at.since(Moment::now())).await;
        let (Some(entry), parts) = (entry.upgrade(), &query.cache.0) else { return };
        parts.refreshes.finish(&entry);
        if parts.store.memory.contains(&entry) && parts.store.expiry(&entry).is_some() {
            refresh(&query, entry);
        }
    };
    cache.0.refreshes.plan(due, max_keys, || tokio::spawn(timer).abort_handle());
}

fn spawn<P: Serves<B>, B: Backend>(
    query: &Arc<Query<P>>,
    previous: SharedEntry<P>,
    caller: P::Caller,
    call: Call<B>,
    cause: Option<Id>,
) {
    let Some(load) = claim(query, previous, || query.context_in(&LoadContext::background())) else { return };
    // The span is a root of its own, since it outlasts the request that caused it.
    let span = tracing::info_span!(parent: None, "stampede.refresh", cache = query.cache.0.name);
    span.follows_from(cause);
    load.spawn(call, caller, span);
}

/// `None` if the key is being loaded already, or too many refreshes are under way.
pub fn claim<P: Storage>(
    query: &Arc<Query<P>>,
    previous: SharedEntry<P>,
    context: impl FnOnce() -> LoadContext,
) -> Option<Box<Load<P>>> {
    let permit = query.cache.0.refreshes.try_start()?;
    let Role::Leader(guard) = query.join_flight(context) else { return None };
    let timing = LoadTiming::new(RouteLabel(previous.route.load(Relaxed)), Some(&previous));
    let mut load = Load::lead(query, guard, Some(previous), timing, Moment::now())?;
    load.make_refresh(Some(permit));
    Some(load)
}
