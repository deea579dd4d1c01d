//! Turning the backend's response into an entry, and an entry back into a response.

use super::{
    Http,
    conditions::{CONDITIONS, HttpCaller},
    freshness,
    key::get_dialect,
    location::with_locations,
    revalidation, routes,
};
use crate::{
    Body, Error,
    clock::Moment,
    policy::{CacheDirectives, Digest, Outcome, Served, Suspect},
    protocol::{
        caching::{Annotation, Audience, Caching, Capture, Captured, Delivery, Written},
        message::{
            Head, MessageKey,
            body::{Buffered, InnerBody},
            cache_control::CacheControl,
            exchange::{self, Exchange, Unshared},
            fields,
            handler::HandlerDirectives,
            request_body,
            stored::Stored,
            suspects,
            tee::{NoCopy, Tee},
            user_agent,
            vary::Vary,
        },
    },
};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header, response::Parts};
use http_body::Body as HttpBody;
use std::{
    hash::BuildHasher,
    time::{Duration, SystemTime},
};

pub struct HttpMemo {
    exchange: Exchange,
    /// The caller's conditions were taken off, so they are ours to apply.
    unconditional: bool,
    revalidating: bool,
}

/// What a stored copy gets from elsewhere than its response's headers.
struct CopyDetails {
    vary: Option<Box<Vary>>,
    from_handler: Option<Box<HandlerDirectives>>,
    users_tag: Option<Digest>,
    can_revalidate: bool,
    /// The response is not stored if it contains one of these.
    user_agents: Vec<HeaderValue>,
    /// An earlier response was stored. A caller whose `User-Agent` is a part of the page must not end that entry.
    has_previous: bool,
}

/// A response, and what the cache may do with it.
struct Examined {
    body: Body,
    outcome: Outcome<Stored>,
    unshared: Option<Unshared>,
}

