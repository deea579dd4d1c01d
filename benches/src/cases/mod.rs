//! Calls that are timed in this process. Our side uses the public API and its defaults; a rival gets its fastest
//! sensible settings.

pub mod flight;
mod grpc;
pub mod http;
pub mod interfaces;
pub mod keyed;
pub mod miss;
pub mod protection;
pub mod snapshot;
pub mod traces;
pub mod values;
pub mod wide;

use std::fmt::Debug;
use tower::{Service, ServiceExt};
use yardstick::{
    keys::Keys,
    measure::{Case, Contender},
};

pub const OURS: &str = "tower-stampede";

/// A case's name, and how to make it.
type Recipe = (&'static str, fn(&'static str) -> Case);

/// Builds each case only as its turn comes, and only if its name contains `only`.
fn build(recipes: &[Recipe], only: &str) -> impl Iterator<Item = Case> {
    recipes.iter().filter(move |(name, _)| name.contains(only)).map(|(name, build)| build(name))
}

fn zipf() -> Keys {
    Keys::zipf(10_000)
}

/// Calls `service` with the number of the call.
fn calling<S>(name: &'static str, service: S) -> Contender
where
    S: Service<u64, Error: Debug> + Clone + Sync + 'static,
{
    Contender::new(name, service, async |service, number| {
        service.ready().await.expect("ready").call(number).await.expect("an answer")
    })
}

/// Like [`calling`], but through a fresh clone each time, as Axum does.
fn cloning<S>(name: &'static str, service: S) -> Contender
where
    S: Service<u64, Error: Debug> + Clone + Sync + 'static,
{
    Contender::new(name, service, async |service, number| {
        service.clone().oneshot(number).await.expect("an answer")
    })
}

/// A name for a case that is one of several alike.
fn named(name: String) -> &'static str {
    name.leak()
}
