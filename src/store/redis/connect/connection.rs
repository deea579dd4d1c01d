//! One connection for commands, and the times for which it may be silent. It speaks RESP2, which every server does.

use super::{dialer::Stream, pool::Pooled};
use redis::{AsyncConnectionConfig, RedisConnectionInfo, RedisResult, aio::MultiplexedConnection};
use std::{io, time::Duration};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// A server that takes longer over a small command is taken for dead.
pub const SILENCE: Duration = Duration::from_secs(1);

/// The same for a command that may carry values, or wait behind them.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn within<T>(timeout: Duration, call: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(timeout, call)
        .await
        .unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))
}

/// Spawns `task`, and cancels `ended` when the task returns, panics or is aborted.
pub fn spawn_guarded(
    task: impl Future<Output = ()> + Send + 'static,
    ended: &CancellationToken,
) -> AbortOnDropHandle<()> {
    let guard = ended.clone().drop_guard();
    AbortOnDropHandle::new(tokio::spawn(async move {
        task.await;
        drop(guard);
    }))
}

/// Dropping it closes it, for its clones too.
pub struct Connection {
    pub redis: MultiplexedConnection,
    pub closed: CancellationToken,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// It cancels `closed` when it ends.
    pub async fn open(
        stream: Stream,
        login: &RedisConnectionInfo,
        closed: CancellationToken,
    ) -> RedisResult<Self> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(1024);
        let (redis, driver) = MultiplexedConnection::new_with_config(login, stream, config).await?;
        Ok(Self { redis, _driver: spawn_guarded(driver, &closed), closed })
    }
}

impl Pooled for Connection {
    fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }
}
