//! Real servers to test against, and ways to break them.
//!
//! Everything listens on loopback and ends when its handle is dropped, or when this process dies,
//! however it dies. Calls block and need no async runtime, so they also work under paused time.
//!
//! ```
//! let mut redis = testkit::Redis::start()?;
//! redis.run::<()>(&["SET", "greeting", "hello"])?;
//! redis.restart()?;
//! assert_eq!(redis.run::<u64>(&["DBSIZE"])?, 0);
//! # anyhow::Ok(())
//! ```

mod calls;
mod cluster;
mod descendants;
mod port;
mod process;
mod proxy;
mod redis;
mod sentinel;
mod wait;

pub use self::calls::{Call, CallCounter};
pub use self::cluster::Cluster;
pub use self::port::Port;
pub use self::process::Process;
pub use self::proxy::{Link, Proxy};
pub use self::redis::Redis;
pub use self::sentinel::Sentinel;
pub use self::wait::wait_until;

/// The `shop.Catalog` gRPC service: messages, client and server.
#[cfg(feature = "protos")]
#[allow(missing_docs, clippy::pedantic)]
pub mod shop {
    tonic::include_proto!("shop");
}
