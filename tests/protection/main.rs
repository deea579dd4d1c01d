//! The circuit breaker, the concurrency limit and the fallback, as a user sees them.

mod backend;
mod breaker;
mod crowded;
mod fallback;
mod forcing;
#[cfg(feature = "grpc")]
mod grpc;
mod hammer;
mod healthy;
mod http;
mod lagging;
mod limit;
mod overload;
mod readiness;
mod rules;
mod settings;
mod telemetry;
mod traffic;
