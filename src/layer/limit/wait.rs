//! A call's stay in the queue. Waiters keep their own timers, so the queue needs no task.

use super::{
    adaptive::RouteId,
    limiter::{Applicant, Limiter, Origin, Permit, ShedReason},
    queue::QueuePosition,
    settings::WaitBounds,
};
use crate::{
    cache::context::{LoadContext, permits::PermitId},
    clock::Moment,
    signal::Signal,
};
use std::{any::TypeId, convert::Infallible, future::pending, sync::Arc, task::Poll, time::Duration};
use tokio::time::sleep;

/// The longest that an upload waits to go on, once more of its body has arrived.
const MAX_UPLOAD_WAIT: Duration = Duration::from_secs(1);

/// A waiter looks at the queue after this long at first, and then ever less often.
const FIRST_CHECK: Duration = Duration::from_millis(50);

impl Limiter {
    /// A permit for the call that [`try_enter`](Self::try_enter) has given `id`, or `None` if the call is shed.
    /// `request_type` is `None` for a direct load.
    pub async fn wait(
        self: &Arc<Self>,
        id: PermitId,
        route: RouteId,
        request_type: Option<TypeId>,
    ) -> Option<Permit> {
        let context = LoadContext::current();
        let lender = || context.lender_for(id);
        if lender().is_none() {
            let is_optional = context.clone().cached_call().is_some_and(|call| {
                call.is_optional()
                    && request_type.is_none_or(|request_type| call.is_own_request(request_type))
            });
            let origin = match context.is_background {
                _ if is_optional => Origin::Optional,
                true => Origin::Background,
                false => Origin::Caller,
            };
            let WaitBounds { queue_capacity, max_wait } =
                self.settings.wait_bounds(request_type.is_none(), context.is_background);
            // A call that holds a permit may come to wait for this load, and would never give that permit back.
            match self
                .queue(Applicant { id, route, origin, queue_capacity }, max_wait, || lender().is_some())
                .await
            {
                Some(Ok(permit)) => return Some(permit),
                // Its caller gets the unconfirmed entry, so no request is shed.
                Some(Err(_)) if is_optional => return None,
                Some(Err(reason)) if lender().is_none() => {
                    self.count_shed(reason);
                    return None;
                }
                _ => {}
            }
        }
        if let Some(turn) = self.reserve_turn(Moment::now()).filter(|&turn| turn > Moment::now()) {
            tokio::select! {
                biased;
                () = sleep(turn.since(Moment::now())) => {}
                never = report_waiting() => match never {},
            }
        }
        loop {
            // If the lender has just gone, the call passes as its own lender.
            let present = lender();
            let applicant = Applicant {
                id,
                route,
                origin: Origin::Inside(present.unwrap_or(id)),
                queue_capacity: usize::MAX,
            };
            if let Some(verdict) = self.queue(applicant, Duration::MAX, || lender() != present).await {
                return verdict.ok();
            }
        }
    }

    /// A permit for a call that gave up its own to wait for its client's body.
    pub async fn resume_upload(self: &Arc<Self>, id: PermitId, route: RouteId) -> Permit {
        let applicant = Applicant { id, route, origin: Origin::Upload, queue_capacity: usize::MAX };
        let verdict = self.queue(applicant, MAX_UPLOAD_WAIT, || false).await;
        verdict.and_then(Result::ok).expect("an upload is never shed")
    }

    /// `None` if it has left the queue because `should_leave`, which is asked now and then.
    async fn queue(
        self: &Arc<Self>,
        applicant: Applicant,
        max_wait: Duration,
        should_leave: impl FnMut() -> bool,
    ) -> Option<Result<Permit, ShedReason>> {
        let (position, mut receiver) = self.apply(applicant);
        if let Ok(verdict) = receiver.try_recv() {
            return Some(verdict);
        }
        let entry =
            QueueEntry { limiter: self, position: position.expect("a call with no verdict is in the queue") };
        let verdict = tokio::select! {
            biased;
            verdict = &mut receiver => verdict.expect("whoever leaves the queue gets a verdict"),
            () = entry.keep_time(applicant.origin, max_wait, should_leave) => return None,
            never = admit_at_the_rate(self) => match never {},
            never = report_waiting() => match never {},
        };
        if verdict.is_ok() {
            self.queue_wait().record(entry.position.since.elapsed());
        }
        Some(verdict)
    }
}

/// Tells the breaker above, at each poll, that the call is not at the backend.
async fn report_waiting() -> Infallible {
    std::future::poll_fn(|_| {
        Signal::Queue.report();
        Poll::Pending
    })
    .await
}

/// Dropping it leaves the queue.
struct QueueEntry<'a> {
    limiter: &'a Arc<Limiter>,
    position: QueuePosition,
}

impl QueueEntry<'_> {
    /// Arrivals and answers move the queue. This does so when there are none.
    async fn keep_time(&self, origin: Origin, max_wait: Duration, mut should_leave: impl FnMut() -> bool) {
        let mut pause = self.limiter.settings.overload_wait.min(FIRST_CHECK);
        loop {
            match max_wait.saturating_sub(self.position.since.elapsed()) {
                Duration::ZERO => self.limiter.time_out(self.position, origin),
                left => pause = pause.min(left),
            }
            sleep(pause).await;
            if should_leave() {
                return;
            }
            self.limiter.serve_queue();
            pause = FIRST_CHECK.max(self.position.since.elapsed() / 8);
        }
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        self.limiter.withdraw(self.position);
    }
}

/// Admits waiters as the rate allows. One waiter does this for all, and the next takes over when it leaves.
async fn admit_at_the_rate(limiter: &Arc<Limiter>) -> Infallible {
    if limiter.settings.rate.is_some() {
        let _role = limiter.rate_timer.lock().await;
        limiter.serve_queue();
        while let Some(turn) = limiter.next_turn(Moment::now()) {
            sleep(turn.since(Moment::now())).await;
            limiter.serve_queue();
        }
    }
    pending().await
}
