//! When an entry is refreshed, and the bounds on refreshes that run or are planned.

use crate::{
    clock::Moment,
    policy::{Lifetime, Served},
    store::entry::{Entry, EntryKind},
};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
};

/// Past this many at once, stale values wait their turn.
const MAX_REFRESHES: usize = 1024;

/// How long a hot entry waits to try again, if there was no room to plan its refresh.
const PLAN_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefreshKind {
    Now,
    /// Just before it expires, even if no request comes then.
    Ahead,
}

#[inline(always)]
pub fn may_be_due<K, V>(entry: &Entry<K, V>, served: Served, now: Moment) -> bool {
    match served {
        Served::Memory => now >= entry.activity.next_refresh_check.get(),
        _ => entry.activity.may_refresh(now),
    }
}

/// The refresh for an entry that [may be due](may_be_due), if it is.
#[cold]
pub fn refresh_due<K, V>(
    entry: &Entry<K, V>,
    served: Served,
    now: Moment,
    lifetime: &Lifetime,
) -> Option<RefreshKind> {
    if served != Served::Memory {
        return Some(RefreshKind::Now);
    }
    let Entry { activity, expiry, .. } = entry;
    if entry.kind == EntryKind::Absence {
        activity.next_refresh_check.set(Moment::MAX);
        return None;
    }
    let ahead = lifetime.refresh_ahead > 0;
    if (ahead && now >= expiry.refresh_ahead_at())
        || expiry.refreshes_early(now, lifetime.beta, rand::random())
    {
        return activity.may_refresh(now).then_some(RefreshKind::Now);
    }
    // Each new entry must earn its own hits, so a key that has gone cold is refreshed once more and no further.
    if ahead && !activity.count_hit_and_is_hot() {
        return None;
    }
    activity.next_refresh_check.set(expiry.undisturbed_until(lifetime));
    ahead.then_some(RefreshKind::Ahead)
}

/// Keeps hits from starting a second refresh of an entry. If its load panics or is dropped, a later hit tries again.
pub struct RefreshPause<K, V>(Arc<Entry<K, V>>);

impl<K, V> RefreshPause<K, V> {
    pub fn new(entry: Arc<Entry<K, V>>) -> Self {
        entry.activity.pause_refreshes();
        Self(entry)
    }

    /// Lets the next hit start a refresh, without the backoff that a drop would begin.
    pub fn end(&self) {
        if self.0.activity.is_paused() {
            self.0.activity.resume_refreshes();
        }
    }
}

impl<K, V> Drop for RefreshPause<K, V> {
    fn drop(&mut self) {
        if self.0.activity.is_paused() {
            self.0.activity.back_off(None, Moment::now());
        }
    }
}

pub struct RefreshPlans<K, V> {
    running: Arc<Semaphore>,
    planned: Mutex<HashMap<K, PlannedRefresh<K, V>>>,
}

/// Dropping it stops its timer.
struct PlannedRefresh<K, V> {
    entry: Weak<Entry<K, V>>,
    timer: AbortHandle,
}

impl<K, V> Drop for PlannedRefresh<K, V> {
    fn drop(&mut self) {
        self.timer.abort();
    }
}

impl<K: Hash + Eq + Clone, V> RefreshPlans<K, V> {
    pub fn new() -> Self {
        Self { running: Arc::new(Semaphore::new(MAX_REFRESHES)), planned: Mutex::default() }
    }

    pub fn try_start(&self) -> Option<OwnedSemaphorePermit> {
        self.running.clone().try_acquire_owned().ok()
    }

    /// Calls `start_timer` for `entry`, unless it has a plan or `max_keys` other keys have one.
    pub fn plan(&self, entry: &Arc<Entry<K, V>>, max_keys: usize, start_timer: impl FnOnce() -> AbortHandle) {
        let mut planned = self.planned.lock();
        match planned.get(&entry.key) {
            Some(plan) if plan.entry.as_ptr() == Arc::as_ptr(entry) => {}
            None if planned.len() >= max_keys => {
                let next_check = &entry.activity.next_refresh_check;
                next_check.set(next_check.get().min(Moment::now() + PLAN_RETRY));
            }
            _ => {
                _ = planned.insert(
                    entry.key.clone(),
                    PlannedRefresh { entry: Arc::downgrade(entry), timer: start_timer() },
                )
            }
        }
    }

    /// Frees the place of `entry`'s plan, whose time has come.
    pub fn finish(&self, entry: &Arc<Entry<K, V>>) {
        let mut planned = self.planned.lock();
        if planned.get(&entry.key).is_some_and(|plan| plan.entry.as_ptr() == Arc::as_ptr(entry)) {
            planned.remove(&entry.key);
        }
    }

    pub fn cancel_unless(&self, is_current: impl Fn(&Entry<K, V>) -> bool) {
        self.planned.lock().retain(|_, plan| plan.entry.upgrade().is_some_and(|entry| is_current(&entry)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_keys_new_entry_takes_over_its_place_and_another_key_waits_for_a_free_one() {
        let plans = RefreshPlans::new();
        let [old, new, other] = [1, 1, 2].map(|key| Entry::for_test(key, EntryKind::Value, 1, 0));
        let gets_a_timer = |entry| {
            let mut started = false;
            plans.plan(entry, 1, || {
                started = true;
                tokio::spawn(async {}).abort_handle()
            });
            started
        };
        assert_eq!([&old, &old, &new, &other].map(gets_a_timer), [true, false, true, false]);
        plans.cancel_unless(|entry| entry.key == 2);
        assert!(gets_a_timer(&other));
    }
}
