//! Bodies that cannot be stored arrive whole and undelayed; those that can keep what belongs to them.

use crate::rig::*;
use axum::{Router, body::Body, extract::WebSocketUpgrade, routing::any};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::HeaderMap;
use http_body_util::BodyExt;
use std::{future::ready, io, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tower_stampede::Cache;

fn chunks(count: usize, size: usize) -> impl futures_util::Stream<Item = io::Result<Bytes>> {
    stream::iter((0..count).map(move |index| Ok(vec![index as u8; size].into())))
}

#[tokio::test]
async fn a_stream_that_never_ends_reaches_each_caller_and_holds_no_permit() {
    for (line, cache) in [
        ("200 | content-type: text/event-stream; charset=utf-8", cache().stream_after(PATIENCE * 2)),
        ("200 | content-type: application/x-ndjson", Cache::http("test")),
    ] {
        let backend = Backend::new(move |_, n| {
            let first = stream::iter([io::Result::Ok(format!("data: {n}\n\n"))]);
            response(line, Body::from_stream(first.chain(stream::pending())))
        });
        let layer = preset(&cache.build()).limit(|limit| limit.max(1));
        let node = Node::new(backend.router().layer(layer)).on_http1().await;

        let mut open = Vec::new();
        for n in 1..=3 {
            let mut events = node.open(request("GET /a")).await.unwrap().into_body().into_data_stream();
            assert_eq!(events.next().await.unwrap().unwrap(), format!("data: {n}\n\n"), "{line}");
            open.push(events);
        }
    }
}

#[tokio::test]
async fn fifty_megabytes_in_chunks_arrive_whole_and_are_not_stored() {
    let backend = Backend::new(|_, _| response("200", Body::from_stream(chunks(500, 100_000))));
    let cache = cache().build();
    let node = backend.behind(&cache).on_http1().await;
    let expected = (0..500).map(|index| vec![index as u8; 100_000]).collect::<Vec<_>>().concat();

    for _ in 0..2 {
        let body = node.open(request("GET /a")).await.unwrap().into_body();
        assert!(body.collect().await.unwrap().to_bytes() == expected);
    }
    assert_eq!(backend.calls.count(), 2);
    assert!(cache.stats().weight < 10_000);
}

#[tokio::test]
async fn max_body_is_the_longest_that_is_stored() {
    for (size, chunked, calls) in
        [(100, false, 1), (101, false, 2), (100, true, 1), (101, true, 2), (0, true, 1)]
    {
        let backend = Backend::new(move |_, _| {
            response("200", if chunked { Body::from_stream(chunks(size, 1)) } else { vec![0; size].into() })
        });
        let node = backend.behind(&cache().max_body(100).build()).on_http1().await;
        assert_eq!([node.send("GET /a").await.bytes.len(), node.send("GET /a").await.bytes.len()], [size; 2]);
        assert_eq!(backend.calls.count(), calls, "{size} bytes");
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_of_unknown_length_is_a_stream_once_it_outlasts_stream_after() {
    for (line, millis, calls) in [("200", 240, 1), ("200", 260, 2), ("200 | content-length: 3", 5000, 1)] {
        let backend = Backend::new(move |_, _| {
            let pause = stream::once(tokio::time::sleep(Duration::from_millis(millis)));
            response(line, Body::from_stream(chunks(2, 1).chain(pause.flat_map(|()| chunks(1, 1)))))
        });
        let node = backend.behind(&Cache::http("test").build());
        assert_eq!(node.send_each(["GET /a"; 2]).await, ["\0\x01\0"; 2]);
        assert_eq!(backend.calls.count(), calls, "{line} after {millis} ms");
    }
}

#[tokio::test]
async fn a_body_that_breaks_off_is_an_error_for_its_caller_and_is_not_stored() {
    for (line, fails) in
        [("200", true), ("200 | content-length: 2000", true), ("200 | content-length: 2000", false)]
    {
        let backend = Backend::new(move |_, n| {
            let failure = stream::iter(fails.then(|| Err(io::Error::other("the disk went away"))));
            response(
                line,
                if n == 1 { Body::from_stream(chunks(1, 1000).chain(failure)) } else { vec![0; 2000].into() },
            )
        });
        let node = backend.cached().on_http1().await;

        backend.calls.hold();
        let callers = join_all((0..5).map(|_| node.try_send(request("GET /a"))));
        let (answers, ()) = tokio::join!(callers, async {
            node.arrivals.reach(5).await;
            backend.calls.release();
        });
        let statuses: Vec<_> = answers.iter().flatten().map(|answer| answer.status).collect();
        assert_eq!(statuses, [502; 4], "{line}");
        assert_eq!(node.send("GET /a").await.bytes.len(), 2000, "{line}");
    }
}

#[tokio::test]
async fn a_body_shorter_than_it_declares_ends_in_an_error() {
    let backend = Backend::new(|_, _| response("200 | content-length: 9", Body::from_stream(chunks(1, 3))));
    let error = backend.cached().try_send(request("GET /a")).await.unwrap_err();
    assert!(error.to_string().contains("Content-Length"), "{error}");
}

#[tokio::test]
async fn hits_and_waiters_carry_trailers() {
    let backend = Backend::new(|_, _| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        response(
            "200 | trailer: x-sum",
            Body::new(String::from("rows").with_trailers(ready(Some(Ok(trailers))))),
        )
    });
    for node in [backend.cached().on_http1().await, backend.cached().on_http2().await] {
        let mut answers = node.crowd(&backend, ["GET /a | te: trailers"; 3]).await;
        answers.push(node.send("GET /a | te: trailers").await);
        assert_eq!(answers.iter().filter(|answer| answer.trailers.contains_key("x-sum")).count(), 4);
    }
    assert_eq!(backend.calls.count(), 2);
}

#[tokio::test]
async fn hop_by_hop_headers_are_not_stored() {
    let line =
        "200 | connection: x-hop | x-hop: 1 | keep-alive: timeout=5 | transfer-encoding: chunked | x-kept: 1";
    let node = Backend::answering(line).cached();
    node.send("GET /a").await;

    let hit = node.send("GET /a").await;
    let headers =
        ["connection", "x-hop", "keep-alive", "transfer-encoding", "x-kept"].map(|name| hit.header(name));
    assert_eq!(headers, ["", "", "", "", "1"]);
}

#[tokio::test]
async fn a_body_in_a_transfer_coding_is_not_stored() {
    let node = Backend::answering("200 | transfer-encoding: gzip, chunked").cached();
    assert_eq!(node.send_each(["GET /a | te: gzip", "GET /a"]).await, ["call 1", "call 2"]);
}

#[tokio::test]
async fn memory_stays_within_max_bytes() {
    let cache = cache().max_bytes(100_000).build();
    let node = Backend::new(|_, _| response("200", vec![0; 10_000])).behind(&cache);
    for page in 0..100 {
        node.send(&format!("GET /{page}")).await;
    }
    let stats = cache.stats();
    assert!(stats.weight <= 100_000 && (5..10).contains(&stats.entries), "{stats:?}");
}

#[tokio::test]
async fn websockets_upgrade_and_hold_no_permit() {
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            while let Some(Ok(message)) = socket.recv().await {
                socket.send(message).await.unwrap();
            }
        })
    };
    let layer = preset(&cache().public().build()).limit(|limit| limit.max(1));
    let node = Node::new(Router::new().route("/", any(echo)).layer(layer)).on_http1().await;

    let mut open = Vec::new();
    for _ in 0..3 {
        let mut socket = BufReader::new(TcpStream::connect(node.address()).await.unwrap());
        let handshake = "GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\
            sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
        socket.write_all(handshake.as_bytes()).await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(socket.read_line(&mut head).await.unwrap(), 0);
        }
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");

        // A text frame of two bytes, with a mask of zeros.
        socket.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
        assert_eq!(&socket.read_u32().await.unwrap().to_be_bytes(), b"\x81\x02hi");
        open.push(socket);
    }
}
