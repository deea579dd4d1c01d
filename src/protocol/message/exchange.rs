//! One load's request, as its caller made it and as the backend gets it, and what the difference means for the answer.

use super::{
    Head, MessageSettings,
    cache_control::CacheControl,
    cookies, extensions, fields,
    rules::Dialect,
    scan::Treatment,
    stored::Stored,
    vary::{Unmatchable, Vary},
};
use crate::{policy::Outcome, protocol::caching::Audience};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, header, request::Parts};

pub struct Exchange {
    dialect: Dialect,
    /// The head as its caller made it.
    own: Parts,
    /// The headers without the personal parts. `None` if the request has no such part.
    neutral: Option<HeaderMap>,
    /// Whether the backend gets the personal parts.
    keeps_personal_parts: bool,
}

/// Why a response is for its own caller only.
pub enum Unshared {
    /// This header is a cookie, a token or the like.
    Header(HeaderName),
    /// `private`, `no-store` or `no-cache`.
    Directive,
    /// Its status is stored only with a lifetime of its own.
    Status(StatusCode),
    /// Its body is too large or too slow.
    Stream,
    EchoesUserAgent,
    VariesOnEverything,
    /// `Vary` names this header, of which a shared load does not have the caller's value.
    VariesOnPersonalPart(String),
}

impl Exchange {
    /// Makes `request` neutral, unless the load is for its own caller alone.
    pub fn begin<B>(
        settings: &MessageSettings,
        dialect: Dialect,
        request: &mut Request<B>,
        audience: Audience,
    ) -> Self {
        let keeps_personal_parts = audience == Audience::Caller;
        let mut own = Head::of(request).to_parts();
        own.version = request.version();
        let neutral = settings.neutral_head(dialect, Head::of(request)).map(|neutral| {
            if !keeps_personal_parts {
                *request.headers_mut() = neutral.headers.clone();
                *request.extensions_mut() = neutral.extensions;
            }
            neutral.headers
        });
        Self { dialect, own, neutral, keeps_personal_parts }
    }

