//! The HTTP protocol, through Axum and hyper.

mod addresses;
#[cfg(feature = "admin")]
mod admin;
mod advice;
mod availability;
mod bodies;
mod callers;
mod client;
mod comparison;
mod conditions;
mod fleet;
mod freshness;
mod identity;
mod incidents;
mod keys;
mod layers;
#[path = "../cache/logs.rs"]
mod logs;
mod neighbours;
mod outages;
mod privacy;
mod rig;
mod routes;
mod shared;
mod slow_bodies;
mod starvation;
mod traffic;
mod vary;
mod writes;
