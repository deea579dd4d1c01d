//! What goes wrong short of an outage. Each kind is counted, and logged with its cure at most once a minute.

use crate::{clock::Moment, telemetry::RedisStats};
use parking_lot::Mutex;
use std::{fmt::Display, time::Duration};

const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Problem {
    Error,
    MissedBudget,
    UnusableValue,
    Repair,
    Gap,
    Reset,
    Overflow,
}

impl Problem {
    fn advice(self) -> &'static str {
        match self {
            Self::Error => {
                "Redis failed a command, so a value may not have been shared; if it is full, raise `maxmemory` or set \
                 `maxmemory-policy volatile-lru`, and if it refuses a command, check the user's rights; after a failover, a flush or a stall this passes"
            }
            Self::MissedBudget => {
                "Redis did not answer within the budget, so this node went on without it; look at its load and \
                 SLOWLOG, or raise `redis_budget`"
            }
            Self::UnusableValue => {
                "a value cannot be shared through Redis, and is loaded instead; after a change of its type this \
                 passes, and otherwise make it come back from serde as it went in"
            }
            Self::Repair => {
                "Redis has gone back to an earlier state, so this node sends the lost invalidations again; expect \
                 that after a failover to a lagging replica, or a restart from an old snapshot"
            }
            Self::Gap => {
                "this node has missed invalidations, so its memory stays fresh only for `fresh_while_cut_off`; \
                 unless it was cut off for long, keep Redis from evicting the log with an LRU policy"
            }
            Self::Reset => {
                "Redis has been emptied or rolled back too far, so its entries are disowned and memory stays fresh \
                 only for `fresh_while_cut_off`; a replica or persistence avoids that on a restart"
            }
            Self::Overflow => {
                "too many invalidations are waiting for Redis, so one of everything takes their place; invalidate \
                 a tag instead of its many keys"
            }
        }
    }
}

pub struct Problems {
    cache: String,
    /// For each kind, its count and when it may next be logged.
    kinds: Mutex<[(u64, Moment); Problem::Overflow as usize + 1]>,
}

impl Problems {
    pub fn new(cache: &str) -> Self {
        Self { cache: cache.into(), kinds: Mutex::new([(0, Moment::MIN); _]) }
    }

    pub fn report(&self, problem: Problem, cause: impl Display) {
        let (now, mut kinds) = (Moment::now(), self.kinds.lock());
        let (count, next_log) = &mut kinds[problem as usize];
        *count += 1;
        if now >= *next_log {
            *next_log = now + LOG_INTERVAL;
            let count = *count;
            drop(kinds);
            tracing::warn!(cache = self.cache, %cause, count, "{}", problem.advice());
        }
    }

    /// The counts alone.
    pub fn stats(&self) -> RedisStats {
        let [errors, missed_budgets, unusable_values, repairs, gaps, resets, overflows] =
            self.kinds.lock().map(|(count, _)| count);
        RedisStats {
            errors,
            missed_budgets,
            unusable_values,
            repairs,
            gaps,
            resets,
            overflows,
            ..RedisStats::default()
        }
    }
}
