//! The timing, the loads and the other crates' caches.
//!
//! Nothing here depends on tower-stampede, so that a change to the library does not compile its rivals again.

pub mod backend;
pub mod crowd;
pub mod goal;
pub mod keys;
pub mod measure;
pub mod others;
pub mod page;
pub mod rounds;
pub mod table;
