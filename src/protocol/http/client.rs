//! What the reqwest middleware adds to a request and to a response.

use crate::{Error, policy::Digest};
use http::{Extensions, HeaderName, Version};
use std::{any::Any, time::Duration};

/// Where the client ended up after redirects, or after any write. It is a header so that waiters get it too. No caller sees it.
pub const FINAL_URL: HeaderName = HeaderName::from_static("stampede-final-url");

#[derive(Clone, Copy)]
pub struct ClientCall {
    /// It is in the key, and stands for the default headers and the cookies that the client adds beneath the cache.
    pub owner: Digest,
    pub version: Version,
    /// The request's own.
    pub timeout: Option<Duration>,
}

/// What those who waited for a request are told, if `error` is a timeout of reqwest's.
pub fn timeout_for_waiters(error: &dyn Any, request: &Extensions) -> Option<Error> {
    error.downcast_ref().filter(|error: &&reqwest::Error| error.is_timeout())?;
    Some(if request.get::<ClientCall>()?.timeout.is_some() {
        Error::leaders_timeout()
    } else {
        Error::Timeout
    })
}

/// Whether a request that began `elapsed` ago has used up its own timeout, which also covers the response's body.
pub fn is_out_of_time(request: &Extensions, elapsed: Duration) -> bool {
    request.get::<ClientCall>().and_then(|call| call.timeout).is_some_and(|timeout| elapsed >= timeout)
}
