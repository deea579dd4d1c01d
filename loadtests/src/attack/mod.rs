//! Drives goose in an open loop.
//!
//! A goose user waits for each answer before it asks again, so a stalled server would be sent less
//! and look better than it is. Here one task keeps the schedule instead. It hands each ticket to an
//! idle user when it is due, and there are enough users to wait out every deadline.

mod generator;
mod pauses;
mod users;

use std::fmt;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use tokio::sync::oneshot;

use self::generator::Generator;
use crate::{Sample, Targets, Workload};

/// A workload being sent, on threads of its own. Dropping it stops the load.
#[derive(Debug)]
pub struct Attack {
    start: Instant,
    samples: mpsc::Receiver<Sample>,
    /// `None` once it has been joined.
    thread: Option<JoinHandle<Result<String>>>,
    tables: Option<String>,
    _stop: oneshot::Sender<()>,
}

/// The error for a load that this machine cannot send. It says nothing about the service.
#[derive(Debug)]
pub struct Overloaded(pub(crate) String);

impl Attack {
    /// Starts the users and logs them in, and returns as the schedule begins.
    pub fn launch(workload: Workload, targets: Arc<Targets>) -> Result<Self> {
        let (sample_sender, samples) = mpsc::channel();
        let (start_sender, start) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        // Half of the cores at most, as the service under test runs on the same machine.
        let workers = std::thread::available_parallelism()?.get().div_ceil(2);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
        let thread = std::thread::spawn(move || {
            runtime.block_on(async {
                let generator = Generator::new(workload, targets, sample_sender)?;
                tokio::select! {
                    result = generator.run(start_sender) => result,
                    _ = stopped => Err(anyhow!("the load was stopped")),
                }
            })
        });
        match start.recv() {
            Ok(start) => Ok(Self { start, samples, thread: Some(thread), tables: None, _stop: stop }),
            Err(_) => join(thread).and(Err(anyhow!("goose ended before the load began"))),
        }
    }

    /// The moment from which [`Sample::due`] counts.
    pub fn start(&self) -> Instant {
        self.start
    }

    /// The requests that have ended since the last call.
    pub fn new_samples(&self) -> impl Iterator<Item = Sample> {
        self.samples.try_iter()
    }

    /// goose's own tables of metrics, once every request has ended.
    ///
    /// # Errors
    ///
    /// If the generator has given up.
    pub fn tables(&mut self) -> Result<Option<&str>> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            self.tables = Some(join(thread)?);
        }
        Ok(self.tables.as_deref())
    }
}

fn join(thread: JoinHandle<Result<String>>) -> Result<String> {
    (thread.join().ok()).context("the load generator panicked")?
}

impl fmt::Display for Overloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the load generator {}, or lower the rate", self.0)
    }
}

impl std::error::Error for Overloaded {}
