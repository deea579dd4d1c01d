//! The user's own classifier, circuits and policy on a breaker that stands alone.

use crate::backend::*;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use std::{convert::Infallible, future::ready, time::Duration};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_http::classify::{GrpcErrorsAsFailures, StatusInRangeAsFailures};
use tower_stampede::{CircuitBreakerLayer, CircuitState::*, Error};

#[tokio::test(start_paused = true)]
async fn a_closure_says_what_a_failure_is_and_each_key_has_its_own_circuit() {
    let breaker = CircuitBreakerLayer::plain()
        .consecutive_failures(2)
        .failure_if(|reply: &Result<i32, Error>| matches!(reply, Ok(..0)))
        .circuit_by(|(shard, _): &(&str, i32)| Some(shard.to_string()));
    let backend =
        service_fn(async |(_, number): (&str, i32)| if number == 0 { Err("zero") } else { Ok(number) });
    for request in [("a", 0), ("a", 0), ("b", -1), ("b", -1)] {
        let _ = breaker.layer(backend).oneshot(request).await;
    }
    assert_eq!([breaker.state_of("a"), breaker.state_of("b")], [Closed, Open]);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_of_tower_http_judges_heads_and_trailers() {
    let backend = service_fn(async |request: Request<(u16, u16)>| {
        let (status, code) = request.into_body();
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
        let body = String::from("body").with_trailers(ready(Some(Ok(trailers))));
        Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
    });
    let breaker = || CircuitBreakerLayer::http().consecutive_failures(1);

    for (status, state) in [(500, Closed), (429, Open)] {
        let breaker = breaker().classifier(StatusInRangeAsFailures::new(429..=429));
        breaker.layer(backend).oneshot(Request::new((status, 0))).await.unwrap();
        assert_eq!(breaker.state(), state, "{status}");
    }
    for (code, state) in [(0, Closed), (5, Open)] {
        let breaker = breaker().classifier(GrpcErrorsAsFailures::new());
        breaker.layer(backend).oneshot(Request::new((200, code))).await.unwrap().collect().await.unwrap();
        assert_eq!(breaker.state(), state, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_of_failsafe_says_when_and_for_how_long_a_circuit_opens() {
    let backoff = || failsafe::backoff::exponential(Duration::from_secs(2), Duration::from_secs(60));
    let breaker = CircuitBreakerLayer::plain()
        .policy(move || failsafe::failure_policy::consecutive_failures(1, backoff()));
    let service = breaker.layer(Backend::default());
    for cooldown in [2000, 4000, 8000] {
        service.clone().oneshot(Job::Fail(0)).await.unwrap_err();
        sleep(ms(cooldown - 1)).await;
        assert_eq!(breaker.state(), Open, "{cooldown}");
        sleep(ms(1)).await;
        assert_eq!(breaker.state(), HalfOpen, "{cooldown}");
    }
}
