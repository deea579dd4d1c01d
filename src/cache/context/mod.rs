//! The chain of loads that a call is part of, and what stacked layers tell each other through it.
//!
//! A keyed request has no extensions to carry this, so it is a task-local.

mod cached_call;
pub mod permits;
mod wait;

pub use cached_call::CachedCall;

use self::permits::HeldPermits;
use super::{
    call::{Mode, Policy},
    history::History,
};
use crate::{clock::Moment, error::Error, policy::Lifetime};
use parking_lot::Mutex;
use std::{
    any::{Any, TypeId},
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

/// Loads that nest deeper than this, or come back to a key more often, would never end.
const MAX_DEPTH: u16 = 1000;
const MAX_REENTRIES: u8 = 12;

tokio::task_local! {
    static CURRENT: LoadContext;
}

/// The loads that the current code is running for.
///
/// A cache uses it to see that a loader asks for a key which is waiting for that very loader, and to learn that an
/// answer came from a fallback and must not be stored. A limit uses it to lend a call's permit to the calls inside it.
/// Loads that call each other pass it on by themselves. A loader that spawns a task which uses a cache carries it over:
///
/// ```
/// # use {std::time::Duration, tower_stampede::{Cache, Error, LoadContext}};
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let (squares, minute) = (Cache::values("squares").build(), Duration::from_secs(60));
/// let same_cache = squares.clone();
/// let load = async move || {
///     let in_a_task = async move { same_cache.get_or_load(4, minute, async || Ok::<_, Error>(16)).await };
///     tokio::spawn(LoadContext::current().scope(in_a_task)).await.expect("no panic")
/// };
/// assert_eq!(squares.get_or_load(4, minute, load).await?, 16);
/// # Ok(()) }
/// ```
///
/// It is the only task-local that a load has. Each load runs in a task of its own, so it never sees its caller's.
#[derive(Clone, Default)]
pub struct LoadContext {
    /// The innermost load.
    frame: Option<Arc<Frame>>,
    /// How often the innermost load's task has come back to a key that the chain is loading.
    reentries: u8,
    /// No caller waits for the answer.
    pub(crate) is_background: bool,
    /// A cache has taken the caller's address, or another personal part, out of the request.
    pub(crate) is_neutral: bool,
    pub(crate) permits: HeldPermits,
    /// Set while the innermost load calls its backend.
    backend_call: Option<BackendCall>,
}

/// Names a load without keeping its cache alive.
pub struct WeakContext(Weak<Frame>);

impl WeakContext {
    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

#[derive(Clone, Copy)]
struct BackendCall {
    request_type: fn() -> TypeId,
    /// The start of the call and the user's `load_timeout`, if that applies.
    timeout: Option<(Moment, Duration)>,
    /// The call reloads an unconfirmed entry, so a limit admits it only into spare capacity.
    is_optional: bool,
}

/// One key of one cache. It is the key's hash, for which each cache has a random seed of its own. If two keys in a
/// chain have the same hash, the later one gets [another id](LoadContext::distinct_id).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

/// A key that is being loaded, and its query, whose type only its own cache knows.
pub type LoadingKey = (KeyId, Arc<dyn OfCache>);

/// A query, or the cache itself for a bypass.
pub trait OfCache: Any + Send + Sync {
    fn history(&self) -> &History;

    fn has_succeeded(&self) -> bool {
        false
    }
}

/// One load in a chain.
pub struct Frame {
    parent: Option<Arc<Frame>>,
    depth: u16,
    subject: Subject,
    /// Whether its loader can return our [`Error`] with `?`.
    is_keyed: bool,
    notes: Mutex<Notes>,
    /// The loads of other callers that this one, or one inside it, waits for.
    waits_for: Mutex<Vec<Arc<Frame>>>,
    /// The permits of the calls that wait for this load.
    waiters_permits: Mutex<Vec<HeldPermits>>,
}

/// What a frame is loading.
pub enum Subject {
    Key(LoadingKey, Mode),
    /// The keys are sorted by their ids.
    Batch(Vec<LoadingKey>),
    /// A batch that has not settled on its keys yet. Its calls of the backend are frames inside it.
    PendingBatch,
    Bypass(Bypass),
}

/// A call that goes past the cache.
pub struct Bypass {
    pub id: KeyId,
    pub url: Option<KeyId>,
    pub cache: Arc<dyn OfCache>,
}

/// What the layers beneath a load have said about its answer.
#[derive(Default)]
pub struct Notes {
    pub provenance: Provenance,
    /// The lifetime of a storing layer beneath. It is nearer to the route, so it wins.
    pub lifetime: Option<Box<Lifetime>>,
    pub absent_for: Option<Duration>,
    pub do_not_back_off: bool,
}

/// Where an answer came from, as far as an outer layer must know.
#[derive(Clone, Copy, Default)]
pub struct Provenance {
    /// Set if an inner layer has stored it: the end of its lifetime, which storing it again would restart.
    pub stored_until: Option<Moment>,
    /// It came from a fallback or is too old a version. No cache may store it, or anything that is made from it.
    pub do_not_store: bool,
}

impl Provenance {
    #[inline(always)]
    pub fn stored(until: Moment) -> Self {
        Self { stored_until: Some(until), do_not_store: false }
    }
}

impl Subject {
    fn keys(&self) -> &[LoadingKey] {
        match self {
            Self::Key(key, _) => std::slice::from_ref(key),
            Self::Batch(keys) => keys,
            Self::PendingBatch | Self::Bypass(..) => &[],
        }
    }

    fn keys_with(&self, id: KeyId) -> impl Iterator<Item = &LoadingKey> {
        let keys = self.keys();
        keys[keys.partition_point(|key| key.0 < id)..].iter().take_while(move |key| key.0 == id)
    }

    fn covers(&self, id: KeyId) -> bool {
        matches!(self, Self::Bypass(bypass) if bypass.id == id) || self.keys_with(id).next().is_some()
    }

    fn is_only(&self, id: KeyId) -> bool {
        self.covers(id) && !matches!(self, Self::Batch(keys) if keys.len() > 1)
    }
}

impl LoadContext {
    /// The context of the code that is running. Outside a load it is empty.
    #[must_use]
    pub fn current() -> Self {
        let mut context = CURRENT.try_with(Self::clone).unwrap_or_default();
        context.permits.add_current();
        context
    }

    /// Runs `future` in this context, on whichever task polls it.
    pub fn scope<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, future)
    }

    /// The context of a load that begins inside this one.
    pub(crate) fn enter(&self, subject: Subject, is_keyed: bool) -> Self {
        // Only a bypass stays on its caller's task.
        let reentries = if matches!(subject, Subject::Bypass(..)) { self.reentries } else { 0 };
        let frame = Frame {
            parent: self.frame.clone(),
            depth: self.depth() + 1,
            subject,
            is_keyed,
            notes: Mutex::default(),
            waits_for: Mutex::default(),
            waiters_permits: Mutex::default(),
        };
        Self {
            frame: Some(Arc::new(frame)),
            reentries,
            permits: self.permits.clone(),
            backend_call: None,
            ..*self
        }
    }

    /// The context in which the innermost load gives a `Req` to its backend.
    pub(crate) fn calling<Req: 'static>(
        &self,
        timeout: Option<(Moment, Duration)>,
        is_optional: bool,
    ) -> Self {
        Self {
            backend_call: Some(BackendCall { request_type: TypeId::of::<Req>, timeout, is_optional }),
            is_background: self.is_background || is_optional,
            ..self.clone()
        }
    }

    /// This context inside the load `outer`, whose waiters then also wait for the loads that begin in it.
    pub(crate) fn nest_in(&self, outer: &Self) -> Self {
        Self { frame: outer.frame.clone(), ..self.clone() }
    }

    pub(crate) fn background() -> Self {
        Self { is_background: true, ..Self::default() }
    }

    pub(crate) fn take_notes(&self) -> Notes {
        self.frame.as_ref().map(|frame| std::mem::take(&mut *frame.notes.lock())).unwrap_or_default()
    }

    /// Keeps the innermost load's answer out of every cache. False if there is no load.
    pub(crate) fn forbid_storing(&self) -> bool {
        self.frame.as_ref().map(|frame| frame.notes.lock().provenance.do_not_store = true).is_some()
    }

    /// An id that the chain has for no other key. `is_same_key` is given the queries of the keys that have `id`.
    pub(crate) fn distinct_id(&self, mut id: KeyId, is_same_key: impl Fn(&dyn Any) -> bool) -> KeyId {
        let queries_with = |id| self.frames().flat_map(move |frame| frame.subject.keys_with(id));
        while queries_with(id).next().is_some() && !queries_with(id).any(|(_, query)| is_same_key(&**query)) {
            id = KeyId(id.0.wrapping_add(1));
        }
        id
    }

    /// Whether the innermost load is a layer's, of the same key. It then only passes its request on to another cache.
    pub(crate) fn is_stacked_on(&self, is_same_key: impl Fn(&dyn Any) -> bool) -> bool {
        self.frame.as_ref().is_some_and(
            |frame| matches!(&frame.subject, Subject::Key((_, query), mode) if mode.is_layer && is_same_key(&**query)),
        )
    }

    /// Whether a layer with this policy must leave `key` to an outer layer and just call its backend. Inside a load of
    /// the same key, an older answer would be stamped as new, and a wait would never end.
    pub(crate) fn must_step_aside(&self, key: KeyId, policy: &Policy) -> bool {
        self.frames().filter(|frame| frame.subject.covers(key)).any(|frame| match frame.subject {
            Subject::Key(_, outer) => {
                outer.stores_values
                    || (outer.coalesces && policy.mode.coalesces && !policy.mode.stores_values)
            }
            Subject::Batch(_) => true,
            Subject::PendingBatch | Subject::Bypass(..) => false,
        })
    }

    /// Gives the outer load of `key` the lifetimes of a layer that steps aside.
    pub(crate) fn note_lifetimes(&self, key: KeyId, policy: &Policy) {
        let Some(frame) = self.frame_of(key) else { return };
        let mut notes = frame.notes.lock();
        if policy.mode.stores_values {
            notes.lifetime = Some(Box::new(policy.lifetime));
        }
        notes.absent_for = policy.lifetime.absent_for.or(notes.absent_for);
    }

    /// The context for a call that steps aside.
    pub(crate) fn reenter(&self) -> Self {
        Self { reentries: self.reentries + 1, ..self.clone() }
    }

    pub(crate) fn check_depth(&self) -> Result<(), Error> {
        if self.reentries > MAX_REENTRIES || self.depth() > MAX_DEPTH {
            return Err(Error::from_backend(
                "its loader asks for a key whose loader asks for it again, without end",
            ));
        }
        Ok(())
    }

    pub(crate) fn is_loading(&self, key: KeyId) -> bool {
        self.frame_of(key).is_some()
    }

    /// Whether an outer layer of the cache has already counted this call as a bypass.
    pub(crate) fn is_bypassing(&self, key: KeyId) -> bool {
        self.frame
            .as_ref()
            .is_some_and(|frame| matches!(&frame.subject, Subject::Bypass(bypass) if bypass.id == key))
    }

    pub(crate) fn downgrade(&self) -> WeakContext {
        WeakContext(self.frame.as_ref().map_or_else(Weak::new, Arc::downgrade))
    }

    /// Whether this is a load inside the innermost load of `outer`.
    pub(crate) fn is_inside(&self, outer: &WeakContext) -> bool {
        self.frames().skip(1).any(|frame| Arc::as_ptr(frame) == outer.0.as_ptr())
    }

    fn depth(&self) -> u16 {
        self.frame.as_ref().map_or(0, |frame| frame.depth)
    }

    /// From the innermost outwards.
    #[inline]
    fn frames(&self) -> impl Iterator<Item = &Arc<Frame>> {
        std::iter::successors(self.frame.as_ref(), |frame| frame.parent.as_ref())
    }

    #[inline]
    fn frame_of(&self, key: KeyId) -> Option<&Arc<Frame>> {
        self.frames().find(|frame| frame.subject.covers(key))
    }

    #[inline(never)]
    pub(crate) fn receive(&self, key: KeyId, provenance: Provenance, error: Option<&mut Error>) {
        if provenance.do_not_store {
            self.forbid_storing();
        }
        if let Some(frame) = self.frame_of(key) {
            frame.notes.lock().provenance.stored_until = provenance.stored_until;
        }
        self.disown_absence_of(key, error);
    }

    /// Keeps a loader that passes on the absence of `key` with `?` from reporting its own key as absent.
    fn disown_absence_of(&self, key: KeyId, error: Option<&mut Error>) {
        let is_for_another_key =
            self.frame.as_ref().is_some_and(|frame| frame.is_keyed && !frame.subject.is_only(key));
        if let Some(error) = error.filter(|_| is_for_another_key) {
            error.attribute_to_another_key();
        }
    }

    /// As [`report_reply`], for a layer that stepped aside and so knows nothing of the reply's provenance.
    pub(crate) fn report_uncached_reply<T, E: 'static>(&self, key: KeyId, reply: &mut Result<T, E>) {
        self.disown_absence_of(key, own_error(reply));
    }
}

