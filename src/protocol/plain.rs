//! Any service, with nothing known about its requests or values.

use super::{Blame, Classify, Health};
use crate::Error;
use tower::BoxError;

/// The protocol of a breaker or limit around any service: `Ok` is healthy and `Err` is a failure.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Plain;

impl<Req, Res: 'static, Err: Into<BoxError> + 'static> Classify<Req, Res, Err> for Plain {
    type Response = Res;
    type Error = Error;

    #[inline]
    fn adapt(&self, answer: Result<Res, Err>) -> Result<Res, Error> {
        answer.map_err(Error::from_backend)
    }

    fn reject(&self, error: Error) -> Result<Res, Error> {
        Err(error)
    }

    #[inline]
    fn health(&self, reply: &Result<Res, Error>) -> Option<Health> {
        Some(reply.as_ref().map_or_else(Health::of_error, |_| Health::Healthy))
    }

    fn blame(&self, reply: &Result<Res, Error>) -> Blame {
        Blame::of_result(reply)
    }
}
