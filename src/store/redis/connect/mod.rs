//! Reaching Redis: from a URL to open connections. Nothing here knows what is stored.

mod builder;
mod connection;
mod dialer;
mod link;
mod login;
mod pool;
mod server;
#[cfg(feature = "tls-no-provider")]
mod tls;
mod topology;
mod url;

pub use builder::{RedisLink, RedisLinkBuilder};
pub use connection::{SILENCE, TRANSFER_TIMEOUT, within};
pub use link::Link;
pub use server::Server;