impl fmt::Debug for LoadContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadContext").field("depth", &self.depth()).finish_non_exhaustive()
    }
}

/// Whether the current code runs inside a load that may be of the same key, in this cache or in one above it.
#[inline]
pub fn may_be_loading(key: KeyId, is_same_key: impl Fn(&dyn Any) -> bool) -> bool {
    CURRENT
        .try_with(|context| context.frame_of(key).is_some() || context.is_stacked_on(is_same_key))
        .unwrap_or(false)
}

/// Tells the load that the current code runs for, if there is one, about the reply that it gets for `key`.
///
/// Call it while a future is polled, not in `Service::call`, which a `Buffer` runs on another task.
#[inline(always)]
pub fn report_reply<T, E: 'static>(key: KeyId, provenance: Provenance, reply: &mut Result<T, E>) {
    let _ = CURRENT.try_with(|context| context.receive(key, provenance, own_error(reply)));
}

#[inline]
fn own_error<T, E: 'static>(reply: &mut Result<T, E>) -> Option<&mut Error> {
    (reply.as_mut().err()? as &mut dyn Any).downcast_mut()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(parent: &LoadContext, hash: u64) -> LoadContext {
        parent.enter(Subject::Key(key(hash), Mode::DIRECT), true)
    }

    fn key(hash: u64) -> LoadingKey {
        (KeyId(hash), Arc::new(History::new(0)))
    }

    impl OfCache for History {
        fn history(&self) -> &History {
            self
        }
    }

    #[test]
    fn a_batch_covers_only_its_own_keys() {
        let batch = LoadContext::default().enter(Subject::Batch(vec![key(1), key(3)]), true);
        let policy = Policy::direct(Duration::ZERO.into());
        assert_eq!(
            [1, 2, 3].map(|hash| load(&batch, 9).must_step_aside(KeyId(hash), &policy)),
            [true, false, true]
        );
    }

    #[test]
    fn a_wait_that_closes_a_circle_is_refused_until_the_circle_opens() {
        let [a, b, c] = [1, 2, 3].map(|hash| load(&LoadContext::default(), hash));
        let inside_a = load(&a, 4);
        let (a_waits, b_waits) = (inside_a.wait_for(&b), b.wait_for(&c));
        assert!(a_waits.is_some() && b_waits.is_some() && c.wait_for(&a).is_none());
        drop(a_waits);
        assert!(c.wait_for(&a).is_some());
    }
}
