//! Runs a backend call until it ends, times out, or has no use any more.

use super::{Demand, RouteLoads};
use crate::{
    clock::Moment,
    error::Error,
    signal::{LoadInterest, Signal, SignalWatch},
};
use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    task::{Poll, Waker},
    time::Duration,
};
use tokio::time::{Sleep, sleep_until};

/// Without `load_timeout`, an attempt whose own caller has left is cancelled at this age.
pub const DEFAULT_LOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a call has no result.
#[derive(Clone)]
pub enum Interruption {
    /// It was shed, panicked or outlasted the user's `load_timeout`, and its waiters get this error.
    Failed(Error),
    /// It outlasted [`DEFAULT_LOAD_TIMEOUT`] without its own caller, and its waiters try again.
    Expired,
    /// Nobody needs it.
    Cancelled,
}

/// When a call is interrupted.
#[derive(Clone, Copy)]
pub enum Deadline {
    /// From the user's `load_timeout`. It applies to every call.
    Strict(Moment),
    /// It applies once the call's own caller has left.
    WithoutCaller(Moment),
}

impl Deadline {
    pub fn new(load_timeout: Option<Duration>, began: Moment) -> Self {
        load_timeout.map_or(Self::WithoutCaller(began + DEFAULT_LOAD_TIMEOUT), |timeout| {
            Self::Strict(began + timeout)
        })
    }

    /// The time that applies under `demand`, and what happens then.
    pub fn resolve(self, demand: Demand) -> Option<(Moment, Interruption)> {
        match self {
            Self::Strict(time) => Some((time, Interruption::Failed(Error::Timeout))),
            Self::WithoutCaller(time) => {
                (demand < Demand::OwnCaller).then_some((time, Interruption::Expired))
            }
        }
    }
}

/// Polls `call`, unless nobody needs it before it starts. `get_demand` must wake its argument when the demand falls.
///
/// An abandoned call is cancelled if it waits in a limit's queue, or if `route` has too many. Otherwise it runs on and
/// fills the cache, so that a backend which is slower than its clients' deadline still makes progress.
/// `is_optional` is set for the reload of an unconfirmed entry, which is shed if `route` has too many.
pub async fn supervise<F: Future>(
    mut call: Pin<&mut Option<F>>,
    route: &RouteLoads,
    deadline: Deadline,
    is_optional: bool,
    get_demand: impl Fn(&Waker) -> Demand,
) -> Result<F::Output, Interruption> {
    let _optional = is_optional
        .then(|| route.try_count_optional().ok_or(Interruption::Failed(Error::Shed)))
        .transpose()?;
    let mut timer = pin!(None::<Sleep>);
    let (mut queued, mut abandoned, mut has_started) = (None, None, false);
    let began = Moment::now();
    poll_fn(|cx| {
        let demand = get_demand(cx.waker());
        if demand == Demand::Abandoned && has_started && queued.is_none() {
            abandoned = abandoned.take().or_else(|| Some((route.try_count_abandoned()?, began.elapsed())));
        } else {
            abandoned = None;
        }
        if demand <= Demand::Abandoned && abandoned.is_none() {
            if demand == Demand::Superseded {
                LoadInterest::Superseded.scope(|| call.set(None));
            }
            return Poll::Ready(Err(Interruption::Cancelled));
        }

        has_started = true;
        let watch = SignalWatch::new();
        let interest = abandoned
            .as_ref()
            .map_or(LoadInterest::Needed, |&(_, caller_timeout)| LoadInterest::Abandoned { caller_timeout });
        let poll = || interest.scope(|| call.as_mut().as_pin_mut().expect("`call` is set").poll(cx));
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Poll::Pending) => {}
            Ok(Poll::Ready(output)) => return Poll::Ready(Ok(output)),
            Err(_) => return Poll::Ready(Err(Interruption::Failed(Error::Panicked))),
        }
        let is_queued = watch.seen() == Some(Signal::Queue);
        queued = is_queued.then(|| queued.take().unwrap_or_else(|| route.count_queued()));

        let Some((time, interruption)) = deadline.resolve(demand) else { return Poll::Pending };
        if timer.is_none() {
            timer.set(Some(sleep_until(time.instant())));
        }
        // The call may have used up the task's cooperative budget, which must not keep the timer from firing.
        let timer = timer.as_mut().as_pin_mut().expect("the timer was set above");
        pin!(tokio::task::coop::unconstrained(timer)).poll(cx).map(|()| Err(interruption))
    })
    .await
}
