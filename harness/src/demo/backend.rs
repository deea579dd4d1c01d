//! A backend that suffers as a database does: it has a finite pool, gets slower when it is
//! crowded, and finishes calls whose caller has left.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::futures::OwnedNotified;
use tokio::sync::{Notify, Semaphore};

use super::{ABSENT_PREFIX, BROKEN_PREFIX, Demo, SEARCH_PREFIX, SLOW_PREFIX};
use crate::recording::Reading;
use crate::scenario::HungCalls;

/// A queue of this many pools makes every call twice as slow.
const CROWD: f64 = 10.0;
const WORST_SLOWDOWN: f64 = 3.0;

pub enum Call {
    /// A read on behalf of the cache. Only these count as calls and as calls in flight.
    Load {
        path: String,
        node: Option<usize>,
    },
    Write {
        path: String,
    },
    Report,
}

pub enum Reply {
    Version(u64),
    Absent,
    Failed,
}

#[derive(Clone, Copy, Default)]
pub enum Health {
    #[default]
    Normal,
    /// Calls take this long before any crowding.
    Slow(Duration),
    /// Calls fail at once.
    Down,
    /// These calls hold no connection, and fail when the health next changes. The others are normal.
    Hung(HungCalls),
}

pub struct Backend {
    pool: Semaphore,
    pool_size: usize,
    latency: Duration,
    slow_latency: Duration,
    has_broken_paths: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    health: Health,
    /// The calls that this health has affected.
    calls_in_this_health: u64,
    health_changed: Arc<Notify>,
    /// Writes so far, by path.
    writes: HashMap<String, u64>,
    /// Calls of every kind, queued or running.
    crowd: usize,
    loads_in_flight: usize,
    /// The node that began the latest load.
    latest_node: Option<usize>,
    since_reading: Tally,
}

#[derive(Default)]
struct Tally {
    loads: u64,
    most_loads_in_flight: usize,
    delivered: u64,
}

impl Backend {
    pub fn new(demo: &Demo) -> Self {
        Self {
            pool: Semaphore::new(demo.backend_pool.0),
            pool_size: demo.backend_pool.0,
            latency: demo.backend_latency.0,
            slow_latency: demo.slow_latency.unwrap_or(demo.backend_latency).0,
            has_broken_paths: demo.broken_paths,
            state: Mutex::default(),
        }
    }

    /// Dropping the future does not stop the work.
    pub async fn call(self: Arc<Self>, call: Call) -> Reply {
        let work = tokio::spawn(Arc::clone(&self).work(call));
        let reply = work.await.unwrap_or(Reply::Failed);
        if !matches!(reply, Reply::Failed) {
            self.state().since_reading.delivered += 1;
        }
        reply
    }

    /// Returns how many calls the previous health affected.
    pub fn set_health(&self, health: Health) -> u64 {
        let mut state = self.state();
        state.health = health;
        state.health_changed.notify_waiters();
        std::mem::take(&mut state.calls_in_this_health)
    }

    /// A node that is in the middle of a load.
    pub fn leader(&self) -> Option<usize> {
        let state = self.state();
        state.latest_node.filter(|_| state.loads_in_flight > 0)
    }

    /// What has happened since the last reading.
    pub fn take_reading(&self) -> Reading {
        let mut state = self.state();
        let tally = std::mem::take(&mut state.since_reading);
        state.since_reading.most_loads_in_flight = state.loads_in_flight;
        let capacity = self.pool_size as f64 / self.latency.as_secs_f64();
        Reading {
            calls: Some(tally.loads as f64),
            in_flight: Some(tally.most_loads_in_flight as f64),
            useful_seconds: Some(tally.delivered as f64 / capacity),
            gap: None,
        }
    }

    async fn work(self: Arc<Self>, call: Call) -> Reply {
        let (health, hang) = self.state().arrive(&call);
        if let Some(hang) = hang {
            hang.await;
            self.state().loads_in_flight -= 1;
            return Reply::Failed;
        }
        let is_under = |prefix| matches!(&call, Call::Load { path, .. } if path.starts_with(prefix));
        let reply = match health {
            _ if self.has_broken_paths && is_under(BROKEN_PREFIX) => Reply::Failed,
            Health::Normal | Health::Hung(_) if is_under(SLOW_PREFIX) => {
                self.serve(&call, self.slow_latency).await
            }
            Health::Normal | Health::Hung(_) => self.serve(&call, self.latency).await,
            Health::Slow(latency) => self.serve(&call, latency).await,
            Health::Down => Reply::Failed,
        };
        self.state().leave(&call);
        reply
    }

