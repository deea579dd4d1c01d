//! What a node remembers of invalidations, beside its [table](super::table).

use crate::{
    clock::Moment,
    policy::{Change, Name},
};
use moka::{policy::EvictionPolicy, sync::Cache as BoundedMap};
use parking_lot::Mutex;
use std::{collections::HashMap, hash::Hash, sync::OnceLock, time::Duration};

/// How long `invalidate_at` keeps older versions from being stored.
pub const MIN_VERSION_LIFETIME: Duration = Duration::from_secs(60);

/// How many minimum versions, and how many observed tokens, a node remembers.
const MAX_REMEMBERED: u64 = 100_000;

#[derive(Default)]
pub struct Invalidations {
    /// Each with the time at which it ends.
    min_versions: OnceLock<BoundedMap<Name, (u64, Moment)>>,
    observed_tokens: OnceLock<BoundedMap<(Change, u64), ()>>,
    /// When each is to be made a second time.
    repeats: Mutex<HashMap<LocalChange, Moment>>,
}

/// An invalidation that this node makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LocalChange {
    pub change: Change,
    /// Its key's [alias](super::table::InvalidationTable::alias), if it needs one.
    pub alias: Option<Name>,
}

impl From<Change> for LocalChange {
    fn from(change: Change) -> Self {
        Self { change, alias: None }
    }
}

fn bounded_map<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static>() -> BoundedMap<K, V> {
    BoundedMap::builder().max_capacity(MAX_REMEMBERED).eviction_policy(EvictionPolicy::lru()).build()
}

impl Invalidations {
    pub fn raise_min_version(&self, name: Name, version: u64, now: Moment) {
        self.min_versions.get_or_init(bounded_map).entry(name).and_upsert_with(|old| {
            let current = old.map(|old| old.into_value()).filter(|&(_, until)| now < until);
            (current.map_or(version, |(current, _)| current.max(version)), now + MIN_VERSION_LIFETIME)
        });
    }

    pub fn min_version(&self, name: Name, now: Moment) -> Option<u64> {
        let (version, until) = self.min_versions.get()?.get(&name)?;
        (now < until).then_some(version)
    }

    /// Calls `apply` unless the token has been observed before. Another thread that sees it known finds it applied.
    pub fn observe(&self, token: (Change, u64), apply: impl FnOnce()) {
        let observed = self.observed_tokens.get_or_init(bounded_map);
        if observed.get(&token).is_none() {
            apply();
            observed.insert(token, ());
        }
    }

    /// True if the change had no repeat yet, and so needs a timer. Otherwise this only moves its time.
    pub fn schedule_repeat(&self, change: LocalChange, due: Moment) -> bool {
        self.repeats.lock().insert(change, due).is_none()
    }

    /// Ends the repeat that was `due`, and returns the time of the next if the change has been made again since.
    pub fn next_repeat(&self, change: LocalChange, due: Moment) -> Option<Moment> {
        let mut repeats = self.repeats.lock();
        let later = repeats.get(&change).copied().filter(|&later| later > due);
        if later.is_none() {
            repeats.remove(&change);
        }
        later
    }

    pub fn take_repeats(&self) -> impl Iterator<Item = LocalChange> + use<> {
        std::mem::take(&mut *self.repeats.lock()).into_keys()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minimum_version_only_rises_until_it_ends() {
        let (invalidations, name, now) = (Invalidations::default(), Name(2), Moment::now());
        invalidations.raise_min_version(name, 7, now);
        invalidations.raise_min_version(name, 5, now);
        assert_eq!(
            [now, now + MIN_VERSION_LIFETIME].map(|now| invalidations.min_version(name, now)),
            [Some(7), None]
        );
    }

    #[test]
    fn a_change_has_one_timer_however_often_it_is_made() {
        let (invalidations, change, first) = (
            Invalidations::default(),
            LocalChange::from(Change::of_all(crate::policy::Strength::Expire)),
            Moment::now(),
        );
        let second = first + Duration::from_secs(1);
        assert_eq!([first, second].map(|due| invalidations.schedule_repeat(change, due)), [true, false]);
        assert_eq!([first, second].map(|due| invalidations.next_repeat(change, due)), [Some(second), None]);
        assert_eq!(invalidations.take_repeats().count(), 0);
    }
}