    /// The request as its caller made it.
    pub fn own_head(&self) -> Head<'_> {
        Head::of_parts(&self.own)
    }

    /// Whether the backend got a request that is not quite its caller's.
    pub fn was_made_neutral(&self) -> bool {
        self.has_personal_parts() && !self.keeps_personal_parts
    }

    pub fn keeps_personal_parts(&self) -> bool {
        self.has_personal_parts() && self.keeps_personal_parts
    }

    pub fn has_personal_parts(&self) -> bool {
        self.neutral.is_some()
    }

    #[cfg(feature = "grpc")]
    pub fn changed_headers(&self) -> bool {
        self.was_made_neutral() && *self.neutral_headers() != self.own.headers
    }

    /// The outcome, if a neutral or removed part may have caused this status.
    pub fn outcome_if_refused(&self, status: StatusCode) -> Option<Outcome<Stored>> {
        let is_lasting = status != StatusCode::TOO_MANY_REQUESTS;
        (self.was_made_neutral() && is_refusal(status)).then_some(Outcome::Refused { is_lasting })
    }

    /// A backend that believes `X-Forwarded-Proto` only from its own proxy sends a neutral request to the same URL.
    pub fn is_redirected_to_itself(&self, response: &HeaderMap) -> bool {
        let Parts { headers, uri, extensions, .. } = &self.own;
        let path = extensions::original_uri(extensions).unwrap_or(uri).path_and_query();
        let location = fields::single(response, header::LOCATION).and_then(|url| Uri::try_from(url).ok());
        let hosts = [
            fields::single(headers, "x-forwarded-host"),
            fields::single(headers, header::HOST),
            uri.host().map(str::as_bytes),
        ];
        location.is_some_and(|location| {
            location.path_and_query() == path
                && location.scheme_str().map(str::as_bytes) == fields::single(headers, "x-forwarded-proto")
                && location.authority().is_some_and(|host| hosts.contains(&Some(host.as_str().as_bytes())))
        })
    }

    /// Whether the backend would have answered the caller's own request differently.
    pub fn needs_own_request(&self, outcome: &Outcome<Stored>, unshared: Option<&Unshared>) -> bool {
        match (outcome, unshared) {
            (Outcome::Private(_), Some(Unshared::VariesOnPersonalPart(_))) => self.was_made_neutral(),
            _ => matches!(outcome, Outcome::Refused { .. }),
        }
    }

    pub fn into_own_request<B>(self, body: B) -> Request<B> {
        Request::from_parts(self.own, body)
    }

    /// A backend that misses a cookie sets it anew, which would overwrite the one that the caller has.
    pub fn drop_cookies_that_were_removed(&self, response: &mut HeaderMap) {
        if self.was_made_neutral() && response.contains_key(header::SET_COOKIE) {
            let lines = response.get_all(header::SET_COOKIE).iter();
            let kept: Vec<_> = lines.filter(|line| !self.sets_a_removed_cookie(line)).cloned().collect();
            response.remove(header::SET_COOKIE);
            response.extend(kept.into_iter().map(|line| (header::SET_COOKIE, line)));
        }
    }

    /// Checks a response's headers or trailers.
    pub fn check_privacy(
        &self,
        settings: &MessageSettings,
        headers: &HeaderMap,
        control: &CacheControl,
    ) -> Result<(), Unshared> {
        let is_for_its_user = || settings.stores_private && settings.user(self.own_head()).is_some();
        if control.no_store || (control.private && !is_for_its_user()) {
            return Err(Unshared::Directive);
        }
        let is_personal = |&(name, value): &(&HeaderName, &HeaderValue)| {
            settings.is_secret(name, value)
                && !(name == header::SET_COOKIE && self.sets_a_removed_cookie(value))
        };
        headers.iter().find(is_personal).map_or(Ok(()), |(name, _)| Err(Unshared::Header(name.clone())))
    }

    pub fn vary(
        &self,
        settings: &MessageSettings,
        response: &HeaderMap,
    ) -> Result<Option<Box<Vary>>, Unshared> {
        let vary = Vary::of(settings, self.dialect, response, self.neutral_headers())
            .map_err(|Unmatchable| Unshared::VariesOnEverything)?;
        // Many frameworks add `Vary: Cookie` to every page, and mean their session.
        let is_personal = |name: &&String| {
            *name != "cookie" && self.neutral_headers().get_all(*name) != self.own.headers.get_all(*name)
        };
        match vary.iter().flat_map(|vary| vary.names()).find(is_personal) {
            Some(name) => Err(Unshared::VariesOnPersonalPart(name.clone())),
            None => Ok(vary),
        }
    }

    /// The request's `User-Agent` values that a shared response must not contain, since neither the key nor `vary` has them.
    pub fn find_unkeyed_user_agents(
        &self,
        settings: &MessageSettings,
        vary: Option<&Vary>,
    ) -> Vec<HeaderValue> {
        let is_varied = vary.is_some_and(|vary| vary.names().iter().any(|name| name == "user-agent"));
        let is_unkeyed = |value: &&HeaderValue| {
            !is_varied && settings.treatment(self.dialect, &header::USER_AGENT, value) == Treatment::UserAgent
        };
        self.own.headers.get_all(header::USER_AGENT).iter().filter(is_unkeyed).cloned().collect()
    }

    /// An answer to a request with personal parts may depend on them, so it is not stored.
    pub fn unless_personal(&self, outcome: Outcome<Stored>) -> Outcome<Stored> {
        match outcome {
            Outcome::Value(..) | Outcome::Absence(..) | Outcome::Private(Some(_))
                if self.keeps_personal_parts() =>
            {
                Outcome::Personal
            }
            outcome => outcome,
        }
    }

    fn neutral_headers(&self) -> &HeaderMap {
        self.neutral.as_ref().unwrap_or(&self.own.headers)
    }

    fn sets_a_removed_cookie(&self, set_cookie: &HeaderValue) -> bool {
        let name = cookies::name(set_cookie.as_bytes());
        let has_it = |headers: &HeaderMap| {
            headers
                .get_all(header::COOKIE)
                .iter()
                .flat_map(cookies::pairs)
                .any(|pair| cookies::name(pair) == name)
        };
        has_it(&self.own.headers) && !has_it(self.neutral_headers())
    }
}

/// Whether a neutral or removed part can cause this status. A backend has done nothing when it gives one of these.
#[inline]
pub fn is_refusal(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 401 | 403 | 429 | 451)
}
