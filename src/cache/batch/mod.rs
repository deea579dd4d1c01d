//! Many keys at once. A batch claims its keys, and one task then asks Redis about them all and makes one call.

mod load;

use self::load::{BatchLoader, KeyLoad, LoadMany, load_all};
use super::{
    attempts::Demand,
    call::Policy,
    context::{self, KeyId, LoadContext, Provenance, Subject},
    flight::{LoadFlight, LoadResult, SharedEntry},
    handle::Cache,
    lookup::Query,
    plans::RefreshKind,
    read::follow,
    reader::{ReadReply, Reader, Step},
    refresh,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{BypassReason, Lifetime, Served},
    protocol::{
        Classify,
        keyed::{Key, Keyed, Value},
    },
    telemetry::RouteLabel,
};
use parking_lot::Mutex;
use std::{ops::ControlFlow, sync::Arc, time::Duration};
use tracing::Instrument;

/// Redis answers for this many keys well within its budget.
const MAX_BATCH: usize = 1000;

type DueEntries<Req, K, V> = Vec<(SharedEntry<Keyed<Req, K, V>>, RefreshKind)>;
impl<Req: 'static, K: Key, V: Value> Cache<Keyed<Req, K, V>> {
    /// `loader` is called only if some key is missing or stale.
    pub(crate) async fn read_values(
        &self,
        keys: impl IntoIterator<Item = K>,
        lifetime: Lifetime,
        loader: impl FnOnce() -> Arc<LoadMany<K, V>>,
    ) -> Vec<Result<V, Error>> {
        let policy = Policy::direct(lifetime.or_default_absence());
        let keys = keys.into_iter();
        let mut replies = Vec::with_capacity(keys.size_hint().0);
        let (mut missing, mut stale) = (Vec::new(), Vec::new());
        for key in keys {
            let (id, guard) = (self.0.key_id(&key), self.0.store.memory.guard());
            let Some(hit) = self.try_hit::<K, (), V, Error>(policy.mode, (&key, id), &(), &guard) else {
                missing.push((replies.len(), key, id));
                replies.push(Err(Error::Absent(None)));
                continue;
            };
            stale.extend(hit.refresh_due(&policy, &()).map(|kind| (hit.entry.clone(), kind)));
            let reply = replies.push_mut(hit.reply::<(), V, Error>(&self.0.protocol, &()));
            context::report_reply(id, Provenance::stored(hit.stored_until()), reply);
        }
        if missing.is_empty() && stale.is_empty() {
            return replies;
        }

        self.start_maintenance(Moment::now());
        let loader = BatchLoader { load: loader(), absence: self.0.protocol.rules.absence };
        let batch = KeyBatch { cache: self, policy, loader, context: LoadContext::current() };
        batch.refresh(stale);
        for keys in missing.chunks(MAX_BATCH) {
            Box::pin(batch.read(keys, &mut replies)).await;
        }
        replies
    }
}

struct KeyBatch<'a, Req: 'static, K: Key, V: Value> {
    cache: &'a Cache<Keyed<Req, K, V>>,
    policy: Policy,
    loader: BatchLoader<K, V>,
    context: LoadContext,
}

/// The batch's part in a key's flight.
#[derive(PartialEq, Eq)]
enum Part {
    /// It runs the flight's first attempt, or a further one.
    Loader,
    Follower,
}

/// A key that has no reply yet, and its place among the replies.
struct OpenKey<Req: 'static, K: Key, V: Value> {
    index: usize,
    /// An attempt of its own has failed while another caller's went on.
    has_failed: bool,
    reader: Reader<Keyed<Req, K, V>, BatchLoader<K, V>>,
}

impl<Req: 'static, K: Key, V: Value> KeyBatch<'_, Req, K, V> {
    /// As [`read`](super::read::read), for many keys. It goes round again for those that cannot take the result of their load.
    async fn read(&self, keys: &[(usize, K, KeyId)], replies: &mut [Result<V, Error>]) {
        let (parts, started) = (&self.cache.0, Moment::now());
        let open_key = |(index, key, id): &(usize, K, KeyId)| OpenKey {
            index: *index,
            has_failed: false,
            reader: Reader::new(
                Query::new(self.cache, &self.policy, key.clone(), *id).distinct_in(&self.context),
                (),
                key,
                started,
            ),
        };
        let is_off = parts.is_off();
        if is_off {
            keys.iter().for_each(|_| {
                _ = parts.telemetry.served(Served::Bypass(BypassReason::Off), RouteLabel::NONE)
            });
        }
        let (nested, mut open): (Vec<_>, Vec<_>) = keys.iter().map(open_key).partition(|key| {
            is_off
                || self.context.must_step_aside(key.reader.query.id, &self.policy)
                || self.context.check_depth().is_err()
        });
        let mut give = |key: &OpenKey<Req, K, V>, served: ReadReply<Keyed<Req, K, V>, BatchLoader<K, V>>| {
            replies[key.index] = served.reply;
            context::report_reply(key.reader.query.id, served.provenance, &mut replies[key.index]);
        };

        while !open.is_empty() {
            let context = self.context.enter(Subject::PendingBatch, true);
            let now = Moment::now();
            let (mut loads, mut waiting, mut stale) =
                (Vec::with_capacity(open.len()), Vec::with_capacity(open.len()), Vec::new());
            for mut key in open.drain(..) {
                let own_key = key.reader.query.key.clone();
                match key.reader.next_step(&own_key, |_, _| context.clone(), now) {
                    Step::Reply { reply, refresh } => {
                        give(&key, reply);
                        stale.extend(refresh);
                    }
                    Step::Load(load) => {
                        let flight =
                            load.flight().expect("only HTTP and gRPC answers make a caller load alone");
                        waiting.push((key, flight.clone(), Part::Loader));
                        loads.push(load);
                    }
                    Step::Follow(flight) => waiting.push((key, flight, Part::Follower)),
                    Step::Bypass => unreachable!("any keyed request can fill the cache"),
                }
            }
            self.spawn(loads, context);
            self.refresh(stale);

            let count = waiting.len() as u32;
            for (mut key, flight, part) in waiting {
                match self.wait(&mut key, &flight, part, now).await {
                    Some(served) => give(&key, served),
                    None => open.push(key),
                }
            }
            parts.telemetry.waited(now.elapsed() * count);
        }

        if !nested.is_empty() {
            self.step_aside(&nested, replies).await;
        }
    }

