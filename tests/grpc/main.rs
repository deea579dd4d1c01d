//! The gRPC protocol, through generated tonic code and real sockets.

mod caching;
mod callers;
mod deadlines;
mod failures;
mod fleet;
mod rig;
#[path = "../http/shared.rs"]
mod shared;
mod wiring;
