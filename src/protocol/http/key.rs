//! A request's key: its URL, and the parts that the [scan](crate::protocol::message::scan) finds.

use super::{Http, HttpRules, Invalidates, conditions::HttpCaller};
use crate::{
    policy::{BypassReason, Suspect},
    protocol::{
        caching::{Keying, Keys},
        message::{
            Head, MessageKey, Pattern, extensions, fields, request_body, rules::Dialect, scan::Scan,
            suspects::printable,
        },
    },
};
use http::{HeaderValue, Method, Request, Uri, Version, header};
use http_body::Body as HttpBody;
use std::borrow::Cow;

const MAX_KEY: usize = 16 * 1024;

#[derive(Clone, Debug, Default)]
pub struct QueryRules {
    pub ignored: Vec<Pattern>,
    pub sorted: bool,
}

impl Http {
    /// The key of a GET or a HEAD without a body.
    #[inline(always)]
    pub(crate) fn key_of<'a>(&self, head: Head<'_>) -> Keying<'a, Self> {
        self.0.read(head)
    }
}

impl HttpRules {
    /// [`key_parts`](super::key_parts) reads the fields in this order.
    #[inline(always)]
    fn read<'a>(&self, head: Head<'_>) -> Keying<'a, Http> {
        if self.is_bypassed(head) {
            return Keying::Bypass(BypassReason::Rule);
        }
        let mut scan = Scan::default();
        if let Err(obstacle) = self.settings.scan(get_dialect(head), head, &mut scan) {
            return Keying::Bypass(obstacle.reason());
        }
        let original = original_uri(head);
        let mut key = MessageKey::named(original.path().as_bytes());

        // HTTP/1 names the host in a header and HTTP/2 in the URL; a client may do both, and differently.
        let authority = head.uri.authority().map(|authority| authority.as_str().as_bytes());
        let host = scan.host.map(HeaderValue::as_bytes);
        key.push(host.or(authority).unwrap_or_default());
        key.push(authority.filter(|_| host.is_some() && host != authority).unwrap_or_default());
        key.push(head.uri.scheme_str().filter(|&scheme| scheme != "http").unwrap_or_default().as_bytes());
        // Under `nest` or a rewrite, the backend can see both URLs.
        let is_rewritten = !std::ptr::eq(url(head.uri), url(original));
        let has_another_query = is_rewritten && head.uri.query() != original.query();
        key.push(if is_rewritten && head.uri.path() != original.path() {
            head.uri.path().as_bytes()
        } else {
            b""
        });
        key.push(self.query(original).as_bytes());
        key.push(if has_another_query { b"?" } else { b"" });
        if has_another_query {
            key.push(self.query(head.uri).as_bytes());
        }
        scan.add_to(&mut key);
        #[cfg(feature = "reqwest")]
        if let Some(call) = head.extensions.get::<super::client::ClientCall>() {
            key.push(&call.owner.0.to_be_bytes());
        }

        if !self.settings.apply_rules(head, &mut key) {
            return Keying::Bypass(BypassReason::Rule);
        }
        if key.bytes().len() > MAX_KEY {
            return Keying::Bypass(BypassReason::TooLarge);
        }
        Keying::Now(Cow::Owned(key), HttpCaller::new(head, scan.has_conditions, &self.settings))
    }

    /// `None` if the request changes nothing that is stored.
    fn key_of_write(&self, head: Head<'_>) -> Option<MessageKey> {
        if head.method.is_safe() || head.method == Method::CONNECT {
            return None;
        }
        let users_tag = match self.invalidated_by_write(head) {
            Invalidates::Path => None,
            Invalidates::OwnEntry => self.users_tag(head),
            Invalidates::Nothing => return None,
        };
        let mut key = MessageKey::named(original_uri(head).path().as_bytes());
        let authority = || head.uri.authority().map(|authority| authority.as_str().as_bytes());
        key.push(fields::single(head.headers, header::HOST).or_else(authority).unwrap_or_default());
        if let Some(tag) = users_tag {
            key.push(&tag.0.to_be_bytes());
        }
        Some(key)
    }

    #[inline(always)]
    fn query<'a>(&self, uri: &'a Uri) -> Cow<'a, str> {
        let query = uri.query().unwrap_or_default();
        self.query_rules.as_ref().map_or(query.into(), |rules| rules.apply(query).into())
    }
}