    /// A read sees the data as of its start, and a write commits at its end, so they can race.
    async fn serve(&self, call: &Call, latency: Duration) -> Reply {
        let _connection = self.pool.acquire().await;
        let queued = self.state().crowd.saturating_sub(self.pool_size);
        let slowdown = 1.0 + queued as f64 / (CROWD * self.pool_size as f64);
        let busy = tokio::time::sleep(latency.mul_f64(slowdown.min(WORST_SLOWDOWN)));
        match call {
            Call::Load { path, .. } => {
                let writes = self.state().writes.get(path).copied().unwrap_or(0);
                busy.await;
                match path.starts_with(ABSENT_PREFIX) {
                    true => Reply::Absent,
                    false => Reply::Version(1 + writes),
                }
            }
            Call::Write { path } => {
                busy.await;
                let mut state = self.state();
                let writes = state.writes.entry(path.clone()).or_default();
                *writes += 1;
                Reply::Version(1 + *writes)
            }
            Call::Report => {
                busy.await;
                Reply::Version(1)
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

impl State {
    /// Also returns the future that a hung call waits for.
    fn arrive(&mut self, call: &Call) -> (Health, Option<OwnedNotified>) {
        let is_hung = self.should_hang(call);
        self.crowd += usize::from(!is_hung);
        self.calls_in_this_health += u64::from(is_hung || !matches!(self.health, Health::Hung(_)));
        if let Call::Load { node, .. } = call {
            self.latest_node = *node;
            self.loads_in_flight += 1;
            let tally = &mut self.since_reading;
            tally.loads += 1;
            tally.most_loads_in_flight = tally.most_loads_in_flight.max(self.loads_in_flight);
        }
        (self.health, is_hung.then(|| Arc::clone(&self.health_changed).notified_owned()))
    }

    fn should_hang(&self, call: &Call) -> bool {
        let (Health::Hung(hung_calls), Call::Load { path, node }) = (self.health, call) else { return false };
        match hung_calls {
            HungCalls::Call => self.calls_in_this_health == 0,
            HungCalls::Node => *node == Some(0),
            HungCalls::Route => path.starts_with(SEARCH_PREFIX),
        }
    }

    fn leave(&mut self, call: &Call) {
        self.crowd -= 1;
        self.loads_in_flight -= usize::from(matches!(call, Call::Load { .. }));
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;
    use tokio::time::{Instant, sleep};

    use super::*;

    fn start_loads(count: usize) -> (Arc<Backend>, JoinSet<Reply>) {
        let backend = Arc::new(Backend::new(&Demo::default()));
        let load = |_| {
            let (path, node) = ("/a".to_owned(), None);
            Arc::clone(&backend).call(Call::Load { path, node })
        };
        let callers = (0..count).map(load).collect();
        (backend, callers)
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_gets_less_done_than_a_full_pool() {
        let start = Instant::now();
        start_loads(16).1.join_all().await;
        assert_eq!(start.elapsed(), Duration::from_millis(80));

        // At full speed these would take 20 rounds of 80 ms.
        let start = Instant::now();
        start_loads(320).1.join_all().await;
        assert!(start.elapsed() > Duration::from_millis(2500));
    }

    #[tokio::test(start_paused = true)]
    async fn abandoned_calls_keep_it_busy_and_count_for_nothing() {
        let (backend, callers) = start_loads(32);
        sleep(Duration::from_millis(10)).await;
        drop(callers);
        sleep(Duration::from_millis(10)).await;
        assert_eq!(backend.take_reading().calls, Some(32.0));

        sleep(Duration::from_secs(1)).await;
        let reading = backend.take_reading();
        assert_eq!(reading.in_flight, Some(32.0));
        assert_eq!(reading.useful_seconds, Some(0.0));
        assert_eq!(backend.take_reading().in_flight, Some(0.0));
    }
}
