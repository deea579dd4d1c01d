//! A permit while its call runs, and when the answer arrives.

use super::{
    adaptive::Ending,
    limiter::{Extra, Permit},
};
use crate::{
    clock::Moment,
    layer::admission::Admission,
    protocol::{Classify, Health},
    signal::LoadInterest,
};
use std::task::Poll;

impl Permit {
    /// Gives the permit up while its call waits for its client's body.
    pub(super) fn pause(mut self) {
        if let Some(Extra::Timed { ending, .. }) = self.extra.as_deref_mut() {
            *ending = Ending::Paused;
        }
    }

    #[cold]
    fn report_and_hold<P: Classify<Req, Res, Err>, Req, Res, Err>(
        mut self,
        protocol: &P,
        reply: &mut Result<P::Response, P::Error>,
    ) {
        let is_success = || protocol.health(reply).is_none_or(|health| health == Health::Healthy);
        match self.extra.as_deref_mut() {
            Some(Extra::Timed { since, ending, answered_at, .. }) => {
                let call_time = answered_at.insert(Moment::now()).since(*since);
                *ending = match LoadInterest::current() {
                    _ if !is_success() => Ending::Failed,
                    LoadInterest::Abandoned { caller_timeout } if call_time > caller_timeout => {
                        Ending::TooLate
                    }
                    _ => Ending::Succeeded,
                };
            }
            Some(Extra::Exempt { succeeded_at, .. }) => *succeeded_at = is_success().then(Moment::now),
            Some(Extra::Borrowed(_)) | None => {}
        }
        if self.limiter.settings.hold_until_body_ends {
            protocol.on_end(reply, |_| drop(self));
        }
    }
}

impl Admission for Permit {
    #[inline]
    fn watch<Req: 'static, T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        self.id.hold_during(poll)
    }

    #[inline(always)]
    fn finish<P: Classify<Req, Res, Err>, Req, Res, Err>(
        slot: &mut Option<Self>,
        protocol: &P,
        answer: Result<Res, Err>,
    ) -> Result<P::Response, P::Error> {
        match slot.take_if(|permit| permit.extra.is_some() || permit.limiter.settings.hold_until_body_ends) {
            Some(permit) => {
                let mut reply = protocol.adapt(answer);
                permit.report_and_hold(protocol, &mut reply);
                reply
            }
            None => {
                if let Some(permit) = slot {
                    permit.limiter.leave();
                    permit.limiter.recycle();
                }
                std::mem::forget(slot.take());
                protocol.adapt(answer)
            }
        }
    }
}
