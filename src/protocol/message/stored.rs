//! A whole response, as HTTP and gRPC caches hold it.

use super::{
    MessageKey,
    body::Body,
    fields,
    handler::HandlerDirectives,
    packed::{self, PackedHeaders},
    privacy,
    status::CacheStatus,
    vary::Vary,
};
use crate::policy::Served;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header::CACHE_STATUS};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use std::time::Duration;

/// What an entry costs beyond its bytes: itself, its places in the index and the eviction queue, and the allocator's share.
const ENTRY_OVERHEAD: usize = 560;

/// Copies of version 1 have no such number. They may hold another caller's answer, and are dropped.
const VERSION: u8 = 2;

pub struct Stored {
    pub status: StatusCode,
    /// With the `Cache-Status` of a hit in memory, so that most replays change only the age.
    headers: PackedHeaders,
    pub body: Bytes,
    pub trailers: Option<Box<HeaderMap>>,
    pub vary: Option<Box<Vary>>,
    /// False once the backend has answered this copy's validators with others, and if a 304 would lose its handler's tags.
    pub can_revalidate: bool,
    /// For a storing layer outside one that coalesces. They stay on this node.
    pub from_handler: Option<Box<HandlerDirectives>>,
}

impl Stored {
    /// `body` must own its buffer.
    pub fn new(
        (status, headers): (StatusCode, &HeaderMap),
        (body, trailers): (&Bytes, Option<&HeaderMap>),
        cache: &CacheStatus,
    ) -> Self {
        let is_hop_by_hop = fields::hop_by_hop(headers);
        let kept = headers.iter().filter(|&(name, value)| {
            !is_hop_by_hop(name) && !privacy::is_per_call(name) && !cache.is_own(name, value)
        });
        let trailers = trailers.map(|trailers| {
            let kept = trailers.iter().filter(|(name, _)| !privacy::is_per_call(name));
            Box::new(kept.map(|(name, value)| (name.clone(), packed::copy(value))).collect())
        });
        Self {
            status,
            headers: PackedHeaders::new(kept.chain([(&CACHE_STATUS, cache.member(Served::Memory))])),
            body: body.clone(),
            trailers,
            vary: None,
            can_revalidate: true,
            from_handler: None,
        }
    }

    pub fn headers(&self) -> HeaderMap {
        self.headers.unpack(0)
    }

    #[inline(always)]
    pub fn whole_body(&self) -> Body {
        Body::whole(self.body.clone(), self.trailers.as_deref().cloned())
    }

    #[inline(always)]
    pub fn replay(&self, cache: &CacheStatus, served: Served, age: Duration) -> Response<Body> {
        let mut response = Response::new(self.whole_body());
        *response.status_mut() = self.status;
        self.headers.unpack_into(response.headers_mut(), age.as_secs());
        if served != Served::Memory {
            cache.amend(response.headers_mut(), served);
        }
        if let (Served::Coalesced, Some(from_handler)) = (served, &self.from_handler) {
            from_handler.put_into(response.extensions_mut());
        }
        response
    }

    pub fn weigh(key: &MessageKey, stored: Option<&Self>) -> usize {
        let own = stored.map_or(0, |stored| {
            stored.body.len()
                + stored.headers.size()
                + stored.trailers.as_deref().map_or(0, packed::size_of_map)
                + stored.vary.as_deref().map_or(0, Vary::size)
                + stored.from_handler.as_deref().map_or(0, HandlerDirectives::size)
        });
        ENTRY_OVERHEAD + key.bytes().len() + own
    }
}

/// The version, the status, the two parts of the headers, the body, the trailers, `Vary` and `can_revalidate`.
/// It has no field names, since every hit in Redis would pay for them.
type Wire<'a, V> = (u8, u16, Blob<'a>, Blob<'a>, Blob<'a>, Option<Vec<(&'a str, Blob<'a>)>>, Option<V>, bool);
type Blob<'a> = &'a serde_bytes::Bytes;

impl Serialize for Stored {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (shape, own) = self.headers.to_lines();
        let trailers = self.trailers.as_deref().map(|trailers| {
            trailers.iter().map(|(name, value)| (name.as_str(), value.as_bytes().into())).collect()
        });
        let [shape, own, body] = [&shape[..], &own, &self.body].map(Blob::from);
        let wire: Wire<'_, _> = (
            VERSION,
            self.status.as_u16(),
            shape,
            own,
            body,
            trailers,
            self.vary.as_ref(),
            self.can_revalidate,
        );
        wire.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Stored {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let map = |pairs: Vec<(&str, Blob<'_>)>| {
            let mut headers = HeaderMap::try_with_capacity(pairs.len())?;
            for (name, value) in pairs {
                headers.try_append(HeaderName::try_from(name)?, HeaderValue::from_bytes(value)?)?;
            }
            Ok::<_, http::Error>(headers)
        };
        let (version, status, shape, own, body, trailers, vary, can_revalidate) =
            Wire::deserialize(deserializer)?;
        if version != VERSION {
            return Err(D::Error::custom("the response was stored in another version of the format"));
        }
        let headers = PackedHeaders::from_lines(shape, Bytes::copy_from_slice(own));
        Ok(Self {
            status: StatusCode::from_u16(status).map_err(D::Error::custom)?,
            headers: headers.ok_or_else(|| D::Error::custom("the headers are damaged"))?,
            body: Bytes::copy_from_slice(body),
            trailers: trailers.map(map).transpose().map_err(D::Error::custom)?.map(Box::new),
            vary,
            can_revalidate,
            from_handler: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] =
        b"\x85\xa6status\xcc\xc8\xa7headers\x91\x92\xa4vary\xc4\x06origin\xa4body\xc4\x02hi\
        \xa8trailers\x91\x92\xabgrpc-status\xc4\x010\
        \xa4vary\x82\xa5names\x91\xa6origin\xa6digest\xc4\x100123456789abcdef";

    /// Changing it calls for a new version of the stored format.
    const VERSION_2: &[u8] =
        b"\x98\x02\xcc\xc8\xc4\x18age\n0\netag\n\nvary\norigin\n\xc4\x04\"1\"\n\xc4\x02hi\
        \x91\x92\xabgrpc-status\xc4\x010\x82\xa5names\x91\xa6origin\xa6digest\xc4\x100123456789abcdef\xc3";

    #[test]
    fn a_copy_of_version_1_is_refused() {
        assert!(rmp_serde::from_slice::<Stored>(VERSION_1).is_err());
    }

    #[test]
    fn version_2_reads_and_writes_unchanged() {
        let stored: Stored = rmp_serde::from_slice(VERSION_2).unwrap();
        assert_eq!((stored.status, &stored.body[..]), (StatusCode::OK, &b"hi"[..]));
        assert_eq!(rmp_serde::to_vec_named(&stored).unwrap(), VERSION_2);
    }
}
