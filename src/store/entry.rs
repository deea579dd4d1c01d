//! One answer, with the stamp that is checked whenever it is handed out.

use crate::{
    clock::{AtomicMoment, Moment},
    policy::{Expiry, Name},
};
use std::{
    num::NonZeroU16,
    sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The pause after a load that neither replaced its entry nor failed for its key, such as a rejected one.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The fields that a hit reads come first, so that they share cache lines.
#[repr(C)]
pub struct Entry<K, V> {
    pub key: K,
    /// Only an entry that marks its key as uncacheable can be without one.
    pub value: Option<V>,
    pub kind: EntryKind,
    /// The [route](crate::telemetry::RouteLabel) under which its hits are counted. The first hit finds it out.
    pub route: AtomicU8,
    /// Its copy in Redis, if it has one.
    pub copy: Option<CopyId>,
    pub weight: u32,
    pub activity: Activity,
    pub expiry: Expiry,
    pub stamp: Stamp,
    pub hash: u64,
}

impl<K, V> Entry<K, V> {
    /// If not, it takes its room among the absences.
    pub fn has_a_value(&self) -> bool {
        self.kind != EntryKind::Absence && self.value.is_some()
    }
}

/// Tells one copy of a key in Redis from the next. It is short so that it takes no room, as a clash costs only a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyId(NonZeroU16);

#[cfg(feature = "redis")]
impl CopyId {
    /// `token` is that of the lease under which the copy was loaded.
    pub fn of(token: u64) -> Self {
        Self(NonZeroU16::new(token as u16).unwrap_or(NonZeroU16::MAX))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Value,
    Absence,
    /// The key's last answer could not be shared, so its requests do not wait for each other.
    Uncacheable,
    /// As `Uncacheable`, but only time ends it: a neutral request was refused, and its caller had no second try.
    Refused,
}

impl EntryKind {
    /// Whether an entry of this kind can be served. The others only say how to treat their key.
    #[inline]
    pub fn is_an_answer(self) -> bool {
        matches!(self, Self::Value | Self::Absence)
    }
}

#[derive(Debug)]
pub struct Stamp {
    /// Twice the generation of its last check, and one more if that found it expired. The [table](super::table) owns it.
    pub(super) last_check: AtomicU64,
    /// When it was last known to be current: when its load, or its read from Redis, began.
    pub checked_at: Moment,
    /// The generation when its load began. The entry is valid while none of its names has a later mark.
    generation: u64,
    pub name: Name,
    pub tags: TagNames,
}

impl Stamp {
    pub fn new(name: Name, generation: u64, checked_at: Moment) -> Self {
        let last_check = AtomicU64::new(generation * 2);
        Self { last_check, checked_at, generation, name, tags: TagNames::default() }
    }

    /// The same stamp with other tags. It has not been checked.
    pub fn with_tags(&self, tags: TagNames) -> Self {
        Self { tags, ..Self::new(self.name, self.generation, self.checked_at) }
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }
}

/// Most entries have no tags, so this takes one word, where a boxed slice takes two.
#[derive(Clone, Debug, Default)]
pub struct TagNames(Option<Box<Box<[Name]>>>);

impl TagNames {
    pub fn new(names: Box<[Name]>) -> Self {
        Self((!names.is_empty()).then(|| Box::new(names)))
    }

    #[inline]
    pub fn as_slice(&self) -> &[Name] {
        self.0.as_deref().map_or(&[], |names| names)
    }
}

/// What changes while an entry is in memory.
pub struct Activity {
    /// Before this, a fresh hit need not think about a refresh.
    pub next_refresh_check: AtomicMoment,
    /// Before this, no load replaces a stale entry. It is `Moment::MAX` during a refresh.
    retry_at: AtomicMoment,
    /// Set by the first hit that counts towards refreshing ahead.
    has_had_a_hit: AtomicBool,
    /// The [eviction policy](super::eviction) owns these three.
    pub(super) frequency: AtomicU8,
    pub(super) is_in_main_queue: AtomicBool,
    pub(super) position: AtomicU32,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            next_refresh_check: AtomicMoment::new(Moment::MIN),
            retry_at: AtomicMoment::new(Moment::MIN),
            has_had_a_hit: AtomicBool::new(false),
            frequency: AtomicU8::new(0),
            is_in_main_queue: AtomicBool::new(false),
            position: AtomicU32::new(0),
        }
    }
}

impl Activity {
    #[inline]
    pub fn may_refresh(&self, now: Moment) -> bool {
        now >= self.retry_at.get()
    }

    /// A refresh is under way, so hits need not try to start one.
    pub fn pause_refreshes(&self) {
        self.retry_at.set(Moment::MAX);
    }

    pub fn is_paused(&self) -> bool {
        self.retry_at.get() == Moment::MAX
    }

    pub fn resume_refreshes(&self) {
        self.retry_at.set(Moment::MIN);
    }

    /// Delays the next load, after one that did not replace this entry. `until` is the end of the key's backoff.
    pub fn back_off(&self, until: Option<Moment>, now: Moment) {
        self.retry_at.set(until.unwrap_or(now + RETRY_INTERVAL));
    }

    pub fn is_backing_off(&self, now: Moment) -> bool {
        !self.is_paused() && !self.may_refresh(now)
    }

    /// Counts a hit, and is true from the second on.
    pub fn count_hit_and_is_hot(&self) -> bool {
        self.has_had_a_hit.swap(true, Relaxed)
    }
}

#[cfg(test)]
impl Entry<u64, u64> {
    /// An entry whose value is its generation, fresh for an hour.
    pub fn for_test(key: u64, kind: EntryKind, weight: u32, generation: u64) -> std::sync::Arc<Self> {
        let now = Moment::now();
        std::sync::Arc::new(Self {
            key,
            // Keys that differ by a million have the same hash.
            hash: (key % 1_000_000).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            kind,
            route: AtomicU8::new(0),
            copy: None,
            value: Some(generation),
            stamp: Stamp::new(Name::ALL, generation, now),
            expiry: Expiry::exactly(now, Duration::from_secs(3600)),
            weight,
            activity: Activity::default(),
        })
    }
}
