//! Background calls, which only the caches can make.

use crate::{
    ConcurrencyLimitLayer, Error,
    cache::context::{LoadContext, Notes, Subject},
};
use futures_util::future::join_all;
use std::{convert::Infallible, time::Duration};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneService};

/// Takes 10 ms, and answers with the time at which it started.
fn backend() -> BoxCloneService<(), Instant, Infallible> {
    BoxCloneService::new(service_fn(async |()| {
        let started = Instant::now();
        sleep(Duration::from_millis(10)).await;
        Ok(started)
    }))
}

/// Makes one load for each flag, in order.
async fn loads<S: Service<()> + Clone>(
    service: S,
    background: &[bool],
) -> Vec<(Result<S::Response, S::Error>, Notes)> {
    let load = async |&is_background: &bool| {
        let mut context = LoadContext::default().enter(Subject::PendingBatch, true);
        context.is_background = is_background;
        (context.clone().scope(service.clone().oneshot(())).await, context.take_notes())
    };
    join_all(background.iter().map(load)).await
}

#[tokio::test(start_paused = true)]
async fn background_calls_never_go_ahead_of_a_waiting_caller() {
    let plain = ConcurrencyLimitLayer::plain;
    for limit in [plain().max(1), plain().rate(1, Duration::from_millis(20))] {
        let answers = loads(limit.layer(backend()), &[false, true, false, false]).await;
        let mut order = [0, 1, 2, 3];
        order.sort_by_key(|call| *answers[*call].0.as_ref().unwrap());
        assert_eq!(order, [0, 2, 3, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_takes_a_background_calls_place_in_a_full_queue() {
    let limit = ConcurrencyLimitLayer::plain().max(1).queue(1);
    let answers = loads(limit.layer(backend()), &[false, true, false, true]).await;
    let shed: Vec<_> = answers.iter().map(|(answer, _)| matches!(answer, Err(Error::Shed))).collect();
    assert_eq!(shed, [false, true, false, true]);
}

#[tokio::test(start_paused = true)]
async fn fallback_answers_are_not_stored_and_background_calls_get_none() {
    let replica = ConcurrencyLimitLayer::plain().layer(backend());
    let limit = ConcurrencyLimitLayer::plain().max(1).queue(0).fallback(replica);
    let answers = loads(limit.layer(backend()), &[false, false, true]).await;
    let seen: Vec<_> =
        answers.iter().map(|(answer, notes)| (answer.is_ok(), notes.provenance.do_not_store)).collect();
    assert_eq!(seen, [(true, false), (true, true), (false, false)]);
}