impl<B, R, E> Caching<Request<B>, Response<R>, E> for Http
where
    B: HttpBody + Send + 'static,
    R: InnerBody,
    E: Send + 'static,
{
    type Memo = HttpMemo;

    #[inline]
    fn variant(&self, request: &Request<B>, key: &MessageKey, stored: &Stored) -> Option<MessageKey> {
        let (settings, head) = (&self.0.settings, Head::of(request));
        if exchange::is_refusal(stored.status) && settings.has_personal_parts(get_dialect(head), head) {
            // The backend may have refused because it missed a part that this request has.
            let mut key = key.clone();
            key.push(b"personal");
            return Some(key);
        }
        stored.vary.as_ref()?.other_key(settings, get_dialect(head), key, request.headers())
    }

    fn suspects(&self, request: &Request<B>) -> Vec<Suspect> {
        self.0.suspects(request)
    }

    fn url<'a>(&self, request: &'a Request<B>) -> Option<&'a str> {
        request.uri().path_and_query().map(|url| url.as_str())
    }

    fn client_kind(&self, request: &Request<B>) -> u64 {
        let values = [header::USER_AGENT, header::REFERER, header::ACCEPT_ENCODING]
            .map(|name| request.headers().get(name));
        foldhash::fast::FixedState::default().hash_one(values)
    }

    fn prepare(&self, request: &mut Request<B>, previous: Option<&Stored>, audience: Audience) -> HttpMemo {
        let dialect = get_dialect(Head::of(request));
        let exchange = Exchange::begin(&self.0.settings, dialect, request, audience);
        // A caller who goes alone keeps its range, which we could not cut from an answer that is not stored.
        let keeps_its_range = audience == Audience::Caller && request.headers().contains_key(header::RANGE);
        let previous = previous.filter(|_| !keeps_its_range);
        let mut conditions = previous.map(revalidation::conditions).unwrap_or_default();
        if conditions.len() > 1 && request_body::empty::<B>().is_none() {
            // We could not ask again if the backend judged by the date alone.
            conditions.remove(header::IF_MODIFIED_SINCE);
        }
        let revalidating = !conditions.is_empty();
        let unconditional = revalidating || audience == Audience::Waiters;
        if unconditional {
            CONDITIONS.iter().for_each(|condition| drop(request.headers_mut().remove(condition)));
            request.headers_mut().extend(conditions);
        }
        HttpMemo { exchange, unconditional, revalidating }
    }

    async fn capture(
        &self,
        reply: Result<Response<Body>, E>,
        HttpMemo { exchange, unconditional, revalidating }: HttpMemo,
        load: Capture<'_, Self>,
    ) -> Captured<Result<Response<Body>, E>, Request<B>, Stored> {
        let (mut head, mut body) = match reply {
            Ok(response) => response.into_parts(),
            Err(error) => {
                #[cfg(feature = "reqwest")]
                if let Some(timeout) =
                    super::client::timeout_for_waiters(&error, exchange.own_head().extensions)
                {
                    return Captured::reply(Err(error), Outcome::Failed(timeout, None));
                }
                return Captured::reply(Err(error), Outcome::Failed(Error::failed(), None));
            }
        };
        exchange.drop_cookies_that_were_removed(&mut head.headers);

        let previous = load.previous.filter(|_| revalidating && head.status == StatusCode::NOT_MODIFIED);
        let is_confirmed =
            previous.is_none_or(|previous| revalidation::confirms(&head.headers, &previous.headers()));
        if let Some(previous) = previous {
            if !is_confirmed {
                // The backend may have judged by the date alone, and missed a change within its second.
                if previous.headers().contains_key(header::LAST_MODIFIED)
                    && let Some(empty) = request_body::empty()
                {
                    let delivery = Delivery::Resend(exchange.into_own_request(empty));
                    return Captured { delivery, outcome: Outcome::Outdated, suspect: None };
                }
                // Otherwise it has said that our tag matches. We believe that once.
                revalidation::discard_updates(&mut head.headers);
            }
            body = revalidation::renew(previous, &mut head);
        }

        let Examined { body, outcome, unshared } =
            self.examine(&mut head, body, &exchange, is_confirmed, &load).await;
        let mut response = Response::from_parts(head, body);
        let suits_its_caller = match &outcome {
            _ if exchange.needs_own_request(&outcome, unshared.as_ref()) => false,
            _ if !unconditional => true,
            Outcome::Failed(..) | Outcome::Throttled { .. } => true,
            Outcome::Value(stored, _) | Outcome::Private(Some(stored)) => {
                load.caller.tailor(&mut response, stored);
                true
            }
            _ => load.caller.tailor_stream(&mut response),
        };
        let outcome = match exchange.unless_personal(outcome) {
            // The confirmed copy came from a neutral load, and others can go on revalidating it.
            Outcome::Personal if previous.is_some() && is_confirmed => Outcome::Declined,
            // A redirect may be meant for outside callers. It may also have used up a one-time link, so it is not resent.
            Outcome::Private(_)
                if suits_its_caller
                    && exchange.was_made_neutral()
                    && matches!(unshared, Some(Unshared::Status(_))) =>
            {
                Outcome::Refused { is_lasting: true }
            }
            outcome => outcome,
        };
        let suspect = load.wants_suspect.then(|| suspects::in_answer(&outcome, unshared)).flatten();
        let delivery = match (!suits_its_caller).then(request_body::empty).flatten() {
            Some(empty) => Delivery::Resend(exchange.into_own_request(empty)),
            None => Delivery::Reply(Ok(response)),
        };
        Captured { delivery, outcome, suspect }
    }

    /// As a function of its own it builds the response in its final place, which saves copies.
    #[inline(never)]
    fn replay(
        &self,
        stored: &Stored,
        asked: &HttpCaller,
        served: Served,
        age: Duration,
    ) -> Result<Response<Body>, E> {
        let mut response = stored.replay(&self.0.settings.status, served, age);
        asked.tailor(&mut response, stored);
        Ok(response)
    }

    fn annotate(&self, reply: &mut Result<Response<Body>, E>, note: Annotation) {
        self.0.settings.annotate(reply, note);
    }

    fn written(&self, key: MessageKey, reply: &Result<Response<Body>, E>) -> Written<MessageKey> {
        let Ok(response) = reply else { return Written { keys: vec![key], is_unfinished: true } };
        let (status, headers) = (response.status().as_u16(), response.headers());
        let is_unfinished = matches!(status, 408 | 502 | 504);
        let [location, content_location] =
            [header::LOCATION, header::CONTENT_LOCATION].map(|name| headers.get(name));
        let keys = match status {
            // The client may have followed a redirect, and then the status is that of another request.
            #[cfg(feature = "reqwest")]
            _ if let Some(url) = headers.get(super::client::FINAL_URL) => {
                with_locations(key, [Some(url), location, content_location])
            }
            _ if is_unfinished => vec![key],
            400.. => Vec::new(),
            _ if routes::users_tag_in(&key).is_some() => vec![key],
            _ => with_locations(key, [location, content_location]),
        };
        Written { keys, is_unfinished }
    }
}

