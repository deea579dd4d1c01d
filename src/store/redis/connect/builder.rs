//! The public face of a link, and its settings.

use super::{
    dialer::Dialer,
    link::Link,
    pool::Pool,
    topology::Topology,
    url::{self, RedisUrl},
};
#[cfg(feature = "tls-no-provider")]
use super::{
    tls::{Tls, TlsSettings},
    url::Security,
};
use crate::error::ConfigError;
use futures_util::{FutureExt, TryFutureExt};
use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};
use tower::BoxError;

/// A way to reach Redis that several caches can share. Clones share its connections.
///
/// | Layout | URL |
/// |---|---|
/// | Standalone | `redis://[user:password@]host[:port][/db]` |
/// | Unix socket | `unix:///path[?db=0&user=name&pass=password]` |
/// | Sentinel | `redis+sentinel://[user:password@]host:port,host:port/service[/db][?sentinel_password=password]` |
/// | Cluster | `redis+cluster://[user:password@]host:port,host:port` |
///
/// `rediss` in place of `redis` means TLS, and `#insecure` at its end accepts any certificate. TLS, Sentinel and
/// Cluster each need the cargo feature of that name.
///
/// ```no_run
/// # use tower_stampede::{Cache, RedisLink};
/// # #[tokio::main] async fn main() -> Result<(), tower_stampede::ConfigError> {
/// let link = RedisLink::new("redis://127.0.0.1:6379")?;
/// let pages = Cache::http("pages").redis_link(&link).build();
/// let rates = Cache::http("rates").redis_link(&link).build();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisLink(pub(crate) Arc<Link>);

impl RedisLink {
    /// Checks `url`. Nothing connects until a cache uses the link, and an unreachable Redis is never an error.
    ///
    /// # Errors
    /// If the URL is malformed, or needs a cargo feature that is off.
    pub fn new(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::builder(url)?.build()
    }

    /// Starts from `url`, for credentials and certificates to be added.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn builder(url: impl AsRef<str>) -> Result<RedisLinkBuilder, ConfigError> {
        Ok(RedisLinkBuilder {
            url: url::parse(url.as_ref())?,
            dialer: Dialer::default(),
            #[cfg(feature = "tls-no-provider")]
            tls: TlsSettings::default(),
        })
    }
}

impl fmt::Debug for RedisLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RedisLink({})", self.0.topology.layout)
    }
}

/// The settings of a [`RedisLink`] that are better kept out of a URL.
#[must_use]
pub struct RedisLinkBuilder {
    url: RedisUrl,
    dialer: Dialer,
    #[cfg(feature = "tls-no-provider")]
    tls: TlsSettings,
}

impl RedisLinkBuilder {
    /// Signs in as an ACL user, or with `"default"` by password alone. Neither needs percent-encoding.
    pub fn credentials(self, username: &str, password: &str) -> Self {
        self.url.login.set_credentials(username, password);
        self
    }

    /// Signs in with the user and password that `fetch` returns, such as an IAM or Entra token.
    ///
    /// It is called before the first connection, again after each `interval`, and once a second while Redis refuses
    /// the last ones. One call runs at a time, for at most 30 s. Open connections sign in again within 10 s.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let link = tower_stampede::RedisLink::builder("redis://cache.internal")?
    ///     .rotating_credentials(Duration::from_secs(60), || async {
    ///         let password = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///         Ok::<_, std::io::Error>(("app".to_owned(), password.trim().to_owned()))
    ///     })
    ///     .build()?;
    /// # Ok::<_, tower_stampede::ConfigError>(())
    /// ```
    pub fn rotating_credentials<F, E>(
        mut self,
        interval: Duration,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.url.login.rotate(interval, Arc::new(move || fetch().err_into().boxed()));
        self
    }

