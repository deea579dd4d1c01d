//! A primary that holds partitions, and the three connections to it.

use super::{
    connection::{Connection, SILENCE, TRANSFER_TIMEOUT, spawn_guarded, within},
    dialer::Dialer,
    login::{Login, has_same_credentials},
    pool::Pooled,
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use redis::{
    ConnectionAddr, InfoDict, RedisConnectionInfo, RedisResult,
    aio::{MultiplexedConnection, PubSub, PubSubSink, PubSubStream},
};
use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::sync::{
    OnceCell,
    mpsc::{self, Receiver, Sender, error::TrySendError},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// How often the server's name, the credentials, its figures and the idle connections are looked at.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// A partition that is further behind on its messages loses some, and asks the log instead.
const MAX_MESSAGES: usize = 256;

type Listeners = Mutex<HashMap<Vec<u8>, Vec<Sender<Vec<u8>>>>>;

pub struct Server {
    pub address: ConnectionAddr,
    /// For heartbeats and renewals, which must not wait behind large values.
    pub control: MultiplexedConnection,
    pub data: MultiplexedConnection,
    /// Set once the server has the scripts.
    pub has_scripts: OnceCell<()>,
    /// Redis limits what it buffers for a subscribed connection, so no value goes over this one.
    subscriber: PubSubSink,
    listeners: Arc<Listeners>,
    has_refused_to_subscribe: AtomicBool,
    info: Arc<Mutex<Option<ServerInfo>>>,
    retired: CancellationToken,
    _connections: [Connection; 2],
    _tasks: [AbortOnDropHandle<()>; 2],
}

#[derive(Clone, Copy)]
pub struct ServerInfo {
    pub evicted_keys: u64,
    pub fragmentation: f64,
}

impl Server {
    pub async fn connect(
        dialer: &Arc<Dialer>,
        login: &Arc<Login>,
        address: &ConnectionAddr,
    ) -> RedisResult<Self> {
        let (settings, retired) = (login.get().await?, CancellationToken::new());
        let ([control, data, subscriber], peer) = dialer.dial(address).await?;
        let (control, data, subscriber) = tokio::try_join!(
            Connection::open(control, &settings, retired.clone()),
            Connection::open(data, &settings, retired.clone()),
            PubSub::new(&settings, subscriber),
        )
        .inspect_err(|error| login.note_error(&settings, error))?;
        let ((subscriber, messages), listeners, info) = (subscriber.split(), Arc::default(), Arc::default());
        let checks = Checks {
            dialer: dialer.clone(),
            login: login.clone(),
            address: (address.clone(), peer),
            signed_in_with: settings,
            has_warned: false,
            connections: [control.redis.clone(), data.redis.clone()],
            subscriber: subscriber.clone(),
            info: Some(Arc::downgrade(&info)),
        };
        Ok(Self {
            address: address.clone(),
            control: control.redis.clone(),
            data: data.redis.clone(),
            _tasks: [
                spawn_guarded(deliver(messages, Arc::clone(&listeners)), &retired),
                spawn_guarded(checks.run(), &retired),
            ],
            _connections: [control, data],
            has_scripts: OnceCell::new(),
            has_refused_to_subscribe: AtomicBool::new(false),
            subscriber,
            listeners,
            info,
            retired,
        })
    }

    /// Messages only shorten waits, so a user who may not subscribe gets none and is served by polling.
    pub async fn subscribe(&self, channel: &str) -> RedisResult<Receiver<Vec<u8>>> {
        let (listener, messages) = mpsc::channel(MAX_MESSAGES);
        {
            let mut listeners = self.listeners.lock();
            listeners.retain(|_, listeners| {
                listeners.retain(|listener| !listener.is_closed());
                !listeners.is_empty()
            });
            listeners.entry(channel.into()).or_default().push(listener);
        }
        match self.subscriber.clone().subscribe(channel).await {
            Err(error) if error.code().is_none_or(|code| code != "NOPERM" && code != "ERR") => {
                return Err(error);
            }
            Err(error) if !self.has_refused_to_subscribe.swap(true, Relaxed) => {
                tracing::warn!(%error, "polling Redis, as this user may not subscribe; grant it `&stampede:*`");
            }
            _ => {}
        }
        Ok(messages)
    }

    /// `None` if the server refuses `INFO`.
    pub fn info(&self) -> Option<ServerInfo> {
        *self.info.lock()
    }

    /// Makes the partitions that use it connect again. Commands that are under way go on.
    pub fn retire(&self) {
        self.retired.cancel();
    }

    pub async fn retired(&self) {
        self.retired.cancelled().await;
    }
}

impl Pooled for Server {
    fn is_closed(&self) -> bool {
        self.retired.is_cancelled()
    }
}

impl AsRef<MultiplexedConnection> for Server {
    fn as_ref(&self) -> &MultiplexedConnection {
        &self.data
    }
}

async fn deliver(mut messages: PubSubStream, listeners: Arc<Listeners>) {
    while let Some(message) = messages.next().await {
        if let Some(listeners) = listeners.lock().get_mut(message.get_channel_name().as_bytes()) {
            let send = |listener: &Sender<_>| listener.try_send(message.get_payload_bytes().to_vec());
            listeners.retain(|listener| !matches!(send(listener), Err(TrySendError::Closed(_))));
        }
    }
}

/// What keeps a server's connections good over a long time.
struct Checks {
    dialer: Arc<Dialer>,
    login: Arc<Login>,
    /// As it was named, and as it was reached.
    address: (ConnectionAddr, Option<SocketAddr>),
    signed_in_with: RedisConnectionInfo,
    has_warned: bool,
    connections: [MultiplexedConnection; 2],
    subscriber: PubSubSink,
    /// `None` once the server has refused `INFO`.
    info: Option<Weak<Mutex<Option<ServerInfo>>>>,
}

impl Checks {
    /// Ends when the connections should be made anew.
    async fn run(mut self) {
        loop {
            self.read_info().await;
            tokio::time::sleep(CHECK_INTERVAL).await;
            let has_moved = match &self.address {
                (address, Some(peer)) => self.dialer.has_moved(address, *peer).await,
                (_, None) => false,
            };
            if has_moved {
                return tracing::info!(redis = %self.address.0, "the name leads elsewhere now; connecting again");
            }
            // No heartbeat goes over these two, and a NAT drops a connection that is idle.
            let data =
                within(TRANSFER_TIMEOUT, redis::cmd("PING").exec_async(&mut self.connections[1])).await;
            let subscriber = within(TRANSFER_TIMEOUT, self.subscriber.ping::<()>()).await;
            let is_dead =
                [data, subscriber].iter().any(|ping| ping.as_ref().is_err_and(|error| error.is_io_error()));
            if is_dead || self.sign_in_again().await.is_err() {
                return;
            }
        }
    }

    async fn read_info(&mut self) {
        let Some(latest) = self.info.as_ref().and_then(Weak::upgrade) else { return };
        match within(SILENCE, redis::cmd("INFO").query_async::<InfoDict>(&mut self.connections[0])).await {
            Ok(info) => {
                *latest.lock() = Some(ServerInfo {
                    evicted_keys: info.get("evicted_keys").unwrap_or_default(),
                    fragmentation: info.get("mem_fragmentation_ratio").unwrap_or_default(),
                });
            }
            Err(error) if matches!(error.code(), Some("NOPERM" | "ERR")) => self.info = None,
            Err(_) => {}
        }
    }

    /// A server may close a connection whose token has run out. The subscriber cannot sign in again. If the
    /// server closes it, all three connections are made again.
    async fn sign_in_again(&mut self) -> RedisResult<()> {
        let Ok(Ok(new)) = tokio::time::timeout(SILENCE, self.login.get()).await else { return Ok(()) };
        if !has_same_credentials(&new, &self.signed_in_with) {
            let mut sign_in = redis::cmd("AUTH");
            sign_in.arg(new.username()).arg(new.password());
            for connection in &mut self.connections {
                match within(TRANSFER_TIMEOUT, sign_in.exec_async(connection)).await {
                    Err(error) if error.is_io_error() => return Err(error),
                    // The connection keeps the rights that it had.
                    Err(error) => {
                        if !std::mem::replace(&mut self.has_warned, true) {
                            tracing::warn!(%error, "Redis refuses the new credentials; check their callback");
                        }
                        self.login.note_error(&new, &error);
                        return Ok(());
                    }
                    Ok(()) => {}
                }
            }
            (self.signed_in_with, self.has_warned) = (new, false);
        }
        Ok(())
    }
}
