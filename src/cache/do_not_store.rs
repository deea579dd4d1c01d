//! How a fallback keeps its answer out of the caches above it, whatever lies in between.
//!
//! The [context](super::context) carries that, unless a layer in between spawns a task. For that case an HTTP or gRPC
//! response has an extension. Any other answer has no place for one. So a fallback that runs outside any load shows
//! its request to the keyed caches, and one that is loading that request's key does not store it.

use super::{call::Mode, handle::CacheParts};
use crate::protocol::{caching::Storage, message::body::Body};
use http::{Extensions, Response};
use parking_lot::RwLock;
use std::{
    any::{Any, TypeId},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak, atomic::Ordering::Release},
};

/// Each with the type of its requests.
static KEYED_CACHES: RwLock<Vec<(TypeId, Weak<dyn KeyedCache>)>> = RwLock::new(Vec::new());

trait KeyedCache: Send + Sync {
    fn forbid_storing(&self, request: &dyn Any);
}

impl<P: Storage> KeyedCache for CacheParts<P> {
    fn forbid_storing(&self, request: &dyn Any) {
        // The request may be another service's, which this cache's key function was not written for.
        if let Ok(Some(key)) = catch_unwind(AssertUnwindSafe(|| self.protocol.key_of_any(request)))
            && let Some(flight) = self.flights.of(Mode::SWR).find(&key, self.store.hash(&key))
        {
            flight.status.do_not_store.store(true, Release);
        }
    }
}

/// Lets [`announce`] reach `cache`, if it is a keyed one.
pub fn watch_fallbacks<P: Storage>(cache: &Arc<CacheParts<P>>) {
    if let Some(request_type) = P::keyed_request_type() {
        let mut caches = KEYED_CACHES.write();
        caches.retain(|(_, cache)| cache.strong_count() > 0);
        caches.push((request_type, Arc::downgrade(cache) as _));
    }
}

/// Tells the keyed caches that a fallback outside any load is about to answer `request`.
pub fn announce<Req: 'static>(request: &Req) {
    let caches = KEYED_CACHES.read();
    let of_its_type = caches.iter().filter(|(request_type, _)| *request_type == TypeId::of::<Req>());
    of_its_type.filter_map(|(_, cache)| cache.upgrade()).for_each(|cache| cache.forbid_storing(request));
}

#[derive(Clone)]
struct DoNotStore;

/// Does nothing unless the reply is an HTTP or gRPC response.
pub fn add_extension<T: 'static, E>(reply: &mut Result<T, E>) {
    extensions(reply).map(|extensions| extensions.insert(DoNotStore));
}

pub fn has_extension<T: 'static, E>(reply: &mut Result<T, E>) -> bool {
    extensions(reply).is_some_and(|extensions| extensions.get::<DoNotStore>().is_some())
}

fn extensions<T: 'static, E>(reply: &mut Result<T, E>) -> Option<&mut Extensions> {
    let answer: &mut dyn Any = reply.as_mut().ok()?;
    // A `plain()` layer leaves the body as it is.
    #[cfg(feature = "axum")]
    if answer.is::<Response<axum::body::Body>>() {
        return answer.downcast_mut().map(Response::<axum::body::Body>::extensions_mut);
    }
    answer.downcast_mut().map(Response::<Body>::extensions_mut)
}
