//! How long a request waits for Redis.
//!
//! Only time in which Redis seems sick is charged. While a reply is slow to come, the partition syncs on another
//! connection. If Redis answers that at its usual pace, the reply is merely large or in a queue, and the wait is free.

use super::{partition::Partition, problems::Problem};
use crate::clock::{Moment, TIMER_ERROR};
use std::{pin::pin, time::Duration};
use tokio::time::timeout_at;

/// The most that a request waits for a healthy Redis, on top of its budget.
const MAX_FREE_WAIT: Duration = Duration::from_secs(1);

/// What is left of the budget is spent in this many steps, with a sync after each.
const STEPS: u32 = 3;
const MIN_STEP: Duration = Duration::from_millis(5);

/// While the node's own tasks wait in line, an exchange with Redis waits each time that it changes tasks. That is not
/// Redis's fault.
const HANDOVERS: u32 = 4;

pub struct Budget {
    left: Duration,
    deadline: Moment,
}

impl Budget {
    pub fn new(budget: Duration) -> Self {
        Self { left: budget, deadline: Moment::now() + budget + MAX_FREE_WAIT }
    }

    /// `None` if the budget runs out, or the link goes down, before `call` ends.
    pub async fn wait<T>(&mut self, partition: &Partition, call: impl Future<Output = T>) -> Option<T> {
        let (mut call, step) = (pin!(call), (self.left / STEPS).max(MIN_STEP));
        let (mut now, mut ended) = (Moment::now(), None);
        let mut healthy_until = now;
        loop {
            let answer_due = {
                let pace = partition.pace.lock();
                healthy_until = healthy_until.max(pace.healthy_until());
                healthy_until + pace.round_trip()
            };
            if ended.is_some() {
                self.left = self.left.saturating_sub(now.since(answer_due));
                return ended;
            }
            let deadline = (answer_due + self.left).min(self.deadline);
            if now >= deadline {
                partition
                    .shared
                    .problems
                    .report(Problem::MissedBudget, format_args!("{:?}", partition.shared.budget));
                return None;
            }

            let wake_at = deadline.min(now + step);
            ended = timeout_at(wake_at.instant(), &mut call).await.ok();
            now = Moment::now();
            let lag = now.since(wake_at + TIMER_ERROR);
            healthy_until = now.min(healthy_until + lag * HANDOVERS);
            self.deadline = self.deadline + lag;
            if ended.is_none() {
                if partition.state.borrow().is_down() {
                    return None;
                }
                partition.sync_soon.notify_one();
            }
        }
    }
}
