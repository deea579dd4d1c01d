//! The load side of the chaos harness.
//!
//! A [`Workload`] says which requests to send and when, from key distributions or from an access
//! [`Log`]. An [`Attack`] has goose's users send them in an open loop: a slow answer never delays
//! the next request, and latency runs from when a request was due to its last byte. Each request
//! comes back as a [`Sample`].

mod attack;
mod client;
mod name;
mod preview;
mod replay;
mod request;
mod sample;
mod schedule;
mod staleness;
mod status;
mod targets;

pub use attack::{Attack, Overloaded};
pub use name::Name;
pub use replay::{FieldNames, Log, Replay};
pub use request::{Login, Request, Script};
pub use sample::{Outcome, Sample, Source, Staleness};
pub use schedule::{Pace, Workload};
pub use status::Status;
pub use targets::{Origins, Targets};

macro_rules! scenarios {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../scenarios/", $name, ".toml")))),*]
    };
}

/// The name and the text of each built-in scenario.
pub const SCENARIOS: &[(&str, &str)] = scenarios![
    "hot-key-redis-down",
    "redis-down",
    "redis-down-untuned",
    "redis-down-long",
    "redis-frozen",
    "redis-slow",
    "redis-partition",
    "redis-flush",
    "redis-backup",
    "redis-full",
    "redis-failover",
    "stampede",
    "mass-expiry",
    "penetration",
    "cold-start",
    "backend-down",
    "backend-slow",
    "hung-call",
    "hung-node",
    "hung-route",
    "leader-killed",
    "invalidation-race",
    "write-heavy",
    "grpc-redis-down",
    "healthy-burst",
    "mixed-latency",
    "broken-url",
];
