//! Turning a unary call's answer into an entry, trailers and all, and back.

use super::{
    Grpc,
    framing::is_one_message,
    key::{CallBody, GRPC_TIMEOUT, GrpcCaller, dialect},
    outcome::{code, judge},
};
use crate::{
    Body, Error,
    policy::{Digest, Outcome, Served, Suspect},
    protocol::{
        Health,
        caching::{Annotation, Audience, Caching, Capture, Captured, Delivery},
        message::{
            Head, MessageKey,
            body::{Buffered, InnerBody},
            cache_control::CacheControl,
            exchange::{Exchange, Unshared},
            fields,
            handler::HandlerDirectives,
            stored::Stored,
            suspects,
        },
    },
};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, response::Parts};
use std::time::Duration;
use tonic::Code;

pub struct GrpcMemo {
    exchange: Exchange,
    method_tag: Digest,
}

impl<B: CallBody, R: InnerBody, E: Send + 'static> Caching<Request<B>, Response<R>, E> for Grpc {
    type Memo = GrpcMemo;

    #[inline]
    fn variant(&self, request: &Request<B>, key: &MessageKey, stored: &Stored) -> Option<MessageKey> {
        stored.vary.as_ref()?.other_key(
            &self.0.settings,
            dialect(request.extensions()),
            key,
            request.headers(),
        )
    }

    fn suspects(&self, request: &Request<B>) -> Vec<Suspect> {
        self.0.settings.suspects(dialect(request.extensions()), Head::of(request))
    }

    fn prepare(&self, request: &mut Request<B>, _: Option<&Stored>, audience: Audience) -> GrpcMemo {
        let exchange = Exchange::begin(&self.0.settings, dialect(request.extensions()), request, audience);
        // Each caller keeps its own deadline, so that a leader's short one fails nobody else.
        if audience == Audience::Waiters {
            request.headers_mut().remove(&GRPC_TIMEOUT);
        }
        GrpcMemo { exchange, method_tag: Self::method_tag(request.uri().path().as_bytes()) }
    }

    fn made_neutral(memo: &GrpcMemo) -> bool {
        memo.exchange.was_made_neutral()
    }

    async fn capture(
        &self,
        reply: Result<Response<Body>, E>,
        memo: GrpcMemo,
        load: Capture<'_, Self>,
    ) -> Captured<Result<Response<Body>, E>, Request<B>, Stored> {
        let (mut head, body) = match reply {
            Ok(response) => response.into_parts(),
            Err(error) => return Captured::reply(Err(error), Outcome::Failed(Error::failed(), None)),
        };
        memo.exchange.drop_cookies_that_were_removed(&mut head.headers);
        let (body, (outcome, unshared)) = match self.0.settings.buffer(&head.headers, body).await {
            Buffered::Whole(data, trailers) => {
                let examined = self.examine(&head, &data, trailers.as_ref(), &memo);
                (Body::whole(data, trailers), examined)
            }
            Buffered::TooLong(body) | Buffered::TooSlow(body) => {
                (body, (Outcome::Private(None), Some(Unshared::Stream)))
            }
            Buffered::OverBudget(body) => (body, (Outcome::Declined, None)),
            Buffered::Broken(body) => (body, (Outcome::Failed(Error::failed(), None), None)),
        };
        let needs_own_request = memo.exchange.needs_own_request(&outcome, unshared.as_ref());
        let outcome = memo.exchange.unless_personal(outcome);
        let suspect = load.wants_suspect.then(|| suspects::in_answer(&outcome, unshared)).flatten();
        let delivery = if needs_own_request {
            let body = B::restore(Body::whole(load.caller.body.clone(), None));
            Delivery::Resend(memo.exchange.into_own_request(body))
        } else {
            Delivery::Reply(Ok(Response::from_parts(head, body)))
        };
        Captured { delivery, outcome, suspect }
    }

    #[inline]
    fn replay(
        &self,
        stored: &Stored,
        _: &GrpcCaller,
        served: Served,
        age: Duration,
    ) -> Result<Response<Body>, E> {
        Ok(stored.replay(&self.0.settings.status, served, age))
    }

    fn annotate(&self, reply: &mut Result<Response<Body>, E>, note: Annotation) {
        self.0.settings.annotate(reply, note);
    }
}

impl Grpc {
    fn examine(
        &self,
        head: &Parts,
        data: &Bytes,
        trailers: Option<&HeaderMap>,
        GrpcMemo { exchange, method_tag }: &GrpcMemo,
    ) -> (Outcome<Stored>, Option<Unshared>) {
        let settings = &self.0.settings;
        let metadata = || [&head.headers].into_iter().chain(trailers);
        let code = metadata().find_map(code);
        if let Some(refused) = refusal(head, code, exchange) {
            return (refused, None);
        }

        let from_handler = HandlerDirectives::of(&head.extensions);
        let copy = exchange.vary(settings, &head.headers).and_then(|vary| {
            for fields in metadata() {
                let mut control = CacheControl::of(fields);
                control.no_store |= control.no_cache;
                exchange.check_privacy(settings, fields, &control)?;
            }
            let mut stored = Stored::new((head.status, &head.headers), (data, trailers), &settings.status);
            (stored.vary, stored.from_handler) = (vary, from_handler.clone());
            Ok(stored)
        });
        let directives = || {
            let mut directives = settings.directives(&head.headers);
            directives
                .tags
                .extend(trailers.into_iter().flat_map(|trailers| settings.directives(trailers).tags));
            directives.tags.push(*method_tag);
            directives.ttl = metadata().filter_map(|fields| CacheControl::of(fields).lifetime()).min();
            directives.age = metadata().filter_map(fields::age).max().unwrap_or_default();
            from_handler.iter().for_each(|from_handler| from_handler.add_to(&mut directives));
            directives
        };
        let outcome = match (code, copy) {
            // A proxy's rate limit, which a gRPC client takes for `UNAVAILABLE`.
            (None, copy) if head.status == StatusCode::TOO_MANY_REQUESTS => {
                settings.throttled(&head.headers, copy.ok()).unwrap_or(Outcome::Failed(Error::failed(), None))
            }
            (None, _) if head.status.is_client_error() => Outcome::Private(None),
            (code, copy) if judge(code) == Health::Failed => {
                Outcome::Failed(head.extensions.get().cloned().unwrap_or_else(Error::failed), copy.ok())
            }
            (Some(Code::Aborted), _) => Outcome::Declined,
            (_, Err(unshared)) => return (Outcome::Private(None), Some(unshared)),
            (Some(Code::Ok), Ok(stored)) if is_one_message(data) => Outcome::Value(stored, directives()),
            (Some(Code::NotFound), Ok(stored)) => Outcome::Absence(stored, directives()),
            _ => Outcome::Private(None),
        };
        (outcome, None)
    }
}

/// The outcome, if a neutral or removed part may have caused this answer.
fn refusal(head: &Parts, code: Option<Code>, exchange: &Exchange) -> Option<Outcome<Stored>> {
    let is_our_rejection = head.extensions.get::<Error>().is_some();
    exchange.outcome_if_refused(match code {
        None => head.status,
        // Every call to a server has its address replaced, and these two are nearly always about the message.
        Some(Code::InvalidArgument | Code::FailedPrecondition) if exchange.changed_headers() => {
            StatusCode::BAD_REQUEST
        }
        Some(Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
        Some(Code::PermissionDenied) => StatusCode::FORBIDDEN,
        Some(Code::ResourceExhausted) if !is_our_rejection => StatusCode::TOO_MANY_REQUESTS,
        Some(_) => return None,
    })
}
