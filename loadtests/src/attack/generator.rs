//! The task that keeps the schedule, and what each goose user does.

use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use goose::client::GooseClientBuilder;
use goose::config::GooseConfiguration;
use goose::prelude::*;
use tokio::sync::Semaphore;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, sleep, sleep_until};

use super::Overloaded;
use super::pauses::Pauses;
use super::users::IdleUsers;
use crate::client::{Client, Session};
use crate::schedule::Ticket;
use crate::{Sample, Targets, Workload};

const SPARE_USERS: f64 = 1.2;
/// About as many connections as one address can have to a port. Beyond it, tickets wait and lag.
const MAX_USERS: usize = 30_000;
/// goose empties its tables just after it has launched the last user.
const GOOSE_RESET: Duration = Duration::from_millis(50);
const LOGINS_AT_ONCE: usize = 4;
/// A generator that is this far behind will not catch up.
const HOPELESS_LAG: Duration = Duration::from_secs(5);

/// What the users share.
pub(super) struct Generator {
    workload: Workload,
    client: Client,
    users: usize,
    idle: IdleUsers,
    sessions: Vec<OnceLock<Arc<Session>>>,
    logins: Semaphore,
    /// Gets a permit from each user that is ready for a ticket.
    ready: Semaphore,
    start: OnceLock<Instant>,
    pauses: Pauses,
    samples: mpsc::Sender<Sample>,
    /// The first one. Later ones follow from it.
    failure: Mutex<Option<anyhow::Error>>,
}

impl Generator {
    pub fn new(workload: Workload, targets: Arc<Targets>, samples: mpsc::Sender<Sample>) -> Result<Self> {
        let script = &workload.script;
        let waiting = workload.peak_rate() * workload.deadline.as_secs_f64() * SPARE_USERS;
        let users = (waiting as usize).min(MAX_USERS) + script.kinds.len() + script.sessions() + 8;
        Ok(Self {
            client: Client::new(Arc::clone(script), workload.deadline, targets)?,
            users,
            idle: IdleUsers::new(users, script.sessions()),
            sessions: (0..script.sessions()).map(|_| OnceLock::new()).collect(),
            logins: Semaphore::new(LOGINS_AT_ONCE),
            ready: Semaphore::new(0),
            start: OnceLock::new(),
            pauses: Pauses::new(),
            samples,
            failure: Mutex::default(),
            workload,
        })
    }

    /// Tells `started` when the schedule begins, and returns goose's tables at its end.
    pub async fn run(self, started: mpsc::Sender<std::time::Instant>) -> Result<String> {
        let this = Arc::new(self);
        let shared = Arc::clone(&this);
        tokio::spawn(async move { shared.pauses.watch().await });
        let shared = Arc::clone(&this);
        tokio::spawn(async move {
            shared.note(shared.keep_schedule(started).await);
            shared.idle.dismiss();
        });
        let shared = Arc::clone(&this);
        let work = Transaction::new(Arc::new(move |user| {
            let this = Arc::clone(&shared);
            Box::pin(async move {
                this.work(user).await;
                // goose ends once every user has signed off. Its `iterations` setting would do
                // this for us, but prints to standard output.
                if let Some(goose) = &user.shutdown_channel {
                    let _ = goose.send(user.weighted_users_index);
                }
                Ok(())
            })
        }));
        let metrics = GooseAttack::initialize_with_config(configuration(this.users))?
            .set_client_builder_without_cookies(GooseClientBuilder::new().without_cookies())?
            .register_scenario(scenario!("schedule").register_transaction(work.set_on_start()))
            .execute()
            .await?;
        let failure = this.failure.lock().expect("no holder panics").take();
        failure.map_or_else(|| Ok(metrics.to_string()), Err)
    }

    async fn keep_schedule(&self, started: mpsc::Sender<std::time::Instant>) -> Result<()> {
        let tickets = self.workload.tickets();
        self.ready.acquire_many(self.users.try_into()?).await?.forget();
        if self.has_failed() {
            return Ok(());
        }
        sleep(GOOSE_RESET).await;
        let start = *self.start.get_or_init(Instant::now);
        started.send(start.into_std())?;
        for ticket in tickets.take_while(|_| !self.has_failed()) {
            let ticket = ticket?;
            let due = start + ticket.due;
            match Instant::now().checked_duration_since(due) {
                None => sleep_until(due).await,
                Some(lag) => {
                    let behind = || format!("fell {HOPELESS_LAG:?} behind its schedule; use a release build");
                    ensure!(lag < HOPELESS_LAG, Overloaded(behind()));
                    // The users need their turn too.
                    consume_budget().await;
                }
            }
            self.idle.assign(ticket).await;
        }
        Ok(())
    }

    async fn work(&self, user: &mut GooseUser) {
        // goose would print every failed request with its URL, in which there may be a secret.
        log::set_max_level(log::LevelFilter::Off);
        user.client = self.client.http.clone();
        let number = user.weighted_users_index;
        // The futures that send are boxed, as most users never get to use them.
        if let Some(session) = self.sessions.get(number) {
            let _turn = self.logins.acquire().await;
            if !self.has_failed() {
                let started = Box::pin(self.client.start_session(user, number)).await;
                self.note(started.map(|started| drop(session.set(Arc::new(started)))));
            }
        }
        let session = number % self.sessions.len();
        let mut next = self.idle.join(session);
        self.ready.add_permits(1);
        while let Ok(ticket) = next.await {
            let sent = Box::pin(self.send(user, session, &ticket)).await;
            self.note(sent);
            next = self.idle.join(session);
        }
    }

    async fn send(&self, user: &mut GooseUser, session: usize, ticket: &Ticket) -> Result<()> {
        let unstarted = "a ticket came before the start";
        if user.get_session_data::<Arc<Session>>().is_none() {
            user.set_session_data(Arc::clone(self.sessions[session].get().context(unstarted)?));
        }
        let due = *self.start.get().context(unstarted)? + ticket.due;
        let mut sample = self.client.send(user, ticket, due).await?;
        sample.lag = sample.lag.max(self.pauses.delay_since(due));
        Ok(self.samples.send(sample)?)
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.lock().expect("no holder panics").get_or_insert(error);
        }
    }

    fn has_failed(&self) -> bool {
        self.failure.lock().expect("no holder panics").is_some()
    }
}

fn configuration(users: usize) -> GooseConfiguration {
    let mut configuration = GooseConfiguration::default();
    // goose insists on a host. Each request names its own node.
    configuration.host = Some("http://127.0.0.1".into());
    configuration.users = Some(users);
    configuration.increase_rate = Some("1000000".into());
    configuration.quiet = 1;
    configuration.no_telnet = true;
    configuration.no_print_metrics = true;
    configuration.no_transaction_metrics = true;
    configuration.no_scenario_metrics = true;
    configuration.no_percentiles_over_time = true;
    configuration
}
