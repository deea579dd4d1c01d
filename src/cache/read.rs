//! The one way through a cache, for a request that has a key.

use super::{
    attempts::{Attempt, Demand},
    bypass::bypass,
    call::{Backend, BackendReply, Call, Serves},
    context::{self, LoadContext, Provenance},
    do_not_store,
    flight::{LoadFlight, LoadResult},
    load::Load,
    lookup::{Query, WithProvenance},
    reader::{ReadReply, Reader, Step},
    refresh,
};
use crate::{
    clock::Moment,
    error::Error,
    policy::{BypassReason, Served},
    protocol::caching::{Annotation, Caller, Delivery},
};
use std::{
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
};
use tokio_util::task::AbortOnDropHandle;

/// `Break` has the reply. `Continue` returns the unused call for another try.
type Turn<P, B> = ControlFlow<ReadReply<P, B>, Call<B>>;

/// Answers `call` from memory, from Redis or from the backend.
pub async fn read<P: Serves<B>, B: Backend>(
    query: Arc<Query<P>>,
    caller: P::Caller,
    call: Call<B>,
) -> BackendReply<P, B> {
    let context = LoadContext::current();
    if let Err(endless) = context.check_depth() {
        return query.cache.0.protocol.reject(endless);
    }
    let query = query.distinct_in(&context);
    if query.cache.0.is_off() {
        return Box::pin(read_while_off(&query, call)).await;
    }
    if context.must_step_aside(query.id, &query.policy) {
        context.note_lifetimes(query.id, &query.policy);
        return Box::pin(step_aside(&query, call, &context)).await.reply;
    }
    let now = Moment::now();
    query.cache.start_maintenance(now);
    if query.policy.mode.stores_values {
        query.cache.0.advisor.count_request(query.cache.0.protocol.circuit(&call.request).as_deref());
    }

    let mut reader = Reader::new(query, caller, &call.request, now);
    let served = match reader.caller.timeout() {
        None => Some(find_or_load(&mut reader, call, &context).await),
        Some(wait) => {
            Box::pin(tokio::time::timeout(wait, find_or_load(&mut reader, call, &context))).await.ok()
        }
    };
    let WithProvenance { mut reply, provenance } =
        served.unwrap_or_else(|| reader.reject(Error::Timeout, Served::Failed));

    let parts = &reader.query.cache.0;
    parts.telemetry.waited(reader.started.elapsed());
    if let Some(reason) = reader.miss_reason {
        parts
            .protocol
            .annotate(&mut reply, Annotation::Missed { reason, had_stale_copy: reader.previous.is_some() });
    }
    let Query { id, key, policy, .. } = &*reader.query;
    if policy.mode.stores_values && !context.is_loading(*id) {
        parts.protocol.annotate(&mut reply, Annotation::LeavesTheCache);
    }
    if provenance.do_not_store {
        do_not_store::add_extension(&mut reply);
    }
    if policy.mode.is_layer && context.is_stacked_on(Query::<P>::is_for(key)) {
        // An absence here is the outer layer's too.
        context.receive(*id, provenance, None);
    } else {
        context::report_reply(*id, provenance, &mut reply);
    }
    reply
}

/// Takes the reader's next step. It goes round again if the result of a load turns out not to be for this caller.
async fn find_or_load<P: Serves<B>, B: Backend>(
    reader: &mut Reader<P, B>,
    mut call: Call<B>,
    context: &LoadContext,
) -> ReadReply<P, B> {
    let mut now = reader.started;
    loop {
        let load_context = |query: &Arc<Query<P>>, flight: Option<&LoadContext>| match flight {
            Some(flight) => query.context_in(&context.nest_in(flight)),
            None => query.context_in(context),
        };
        let turn = match reader.next_step(&call.request, load_context, now) {
            Step::Reply { reply, refresh: None } => return reply,
            Step::Reply { reply, refresh: Some((entry, kind)) } => {
                let Query { cache, policy, id, .. } = &*reader.query;
                let query = refresh::query(cache, policy, *id, &entry);
                refresh::start(query, &entry, kind, reader.caller.clone(), call);
                return reply;
            }
            Step::Bypass => {
                let Query { cache, policy, id, .. } = &*reader.query;
                let is_a_miss = policy.mode.stores_values;
                return Box::pin(bypass(cache, *id, BypassReason::Partial, is_a_miss, call)).await;
            }
            Step::Load(load) => lead(reader, load, call, context).await,
            Step::Follow(flight) => Box::pin(follow(reader, &flight, call, context)).await,
        };
        match turn {
            Break(reply) => return reply,
            Continue(unused) => (call, now) = (unused, Moment::now()),
        }
    }
}

