//! Where a request enters a cache: an immediate hit, a [read](super::read), or a way past the cache.

use super::{
    call::{Backend, BackendReply, Call, Mode, Policy, Serves},
    context::{self, KeyId},
    future::CacheFuture,
    handle::Cache,
    lookup::{Hit, Lookup, Query},
    plans::RefreshKind,
    read::read,
    refresh,
};
use crate::{
    policy::BypassReason,
    protocol::caching::{Caching, Keying, Keys, Storage},
    store::memory::MemoryGuard,
};
use std::{borrow::Borrow, hash::Hash, sync::Arc};

impl<P: Storage> Cache<P> {
    /// The first step of a [read](super::read), taken before anything is allocated.
    #[inline(always)]
    pub(super) fn try_hit<'a, Q: Hash + Eq + ?Sized, Req, Res, Err>(
        &self,
        mode: Mode,
        (key, id): (&Q, KeyId),
        request: &Req,
        guard: &'a MemoryGuard<'_>,
    ) -> Option<Hit<'a, P>>
    where
        P: Caching<Req, Res, Err, Key: Borrow<Q>>,
    {
        if self.0.is_off() || context::may_be_loading(id, Query::<P>::is_for(key)) {
            return None;
        }
        match self.0.lookup(mode, (key, id.0), request, guard) {
            Lookup::Hit(hit) => Some(hit),
            Lookup::Miss(_) => None,
        }
    }

    /// Answers a layer's request. `backend` is called only if the request or a refresh may need it.
    #[inline(always)]
    pub(crate) fn answer<B: Backend>(
        &self,
        policy: &Policy,
        request: B::Request,
        backend: impl FnOnce() -> B,
    ) -> CacheFuture<P::Response, P::Error>
    where
        P: Serves<B> + Keys<B::Request>,
    {
        let (key, caller) = match self.0.protocol.key(&request) {
            Keying::Now(key, caller) => (key, caller),
            other => {
                let keying = other.into_owned();
                return self.answer_without_key(policy, keying, Call { request, backend: backend() });
            }
        };
        let (id, guard) = (self.0.key_id(&*key), self.0.store.memory.guard());
        match self.try_hit(policy.mode, (&*key, id), &request, &guard) {
            Some(hit) => {
                // A closure would copy the request on every hit.
                if let Some(kind) = hit.refresh_due(policy, &caller) {
                    self.refresh(&hit, kind, policy, id, &caller, Call { request, backend: backend() });
                }
                self.replay::<B>(hit, id, &caller)
            }
            None => answer_later(
                Query::new(self, policy, key.into_owned(), id),
                caller,
                Call { request, backend: backend() },
            ),
        }
    }

    /// Answers with a hit. If its entry is due for a refresh, that gets the hit's `call`.
    #[inline(always)]
    pub(super) fn answer_with<B: Backend>(
        &self,
        hit: Hit<'_, P>,
        policy: &Policy,
        id: KeyId,
        caller: &P::Caller,
        call: impl FnOnce() -> Call<B>,
    ) -> CacheFuture<P::Response, P::Error>
    where
        P: Serves<B>,
    {
        if let Some(kind) = hit.refresh_due(policy, caller) {
            self.refresh(&hit, kind, policy, id, caller, call());
        }
        self.replay::<B>(hit, id, caller)
    }

    #[inline(always)]
    fn refresh<B: Backend>(
        &self,
        hit: &Hit<'_, P>,
        kind: RefreshKind,
        policy: &Policy,
        id: KeyId,
        caller: &P::Caller,
        call: Call<B>,
    ) where
        P: Serves<B>,
    {
        refresh::start(refresh::query(self, policy, id, hit.entry), hit.entry, kind, caller.clone(), call);
    }

    #[inline(always)]
    fn replay<B: Backend>(
        &self,
        hit: Hit<'_, P>,
        id: KeyId,
        caller: &P::Caller,
    ) -> CacheFuture<P::Response, P::Error>
    where
        P: Serves<B>,
    {
        let stored_until = hit.stored_until();
        CacheFuture::hit(hit.reply(&self.0.protocol, caller), id, stored_until)
    }

    /// As [`answer`](Self::answer), for a call whose key is known.
    #[inline(always)]
    fn answer_key<B: Backend>(
        &self,
        policy: &Policy,
        key: P::Key,
        caller: P::Caller,
        call: Call<B>,
    ) -> CacheFuture<P::Response, P::Error>
    where
        P: Serves<B>,
    {
        let (id, guard) = (self.0.key_id(&key), self.0.store.memory.guard());
        match self.try_hit(policy.mode, (&key, id), &call.request, &guard) {
            Some(hit) => self.answer_with(hit, policy, id, &caller, || call),
            None => answer_later(Query::new(self, policy, key, id), caller, call),
        }
    }

    #[inline(never)]
    fn answer_without_key<B: Backend>(
        &self,
        policy: &Policy,
        keying: Keying<'static, P>,
        call: Call<B>,
    ) -> CacheFuture<P::Response, P::Error>
    where
        P: Serves<B> + Keys<B::Request>,
    {
        CacheFuture::waiting(self.clone().find_key_or_bypass(*policy, keying, call))
    }

    async fn find_key_or_bypass<B: Backend>(
        self,
        policy: Policy,
        mut keying: Keying<'static, P>,
        mut call: Call<B>,
    ) -> BackendReply<P, B>
    where
        P: Serves<B> + Keys<B::Request>,
    {
        if let Keying::Later = keying {
            keying = self.0.protocol.read_key(&mut call.request).await;
        }
        match keying {
            Keying::Now(key, caller) => self.answer_key(&policy, key.into_owned(), caller, call).await,
            Keying::Write(key) => Box::pin(self.write(key, call)).await,
            Keying::Bypass(reason) => Box::pin(self.bypass_without_key(&policy, reason, call)).await,
            Keying::Later => Box::pin(self.bypass_without_key(&policy, BypassReason::Stream, call)).await,
        }
    }
}

/// This is not inlined, so that the large future stays off the stack of a hit.
#[inline(never)]
pub(super) fn answer_later<P: Serves<B>, B: Backend>(
    query: Arc<Query<P>>,
    caller: P::Caller,
    call: Call<B>,
) -> CacheFuture<P::Response, P::Error> {
    CacheFuture::waiting(read(query, caller, call))
}
