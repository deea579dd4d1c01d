//! A task that a cache needs for as long as it lives.
//!
//! The runtime that built the cache may be dropped, or never polled again, while another goes on using the cache.
//! So the task shows that it runs, and a caller who finds it stopped starts it again on its own runtime.

use crate::clock::{AtomicMoment, Moment};
use parking_lot::Mutex;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

const PULSE_INTERVAL: Duration = Duration::from_millis(500);
const LATE_AFTER: Duration = Duration::from_millis(1500);

/// The whole process may have stalled, so a task that is late gets this much more time.
const LAST_CHANCE: Duration = Duration::from_millis(500);

/// Dropping it ends the task.
pub struct BackgroundTask {
    pulse: Arc<Pulse>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

struct Pulse {
    runs_until: AtomicMoment,
    is_late: AtomicBool,
    /// How many tasks have been started. Only the last of them counts.
    starts: AtomicU64,
}

/// The task holds it, and so drops it when its runtime goes.
struct Running(Arc<Pulse>, u64);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.starts.load(Relaxed) == self.1 {
            self.0.runs_until.set(Moment::MIN);
        }
    }
}

impl BackgroundTask {
    pub fn new() -> Self {
        let pulse = Pulse {
            runs_until: AtomicMoment::new(Moment::MIN),
            is_late: AtomicBool::new(false),
            starts: AtomicU64::new(0),
        };
        Self { pulse: Arc::new(pulse), task: Mutex::new(None) }
    }

    /// Unless the task runs, this starts `task` on the caller's runtime, if there is one.
    #[inline]
    pub fn keep_running<F: Future<Output = ()> + Send + 'static>(
        &self,
        now: Moment,
        task: impl FnOnce() -> F,
    ) {
        if now >= self.pulse.runs_until.get() {
            self.start(now, task);
        }
    }

    #[cold]
    fn start<F: Future<Output = ()> + Send + 'static>(&self, now: Moment, task: impl FnOnce() -> F) {
        let Ok(runtime) = Handle::try_current() else { return };
        let mut current = self.task.lock();
        let runs_until = self.pulse.runs_until.get();
        if now < runs_until {
            return;
        }
        if runs_until != Moment::MIN && !self.pulse.is_late.swap(true, Relaxed) {
            return self.pulse.runs_until.raise(now + LAST_CHANCE);
        }
        self.pulse.is_late.store(false, Relaxed);
        let running = Running(self.pulse.clone(), self.pulse.starts.fetch_add(1, Relaxed) + 1);
        self.pulse.runs_until.set(now + LATE_AFTER);
        *current = None;
        let pulse = async move {
            let running = running;
            loop {
                tokio::time::sleep(PULSE_INTERVAL).await;
                running.0.is_late.store(false, Relaxed);
                running.0.runs_until.raise(Moment::now() + LATE_AFTER);
            }
        };
        let task = task();
        *current = Some(AbortOnDropHandle::new(runtime.spawn(async {
            tokio::select! {
                () = task => {}
                () = pulse => {}
            }
        })));
    }

    /// Ends the task for good.
    #[cfg(feature = "redis")]
    pub async fn stop(&self) {
        let task = {
            let mut current = self.task.lock();
            self.pulse.starts.fetch_add(1, Relaxed);
            self.pulse.runs_until.set(Moment::MAX);
            current.take()
        };
        if let Some(task) = task {
            task.abort();
            // A runtime that is not polled never reports the end.
            let _ = tokio::time::timeout(LATE_AFTER, task).await;
        }
    }
}
