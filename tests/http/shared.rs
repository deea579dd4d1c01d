//! What the HTTP and gRPC tests both need.

use http::HeaderMap;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};
use testkit::{CallCounter, Redis};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};

pub const MINUTE: Duration = Duration::from_secs(60);

/// A test that takes this long has hung.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let poll = async {
        while !holds() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("waited in vain for {what}"));
}

/// A `Cache-Status` up to the reason for its miss, and that reason.
pub fn split_reason(status: &str) -> (&str, &str) {
    status.rsplit_once("; reason=").unwrap_or((status, ""))
}

/// A backend's record of its calls, and a gate at which they can be made to wait.
#[derive(Clone)]
pub struct Calls {
    counter: CallCounter,
    last_headers: Arc<Mutex<HeaderMap>>,
    allowed: watch::Sender<usize>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            counter: CallCounter::default(),
            last_headers: Arc::default(),
            allowed: watch::Sender::new(usize::MAX),
        }
    }
}

impl Calls {
    /// Returns the call's number, from 1, once it may go on.
    pub async fn enter(&self, headers: &HeaderMap) -> usize {
        *self.last_headers.lock().unwrap() = headers.clone();
        let number = self.counter.begin().number();
        self.allowed.subscribe().wait_for(|&allowed| number <= allowed).await.unwrap();
        number
    }

    pub fn count(&self) -> usize {
        self.counter.calls()
    }

    pub async fn reach(&self, count: usize) {
        until(&format!("call {count}"), || self.count() >= count).await;
    }

    /// A header of the latest call.
    pub fn last(&self, name: &str) -> Option<String> {
        Some(self.last_headers.lock().unwrap().get(name)?.to_str().unwrap().into())
    }

    pub fn hold(&self) {
        self.allow(self.count());
    }

    /// Lets calls up to this number go on.
    pub fn allow(&self, number: usize) {
        self.allowed.send_replace(number);
    }

    pub fn release(&self) {
        self.allow(usize::MAX);
    }
}

/// Every command that Redis runs, those of scripts included.
pub struct Monitor(BufReader<TcpStream>);

impl Monitor {
    pub async fn start(redis: &Redis) -> Self {
        let mut socket = BufReader::new(TcpStream::connect(redis.addr()).await.unwrap());
        socket.write_all(b"MONITOR\r\n").await.unwrap();
        socket.read_line(&mut String::new()).await.unwrap();
        Self(socket)
    }

    /// The commands so far. Redis escapes only what is not printable.
    pub async fn commands(&mut self, redis: &Redis) -> String {
        redis.run::<String>(&["ECHO", "that-is-all"]).unwrap();
        let mut commands = String::new();
        while !commands.ends_with("\"that-is-all\"\r\n") {
            assert_ne!(self.0.read_line(&mut commands).await.unwrap(), 0);
        }
        commands
    }
}
