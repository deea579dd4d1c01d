//! Bodies that take their time are shared if they ask to be, and use bounded memory.

use crate::rig::*;
use axum::body::{Body, Bytes};
use futures_util::{StreamExt, future::join_all, stream};
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep};
use tower_stampede::Cache;

const STORABLE: &str = "200 | cache-control: max-age=60";

/// Each body has `count` chunks of 1 KB. The first comes at once, and each other `gap` milliseconds later.
fn trickling(count: usize, gap: u64) -> (Backend, Node) {
    let backend = Backend::new(move |_, _| {
        let chunk = move |index| async move {
            sleep(Duration::from_millis(if index == 0 { 0 } else { gap })).await;
            io::Result::Ok(vec![b'x'; 1024])
        };
        response(STORABLE, Body::from_stream(stream::iter(0..count).then(chunk)))
    });
    let node = backend.behind(&Cache::http("test").tokio_clock().max_body(100 << 10).build());
    (backend, node)
}

async fn time_to_first_bytes(node: &Node) -> Duration {
    let start = Instant::now();
    let mut body = node.open(request("GET /a")).await.unwrap().into_body().into_data_stream();
    body.next().await.unwrap().unwrap();
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_chunked_answer_with_a_lifetime_flows_early_and_is_loaded_once() {
    let (backend, node) = trickling(5, 100);
    // The leader leaves after its first bytes.
    let (first_bytes, followers) =
        tokio::join!(biased; time_to_first_bytes(&node), join_all((0..199).map(|_| node.send("GET /a"))));
    assert!(followers.iter().all(|answer| answer.bytes.len() == 5120));
    assert_eq!(node.send("GET /a").await.served(), "hit; detail=memory");
    assert_eq!((first_bytes, backend.calls.count()), (Duration::from_millis(250), 1));
}

#[tokio::test(start_paused = true)]
async fn an_endless_answer_with_a_lifetime_strands_nobody() {
    let (_, node) = trickling(usize::MAX, 100);
    let waits = join_all((0..20).map(|_| time_to_first_bytes(&node))).await;
    assert_eq!(waits.into_iter().max(), Some(Duration::from_millis(1500)));
    assert_eq!(time_to_first_bytes(&node).await, Duration::from_millis(250));
}

#[tokio::test(start_paused = true)]
async fn its_caller_gets_every_byte_whether_or_not_the_cache_gives_up() {
    // It outlasts the followers' wait, `max_body`, or the load's timeout.
    for (count, gap, calls) in [(30, 100, 1), (150, 10, 2), (40, 1000, 2)] {
        let (backend, node) = trickling(count, gap);
        for _ in 0..2 {
            let body = node.open(request("GET /a")).await.unwrap().into_body();
            assert_eq!(axum::body::to_bytes(body, usize::MAX).await.unwrap().len(), count * 1024);
        }
        assert_eq!(backend.calls.count(), calls, "{count} chunks");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_that_breaks_off_or_panics_is_an_error_and_is_not_stored() {
    for panics in [false, true] {
        let backend = Backend::new(move |_, _| {
            let fail =
                move |()| if panics { panic!("as the test asked") } else { Err(io::Error::other("gone")) };
            let failure = stream::once(sleep(Duration::from_millis(400))).map(fail);
            response(STORABLE, Body::from_stream(stream::iter([Ok("half")]).chain(failure)))
        });
        let node = backend.behind(&Cache::http("test").build());
        for _ in 0..2 {
            node.try_send(request("GET /a")).await.unwrap_err();
        }
        assert_eq!(backend.calls.count(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_outlasts_its_followers_is_stored_for_later_callers() {
    let (_, node) = trickling(30, 100);
    let line = "GET /a | x-forwarded-for: 8.8.8.8";
    join_all([line; 3].map(|line| node.send(line))).await;
    assert_eq!(node.send(line).await.served(), "hit; detail=memory");
}

#[tokio::test(start_paused = true)]
async fn bodies_beyond_the_buffers_budget_pass_through() {
    static CHUNK: [u8; 1 << 16] = [0; _];
    for line in ["200 | content-length: 1048576", STORABLE] {
        // The chunks that the backend has given and no caller has got yet.
        let held = Arc::new(AtomicUsize::new(0));
        let counter = held.clone();
        let backend = Backend::new(move |_, _| {
            let counter = counter.clone();
            let chunk = move |()| {
                counter.fetch_add(CHUNK.len(), SeqCst);
                io::Result::Ok(Bytes::from_static(&CHUNK))
            };
            response(
                line,
                Body::from_stream(stream::iter([Duration::from_millis(187); 16]).then(sleep).map(chunk)),
            )
        });
        let cache = Cache::http("test").tokio_clock().max_bytes(1 << 30).build();
        let node = backend.behind(&cache);
        let download = async |page| {
            let response = node.open(request(&format!("GET /{page}"))).await.unwrap();
            let chunks = response.into_body().into_data_stream().map(|chunk| chunk.unwrap().len());
            let lengths: Vec<_> =
                chunks.inspect(|&length| _ = held.fetch_sub(length, SeqCst)).collect().await;
            assert_eq!(lengths.iter().sum::<usize>(), 1 << 20);
        };
        let (_, near_the_end) = tokio::join!(join_all((0..1000).map(download)), async {
            sleep(Duration::from_millis(2900)).await;
            held.load(SeqCst) >> 20
        });
        let stored = cache.stats().weight >> 20;
        assert!(
            near_the_end <= 64 && (1..=70).contains(&stored),
            "{line}: {near_the_end} MiB, {stored} MiB stored"
        );

        // A key whose body passed through is as good as any other.
        node.send("GET /999").await;
        assert_eq!(node.send("GET /999").await.served(), "hit; detail=memory", "{line}");
    }
}
