//! From an address to open streams.

use futures_util::future::{BoxFuture, select_ok, try_join_all};
use redis::ConnectionAddr;
use std::{io, net::SocketAddr};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub type Stream = Box<dyn Socket>;
pub type Resolver = dyn Fn(String, u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync;

#[derive(Default)]
pub struct Dialer {
    /// In place of the system's.
    pub resolver: Option<Box<Resolver>>,
    #[cfg(feature = "tls-no-provider")]
    pub tls: Option<super::tls::Tls>,
}

impl Dialer {
    /// Opens `N` streams to one and the same server, and returns its IP address if it has one.
    pub async fn dial<const N: usize>(
        &self,
        address: &ConnectionAddr,
    ) -> io::Result<([Stream; N], Option<SocketAddr>)> {
        let (streams, peer): (Vec<Stream>, _) = match address {
            ConnectionAddr::Tcp(host, port) => {
                let peers = self.resolve(host, *port).await?;
                let first =
                    select_ok(peers.into_iter().map(|peer| Box::pin(TcpStream::connect(peer)))).await?.0;
                let peer = first.peer_addr()?;
                let others = try_join_all((1..N).map(|_| TcpStream::connect(peer))).await?;
                let streams = [first].into_iter().chain(others).map(|stream| self.prepare(host, stream));
                (try_join_all(streams).await?, Some(peer))
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                let streams = try_join_all((0..N).map(|_| tokio::net::UnixStream::connect(path))).await?;
                (streams.into_iter().map(|stream| Box::new(stream) as Stream).collect(), None)
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok((streams.try_into().unwrap_or_else(|_| unreachable!("there are N streams")), peer))
    }

    /// True if the name of `address` now leads elsewhere than to `peer`.
    pub async fn has_moved(&self, address: &ConnectionAddr, peer: SocketAddr) -> bool {
        let ConnectionAddr::Tcp(host, port) = address else { return false };
        let is_peer = |found: &SocketAddr| {
            (found.ip().to_canonical(), found.port()) == (peer.ip().to_canonical(), peer.port())
        };
        self.resolve(host, *port).await.is_ok_and(|found| !found.iter().any(is_peer))
    }

    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let peers = match &self.resolver {
            Some(resolver) => resolver(host.into(), port).await?,
            None => tokio::net::lookup_host((host, port)).await?.collect(),
        };
        if peers.is_empty() { Err(io::Error::other(format!("{host} has no address"))) } else { Ok(peers) }
    }

    #[cfg_attr(not(feature = "tls-no-provider"), allow(unused_variables))]
    async fn prepare(&self, host: &str, stream: TcpStream) -> io::Result<Stream> {
        stream.set_nodelay(true)?;
        #[cfg(feature = "tls-no-provider")]
        if let Some(tls) = &self.tls {
            return Ok(Box::new(tls.connect(host, stream).await?));
        }
        Ok(Box::new(stream))
    }
}
