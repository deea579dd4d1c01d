//! Looking into a request's body and making a new one, although a layer is generic over its type.
//!
//! `http_body::Body` has no constructor, so this works for a list of common types.

use super::body::{Body, Buffered, InnerBody};
use bytes::Bytes;
use http_body_util::{Empty, Full};
use std::{any::Any, mem, time::Duration};

/// How to take the content out of a `B`, and how to make a `B` of any content.
struct Wrapper<B> {
    unwrap: fn(B) -> Body,
    wrap: fn(Body) -> B,
}

/// `value`, if `T` and `B` are the same type.
fn cast<T: 'static, B: 'static>(value: T) -> Option<B> {
    (&mut Some(value) as &mut dyn Any).downcast_mut::<Option<B>>()?.take()
}

fn wrapper<B: 'static>() -> Option<Wrapper<B>> {
    fn with<T: InnerBody, B: 'static>(wrap: fn(Body) -> T) -> Option<Wrapper<B>> {
        cast(Wrapper { unwrap: Body::new, wrap })
    }

    let wrapper = with(|body| body);
    // The content keeps its own timeout and limit, so the new ones around it need never act.
    #[cfg(feature = "axum")]
    let wrapper = {
        use {axum::body::Body as AxumBody, http_body_util::Limited, tower_http::timeout::TimeoutBody};
        wrapper
            .or_else(|| with(AxumBody::new))
            .or_else(|| with(|body| TimeoutBody::new(Duration::MAX, AxumBody::new(body))))
            .or_else(|| with(|body| Limited::new(AxumBody::new(body), usize::MAX)))
            .or_else(|| with(|body| limited(AxumBody::new(body), usize::MAX)))
    };
    wrapper
}

/// `body` in the type that `RequestBodyLimitLayer` gives it. Only that layer's service can make one.
#[cfg(feature = "axum")]
pub fn limited<B>(body: B, limit: usize) -> tower_http::body::Limited<B> {
    use {
        http::{Request, Response},
        tower::Service,
        tower_http::limit::RequestBodyLimit,
    };
    let mut taken = None;
    let take_body = tower::service_fn(|request: Request<_>| {
        taken = Some(request.into_body());
        std::future::pending::<Result<Response<Body>, ()>>()
    });
    drop(RequestBodyLimit::new(take_body, limit).call(Request::new(body)));
    taken.expect("a request with no length is passed on")
}

/// An empty body, if we know how to make a `B`.
pub fn empty<B: 'static>() -> Option<B> {
    let wrapped = wrapper().map(|wrapper: Wrapper<B>| (wrapper.wrap)(Body::default()));
    #[cfg(feature = "reqwest")]
    let wrapped = wrapped.or_else(|| cast(reqwest::Body::default()));
    wrapped
        .or_else(|| cast(String::new()))
        .or_else(|| cast(Empty::<Bytes>::new()))
        .or_else(|| cast(Full::<Bytes>::default()))
}

pub fn can_peek<B: 'static>() -> bool {
    wrapper::<B>().is_some()
}

/// Whether `body` ends within `timeout` and has no content. It loses nothing that it had.
pub async fn proves_empty<B: 'static>(body: &mut B, timeout: Duration) -> bool {
    let Some(Wrapper { unwrap, wrap }) = wrapper::<B>() else { return false };
    let content = unwrap(mem::replace(body, wrap(Body::default())));
    *body = wrap(match content.buffer(None, 0, timeout, |_| true).await {
        Buffered::Whole(_, None) => return true,
        content => content.into_body(),
    });
    false
}
