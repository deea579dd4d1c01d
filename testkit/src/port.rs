//! Loopback ports that stay ours while their server is down.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the ephemeral range of Linux and macOS, so that no outgoing connection takes the port
/// between a kill and a restart.
const RANGE: Range<u16> = 20_000..32_000;

const BUS_OFFSET: u16 = 10_000;

/// A free TCP port on loopback, reserved against every other `Port` on this machine until dropped.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    /// The UDP port of the same number is the lock: it works across processes, leaves the TCP
    /// port free for a child to bind, and is released by the kernel if we crash.
    _lock: UdpSocket,
}

impl Port {
    /// Finds and reserves a port that nothing listens on.
    pub fn reserve() -> Result<Self> {
        Self::search(RANGE, Self::lock)
    }

    /// Reserves a port, and the one 10,000 above it for a Cluster's bus.
    pub fn reserve_with_bus() -> Result<(Self, Self)> {
        Self::search(RANGE.start..RANGE.end - BUS_OFFSET, |port| {
            Self::lock(port).zip(Self::lock(port + BUS_OFFSET))
        })
    }

    fn search<T>(range: Range<u16>, reserve: impl Fn(u16) -> Option<T>) -> Result<T> {
        std::iter::repeat_with(|| fastrand::u16(range.clone()))
            .take(200)
            .find_map(reserve)
            .with_context(|| format!("found no free loopback port in {range:?}"))
    }

    fn lock(port: u16) -> Option<Self> {
        let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let lock = UdpSocket::bind(addr).ok()?;
        TcpListener::bind(addr).is_ok().then_some(Self { addr, _lock: lock })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.addr.port()
    }

    /// The port on 127.0.0.1.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}
