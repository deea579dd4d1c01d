//! Requests that go past the cache: writes, and reads that have no key or cannot fill it.

use super::{
    call::{Backend, BackendReply, Call, Policy, Serves},
    context::{self, Bypass, KeyId, LoadContext, Subject},
    handle::Cache,
    invalidate::InvalidateOnDrop,
    lookup::WithProvenance,
    reader::ReadReply,
};
use crate::{
    policy::{BypassReason, Served},
    protocol::caching::{Annotation, Storage, Written},
    telemetry::RouteLabel,
};
use futures_util::future::join_all;
use std::hash::BuildHasher;

/// Calls the backend without asking the cache. The advisor counts it if it `is_a_miss`.
pub async fn bypass<P: Serves<B>, B: Backend>(
    cache: &Cache<P>,
    id: KeyId,
    reason: BypassReason,
    is_a_miss: bool,
    Call { request, mut backend }: Call<B>,
) -> ReadReply<P, B> {
    let (parts, outer) = (&*cache.0, LoadContext::current());
    let is_counted_already = outer.is_bypassing(id);
    if is_a_miss && !is_counted_already {
        let miss = parts
            .advisor
            .begin_miss(parts.protocol.circuit(&request).as_deref(), || parts.protocol.suspects(&request));
        parts.advisor.count_miss(miss, None);
    }
    // A write's route is no route of the cache, and the method of a gRPC call that is not listed may be made up.
    let route = if reason == BypassReason::Method { RouteLabel::NONE } else { parts.route(&request) };
    let url = parts.protocol.url(&request).map(|url| KeyId(parts.store.hasher.hash_one(url)));
    let context = outer.enter(Subject::Bypass(Bypass { id, url, cache: cache.0.clone() }), false);
    let mut reply = context
        .calling::<B::Request>(None, false)
        .scope(async { parts.protocol.adapt(backend.call(request).await) })
        .await;
    if !is_counted_already {
        parts.telemetry.served(Served::Bypass(reason), route);
        parts.protocol.annotate(&mut reply, Annotation::Served(Served::Bypass(reason)));
    }
    WithProvenance { reply, provenance: context.take_notes().provenance }
}

impl<P: Storage> Cache<P> {
    pub(super) async fn bypass_without_key<B: Backend>(
        &self,
        policy: &Policy,
        reason: BypassReason,
        call: Call<B>,
    ) -> BackendReply<P, B>
    where
        P: Serves<B>,
    {
        let parts = &*self.0;
        self.start_maintenance(self.0.store.clock.roughly());
        let is_a_miss = policy.mode.stores_values && reason != BypassReason::Method;
        if is_a_miss {
            parts.advisor.count_request(parts.protocol.circuit(&call.request).as_deref());
        }
        if reason == BypassReason::Nested
            && let Some(nested) = parts.protocol.suspects(&call.request).first()
        {
            parts.advisor.warn(&format!("a request bypassed: {}", nested.advice));
        }
        let id = KeyId(parts.store.hasher.hash_one("no key"));
        let WithProvenance { mut reply, provenance } = bypass(self, id, reason, is_a_miss, call).await;
        context::report_reply(id, provenance, &mut reply);
        reply
    }

    /// Calls the backend, and then invalidates what the write may have changed.
    pub(super) async fn write<B: Backend>(&self, key: P::Key, call: Call<B>) -> BackendReply<P, B>
    where
        P: Serves<B>,
    {
        self.start_maintenance(self.0.store.clock.roughly());
        let id = self.0.key_id(&key);
        // Of several layers of one cache, the outermost invalidates.
        let unfinished = (!LoadContext::current().is_bypassing(id)).then(|| InvalidateOnDrop::new(self, key));
        let WithProvenance { mut reply, provenance } =
            bypass(self, id, BypassReason::Method, false, call).await;
        if let Some(key) = unfinished.map(InvalidateOnDrop::cancel) {
            let Written { keys, is_unfinished } = self.0.protocol.written(key, &reply);
            let invalidate = if is_unfinished { Self::invalidate_unfinished } else { Self::invalidate_key };
            join_all(keys.iter().map(|key| invalidate(self, key)).collect::<Vec<_>>()).await;
        }
        context::report_reply(id, provenance, &mut reply);
        reply
    }
}
