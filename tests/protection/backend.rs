//! A backend that does what each request says and counts it, and ways to call it.

use futures_util::{FutureExt, future::BoxFuture};
use std::{
    io,
    ops::Deref,
    task::{Context, Poll},
    time::Duration,
};
use testkit::CallCounter;
use tokio::{task::JoinHandle, time::sleep};
use tower::{Service, ServiceExt};
use tower_stampede::Error;

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// How a call ends, and after how many milliseconds. It is not `Clone`, which no layer may ask for.
#[derive(Debug)]
pub enum Job {
    Succeed(u64),
    Fail(u64),
    Panic,
}

pub const HANG: Job = Job::Succeed(1_000_000_000);

#[derive(Clone, Debug, Default)]
pub struct Backend(CallCounter);

impl Deref for Backend {
    type Target = CallCounter;

    fn deref(&self) -> &CallCounter {
        &self.0
    }
}

impl Backend {
    pub fn work(&self, job: Job) -> BoxFuture<'static, io::Result<()>> {
        let in_flight = self.begin();
        async move {
            let _in_flight = in_flight;
            let (Job::Succeed(after) | Job::Fail(after)) = job else { panic!("as the test asked") };
            if after > 0 {
                sleep(ms(after)).await;
            }
            if matches!(job, Job::Fail(_)) { Err(io::Error::other("broken")) } else { Ok(()) }
        }
        .boxed()
    }
}

impl Service<Job> for Backend {
    type Response = ();
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<()>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, job: Job) -> Self::Future {
        self.work(job)
    }
}

pub type Answer = Result<(), Error>;

/// A backend behind some layers.
pub trait Stack:
    Service<Job, Response = (), Error = Error, Future: Send> + Clone + Send + Sync + 'static
{
    fn run(&self, job: Job) -> BoxFuture<'static, Answer> {
        self.clone().oneshot(job).boxed()
    }

    /// Starts a call on its own task, and lets it get as far as it can.
    async fn start(&self, job: Job) -> JoinHandle<Answer> {
        let call = tokio::spawn(self.run(job));
        tokio::task::yield_now().await;
        call
    }

    /// Makes `calls` calls at once, and counts those that were not rejected.
    async fn burst(&self, calls: usize, job: impl Fn() -> Job) -> usize {
        let answers = futures_util::future::join_all((0..calls).map(|_| tokio::spawn(self.run(job())))).await;
        answers
            .into_iter()
            .filter(|answer| !answer.as_ref().unwrap().as_ref().is_err_and(Error::is_rejection))
            .count()
    }
}

impl<S: Service<Job, Response = (), Error = Error, Future: Send> + Clone + Send + Sync + 'static> Stack
    for S
{
}

pub async fn cancel<T>(call: JoinHandle<T>) {
    call.abort();
    assert!(call.await.is_err_and(|error| error.is_cancelled()));
}
