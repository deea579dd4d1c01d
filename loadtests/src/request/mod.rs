//! One kind of request, as a scenario's `[[request]]` table describes it.

mod fields;
mod grpc;
mod keys;
mod login;
mod script;
mod template;

use http::{HeaderName, Method};
use regex::Regex;
use serde::Deserialize;

use self::grpc::GrpcTable;
pub(crate) use self::grpc::message_from_json;
use self::keys::KeysTable;
pub use self::login::Login;
pub(crate) use self::script::Kind;
pub use self::script::Script;
pub(crate) use self::template::{Escape, Template, Values, Variables, redact};
use crate::{Name, Status};

/// What to send, how often, and what a right answer is.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// What gates and reports call it.
    pub name: Name,
    /// The phases in which it is sent; all of them if absent.
    pub phases: Option<Vec<Name>>,
    #[serde(default, deserialize_with = "fields::method")]
    pub(crate) method: Method,
    #[serde(deserialize_with = "fields::path")]
    pub(crate) path: Template,
    #[serde(default = "default_weight", deserialize_with = "fields::weight")]
    pub(crate) weight: f64,
    #[serde(default, deserialize_with = "fields::headers")]
    pub(crate) headers: Vec<(HeaderName, Template)>,
    pub(crate) body: Option<Template>,
    grpc: Option<GrpcTable>,
    #[serde(default, deserialize_with = "fields::keys")]
    keys: Option<KeysTable>,
    /// Sent without the session's cookies.
    #[serde(default)]
    pub(crate) anonymous: bool,
    #[serde(default)]
    pub(crate) expect: Expect,
}

/// What a right answer looks like.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Expect {
    /// Any 2xx, or gRPC's `OK`, if absent.
    pub status: Option<Status>,
    pub contains: Option<Template>,
    /// Captures a number that grows with each write to the path.
    #[serde(default, deserialize_with = "fields::version")]
    pub version: Option<Regex>,
}

impl Request {
    /// Finds settings that contradict each other, or the scenario's `login`.
    pub fn check(&self, login: Option<&Login>) -> Result<(), String> {
        let name = &self.name;
        let uses_key = self.placeholders().any(|used| used == "key");
        if self.keys.is_none() && uses_key {
            return Err(format!("`{name}` uses {{key}} but has no keys; add `keys = {{ count = 1000 }}`"));
        }
        if self.keys.is_some() && !self.sends_key() {
            return Err(format!("`{name}` has keys, but no {{key}} in its path, headers or body"));
        }
        let is_captured = |wanted| login.is_some_and(|login| login.capture.keys().any(|k| &**k == wanted));
        let mut from_login = self.placeholders().filter_map(|used| used.strip_prefix("login."));
        if let Some(missing) = from_login.find(|wanted| !is_captured(*wanted)) {
            return Err(format!("`{name}` uses {{login.{missing}}}, but no [login] before it captures that"));
        }
        match (self.expect.status, self.is_grpc()) {
            (Some(Status::Http(_)), true) => {
                Err(r#"a gRPC call expects a status such as "NOT_FOUND""#.into())
            }
            (Some(Status::Grpc(_)), false) => Err("an HTTP request expects a status such as 404".into()),
            _ => Ok(()),
        }
    }

    /// Whether it is sent during `phase`.
    pub fn is_sent_in(&self, phase: &Name) -> bool {
        self.phases.as_ref().is_none_or(|only| only.contains(phase))
    }

    /// Whether it has an `expect.status`.
    pub fn states_its_status(&self) -> bool {
        self.expect.status.is_some()
    }

    /// Whether it is a gRPC call.
    pub fn is_grpc(&self) -> bool {
        self.grpc.is_some()
    }

    fn sent_texts(&self) -> impl Iterator<Item = &Template> {
        self.headers.iter().map(|(_, value)| value).chain([&self.path]).chain(&self.body)
    }

    fn sends_key(&self) -> bool {
        self.sent_texts().any(|text| text.uses("key"))
    }

    fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.sent_texts().chain(&self.expect.contains).flat_map(Template::placeholders)
    }
}

fn default_weight() -> f64 {
    1.0
}