impl Http {
    async fn examine(
        &self,
        head: &mut Parts,
        body: Body,
        exchange: &Exchange,
        can_revalidate: bool,
        load: &Capture<'_, Self>,
    ) -> Examined {
        let (settings, status, headers) = (&self.0.settings, head.status, &head.headers);
        let unread = |body, outcome| Examined { body, outcome, unshared: None };
        let is_loop = status.is_redirection() && exchange.is_redirected_to_itself(headers);
        if let Some(refused) =
            exchange.outcome_if_refused(if is_loop { StatusCode::FORBIDDEN } else { status })
        {
            return unread(body, refused);
        }
        let is_throttled = status == StatusCode::TOO_MANY_REQUESTS && fields::retry_after(headers).is_some();
        if matches!(status.as_u16(), 206 | 304 | 412 | 416 | 429) && !is_throttled {
            return unread(body, Outcome::Declined);
        }
        // A load has no body to be slow with, so a 408 comes from a timeout layer and it is the backend that was slow.
        let failure = (status.is_server_error() || is_throttled || status == StatusCode::REQUEST_TIMEOUT)
            .then(|| head.extensions.get().cloned().unwrap_or_else(Error::failed));
        // A 429 has its own answer for everyone, so it needs no error.
        let failed = |error, headers: &HeaderMap, copy: Option<Stored>| match is_throttled {
            true => settings.throttled(headers, copy).unwrap_or(Outcome::Declined),
            false => Outcome::Failed(error, copy),
        };
        let private = |body, unshared| {
            let outcome =
                failure.clone().map_or(Outcome::Private(None), |error| failed(error, headers, None));
            Examined { body, outcome, unshared: Some(unshared) }
        };

        let control = CacheControl::of(headers);
        let vary = exchange.vary(settings, headers);
        let vary = vary.and_then(|vary| exchange.check_privacy(settings, headers, &control).map(|()| vary));
        let absent = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE);
        // A private answer must still be noted, so that later callers keep their personal parts.
        if load.only_absences && !absent && (vary.is_ok() || !exchange.has_personal_parts()) {
            return unread(body, Outcome::Declined);
        }
        let vary = match vary {
            Ok(vary) => vary,
            Err(unshared) => return private(body, unshared),
        };
        if is_event_stream(headers) || has_transfer_coding(headers) {
            return private(body, Unshared::Stream);
        }
        if failure.is_none() && !freshness::is_storable(status, headers, &control) {
            return private(body, Unshared::Status(status));
        }
        if failure.is_none() && control.no_cache && !revalidation::has_validators(headers) {
            return private(body, Unshared::Directive);
        }
        let from_handler = HandlerDirectives::of(&head.extensions);
        let has_own_lifetime = |from_handler: Option<&HandlerDirectives>| match from_handler
            .and_then(|from_handler| from_handler.lifetime)
        {
            Some(lifetime) => !lifetime.ttl.is_zero(),
            None => freshness::has_own_lifetime(headers, &control),
        };
        let details = CopyDetails {
            user_agents: exchange.find_unkeyed_user_agents(settings, vary.as_deref()),
            has_previous: load.previous.is_some(),
            vary,
            // A 304 need not repeat the handler's directives, and the renewed copy would be without its tags.
            can_revalidate: can_revalidate && from_handler.is_none(),
            from_handler,
            users_tag: self.0.users_tag(exchange.own_head()),
        };
        let (data, trailers) = match settings.buffer(headers, body).await {
            Buffered::Whole(data, trailers) => (data, trailers),
            // Only an answer that asks to be stored is worth its followers' wait, since a stream may never end.
            Buffered::TooSlow(body)
                if status == StatusCode::OK
                    && !control.no_cache
                    && has_own_lifetime(details.from_handler.as_deref()) =>
            {
                if exchange.keeps_personal_parts() {
                    return unread(body, Outcome::Declined);
                }
                let (tee, body) = Tee::new(body);
                return unread(
                    body,
                    self.store_when_read(tee, headers.clone(), details, load.began.elapsed()),
                );
            }
            Buffered::TooLong(body) | Buffered::TooSlow(body) => return private(body, Unshared::Stream),
            Buffered::OverBudget(body) if failure.is_some() => return private(body, Unshared::Stream),
            Buffered::OverBudget(body) => return unread(body, Outcome::Declined),
            #[cfg(feature = "reqwest")]
            Buffered::Broken(body)
                if super::client::is_out_of_time(exchange.own_head().extensions, load.began.elapsed()) =>
            {
                return unread(body, Outcome::Failed(Error::leaders_timeout(), None));
            }
            Buffered::Broken(body) => return unread(body, Outcome::Failed(Error::failed(), None)),
        };
        if let Some(fields) = &trailers
            && let Err(unshared) = exchange.check_privacy(settings, fields, &CacheControl::of(fields))
        {
            return private(Body::whole(data, trailers), unshared);
        }
        if details.echoes_user_agent([headers].into_iter().chain(&trailers), &data) {
            if details.has_previous && failure.is_none() {
                return unread(Body::whole(data, trailers), Outcome::Declined);
            }
            return private(Body::whole(data, trailers), Unshared::EchoesUserAgent);
        }

