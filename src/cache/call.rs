//! What a layer asks of its cache, and the backend that the cache may call for it.

use crate::{
    policy::Lifetime,
    protocol::caching::{Caching, Reply},
    store::entry::EntryKind,
};

/// What sets the three caching layers apart.
#[derive(Clone, Copy, Debug)]
pub struct Mode {
    /// Only a layer that stores values uses Redis.
    pub stores_values: bool,
    pub stores_absences: bool,
    pub coalesces: bool,
    /// False for `get_or_load` and the like.
    pub is_layer: bool,
}

impl Mode {
    pub const SWR: Self =
        Self { stores_values: true, stores_absences: true, coalesces: true, is_layer: true };
    pub const DIRECT: Self = Self { is_layer: false, ..Self::SWR };

    /// Whether the layer stores, and answers from, entries of this kind.
    #[inline]
    pub fn stores(self, kind: EntryKind) -> bool {
        self.stores_values || (self.stores_absences && kind == EntryKind::Absence)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: Mode,
    pub lifetime: Lifetime,
}

impl Policy {
    pub fn direct(lifetime: Lifetime) -> Self {
        Self { mode: Mode::DIRECT, lifetime }
    }
}

/// What a cache protects. It is called once, and again only for a request that its protocol resends.
pub trait Backend: Send + 'static {
    type Request: Send + 'static;
    type Response: 'static;
    type Error;

    fn call(
        &mut self,
        request: Self::Request,
    ) -> impl Future<Output = Result<Self::Response, Self::Error>> + Send;
}

/// A call that has not been made yet. Neither of its parts need be `Clone`.
pub struct Call<B: Backend> {
    pub request: B::Request,
    pub backend: B,
}

/// A protocol that can cache what `B` answers.
pub trait Serves<B: Backend>: Caching<B::Request, B::Response, B::Error> {}

impl<B: Backend, P: Caching<B::Request, B::Response, B::Error>> Serves<B> for P {}

/// What protocol `P` makes of the answers of `B`.
pub type BackendReply<P, B> =
    Reply<P, <B as Backend>::Request, <B as Backend>::Response, <B as Backend>::Error>;
