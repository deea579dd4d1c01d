//! What became of one request.

use std::time::Duration;

use http::HeaderMap;

use crate::Status;

/// One request, measured.
#[derive(Clone, Debug)]
pub struct Sample {
    /// Its kind, as an index into the requests of the [`Script`](crate::Script).
    pub request: usize,
    /// When it was to be sent, from the start of the attack.
    pub due: Duration,
    /// How late the generator sent it, or may have read its answer.
    pub lag: Duration,
    /// From `due` to the last byte, the failure or the deadline.
    pub latency: Duration,
    /// How it ended.
    pub outcome: Outcome,
    /// What it was answered with.
    pub status: Status,
    /// Where the answer came from, if it said.
    pub source: Option<Source>,
    /// How far behind the answer was, if it carried a version and its path had been written to.
    pub staleness: Option<Staleness>,
    /// For an error or a wrong answer: the request and what came back.
    pub problem: Option<String>,
}

/// The ways in which a request ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The expected status and body.
    Success,
    /// Turned away with 503 or 429, or gRPC's `UNAVAILABLE` or `RESOURCE_EXHAUSTED`.
    Shed,
    /// Another status, or a broken connection.
    Error,
    /// No whole answer by the deadline.
    Timeout,
    /// An answer that claims success and is not the one expected.
    Wrong,
}

/// Where an answer came from, according to its `Cache-Status` header (RFC 9211).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A hit with `detail=memory`.
    Memory,
    /// Any other hit.
    OtherTier,
    /// Not a hit.
    Backend,
}

impl Source {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        // The last cache listed is the one nearest to the client.
        let status = headers.get_all("cache-status").iter().next_back()?;
        let nearest = status.to_str().ok()?.rsplit(',').next()?;
        let has = |wanted| nearest.split(';').skip(1).any(|part| part.trim() == wanted);
        Some(match (has("hit"), has("detail=memory")) {
            (true, true) => Self::Memory,
            (true, false) => Self::OtherTier,
            (false, _) => Self::Backend,
        })
    }
}

/// For how long a newer version had been acknowledged when a read was sent; zero if none had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staleness {
    /// Counting writes through any node.
    pub fleet: Duration,
    /// Counting only writes through the node that answered the read.
    pub node: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_cache_tells_the_source() {
        for (status, source) in [
            ("shop; hit; ttl=3; detail=memory", Source::Memory),
            ("shop;hit;detail=redis", Source::OtherTier),
            ("hit; fwd=miss; stored", Source::Backend),
            ("origin; hit; detail=memory, edge; fwd=miss", Source::Backend),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("cache-status", status.parse().unwrap());
            assert_eq!(Source::of(&headers), Some(source), "{status}");
        }
        assert_eq!(Source::of(&HeaderMap::new()), None);
    }
}
