//! The faults that a phase can name.

use std::fmt;

use loadtests::Name;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Period;

/// Injected as its phase begins, and healed as it ends.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Fault {
    /// SIGKILL. Redis comes back empty.
    RedisDown,
    /// SIGSTOP, then SIGCONT.
    RedisFrozen,
    /// Every reply is this much late.
    RedisSlow(Period),
    /// No byte passes and no connection closes.
    RedisPartition,
    /// `FLUSHALL`, once.
    RedisFlush,
    /// A client fetches a copy as `redis-cli --rdb` does, once.
    RedisBackup,
    /// Writes are refused for lack of memory.
    RedisFull,
    /// The primary is killed under Sentinel, and comes back as a replica.
    RedisFailover,
    /// The first node is killed and leaves the rotation.
    NodeDown,
    /// The node whose load the demo backend is serving is killed.
    LeaderKilled,
    /// Every node gets SIGSTOP, and stays in the rotation.
    ServiceFrozen,
    /// Every node is restarted and Redis is emptied, once.
    ColdStart,
    /// The demo backend fails every call.
    BackendDown,
    /// The demo backend takes this long for each call.
    BackendSlow(Period),
    /// Some loads get no response from the demo backend.
    BackendHung(HungCalls),
    /// The named helper is killed, and started again.
    HelperDown(Name),
    /// The named helper gets SIGSTOP, then SIGCONT.
    HelperFrozen(Name),
    /// Every reply of the named helper is this much late.
    HelperSlow { name: Name, delay: Period },
    /// No byte passes to or from the named helper, and no connection closes.
    HelperCut(Name),
    /// Every connection to the named helper gets a TCP reset.
    HelperReset(Name),
    /// The user's own commands break something, and heal it.
    Commands(Commands),
    /// Breaks nothing: marks a phase whose trouble lies in its requests.
    Traffic,
}

/// Which loads hang.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum HungCalls {
    /// The next one.
    Call,
    /// Those of the first node.
    Node,
    /// Those of the paths under `/search/`, which are a route of their own.
    Route,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Commands {
    pub r#break: String,
    pub heal: String,
    /// Must fail after `break`, and succeed again after `heal`.
    pub probe: Option<String>,
}

/// What a fault acts on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target<'a> {
    Nodes,
    Redis,
    DemoBackend,
    Helper(&'a Name),
}

impl Fault {
    pub fn targets(&self) -> Vec<Target<'_>> {
        match self {
            Self::RedisDown
            | Self::RedisFrozen
            | Self::RedisSlow(_)
            | Self::RedisPartition
            | Self::RedisFlush
            | Self::RedisBackup
            | Self::RedisFull
            | Self::RedisFailover => vec![Target::Redis],
            Self::NodeDown | Self::LeaderKilled | Self::ServiceFrozen => vec![Target::Nodes],
            Self::ColdStart => vec![Target::Nodes, Target::Redis],
            Self::BackendDown | Self::BackendSlow(_) | Self::BackendHung(_) => vec![Target::DemoBackend],
            Self::HelperDown(name)
            | Self::HelperFrozen(name)
            | Self::HelperSlow { name, .. }
            | Self::HelperCut(name)
            | Self::HelperReset(name) => vec![Target::Helper(name)],
            Self::Commands(_) | Self::Traffic => Vec::new(),
        }
    }

    pub fn is_of_redis(&self) -> bool {
        self.targets() == [Target::Redis]
    }

    /// The helper that needs a proxy in front of it for this fault.
    pub fn proxied_helper(&self) -> Option<&Name> {
        match self {
            Self::HelperSlow { name, .. } | Self::HelperCut(name) | Self::HelperReset(name) => Some(name),
            _ => None,
        }
    }

    /// Whether Redis needs one.
    pub fn needs_proxy(&self) -> bool {
        matches!(self, Self::RedisSlow(_) | Self::RedisPartition)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RedisDown => write!(f, "Redis is killed"),
            Self::RedisFrozen => write!(f, "Redis is frozen"),
            Self::RedisSlow(delay) => write!(f, "Redis answers {delay} late"),
            Self::RedisPartition => write!(f, "Redis is cut off"),
            Self::RedisFlush => write!(f, "Redis is flushed"),
            Self::RedisBackup => write!(f, "Redis is backed up"),
            Self::RedisFull => write!(f, "Redis is full"),
            Self::RedisFailover => write!(f, "Redis fails over"),
            Self::NodeDown => write!(f, "a node is killed"),
            Self::LeaderKilled => write!(f, "the loading node is killed"),
            Self::ServiceFrozen => write!(f, "every node is frozen"),
            Self::ColdStart => write!(f, "everything restarts empty"),
            Self::BackendDown => write!(f, "the backend is down"),
            Self::BackendSlow(latency) => write!(f, "the backend takes {latency}"),
            Self::BackendHung(HungCalls::Call) => write!(f, "one backend call hangs"),
            Self::BackendHung(HungCalls::Node) => write!(f, "one node's backend calls hang"),
            Self::BackendHung(HungCalls::Route) => write!(f, "one route's backend calls hang"),
            Self::HelperDown(name) => write!(f, "{name} is killed"),
            Self::HelperFrozen(name) => write!(f, "{name} is frozen"),
            Self::HelperSlow { name, delay } => write!(f, "{name} answers {delay} late"),
            Self::HelperCut(name) => write!(f, "{name} is cut off"),
            Self::HelperReset(name) => write!(f, "{name} resets connections"),
            Self::Commands(commands) => {
                let first_line = commands.r#break.trim().lines().next().unwrap_or_default();
                write!(f, "after `{:.40}`", first_line.replace(char::is_control, " "))
            }
            Self::Traffic => write!(f, "hard traffic"),
        }
    }
}

/// Reads one fault or a list. Those of nodes come first, and are thus healed last: a node may not
/// start without what it depends on.
pub fn one_or_several<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Fault>, D::Error> {
    let mut faults = input.deserialize_any(OneOrSeveral)?;
    faults.sort_by_key(|fault| !fault.targets().contains(&Target::Nodes));
    Ok(faults)
}

/// An untagged enum would do the same, but lose the message that names the mistake.
struct OneOrSeveral;

impl<'de> Visitor<'de> for OneOrSeveral {
    type Value = Vec<Fault>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a fault, or a list of faults")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<Vec<Fault>, E> {
        Ok(vec![Fault::deserialize(StrDeserializer::new(name))?])
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Vec<Fault>, A::Error> {
        let fault = Fault::deserialize(MapAccessDeserializer::new(&mut table))?;
        match table.next_key::<String>()? {
            Some(_) => Err(Error::custom("several faults go into a list: [{ ... }, { ... }]")),
            None => Ok(vec![fault]),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<Fault>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}