        let now = SystemTime::now();
        let mut directives = self.directives(headers, &control, now, load.began.elapsed());
        freshness::add_date(&mut head.headers, now);
        let mut stored = Stored::new((status, &head.headers), (&data, trailers.as_ref()), &settings.status);
        details.add_to(&mut stored, &mut directives);
        let unshared = control.no_cache.then_some(Unshared::Directive);
        let outcome = match failure {
            Some(error) => failed(error, &head.headers, Some(stored)),
            None if control.no_cache => Outcome::Private(Some(stored)),
            None if absent => Outcome::Absence(stored, directives),
            None => Outcome::Value(stored, directives),
        };
        Examined { body: Body::whole(data, trailers), outcome, unshared }
    }

    /// The outcome of a 200 whose body is still arriving.
    fn store_when_read(
        &self,
        tee: Tee,
        mut headers: HeaderMap,
        details: CopyDetails,
        took: Duration,
    ) -> Outcome<Stored> {
        let (http, head_arrived) = (self.clone(), Moment::now());
        freshness::add_date(&mut headers, SystemTime::now());
        Outcome::Unfinished(Box::pin(async move {
            let settings = &http.0.settings;
            let data = match tee.copy(settings.max_body, settings.budget.reservation()).await {
                Ok(data) if details.echoes_user_agent([&headers], &data) => {
                    return if details.has_previous { Outcome::Declined } else { Outcome::Private(None) };
                }
                Ok(data) => data,
                Err(NoCopy::Unsuitable) => return Outcome::Private(None),
                Err(NoCopy::OverBudget) => return Outcome::Declined,
                Err(NoCopy::Broken) => return Outcome::Failed(Error::failed(), None),
            };
            let (control, took) = (CacheControl::of(&headers), took + head_arrived.elapsed());
            let mut stored = Stored::new((StatusCode::OK, &headers), (&data, None), &settings.status);
            let mut directives = http.directives(&headers, &control, SystemTime::now(), took);
            details.add_to(&mut stored, &mut directives);
            Outcome::Value(stored, directives)
        }))
    }

    fn directives(
        &self,
        headers: &HeaderMap,
        control: &CacheControl,
        now: SystemTime,
        took: Duration,
    ) -> CacheDirectives {
        let directives =
            freshness::with_windows(self.0.settings.directives(headers), headers, control, now, took);
        let estimate = || Some(self.0.longest_estimate?.min(freshness::estimate(headers, now)?));
        CacheDirectives { ttl: directives.ttl.or_else(estimate), ..directives }
    }
}

impl CopyDetails {
    fn echoes_user_agent<'a>(&self, fields: impl IntoIterator<Item = &'a HeaderMap>, body: &'a [u8]) -> bool {
        let mut texts =
            fields.into_iter().flat_map(HeaderMap::values).map(HeaderValue::as_bytes).chain([body]);
        texts.any(|text| self.user_agents.iter().any(|value| user_agent::is_echoed(value, text)))
    }

    fn add_to(self, stored: &mut Stored, directives: &mut CacheDirectives) {
        self.from_handler.iter().for_each(|from_handler| from_handler.add_to(directives));
        directives.tags.extend(self.users_tag);
        directives.revalidates &= self.can_revalidate;
        (stored.vary, stored.from_handler, stored.can_revalidate) =
            (self.vary, self.from_handler, self.can_revalidate);
    }
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    fields::media_type(headers).is_some_and(|kind| {
        kind.eq_ignore_ascii_case(b"text/event-stream")
            || kind.eq_ignore_ascii_case(b"multipart/x-mixed-replace")
    })
}

/// hyper undoes only `chunked`. The bytes of any other coding mean nothing without the header, which is not stored.
fn has_transfer_coding(headers: &HeaderMap) -> bool {
    fields::list(headers, header::TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}
