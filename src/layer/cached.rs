//! The service that all three caching layers make. They differ only in their policy.

use crate::{
    cache::{
        call::{Backend, Policy},
        future::CacheFuture,
        handle::Cache,
    },
    protocol::caching::{Protocol, Storage},
};
use parking_lot::Mutex;
use std::{
    fmt,
    future::poll_fn,
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
};
use tower::Service;

/// The service of [`SwrLayer`](crate::SwrLayer), [`NegativeCacheLayer`](crate::NegativeCacheLayer) and
/// [`SingleFlightLayer`](crate::SingleFlightLayer).
///
/// It is always ready. The inner service is cloned, readied and called only when a request needs the backend.
pub struct Cached<P: Storage, S>(Arc<ServiceParts<P, S>>);

/// These are behind one `Arc`, since Axum clones a service for every request.
struct ServiceParts<P: Storage, S> {
    cache: Cache<P>,
    policy: Policy,
    /// It is locked only to hand out a service, so that `S` need not be `Sync`.
    inner: Mutex<InnerServices<S>>,
}

struct InnerServices<S> {
    /// It is never called, so that it can always be cloned.
    original: S,
    /// The clone that the last call used. Cloning a stack of layers costs more than the rest of a call.
    spare: Option<S>,
}

impl<P: Storage, S> Cached<P, S> {
    pub(super) fn new(cache: &Cache<P>, policy: Policy, inner: S) -> Self {
        Self(Arc::new(ServiceParts {
            cache: cache.clone(),
            policy,
            inner: Mutex::new(InnerServices { original: inner, spare: None }),
        }))
    }
}

impl<P, S, Req> Service<Req> for Cached<P, S>
where
    P: Protocol<Req, S::Response, S::Error>,
    S: Service<Req, Future: Send> + Clone + Send + 'static,
    Req: Send + 'static,
{
    type Response = P::Response;
    type Error = P::Error;
    type Future = CacheFuture<P::Response, P::Error>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.cache.answer(&self.0.policy, request, || ServiceBackend {
            parts: self.0.clone(),
            request: PhantomData,
        })
    }
}

struct ServiceBackend<P: Storage, S, Req> {
    parts: Arc<ServiceParts<P, S>>,
    request: PhantomData<fn(Req)>,
}

impl<P, S, Req> Backend for ServiceBackend<P, S, Req>
where
    P: Storage,
    S: Service<Req, Future: Send> + Clone + Send + 'static,
    Req: Send + 'static,
{
    type Request = Req;
    type Response = S::Response;
    type Error = S::Error;

    async fn call(&mut self, request: Req) -> Result<S::Response, S::Error> {
        let mut service = {
            let mut inner = self.parts.inner.lock();
            inner.spare.take().unwrap_or_else(|| inner.original.clone())
        };
        poll_fn(|cx| service.poll_ready(cx)).await?;
        let call = service.call(request);
        drop(self.parts.inner.lock().spare.replace(service));
        call.await
    }
}

impl<P: Storage, S> Clone for Cached<P, S> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Storage, S> fmt::Debug for Cached<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cached").field("cache", &self.0.cache.0.name).field("policy", &self.0.policy).finish()
    }
}
