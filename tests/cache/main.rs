//! The cache's promises, through `Keyed` services: on paused time in memory, and in `fleet` on real Redis.

mod absences;
mod batches;
#[cfg(feature = "redis")]
mod fleet;
mod flights;
mod freshness;
mod invalidation;
mod loaders;
mod logs;
mod orders;
mod protection;
mod repositories;
mod restart;
mod services;
mod settings;
mod slow_loads;
mod source;
mod stacking;
mod telemetry;
#[cfg(feature = "redis")]
mod unconfirmed;
