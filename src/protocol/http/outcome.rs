//! What an HTTP answer says about the backend, and how we answer in its place.

use super::Http;
use crate::{
    Body, Error,
    protocol::{
        Blame, Classify, Health,
        message::{body::InnerBody, status, upload},
    },
};
use http::{HeaderValue, Request, Response, StatusCode, header};
use std::borrow::Cow;

impl<B: 'static, R: InnerBody, E: 'static> Classify<Request<B>, Response<R>, E> for Http {
    type Response = Response<Body>;
    type Error = E;

    fn adapt(&self, answer: Result<Response<R>, E>) -> Result<Response<Body>, E> {
        answer.map(|response| response.map(Body::new))
    }

    fn reject(&self, error: Error) -> Result<Response<Body>, E> {
        let (status, retry_after) = match &error {
            Error::CircuitOpen { retry_after } => {
                (StatusCode::SERVICE_UNAVAILABLE, Some(retry_after.as_secs_f64().ceil().max(1.0) as u64))
            }
            Error::Shed => (StatusCode::SERVICE_UNAVAILABLE, Some(1)),
            Error::Backend(_) => (StatusCode::BAD_GATEWAY, None),
            Error::Absent(_) => (StatusCode::NOT_FOUND, None),
            Error::Timeout => (StatusCode::GATEWAY_TIMEOUT, None),
            Error::Panicked => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        let mut response = Response::new(Body::default());
        *response.status_mut() = status;
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        if let Some(seconds) = retry_after {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        if !self.0.is_set() {
            status::name_rejection(response.headers_mut(), &error);
        }
        response.extensions_mut().insert(error);
        Ok(response)
    }

    fn health(&self, reply: &Result<Response<Body>, E>) -> Option<Health> {
        Some(match reply {
            // Any client can draw a 501 or a 505, and must not be able to open the circuit with them.
            Ok(response) if matches!(response.status().as_u16(), 100..=407 | 409..=499 | 501 | 505 | 600..) => {
                Health::Healthy
            }
            Ok(response) => response.extensions().get().map_or(Health::Failed, Health::of_error),
            Err(_) => Health::Failed,
        })
    }

    fn blame(&self, reply: &Result<Response<Body>, E>) -> Blame {
        match reply.as_ref().map(|response| response.status().as_u16()) {
            Ok(408) => Blame::SlowClientOrBackend,
            Ok(502..=504) | Err(_) => Blame::Backend,
            Ok(_) => Blame::Unclear,
        }
    }

    #[inline]
    fn watch_upload(&self, request: &mut Request<B>) -> bool {
        upload::watch(request.body_mut())
    }

    fn on_end(&self, reply: &mut Result<Response<Body>, E>, ended: impl FnOnce(Health) + Send + 'static) {
        match reply {
            Ok(response) => response.body_mut().on_end(|_| Health::Healthy, ended),
            Err(_) => ended(Health::Failed),
        }
    }

    fn circuit<'a>(&self, request: &'a Request<B>) -> Option<Cow<'a, str>> {
        if request.method().is_safe() {
            return destination(request).map(Cow::Borrowed);
        }
        // Writes can fail while reads work, as on a replica, and must not close the route to its readers.
        Some(format!("write {}", destination(request).unwrap_or_default()).into())
    }

    fn is_read(&self, request: &Request<B>) -> bool {
        request.method().is_safe()
    }
}

fn destination<B>(request: &Request<B>) -> Option<&str> {
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions().get::<axum::extract::MatchedPath>() {
        return Some(route.as_str());
    }
    // A circuit's name is logged, so it leaves out any password.
    request.uri().authority()?.as_str().rsplit('@').next()
}
