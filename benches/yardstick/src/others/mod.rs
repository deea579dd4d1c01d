//! The other crates, each with its fastest sensible settings.

pub mod http;
pub mod keyed;
pub mod redis;
