//! What a gRPC answer says about the backend, and how we answer in its place.

use super::Grpc;
use crate::{
    Body, Error,
    protocol::{
        Blame, Classify, Health,
        message::{body::InnerBody, fields, status, upload},
    },
};
use http::{HeaderMap, Request, Response};
use std::borrow::Cow;
use tonic::{Code, Status};

/// A handler's error puts the code in the headers; every other answer has it in the trailers.
pub(super) fn code(metadata: &HeaderMap) -> Option<Code> {
    metadata.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()))
}

fn ends_in_trailers(headers: &HeaderMap) -> bool {
    fields::media_type(headers)
        .is_none_or(|kind| kind == b"application/grpc" || kind.starts_with(b"application/grpc+"))
}

pub(super) fn judge(code: Option<Code>) -> Health {
    use Code::*;
    match code {
        // `CANCELLED` is how a tonic server reports its own timeout. A caller that cancels gets no answer at all.
        None
        | Some(
            Cancelled | Unknown | DeadlineExceeded | ResourceExhausted | Internal | Unavailable | DataLoss,
        ) => Health::Failed,
        Some(_) => Health::Healthy,
    }
}

impl<B: 'static, R: InnerBody, E: 'static> Classify<Request<B>, Response<R>, E> for Grpc {
    type Response = Response<Body>;
    type Error = E;

    fn adapt(&self, answer: Result<Response<R>, E>) -> Result<Response<Body>, E> {
        answer.map(|response| response.map(Body::new))
    }

    fn reject(&self, error: Error) -> Result<Response<Body>, E> {
        let status = match &error {
            Error::Backend(_) => Status::unavailable("the backend failed"),
            Error::CircuitOpen { .. } => Status::unavailable(error.to_string()),
            Error::Shed => Status::resource_exhausted(error.to_string()),
            Error::Absent(_) => Status::not_found(error.to_string()),
            Error::Timeout => Status::deadline_exceeded(error.to_string()),
            Error::Panicked => Status::internal(error.to_string()),
        };
        let mut response = status.into_http::<Body>();
        if !self.0.is_set() {
            status::name_rejection(response.headers_mut(), &error);
        }
        response.extensions_mut().insert(error);
        Ok(response)
    }

    fn health(&self, reply: &Result<Response<Body>, E>) -> Option<Health> {
        let Ok(response) = reply else { return Some(Health::Failed) };
        if let Some(error) = response.extensions().get() {
            return Some(Health::of_error(error));
        }
        match code(response.headers()) {
            None if response.status().is_success() && ends_in_trailers(response.headers()) => None,
            // A proxy's refusal of this one caller, such as a 401, or a plain HTTP route on the same server.
            None if !response.status().is_server_error() => Some(Health::Healthy),
            code => Some(judge(code)),
        }
    }

    fn blame(&self, reply: &Result<Response<Body>, E>) -> Blame {
        let Ok(response) = reply else { return Blame::Backend };
        match (code(response.headers()), response.status().as_u16()) {
            (Some(Code::ResourceExhausted), _) => Blame::RateLimit,
            (Some(Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable), _) | (None, 502..=504) => {
                Blame::Backend
            }
            _ => Blame::Unclear,
        }
    }

    fn watch_upload(&self, request: &mut Request<B>) -> bool {
        upload::watch(request.body_mut())
    }

    fn is_health_check(&self, request: &Request<B>) -> bool {
        request.uri().path().starts_with("/grpc.health.v1.Health/")
    }

    fn on_end(&self, reply: &mut Result<Response<Body>, E>, ended: impl FnOnce(Health) + Send + 'static) {
        match (Classify::<Request<B>, Response<R>, E>::health(self, reply), reply) {
            (None, Ok(response)) => {
                response.body_mut().on_end(|trailers| judge(trailers.and_then(code)), ended)
            }
            (health, _) => ended(health.unwrap_or(Health::Failed)),
        }
    }

    fn circuit<'a>(&self, request: &'a Request<B>) -> Option<Cow<'a, str>> {
        Some(request.uri().path().into())
    }

    /// Without a cache's list of methods there is no telling.
    fn is_read(&self, request: &Request<B>) -> bool {
        !self.0.is_set() || self.lists(request.uri().path())
    }
}
