//! A TCP proxy that breaks the network on demand, without root.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::Port;

/// Reads on their way in one direction. Beyond this the sender is held back, as by a TCP window.
const CHUNKS_IN_TRANSIT: usize = 4096;

/// The state of the network between a [`Proxy`]'s clients and its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Bytes pass at once.
    Pass,
    /// Replies arrive this much later. Throughput and order are unchanged.
    Delay(Duration),
    /// A new connection passes nothing for this long, as during a slow handshake.
    SlowToConnect(Duration),
    /// Nothing passes and nothing is closed. As with TCP across a partition, what was sent
    /// meanwhile arrives when the link heals.
    BlackHole,
    /// Open connections are cut, and new ones are closed at once.
    Refuse,
    /// The same with a TCP reset, which a client sees as an error and not as an end.
    Reset,
}

/// Forwards a loopback port to a server until dropped. It runs on a thread of its own, in real
/// time.
#[derive(Debug)]
pub struct Proxy {
    link: watch::Sender<Link>,
    activity: Arc<AtomicU64>,
    port: Port,
}

impl Proxy {
    /// Starts forwarding to `server`, with the link in [`Link::Pass`].
    pub fn start(server: SocketAddr) -> Result<Self> {
        let port = Port::reserve()?;
        let listener = std::net::TcpListener::bind(port.addr())?;
        listener.set_nonblocking(true)?;
        let (link, state) = watch::channel(Link::Pass);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let activity = Arc::default();
        let accepting = accept(listener, server, state, Arc::clone(&activity));
        std::thread::spawn(move || runtime.block_on(accepting));
        Ok(Self { link, activity, port })
    }

    /// Where clients connect.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// `redis://127.0.0.1:PORT`, for a proxy in front of Redis.
    pub fn url(&self) -> String {
        format!("redis://{}", self.addr())
    }

    /// Changes the link, for open connections and new ones.
    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }

    /// A count that grows whenever a client connects or sends.
    pub fn activity(&self) -> u64 {
        self.activity.load(Ordering::Relaxed)
    }
}

async fn accept(
    listener: std::net::TcpListener,
    server: SocketAddr,
    mut link: watch::Receiver<Link>,
    activity: Arc<AtomicU64>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                if let Ok((client, _)) = accepted {
                    activity.fetch_add(1, Ordering::Relaxed);
                    tokio::spawn(connection(client, server, link.clone(), Arc::clone(&activity)));
                }
            }
            changed = link.changed() => {
                if changed.is_err() {
                    return Ok(());
                }
            }
        }
    }
}

async fn connection(
    mut client: TcpStream,
    server: SocketAddr,
    link: watch::Receiver<Link>,
    activity: Arc<AtomicU64>,
) -> io::Result<()> {
    let mut cut = link.clone();
    let relay = async {
        let state = *link.borrow();
        if let Link::SlowToConnect(delay) = state {
            sleep_until(Instant::now() + delay).await;
        }
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (requests, to_client) = client.split();
        let (replies, to_server) = server.split();
        let reply_delay = || match *link.borrow() {
            Link::Delay(delay) => delay,
            _ => Duration::ZERO,
        };
        let request_delay = || {
            activity.fetch_add(1, Ordering::Relaxed);
            Duration::ZERO
        };
        tokio::try_join!(
            forward(requests, to_server, link.clone(), request_delay),
            forward(replies, to_client, link.clone(), reply_delay),
        )?;
        Ok(())
    };
    tokio::select! {
        biased;
        _ = cut.wait_for(|link| matches!(link, Link::Refuse | Link::Reset)) => {}
        result = relay => return result,
    }
    if *link.borrow() == Link::Reset {
        client.set_zero_linger()?;
    }
    Ok(())
}

/// Copies one direction. Reading runs ahead of writing, so that delays overlap and do not add up.
async fn forward(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut link: watch::Receiver<Link>,
    delay: impl Fn() -> Duration,
) -> io::Result<()> {
    let (sender, mut in_transit) = mpsc::channel(CHUNKS_IN_TRANSIT);
    let read = async move {
        let mut buffer = vec![0; 16 * 1024];
        loop {
            // An empty chunk is the end of the stream, which a black hole hides like any other.
            let length = from.read(&mut buffer).await.unwrap_or(0);
            let chunk = (Instant::now() + delay(), buffer[..length].to_vec());
            if sender.send(chunk).await.is_err() || length == 0 {
                return Ok(());
            }
        }
    };
    let write = async {
        while let Some((due, bytes)) = in_transit.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let healed = link.wait_for(|link| *link != Link::BlackHole);
            healed.await.map(drop).map_err(io::Error::other)?;
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
