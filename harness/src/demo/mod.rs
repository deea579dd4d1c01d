//! The service that the built-in scenarios test: a catalogue on Axum in front of a simulated
//! database.
//!
//! | Request | Answer |
//! |---|---|
//! | `GET /absent/...` | 404, once the backend has looked |
//! | `GET /broken/...` | 500 at once, if `broken_paths` is set |
//! | `GET /search/...` | As any other path, on an Axum route of its own |
//! | `GET` of any other path | `item PATH version N` |
//! | `GET /report`, `GET /ready` | The same: the first from the backend every time, the second never |
//! | `PUT` of such a path | The same, after adding 1 to the version |

mod backend;
mod backend_server;
mod control;
mod node;
mod upstream;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::backend::{Backend, Health};
pub use self::backend_server::BackendServer;
pub use self::node::Node;
use crate::scenario::units::Count;
use crate::scenario::{Nodes, Period};

pub const READY_PATH: &str = "/ready";
const REPORT_PATH: &str = "/report";
const ABSENT_PREFIX: &str = "/absent/";
const SLOW_PREFIX: &str = "/slow/";
const SEARCH_PREFIX: &str = "/search/";
const BROKEN_PREFIX: &str = "/broken/";
/// Tells the backend which node is calling.
const NODE_HEADER: &str = "x-node";

/// `[demo]`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Demo {
    pub nodes: Nodes,
    /// How the nodes call the backend.
    pub protocol: Protocol,
    /// The size of each node's memory tier.
    memory_entries: u64,
    ttl: Period,
    stale_while_revalidate: Option<Period>,
    stale_if_error: Option<Period>,
    /// Each node's concurrency limit.
    limit: Limit,
    backend_pool: Count<100_000>,
    backend_latency: Period,
    /// What paths under [`SLOW_PREFIX`] take.
    slow_latency: Option<Period>,
    /// Whether paths under [`BROKEN_PREFIX`] fail.
    broken_paths: bool,
}

/// A number, or `"default"` to leave the limit unset.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "toml::Value")]
enum Limit {
    Fixed(Count<100_000>),
    Default,
}

impl TryFrom<toml::Value> for Limit {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::Integer(calls) => calls.try_into().map(Self::Fixed),
            toml::Value::String(word) if word == "default" => Ok(Self::Default),
            other => Err(format!("{other} is neither a whole number nor \"default\"")),
        }
    }
}

impl From<Limit> for toml::Value {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::Fixed(calls) => Self::Integer(calls.0 as i64),
            Limit::Default => "default".into(),
        }
    }
}

impl Default for Demo {
    fn default() -> Self {
        Self {
            nodes: Count(3),
            protocol: Protocol::Http,
            memory_entries: 100,
            ttl: Period(Duration::from_secs(60)),
            stale_while_revalidate: None,
            stale_if_error: None,
            limit: Limit::Fixed(Count(5)),
            backend_pool: Count(16),
            backend_latency: Period::millis(80),
            slow_latency: None,
            broken_paths: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Http,
    Grpc,
}

fn item(path: &str, version: u64) -> String {
    format!("item {path} version {version}\n")
}
