//! What a request was answered with, if anything.

use std::fmt;

use http::StatusCode;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// In the order of their numbers.
const GRPC_CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// The status of an answer, or the way in which none came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// An HTTP status.
    Http(StatusCode),
    /// The name of a gRPC code.
    Grpc(&'static str),
    /// The connection could not be made, or broke.
    Broken,
    /// The deadline passed.
    Timeout,
}

impl Status {
    /// A 2xx, or `OK`.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Http(status) if status.is_success()) || self == Self::Grpc("OK")
    }

    pub(crate) fn is_redirection(self) -> bool {
        matches!(self, Self::Http(status) if status.is_redirection())
    }

    pub(crate) fn is_shed(self) -> bool {
        matches!(
            self,
            Self::Http(StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS)
                | Self::Grpc("UNAVAILABLE" | "RESOURCE_EXHAUSTED")
        )
    }
}

impl From<tonic::Code> for Status {
    fn from(code: tonic::Code) -> Self {
        Self::Grpc(GRPC_CODES[code as usize])
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http(status) => status.as_str(),
            Self::Grpc(name) => name,
            Self::Broken => "broken",
            Self::Timeout => "timeout",
        })
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// From an HTTP status's number or a gRPC code's name.
impl<'de> Deserialize<'de> for Status {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(input)?;
        let http = value.as_u64().and_then(|number| StatusCode::from_u16(number.try_into().ok()?).ok());
        let grpc = GRPC_CODES.into_iter().find(|name| value == *name);
        (http.map(Self::Http).or(grpc.map(Self::Grpc)))
            .ok_or_else(|| Error::custom(format!(r#"{value} is not a status, like 404 or "NOT_FOUND""#)))
    }
}
