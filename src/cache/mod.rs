//! The way from a request to its backend.
//!
//! A [`request`] that hits is answered at once. Any other becomes a [`read`], whose [`reader`] makes a [`lookup`] in memory
//! and on a miss leads or follows the key's [`flight`]. The leader's [`load`] runs in a task of its own: it asks Redis,
//! calls the backend, and has [`fill`] store the answer. If it is slow, a follower adds another of the flight's [`attempts`].

mod advisor;
mod attempts;
mod back_off;
mod batch;
mod builder;
mod bypass;
pub mod call;
pub mod context;
pub mod do_not_store;
mod explain;
mod fill;
#[cfg(feature = "key-filter")]
mod filter;
mod flight;
pub mod future;
pub mod handle;
mod history;
mod invalidate;
mod load;
mod lookup;
mod plans;
mod read;
mod reader;
mod refresh;
mod request;
mod restart;
mod token;
mod values;

pub use builder::CacheBuilder;
#[cfg(feature = "config")]
pub use builder::CacheConfig;
pub use explain::{Explanation, KeyState};
#[cfg(feature = "key-filter")]
pub use filter::KeyScan;
pub use invalidate::{InvalidateOnDrop, Invalidation, PendingInvalidation};
pub use token::{ParseTokenError, WriteToken};
