//! The rest of a load whose caller has the head of the answer, while the body is still arriving.

use super::Load;
use crate::{
    cache::{attempts::Demand, context::Notes},
    clock::Moment,
    policy::Outcome,
    protocol::caching::{Audience, Storage},
    store::entry::Stamp,
};
use futures_util::future::BoxFuture;
use std::time::Duration;

/// How long followers go on waiting. The body may never end.
const FOLLOWERS_WAIT: Duration = Duration::from_secs(1);

impl<P: Storage> Load<P> {
    pub(super) async fn finish_slow_body(
        self: Box<Self>,
        mut rest: BoxFuture<'static, Outcome<P::Value>>,
        notes: Notes,
        began: Moment,
    ) {
        let cache = self.query.cache.clone();
        let outcome = tokio::time::timeout(FOLLOWERS_WAIT, &mut rest).await;
        let (load, outcome) = match outcome {
            Ok(outcome) => (self, outcome),
            Err(_) => {
                // The followers load their own, and a body that does end is stored for later callers.
                let mut late = Self::new(
                    &self.query,
                    Audience::LaterCallers,
                    None,
                    self.timing,
                    self.context.clone(),
                    began,
                );
                // It has no lease, so its value stays on this node.
                late.stamp = Stamp::new(self.stamp.name, self.stamp.generation(), self.stamp.checked_at);
                late.min_version = self.min_version;
                // Later callers need not wait either, unless they have a stale copy and do not wait anyway.
                let for_now = if self.is_refresh { Outcome::Declined } else { Outcome::Private(None) };
                let provenance = notes.provenance;
                self.store(for_now, Notes { provenance, ..Notes::default() }, false, began..Moment::now());
                let Ok(outcome) = cache.0.supervise_alone(began, Demand::Waiters, rest).await else { return };
                (late, outcome)
            }
        };
        load.store(outcome, notes, false, began..Moment::now());
    }
}
