//! A cache of any protocol.

use crate::{Cache, Http, PendingInvalidation, Stats, protocol::caching::Storage};
use std::any::Any;

pub trait AnyCache: Send + Sync {
    fn stats(&self) -> Stats;

    fn set_enabled(&self, is_enabled: bool);

    fn invalidate_tag(&self, tag: &str) -> PendingInvalidation;

    fn invalidate_all(&self) -> PendingInvalidation;

    fn as_http(&self) -> Option<&Cache<Http>>;
}

impl<P: Storage> AnyCache for Cache<P> {
    fn stats(&self) -> Stats {
        self.stats()
    }

    fn set_enabled(&self, is_enabled: bool) {
        self.set_enabled(is_enabled);
    }

    fn invalidate_tag(&self, tag: &str) -> PendingInvalidation {
        self.invalidate_tag(tag)
    }

    fn invalidate_all(&self) -> PendingInvalidation {
        self.invalidate_all()
    }

    fn as_http(&self) -> Option<&Cache<Http>> {
        (self as &dyn Any).downcast_ref()
    }
}