/// Runs `load` in a task of its own, and waits for it.
async fn lead<P: Serves<B>, B: Backend>(
    reader: &mut Reader<P, B>,
    load: Box<Load<P>>,
    call: Call<B>,
    context: &LoadContext,
) -> Turn<P, B> {
    let (flight, is_hedge) = (load.flight().cloned(), load.attempt().is_some_and(Attempt::is_hedge));
    // A further attempt runs inside the flight's context, so only this wait links it to its caller's loads.
    let _wait = flight.as_ref().filter(|_| is_hedge).map(|flight| context.wait_for(&flight.status.context));
    let span = tracing::info_span!("stampede.flight", cache = reader.query.cache.0.name);
    let task = load.spawn(call, reader.caller.clone(), span);

    let ended = match &flight {
        // A shared load may outlive its leader.
        Some(flight) => tokio::select! {
            biased;
            stale = async { Box::pin(reader.stale_copy(flight, |_| true)).await }, if reader.may_get_a_stale_copy() => return Break(stale),
            ended = task => ended,
            Some(reply) = reader.wait_for_other_attempt(flight) => return Break(reply),
        },
        // Any other ends with its caller.
        None => AbortOnDropHandle::new(task).await,
    };
    let (own_answer, result) = ended.unwrap_or_else(|_| (None, LoadResult::failed(Error::Panicked)));
    // A further attempt that is rejected must not fail a caller whom an earlier one is about to serve.
    if let (Some(flight), LoadResult::Failed { error, .. }) = (&flight, &result)
        && error.is_rejection()
        && is_hedge
    {
        tokio::select! {
            Some(reply) = reader.wait_for_other_attempt(flight) => return Break(reply),
            () = Box::pin(reader.wait_after_own_attempt(Moment::now())) => {}
        }
    }
    match own_answer {
        Some(Delivery::Reply(reply)) => Break(reader.reply_as_leader(Some(reply), &result)),
        // The load timed out or panicked.
        None => Break(reader.reply_as_leader(None, &result)),
        // The backend has not answered this caller's own request, as when Redis had the value.
        Some(Delivery::Resend(call)) => {
            reader.reply_as_follower(&result, &call.request).map_or(Continue(call), Break)
        }
    }
}

/// Waits for another caller's load, or until it is time to add an attempt.
pub async fn follow<P: Serves<B>, B: Backend>(
    reader: &mut Reader<P, B>,
    flight: &LoadFlight<P>,
    mut call: Call<B>,
    context: &LoadContext,
) -> Turn<P, B> {
    // If that load waits for this one, neither would end.
    let Some(_wait) = context.wait_for(&flight.status.context) else {
        return Break(Box::pin(step_aside(&reader.query, call, context)).await);
    };
    // The request is borrowed uniquely, since it need not be `Sync`.
    let (query, request) = (&reader.query, &mut call.request);
    let is_right_variant = move |copy: &_| query.other_variant(&*request, copy).is_none();
    let may_get_a_stale_copy = reader.may_get_a_stale_copy() || flight.status.stale_copy.initialized();
    let ended = tokio::select! {
        biased;
        stale = async { Box::pin(reader.stale_copy(flight, is_right_variant)).await }, if may_get_a_stale_copy => return Break(stale),
        result = flight.result() => Some(result),
        () = reader.wait_for_hedge_time(flight) => None,
    };
    let Some(result) = ended else { return Continue(call) };
    let panicked = LoadResult::failed(Error::Panicked);
    reader.reply_as_follower(result.unwrap_or(&panicked), &call.request).map_or(Continue(call), Break)
}

/// Calls the backend as if this layer were not there.
async fn step_aside<P: Serves<B>, B: Backend>(
    query: &Query<P>,
    mut call: Call<B>,
    context: &LoadContext,
) -> ReadReply<P, B> {
    let mut reply = context
        .reenter()
        .scope(async { query.cache.0.protocol.adapt(call.backend.call(call.request).await) })
        .await;
    context.report_uncached_reply(query.id, &mut reply);
    WithProvenance { reply, provenance: Provenance::default() }
}

/// Calls the backend, with the user's `load_timeout` and a load's guard against panics.
async fn read_while_off<P: Serves<B>, B: Backend>(query: &Query<P>, call: Call<B>) -> BackendReply<P, B> {
    let Query { cache, id, .. } = query;
    let call = bypass(cache, *id, BypassReason::Off, false, call);
    match cache.0.supervise_alone(Moment::now(), Demand::OwnCaller, call).await {
        Ok(WithProvenance { mut reply, provenance }) => {
            context::report_reply(*id, provenance, &mut reply);
            reply
        }
        Err(error) => cache.0.protocol.reject(error),
    }
}
