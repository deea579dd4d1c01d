//! The users that are waiting for a ticket.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use crate::schedule::Ticket;

/// The least time between two requests that each need one more connection than ever before.
///
/// A connection costs several requests' work on both sides. Without this, one hiccup at a high rate
/// opens hundreds, which delays more answers, which opens thousands, and the run never recovers.
const GROWTH_INTERVAL: Duration = Duration::from_micros(400);
/// How much unused time for growth is saved up.
const GROWTH_BURST: Duration = Duration::from_millis(25);
/// A user whose answer has arrived is as good as idle, so it gets this many turns of the runtime to
/// come back before a new connection is opened: one to poll the sockets, and one to read them.
const TURNS_TO_READ_AN_ANSWER: u32 = 2;

type User = oneshot::Sender<Ticket>;

/// The user that came back last goes first. Under a healthy service a few users thus do all the
/// work: they stay in the processor's cache, and goose can batch their metrics.
pub(super) struct IdleUsers {
    state: Mutex<State>,
    returned: Notify,
}

struct State {
    /// One stack for each session, and none once the schedule is over.
    by_session: Vec<Vec<User>>,
    busy: usize,
    most_busy: usize,
    next_growth: Instant,
}

impl IdleUsers {
    /// All `users` count as busy until they join.
    pub fn new(users: usize, sessions: usize) -> Self {
        let by_session = (0..sessions).map(|_| Vec::new()).collect();
        let state = State { by_session, busy: users, most_busy: 0, next_growth: Instant::now() };
        Self { state: Mutex::new(state), returned: Notify::new() }
    }

    /// Joins the idle users at once. The ticket comes later, or an error at the end of the schedule.
    pub fn join(&self, session: usize) -> oneshot::Receiver<Ticket> {
        let (user, ticket) = oneshot::channel();
        let mut state = self.lock();
        state.busy -= 1;
        if let Some(stack) = state.by_session.get_mut(session) {
            stack.push(user);
        }
        self.returned.notify_one();
        ticket
    }

    /// Gives the ticket to a user of the session that its lot picks, or else to any.
    pub async fn assign(&self, ticket: Ticket) {
        for turn in 0.. {
            let may_grow = turn >= TURNS_TO_READ_AN_ANSWER;
            if let Some(user) = self.lock().take(ticket.lot, may_grow) {
                // Fails only while the load is being stopped.
                return drop(user.send(ticket));
            }
            if may_grow {
                let _ = timeout_at(Instant::now() + GROWTH_INTERVAL, self.returned.notified()).await;
            } else {
                yield_now().await;
            }
        }
    }

    pub fn dismiss(&self) {
        self.lock().by_session.clear();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

impl State {
    fn take(&mut self, lot: u32, may_grow: bool) -> Option<User> {
        if self.busy == self.most_busy {
            let now = Instant::now();
            if !may_grow || now < self.next_growth {
                return None;
            }
            self.next_growth = self.next_growth.max(now - GROWTH_BURST) + GROWTH_INTERVAL;
        }
        let stacks = &mut self.by_session;
        // The lot's low bits pick the node.
        let session = (lot >> 16) as usize % stacks.len();
        let user = stacks[session].pop().or_else(|| stacks.iter_mut().find_map(Vec::pop))?;
        self.busy += 1;
        self.most_busy = self.most_busy.max(self.busy);
        Some(user)
    }
}