    /// Calls the loader as if the cache were not there, since it is off or an outer load is loading these keys already.
    async fn step_aside(&self, keys: &[OpenKey<Req, K, V>], replies: &mut [Result<V, Error>]) {
        let own_keys = keys.iter().map(|key| key.reader.query.key.clone()).collect();
        let mut rows = match self.context.check_depth() {
            Ok(()) => {
                let call = self.context.reenter().scope(async { (self.loader.load)(own_keys).await });
                self.cache.0.supervise_alone(Moment::now(), Demand::OwnCaller, call).await.flatten()
            }
            Err(endless) => Err(endless),
        };
        for OpenKey { index, reader: Reader { query, .. }, .. } in keys {
            let row = match rows.as_mut() {
                // The caller may have named a key twice.
                Ok(rows) if rows.contains_key(&query.key) => Ok(rows[&query.key].clone()),
                _ => self.loader.take(&mut rows, &query.key),
            };
            replies[*index] = Classify::<(), V, Error>::adapt(&self.cache.0.protocol, row);
            self.context.note_lifetimes(query.id, &self.policy);
            self.context.report_uncached_reply(query.id, &mut replies[*index]);
        }
    }

    /// `None` if the key must go round again.
    async fn wait(
        &self,
        OpenKey { reader, has_failed, .. }: &mut OpenKey<Req, K, V>,
        flight: &LoadFlight<Keyed<Req, K, V>>,
        part: Part,
        round_began: Moment,
    ) -> Option<ReadReply<Keyed<Req, K, V>, BatchLoader<K, V>>> {
        if part == Part::Follower {
            let call = self.loader.call_for(&reader.query.key);
            return match Box::pin(follow(reader, flight, call, &self.context)).await {
                ControlFlow::Break(served) => Some(served),
                ControlFlow::Continue(_) => None,
            };
        }
        let result = tokio::select! {
            biased;
            stale = async { Box::pin(reader.stale_copy(flight, |_| true)).await }, if reader.may_get_a_stale_copy() => return Some(stale),
            result = flight.result() => result,
            // Its attempt has failed, and another one still runs. Two batches must not keep each other retrying.
            () = reader.wait_after_own_attempt(round_began) => {
                let fail = || reader.stale_if_error(None).unwrap_or_else(|| reader.reject(Error::failed(), Served::Failed));
                return std::mem::replace(has_failed, true).then(fail);
            }
        };
        match result {
            Some(result) if !reader.has_own_result() => {
                let key = reader.query.key.clone();
                reader.reply_as_follower(result, &key)
            }
            // Only followers try again after a background call has been shed.
            Some(LoadResult::Abandoned) => Some(
                reader.stale_if_error(None).unwrap_or_else(|| reader.reject(Error::Shed, Served::Failed)),
            ),
            Some(result) => Some(reader.reply_as_leader(None, result)),
            None => Some(reader.reply_as_leader(None, &LoadResult::failed(Error::Panicked))),
        }
    }

    /// Refreshes the stale keys together.
    fn refresh(&self, stale: DueEntries<Req, K, V>) {
        let mut stale = stale.into_iter().peekable();
        let due_together = Arc::new(Mutex::new(Vec::new()));
        while stale.peek().is_some() {
            let mut loads = Vec::new();
            let context = LoadContext::background().enter(Subject::PendingBatch, true);
            for (entry, kind) in stale.by_ref().take(MAX_BATCH) {
                let query = refresh::query(self.cache, &self.policy, KeyId(entry.hash), &entry);
                match kind {
                    RefreshKind::Now => loads.extend(refresh::claim(&query, entry, || context.clone())),
                    RefreshKind::Ahead => self.plan_refresh(query, &entry, due_together.clone()),
                }
            }
            self.spawn(loads, context);
        }
    }

    /// Entries whose timers fire in the same millisecond gather in `due`, and are refreshed as one batch.
    fn plan_refresh(
        &self,
        query: Arc<Query<Keyed<Req, K, V>>>,
        entry: &SharedEntry<Keyed<Req, K, V>>,
        due: Arc<Mutex<DueEntries<Req, K, V>>>,
    ) {
        let loader = self.loader.clone();
        refresh::plan(query, entry, move |query, entry| {
            let mut entries = due.lock();
            entries.push((entry, RefreshKind::Now));
            if entries.len() > 1 {
                return;
            }
            let (query, due) = (query.clone(), due.clone());
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(1)).await;
                let entries = std::mem::take(&mut *due.lock());
                let context = LoadContext::background();
                KeyBatch { cache: &query.cache, policy: query.policy, loader, context }.refresh(entries);
            });
        });
    }

    fn spawn(&self, loads: Vec<KeyLoad<Req, K, V>>, context: LoadContext) {
        if !loads.is_empty() {
            let span = tracing::info_span!("stampede.flight", cache = self.cache.0.name, keys = loads.len());
            tokio::spawn(load_all(self.cache.clone(), loads, self.loader.clone(), context).instrument(span));
        }
    }
}