    /// Signs in to the sentinels, which have users of their own.
    ///
    /// ```
    /// let link = tower_stampede::RedisLink::builder("redis+sentinel://sentinel-1:26379,sentinel-2:26379/shop")?
    ///     .credentials("app", "for the primary")
    ///     .sentinel_credentials("watcher", "for the sentinels")
    ///     .build()?;
    /// # Ok::<_, tower_stampede::ConfigError>(())
    /// ```
    #[cfg(feature = "sentinel")]
    pub fn sentinel_credentials(self, username: &str, password: &str) -> Self {
        if let super::topology::Layout::Sentinel { login, .. } = &self.url.layout {
            login.set_credentials(username, password);
        }
        self
    }

    /// How many hash slots of a Cluster each cache spreads over. The default is 16; use several per primary.
    /// Nodes share entries and invalidations only if they agree on it.
    #[cfg(feature = "cluster")]
    pub fn partitions(mut self, count: usize) -> Self {
        if let super::topology::Layout::Cluster { partitions, .. } = &mut self.url.layout {
            *partitions = count;
        }
        self
    }

    /// Finds the addresses of a host and port with `resolve`, in place of the system's resolver.
    ///
    /// It is asked for the hosts in the URL and for those that servers announce, so it can lead past a NAT. Either
    /// resolver is asked again every 5 s, and the link follows a name that has moved.
    ///
    /// ```
    /// // The containers announce their own addresses, and have their ports published on this machine.
    /// let link = tower_stampede::RedisLink::builder("redis://redis-1:7001")?
    ///     .resolver(|_host, port| async move { Ok(vec![([127, 0, 0, 1], port).into()]) })
    ///     .build()?;
    /// # Ok::<_, tower_stampede::ConfigError>(())
    /// ```
    pub fn resolver<F>(mut self, resolve: impl Fn(String, u16) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        self.dialer.resolver = Some(Box::new(move |host, port| resolve(host, port).boxed()));
        self
    }

    /// Trusts the certificates in `pem` instead of the system's.
    #[cfg(any(feature = "tls", feature = "tls-no-provider"))]
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.roots = Some(pem.into());
        self
    }

    /// Presents this certificate chain and key, both in PEM, to a server that asks for one.
    #[cfg(any(feature = "tls", feature = "tls-no-provider"))]
    pub fn client_certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls.identity = Some((chain.into(), key.into()));
        self
    }

    /// Accepts any certificate, as `#insecure` in the URL does. The traffic is encrypted, but whoever can intercept it
    /// can pose as the server.
    #[cfg(any(feature = "tls", feature = "tls-no-provider"))]
    pub fn danger_accept_any_certificate(mut self) -> Self {
        self.tls.accepts_any_certificate = true;
        self
    }

    /// Checks the settings. Nothing connects until a cache uses the link.
    ///
    /// # Errors
    /// If a certificate or the number of partitions is bad, or if TLS has no crypto provider.
    #[cfg_attr(not(feature = "tls-no-provider"), allow(unused_mut, unused_variables))]
    pub fn build(mut self) -> Result<RedisLink, ConfigError> {
        let RedisUrl { layout, login, security } = self.url;
        if !(1..=1024).contains(&layout.partitions()) {
            return Err(ConfigError::new("partitions", "must be from 1 to 1024"));
        }
        #[cfg(feature = "tls-no-provider")]
        if security != Security::Plain {
            self.tls.accepts_any_certificate |= security == Security::UnverifiedTls;
            self.dialer.tls = Some(Tls::new(self.tls, layout.addresses())?);
        } else if self.tls.roots.is_some() || self.tls.identity.is_some() || self.tls.accepts_any_certificate
        {
            return Err(ConfigError::new("certificate", "it needs a URL that begins with rediss"));
        }
        let (layout, dialer, login) = (Arc::new(layout), Arc::new(self.dialer), Arc::new(login));
        Ok(RedisLink(Arc::new(Link::new(Topology { layout, dialer, login, directory: Pool::new() }))))
    }
}

impl fmt::Debug for RedisLinkBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RedisLinkBuilder({})", self.url.layout)
    }
}
