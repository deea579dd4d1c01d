//! What a service says to the cache in its response's extensions, which no client sees.

use crate::policy::{CacheDirectives, Lifetime, Tags};
use http::Extensions;

#[derive(Clone)]
pub struct HandlerDirectives {
    pub lifetime: Option<Lifetime>,
    tags: Option<Tags>,
}

impl HandlerDirectives {
    /// `None` if the response states none.
    pub fn of(extensions: &Extensions) -> Option<Box<Self>> {
        let (lifetime, tags) = (extensions.get().copied(), extensions.get().cloned());
        (lifetime.is_some() || tags.is_some()).then(|| Box::new(Self { lifetime, tags }))
    }

    /// The opposite of [`of`](Self::of).
    pub fn put_into(&self, extensions: &mut Extensions) {
        self.lifetime.map(|lifetime| extensions.insert(lifetime));
        self.tags.clone().map(|tags| extensions.insert(tags));
    }

    pub fn remove_from(extensions: &mut Extensions) {
        extensions.remove::<Lifetime>();
        extensions.remove::<Tags>();
    }

    /// Adds them to what the response's headers say.
    pub fn add_to(&self, directives: &mut CacheDirectives) {
        directives.tags.extend(self.tags.iter().flat_map(|tags| &tags.0));
        if let Some(lifetime) = self.lifetime {
            directives.lifetime = Some(Box::new(lifetime));
            (directives.ttl, directives.stale_while_revalidate, directives.stale_if_error) =
                (None, None, None);
        }
    }

    pub fn size(&self) -> usize {
        size_of::<Self>() + self.tags.as_ref().map_or(0, |tags| size_of_val(&*tags.0))
    }
}

#[cfg(feature = "axum")]
mod in_axum {
    use super::{Lifetime, Tags};
    use axum::response::{IntoResponseParts, ResponseParts};
    use std::convert::Infallible;

    impl IntoResponseParts for Lifetime {
        type Error = Infallible;

        fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
            response.extensions_mut().insert(self);
            Ok(response)
        }
    }

    /// They are added to those that the response has already.
    impl IntoResponseParts for Tags {
        type Error = Infallible;

        fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
            response.extensions_mut().get_or_insert_default::<Self>().0.extend(self.0);
            Ok(response)
        }
    }
}
