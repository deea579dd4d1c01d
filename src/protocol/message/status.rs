//! The `Cache-Status` header (RFC 9211).

use crate::{
    error::Error,
    policy::{BypassReason, MissReason, Served},
};
use http::{HeaderMap, HeaderName, HeaderValue, Response, header::CACHE_STATUS};
use std::sync::Arc;

/// The details of a request that the circuit turned away, and of one that the limit did.
const REJECTIONS: [&str; 2] = ["circuit-open", "shed"];

fn rejection_index(error: &Error) -> Option<usize> {
    match error {
        Error::CircuitOpen { .. } => Some(0),
        Error::Shed => Some(1),
        _ => None,
    }
}

/// The member of a breaker or a limit that has no cache to speak for it.
pub fn name_rejection(headers: &mut HeaderMap, error: &Error) {
    if let Some(index) = rejection_index(error) {
        let member = format!("stampede; detail={}", REJECTIONS[index]);
        headers.append(CACHE_STATUS, member.try_into().expect("a detail is a token"));
    }
}

/// One cache's member of the header.
#[derive(Clone)]
pub struct CacheStatus {
    /// For each way that a request can be served, and then for [`REJECTIONS`].
    members: Arc<[HeaderValue]>,
    /// How they all begin.
    prefix: Arc<str>,
}

impl CacheStatus {
    pub fn new(cache: &str) -> Self {
        let cache = crate::policy::escape(cache);
        let is_token = cache.starts_with(|first: char| first.is_ascii_alphabetic());
        let cache = if is_token { cache } else { format!("\"{cache}\"") };
        let prefix = format!("{cache}; ");
        let named = |parameters: &str| {
            HeaderValue::try_from(format!("{prefix}{parameters}")).expect("the name is escaped")
        };
        let member = |served: &Served| {
            let parameters = match (served, served.labels()) {
                (_, ("hit", detail)) => format!("hit; detail={detail}"),
                (Served::Coalesced | Served::Stored, (_, flag)) => format!("fwd=miss; {flag}"),
                (_, ("miss", detail)) => format!("fwd=miss; detail={detail}"),
                (Served::Bypass(BypassReason::Method), _) => "fwd=method".into(),
                (_, (reason, detail)) => format!("fwd={reason}; detail={detail}"),
            };
            named(&parameters)
        };
        let rejections = REJECTIONS.map(|detail| named(&format!("detail={detail}")));
        let members = Served::ALL.iter().map(member).chain(rejections).collect();
        Self { members, prefix: prefix.into() }
    }

    /// Appends the member for a response that was not replayed.
    pub fn append_to<B>(&self, response: &mut Response<B>, served: Served) {
        let rejection = response.extensions().get().and_then(rejection_index);
        let index = rejection.map_or(served.index(), |index| Served::ALL.len() + index);
        response.headers_mut().append(CACHE_STATUS, self.members[index].clone());
    }

    pub fn member(&self, served: Served) -> &HeaderValue {
        &self.members[served.index()]
    }

    /// Replaces the member that was appended last.
    pub fn amend(&self, headers: &mut HeaderMap, served: Served) {
        if let Some(last) = last_member(headers) {
            *last = self.member(served).clone();
        }
    }

    /// Completes the member that was appended last, if it says `fwd=miss`.
    pub fn add_reason(&self, headers: &mut HeaderMap, reason: MissReason, had_stale_copy: bool) {
        if let Some(last) = last_member(headers)
            && let Some(rest) =
                last.to_str().ok().and_then(|last| last.strip_prefix(&*self.prefix)?.strip_prefix("fwd=miss"))
        {
            let forward = if had_stale_copy { "fwd=stale" } else { "fwd=miss" };
            let member = [&self.prefix, forward, rest, "; reason=", reason.as_str()].concat();
            *last = member.try_into().expect("its parts are those of a header");
        }
    }

    /// Whether a layer of this cache has added this line.
    pub fn is_own(&self, name: &HeaderName, value: &HeaderValue) -> bool {
        name == CACHE_STATUS && value.as_bytes().starts_with(self.prefix.as_bytes())
    }
}

/// `HeaderMap::entry` would grow a full map.
fn last_member(headers: &mut HeaderMap) -> Option<&mut HeaderValue> {
    headers.iter_mut().filter(|(name, _)| *name == CACHE_STATUS).last().map(|(_, member)| member)
}
