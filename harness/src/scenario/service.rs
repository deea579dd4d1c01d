//! The tables that describe a user's own service.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use loadtests::Name;
use serde::Deserialize;

use super::{Nodes, Period};

/// `[service]`. Commands run in `sh`, in the scenario file's folder.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// Starts one node on `$PORT`, in the foreground.
    pub command: String,
    /// Answers 2xx once a node can take requests. Without one, an open port is enough.
    pub ready: Option<UrlPath>,
    /// Whether gRPC calls go to `$GRPC_PORT`, and not to `$PORT`.
    #[serde(default)]
    pub separate_grpc_port: bool,
    /// Runs to its end after the helpers are ready and before the nodes start.
    pub setup: Option<String>,
    #[serde(default = "one_node")]
    pub nodes: Nodes,
    #[serde(default)]
    pub host: Host,
    #[serde(default = "start_timeout")]
    pub start_timeout: Period,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Laid over `env` to make the control. Without it there is none.
    pub control_env: Option<BTreeMap<String, String>>,
    pub metrics: Option<Metrics>,
}

/// `[service.metrics]`: where each node counts its calls to the backend, in Prometheus text.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub path: UrlPath,
    /// The name of a counter.
    pub backend_calls: Option<String>,
    /// The name of a gauge.
    pub backend_in_flight: Option<String>,
}

/// `[[helper]]`: a server that the service needs, such as its database.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Helper {
    pub name: Name,
    /// Starts it on `$PORT`, in the foreground.
    pub command: String,
    /// A command that succeeds once it is ready. Without one, an open port is enough.
    pub ready: Option<String>,
    #[serde(default = "start_timeout")]
    pub start_timeout: Period,
}

impl Helper {
    /// What the names of its environment variables start with.
    pub fn variable_prefix(&self) -> String {
        self.name.to_ascii_uppercase().replace('-', "_")
    }
}

fn one_node() -> Nodes {
    super::units::Count(1)
}

fn start_timeout() -> Period {
    Period::millis(60_000)
}

/// A path on a node.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct UrlPath(pub String);

impl TryFrom<String> for UrlPath {
    type Error = &'static str;

    fn try_from(path: String) -> Result<Self, Self::Error> {
        (path.starts_with('/').then_some(Self(path)))
            .ok_or("give only the path, such as /health: the harness chooses each node's port")
    }
}

/// Where the nodes listen.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Address(address) => address.is_loopback(),
            Self::Name(name) => name == "localhost",
        }
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::Address([127, 0, 0, 1].into())
    }
}

impl TryFrom<String> for Host {
    type Error = &'static str;

    fn try_from(host: String) -> Result<Self, Self::Error> {
        let in_a_name = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
        match host.parse() {
            Ok(address) => Ok(Self::Address(address)),
            Err(_) if !host.is_empty() && host.chars().all(in_a_name) => Ok(Self::Name(host)),
            Err(_) => Err("give a host name or an IP address, with no scheme or port"),
        }
    }
}

/// As it stands in a URL.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}
