//! The breaker and the limit, in front of a backend that costs nothing.

use super::{OURS, calling, cloning};
use failsafe::{Config, backoff, failure_policy::consecutive_failures, futures::CircuitBreaker};
use std::{
    convert::Infallible,
    future::{Ready, ready},
    time::Duration,
};
use tower::{Layer, service_fn};
use tower_stampede::{CircuitBreakerLayer, ConcurrencyLimitLayer};
use yardstick::{
    goal::Goal,
    measure::{Case, Contender},
};

const LIMIT: usize = 64;

fn backend(number: u64) -> Ready<Result<u64, Infallible>> {
    ready(Ok(number))
}

pub fn cases() -> [Case; 5] {
    let streak_only = consecutive_failures(10, backoff::constant(Duration::from_secs(5)));
    let breaker = || calling(OURS, CircuitBreakerLayer::plain().layer(service_fn(backend)));
    let fixed = || ConcurrencyLimitLayer::plain().max(LIMIT).layer(service_fn(backend));
    let towers = || tower::limit::ConcurrencyLimit::new(service_fn(backend), LIMIT);
    [
        Case {
            name: "closed breaker",
            goal: Goal::lead(2.0),
            ours: breaker(),
            rivals: vec![failsafe("failsafe", Config::new().build())],
        },
        Case {
            name: "closed breaker, against the cheapest policy",
            goal: Goal::lead_on_one_thread(1.0).and_on_several(2.0),
            ours: breaker(),
            rivals: vec![failsafe(
                "failsafe, consecutive failures only",
                Config::new().failure_policy(streak_only).build(),
            )],
        },
        Case {
            name: "fixed limit",
            goal: Goal::lead(2.0),
            ours: calling(OURS, fixed()),
            rivals: vec![calling("tower", towers())],
        },
        Case {
            name: "fixed limit, cloned for each call",
            goal: Goal::default(),
            ours: cloning(OURS, fixed()),
            rivals: vec![cloning("tower", towers())],
        },
        // tower has no adaptive limit: this shows what the default costs while there is room.
        Case {
            name: "adaptive limit",
            goal: Goal::default(),
            ours: calling(OURS, ConcurrencyLimitLayer::plain().layer(service_fn(backend))),
            rivals: vec![calling("tower, fixed", towers())],
        },
    ]
}

fn failsafe(name: &'static str, breaker: impl CircuitBreaker + Clone + Sync + 'static) -> Contender {
    Contender::new(name, breaker, async |breaker, number| {
        breaker.call(backend(number)).await.expect("an answer")
    })
}
