//! The user, password and database of a connection. The first two may come from a callback, and change.

use crate::clock::Moment;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use redis::{ErrorKind, RedisConnectionInfo, RedisError, RedisResult};
use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};
use tower::BoxError;

/// Without credentials that work, the callback is called this often.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

pub type CredentialSource = dyn Fn() -> BoxFuture<'static, Result<(String, String), BoxError>> + Send + Sync;

pub struct Login {
    state: Mutex<LoginState>,
    rotation: Option<(Duration, Arc<CredentialSource>)>,
}

struct LoginState {
    settings: RedisConnectionInfo,
    /// The callback has given credentials, and Redis has not refused them.
    is_good: bool,
    /// The call of the callback that is under way.
    fetch: Option<Shared<BoxFuture<'static, ()>>>,
    /// When the last call began or, if it has ended, when that was.
    fetched_at: Moment,
    last_error: Option<String>,
}

impl Login {
    pub fn new(settings: RedisConnectionInfo) -> Self {
        let state =
            LoginState { settings, is_good: false, fetch: None, fetched_at: Moment::MIN, last_error: None };
        Self { state: Mutex::new(state), rotation: None }
    }

    /// A copy that does not wait for this one's call of the callback, whose runtime may be blocked.
    pub fn detached(&self) -> Self {
        let state = self.state.lock();
        let fetched_at = if state.is_good { state.fetched_at } else { Moment::MIN };
        let state = LoginState {
            settings: state.settings.clone(),
            fetch: None,
            fetched_at,
            last_error: None,
            ..*state
        };
        Self { state: Mutex::new(state), rotation: self.rotation.clone() }
    }

    pub fn set_credentials(&self, username: &str, password: &str) {
        let settings = &mut self.state.lock().settings;
        *settings = settings.clone().set_username(username).set_password(password);
    }

    pub fn rotate(&mut self, interval: Duration, source: Arc<CredentialSource>) {
        self.rotation = Some((interval.max(MIN_INTERVAL), source));
    }

    /// Signing in with `used` has failed. Unless the connection did, the callback is asked again soon.
    pub fn note_error(&self, used: &RedisConnectionInfo, error: &RedisError) {
        let mut state = self.state.lock();
        state.is_good &= error.is_io_error() || !has_same_credentials(&state.settings, used);
    }

    /// It waits for the callback only if the last credentials are of no use.
    pub async fn get(self: &Arc<Self>) -> RedisResult<RedisConnectionInfo> {
        if let Some(fetch) = self.fetch_if_due() {
            fetch.await;
        }
        let state = self.state.lock();
        match state.last_error.clone().filter(|_| !state.is_good) {
            Some(error) => {
                Err((ErrorKind::AuthenticationFailed, "the callback for credentials failed", error).into())
            }
            None => Ok(state.settings.clone()),
        }
    }

    /// Returns the call to wait for.
    fn fetch_if_due(self: &Arc<Self>) -> Option<Shared<BoxFuture<'static, ()>>> {
        let ((interval, _), mut state) = (self.rotation.as_ref()?, self.state.lock());
        let pause = match (&state.fetch, state.is_good) {
            (Some(fetch), _) if fetch.peek().is_none() => FETCH_TIMEOUT,
            (_, true) => *interval,
            (_, false) => MIN_INTERVAL,
        };
        if state.fetched_at.elapsed() >= pause {
            // It has a task of its own, since it may take longer than any attempt to connect.
            state.fetch = Some(tokio::spawn(self.clone().fetch()).map(drop).boxed().shared());
            state.fetched_at = Moment::now();
        }
        state.fetch.clone().filter(|_| !state.is_good)
    }

    async fn fetch(self: Arc<Self>) {
        let Some((_, source)) = &self.rotation else { return };
        let call = AssertUnwindSafe(async { source().await }).catch_unwind();
        let error = match tokio::time::timeout(FETCH_TIMEOUT, call).await {
            Ok(Ok(Ok((username, password)))) => {
                self.set_credentials(&username, &password);
                None
            }
            Ok(Ok(Err(error))) => Some(error.to_string()),
            Ok(Err(_)) => Some("it panicked".into()),
            Err(_) => Some("it timed out".into()),
        };
        let mut state = self.state.lock();
        if let Some(error) = error.as_ref().filter(|_| state.is_good && state.last_error.is_none()) {
            tracing::warn!(error, "the callback for Redis's credentials failed; the last ones stay in use");
        }
        state.is_good |= error.is_none();
        (state.fetch, state.fetched_at, state.last_error) = (None, Moment::now(), error);
    }
}

pub fn has_same_credentials(one: &RedisConnectionInfo, other: &RedisConnectionInfo) -> bool {
    (one.username(), one.password()) == (other.username(), other.password())
}
