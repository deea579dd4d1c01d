//! A scenario's `[login]` table.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU64};

use http::{HeaderName, Method};
use regex::Regex;
use serde::Deserialize;

use super::{Expect, GrpcTable, KeysTable, Request, Template, fields};
use crate::Name;

const DEFAULT_SESSIONS: NonZeroU16 = NonZeroU16::new(10).unwrap();

/// A request that each session sends once, before the load. The session keeps the cookies that
/// come back, and what `capture` finds.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    #[serde(default = "post", deserialize_with = "fields::method")]
    method: Method,
    #[serde(deserialize_with = "fields::path")]
    path: Template,
    #[serde(default, deserialize_with = "fields::headers")]
    headers: Vec<(HeaderName, Template)>,
    body: Option<Template>,
    grpc: Option<GrpcTable>,
    #[serde(default, deserialize_with = "fields::keys")]
    keys: Option<KeysTable>,
    #[serde(default = "default_sessions")]
    pub(crate) sessions: NonZeroU16,
    #[serde(default, deserialize_with = "fields::captures")]
    pub(crate) capture: BTreeMap<Name, Regex>,
}

impl Login {
    /// Finds settings that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        self.request().check(None)
    }

    /// The nth session sends it with the nth key. Without `keys`, that is the session's number.
    pub(crate) fn request(&self) -> Request {
        let mut request = Request {
            name: "login".to_owned().try_into().expect("it is a name"),
            phases: None,
            method: self.method.clone(),
            path: self.path.clone(),
            weight: 1.0,
            headers: self.headers.clone(),
            body: self.body.clone(),
            grpc: self.grpc.clone(),
            keys: self.keys.clone(),
            anonymous: false,
            expect: Expect::default(),
        };
        if request.sends_key() {
            let count = Some(NonZeroU64::from(self.sessions));
            request.keys.get_or_insert(KeysTable { count, ..KeysTable::default() });
        }
        request
    }
}

fn post() -> Method {
    Method::POST
}

fn default_sessions() -> NonZeroU16 {
    DEFAULT_SESSIONS
}
