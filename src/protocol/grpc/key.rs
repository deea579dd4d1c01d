//! A call's key: its method, its message, and the parts that the [scan](crate::protocol::message::scan) finds.

use super::{
    Grpc,
    framing::{MAX_MESSAGE, PREFIX, plain_message},
};
use crate::{
    Body,
    policy::BypassReason,
    protocol::{
        caching::{Caller, Keying, Keys},
        message::{
            Head, MessageKey,
            body::{Buffered, InnerBody},
            fields,
            rules::Dialect,
            scan::Scan,
        },
    },
};
use bytes::Bytes;
use http::{Extensions, HeaderMap, HeaderName, Request};
use std::{borrow::Cow, time::Duration};

pub static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

#[derive(Clone)]
pub struct GrpcCaller {
    timeout: Option<Duration>,
    /// The body of its request, in case that has to be sent again.
    pub body: Bytes,
}

impl Caller for GrpcCaller {
    fn timeout(&self) -> Option<Duration> {
        self.timeout
    }
}

/// Only tonic's generated clients add this extension. Any other call is held to a server's stricter rules.
pub fn dialect(extensions: &Extensions) -> Dialect {
    match extensions.get::<tonic::GrpcMethod>() {
        Some(_) => Dialect::GrpcClient,
        None => Dialect::GrpcServer,
    }
}

fn timeout(metadata: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = fields::single(metadata, &GRPC_TIMEOUT)?.split_last()?;
    let nanos_per_unit = match unit {
        b'H' => 3_600_000_000_000,
        b'M' => 60_000_000_000,
        b'S' => 1_000_000_000,
        b'm' => 1_000_000,
        b'u' => 1_000,
        b'n' => 1,
        _ => return None,
    };
    Some(Duration::from_nanos(fields::number(digits)?.saturating_mul(nanos_per_unit)))
}

pub fn of_call(method: &str, message: &[u8]) -> MessageKey {
    let mut key = MessageKey::named(method.trim_start_matches('/').as_bytes());
    key.push(message);
    key
}

/// The method, without its leading slash, and the message that [`of_call`] was given.
pub fn call_of(key: &MessageKey) -> (&[u8], &[u8]) {
    let mut fields = key.fields();
    (fields.next().unwrap_or_default(), fields.next().unwrap_or_default())
}

impl Grpc {
    fn key_of(&self, head: Head<'_>, body: &Bytes) -> Result<Keying<'static, Self>, BypassReason> {
        let settings = &self.0.settings;
        let mut scan = Scan::default();
        settings.scan(dialect(head.extensions), head, &mut scan).map_err(|obstacle| obstacle.reason())?;
        let message = plain_message(body, head.headers).ok_or(BypassReason::Stream)?;
        let mut key = of_call(head.uri.path(), &message);
        key.push(head.uri.authority().map_or("", |authority| authority.as_str()).as_bytes());
        key.push(head.uri.query().unwrap_or_default().as_bytes());
        key.push(head.method.as_str().as_bytes());
        scan.add_to(&mut key);
        if !settings.apply_rules(head, &mut key) {
            return Err(BypassReason::Rule);
        }
        Ok(Keying::Now(Cow::Owned(key), GrpcCaller { timeout: timeout(head.headers), body: body.clone() }))
    }
}

/// The body of a call, which is read for its key and then put back.
pub trait CallBody: InnerBody + Default {
    fn restore(body: Body) -> Self;
}

impl CallBody for tonic::body::Body {
    fn restore(body: Body) -> Self {
        Self::new(body)
    }
}

/// For tonic services in an Axum router.
#[cfg(feature = "axum")]
impl CallBody for axum::body::Body {
    fn restore(body: Body) -> Self {
        Self::new(body)
    }
}

impl<B: CallBody> Keys<Request<B>> for Grpc {
    fn key<'a>(&self, request: &'a Request<B>) -> Keying<'a, Self> {
        if self.lists(request.uri().path()) { Keying::Later } else { Keying::Bypass(BypassReason::Method) }
    }

    async fn read_key(&self, request: &mut Request<B>) -> Keying<'static, Self> {
        let unread = Body::new(std::mem::take(request.body_mut()));
        let read = unread.buffer(None, PREFIX + MAX_MESSAGE, self.0.settings.stream_after, |_| true).await;
        let keying = match &read {
            Buffered::Whole(data, _) => self.key_of(Head::of(request), data).unwrap_or_else(Keying::Bypass),
            _ => Keying::Bypass(BypassReason::Stream),
        };
        *request.body_mut() = B::restore(read.into_body());
        keying
    }
}
