//! The layers.

pub mod admission;
pub mod breaker;
pub mod cached;
mod direct;
pub mod limit;
pub mod negative;
pub mod single_flight;
pub mod stampede;
pub mod swr;
