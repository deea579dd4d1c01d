//! Asking the backend whether a stored copy is still good, and what its 304 means (RFC 9111, section 4.3).

use super::conditions::{date, opaque};
use crate::{
    Body,
    protocol::message::{fields, handler::HandlerDirectives, stored::Stored},
};
use http::{HeaderMap, header, response::Parts};

pub fn has_validators(headers: &HeaderMap) -> bool {
    headers.contains_key(header::ETAG) || headers.contains_key(header::LAST_MODIFIED)
}

/// The conditions under which the backend may answer 304 for `previous`. Empty if there are none.
pub fn conditions(previous: &Stored) -> HeaderMap {
    if !previous.status.is_success() || !previous.can_revalidate {
        return HeaderMap::new();
    }
    let headers = previous.headers();
    [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)]
        .into_iter()
        .filter_map(|(validator, condition)| Some((condition, headers.get(validator)?.clone())))
        .collect()
}

/// Whether a 304 with these headers is about the copy that has the `previous` ones.
pub fn confirms(not_modified: &HeaderMap, previous: &HeaderMap) -> bool {
    match (fields::single(not_modified, header::ETAG), date(not_modified, header::LAST_MODIFIED)) {
        (Some(tag), _) => fields::single(previous, header::ETAG).map(opaque) == Some(opaque(tag)),
        (None, Some(modified)) => date(previous, header::LAST_MODIFIED).is_none_or(|own| own == modified),
        (None, None) => true,
    }
}

/// Takes from a 304 the headers that would update a copy. Its cookies are still its caller's.
pub fn discard_updates(not_modified: &mut HeaderMap) {
    let cookies = not_modified.get_all(header::SET_COOKIE).iter();
    *not_modified = cookies.map(|cookie| (header::SET_COOKIE, cookie.clone())).collect();
}

/// Makes a 304 into the response that it confirms: the previous one, with the 304's headers (RFC 9111, section 3.2).
pub fn renew(previous: &Stored, not_modified: &mut Parts) -> Body {
    let mut updates = std::mem::replace(&mut not_modified.headers, previous.headers());
    // These describe the stored bytes, which the 304 did not replace.
    for name in
        ["content-length", "content-encoding", "content-range", "content-md5", "content-digest", "etag"]
    {
        updates.remove(name);
    }
    fields::remove_hop_by_hop(&mut updates);
    for name in [header::AGE, header::DATE, header::CACHE_STATUS] {
        not_modified.headers.remove(name);
    }
    not_modified.headers.extend(updates);
    not_modified.status = previous.status;
    // They may hold the 304's own reason phrase.
    let from_handler = HandlerDirectives::of(&std::mem::take(&mut not_modified.extensions));
    from_handler.inspect(|from_handler| from_handler.put_into(&mut not_modified.extensions));
    previous.whole_body()
}