impl QueryRules {
    fn apply(&self, query: &str) -> String {
        let is_ignored = |name: &str| self.ignored.iter().any(|pattern| pattern.matches(name.as_bytes()));
        let mut kept: Vec<_> = parameters(query).filter(|(name, _)| !is_ignored(name)).collect();
        if self.sorted {
            // The sort is stable, since the values of one name are a list, whose order matters.
            kept.sort_by(|(one, _), (other, _)| one.cmp(other));
        }
        kept.into_iter().map(|(_, pair)| pair).collect::<Vec<_>>().join("&")
    }
}

#[inline(always)]
pub(super) fn get_dialect(#[allow(unused_variables)] head: Head<'_>) -> Dialect {
    #[cfg(feature = "reqwest")]
    if head.extensions.get::<super::client::ClientCall>().is_some() {
        return Dialect::HttpClient;
    }
    Dialect::Http
}

#[inline]
fn url(uri: &Uri) -> &str {
    uri.path_and_query().map_or("", |url| url.as_str())
}

/// Each parameter's decoded name, and its whole text.
pub(super) fn parameters(query: &str) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    query.split('&').filter_map(|pair| Some((form_urlencoded::parse(pair.as_bytes()).next()?.0, pair)))
}

/// The URL before `nest` stripped it. A request that a handler sends on to another host keeps the URL it was given.
#[inline(always)]
pub(super) fn original_uri(head: Head<'_>) -> &Uri {
    let original = extensions::original_uri(head.extensions);
    original.filter(|original| original.authority() == head.uri.authority()).unwrap_or(head.uri)
}

/// `None` if the body does not say, as behind a layer that wraps it.
#[inline]
fn has_content(body: &impl HttpBody) -> Option<bool> {
    if body.is_end_stream() {
        return Some(false);
    }
    let size = body.size_hint();
    (size.lower() > 0 || size.upper() == Some(0)).then_some(size.lower() > 0)
}

impl<B: HttpBody + Send + 'static> Keys<Request<B>> for Http {
    #[inline(always)]
    fn key<'a>(&self, request: &'a Request<B>) -> Keying<'a, Self> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return self
                .0
                .key_of_write(Head::of(request))
                .map_or(Keying::Bypass(BypassReason::Method), Keying::Write);
        }
        match has_content(request.body()) {
            Some(false) => {}
            None if request_body::can_peek::<B>() => return Keying::Later,
            // HTTP/1 declares a body in its headers, which the scan reads. HTTP/2 need not.
            None if request.version() < Version::HTTP_2 => {}
            None | Some(true) => return Keying::Bypass(BypassReason::Stream),
        }
        self.key_of(Head::of(request))
    }

    async fn read_key(&self, request: &mut Request<B>) -> Keying<'static, Self> {
        let keying = self.key_of(Head::of(request));
        if matches!(keying, Keying::Now(..))
            && !request_body::proves_empty(request.body_mut(), self.0.settings.stream_after).await
        {
            return Keying::Bypass(BypassReason::Stream);
        }
        keying
    }
}

impl HttpRules {
    pub(super) fn suspects<B: HttpBody + 'static>(&self, request: &Request<B>) -> Vec<Suspect> {
        let head = Head::of(request);
        let mut suspects = self.settings.suspects(get_dialect(head), head);
        suspects.extend(parameters(&self.query(original_uri(head))).map(|(name, pair)| {
            let name = printable(name.as_bytes());
            let advice = format!(
                "its key includes the parameter `{name}`; use `.ignore_query(\"{name}\")` if that changes no answer"
            );
            Suspect::splits(advice, pair)
        }));
        let general = "its query has many different parameters; `.ignore_query(\"*\")` leaves them all out";
        suspects.push(Suspect::splits(general.into(), self.query(original_uri(head))).general());
        let is_hidden = has_content(request.body()).is_none() && !request_body::can_peek::<B>();
        if is_hidden && request.version() >= Version::HTTP_2 {
            suspects.push(Suspect::blocks(
                "an outer layer hides whether it has a body; add `.map_request(|request| \
                 request.map(axum::body::Body::new))` after that layer"
                    .into(),
            ));
        }
        suspects
    }
}
