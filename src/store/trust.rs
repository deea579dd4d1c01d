//! How long memory stays fresh when this node may have missed invalidations.
//!
//! Trust is a lease that each sync renews. So it also ends if no task gets to notice that Redis is out of reach, as in
//! a process that is paused.

use crate::clock::{self, AtomicMoment, Moment};
use parking_lot::RwLock;
use std::time::Duration;

const MAX_CLOSED_GAPS: usize = 8;

/// However short the grace is, a sync is good for this long, unless the link is known to be down.
const MIN_LEASE: Duration = Duration::from_secs(2);

/// A time for which this node has no record of the fleet's invalidations.
#[derive(Clone, Copy)]
struct Gap {
    since: Moment,
    until: Moment,
}

#[derive(Clone, Copy)]
struct PartitionTrust {
    synced_at: Moment,
    /// The link is down, and catching up may yet fill the gap.
    is_cut_off: bool,
}

#[derive(Default)]
struct Gaps {
    partitions: Vec<PartitionTrust>,
    /// These are never filled.
    closed: Vec<Gap>,
}

impl Gaps {
    /// The start of the earliest closed gap that ends after `moment`.
    fn first_closed_after(&self, moment: Moment) -> Moment {
        self.closed.iter().filter(|gap| moment < gap.until).map(|gap| gap.since).min().unwrap_or(Moment::MAX)
    }
}

pub struct Trust {
    grace_nanos: i64,
    gaps: RwLock<Gaps>,
    // These follow from `gaps`, so that hits need not take the lock.
    /// The end of the last gap. An open one has no end.
    whole_since: AtomicMoment,
    closed_until: AtomicMoment,
    /// The last sync of the partition that is furthest behind. Without Redis it is the end of time.
    synced_at: AtomicMoment,
}

impl Trust {
    pub fn new(grace: Duration) -> Self {
        Self {
            grace_nanos: clock::nanos(grace),
            gaps: RwLock::default(),
            whole_since: AtomicMoment::new(Moment::MIN),
            closed_until: AtomicMoment::new(Moment::MIN),
            synced_at: AtomicMoment::new(Moment::MAX),
        }
    }

    /// Whether this node knows of no gap since `moment`.
    #[inline]
    pub fn is_whole_since(&self, moment: Moment) -> bool {
        moment >= self.whole_since.get()
    }

    /// Whether this node has heard of every invalidation from `since` until about `now`.
    pub fn is_informed(&self, since: Moment, now: Moment) -> bool {
        self.is_whole_since(since) && now < self.synced_at.get() + MIN_LEASE
    }

    /// When an entry that was current at `checked_at` stops counting as fresh, unless a sync comes first.
    #[inline(always)]
    pub fn cap(&self, checked_at: Moment, hash: u64) -> Moment {
        let synced_at = self.synced_at.get();
        if self.is_whole_since(checked_at) {
            if synced_at == Moment::MAX {
                return Moment::MAX;
            }
            return synced_at.max(checked_at).plus_nanos(self.grace(hash).max(clock::nanos(MIN_LEASE)));
        }
        std::hint::cold_path();
        synced_at.max(checked_at).plus_nanos(self.grace(hash)).min(self.lasting_cap(checked_at, hash))
    }

    /// Whether a load that began at `checked_at` is too old for a request that starts `now`, as after a pause.
    pub fn has_lapsed(&self, checked_at: Moment, hash: u64, now: Moment) -> bool {
        now >= checked_at + MIN_LEASE && now >= self.cap(checked_at, hash)
    }

    /// The part of [`cap`](Self::cap) that no sync can lift.
    #[inline]
    pub fn lasting_cap(&self, checked_at: Moment, hash: u64) -> Moment {
        if checked_at >= self.closed_until.get() {
            return Moment::MAX;
        }
        std::hint::cold_path();
        self.gaps.read().first_closed_after(checked_at).max(checked_at).plus_nanos(self.grace(hash))
    }

    /// `hash` spreads entries over the second half of the grace, so that a long outage does not expire them together.
    #[inline]
    fn grace(&self, hash: u64) -> i64 {
        self.grace_nanos - self.grace_nanos / 512 * i64::from(hash as u8)
    }

    pub fn cut_off(&self, partition: usize, synced_at: Moment) {
        self.set(partition, PartitionTrust { synced_at, is_cut_off: true });
    }

    /// The partition has read all that its log had `at` that time.
    pub fn synced(&self, partition: usize, at: Moment) {
        self.set(partition, PartitionTrust { synced_at: at, is_cut_off: false });
    }

    /// This node will never learn what was invalidated from `since` until now.
    pub fn add_gap(&self, since: Moment) {
        self.change(|gaps| {
            gaps.closed.push(Gap { since, until: Moment::now() });
            if gaps.closed.len() > MAX_CLOSED_GAPS {
                let oldest = gaps.closed.remove(0);
                gaps.closed[0].since = gaps.closed[0].since.min(oldest.since);
            }
        });
    }

    fn set(&self, partition: usize, trust: PartitionTrust) {
        self.change(|Gaps { partitions, .. }| {
            partitions.resize(partitions.len().max(partition + 1), trust);
            partitions[partition] = trust;
        });
    }

    fn change(&self, change: impl FnOnce(&mut Gaps)) {
        let mut gaps = self.gaps.write();
        change(&mut gaps);
        let closed_until = gaps.closed.iter().map(|gap| gap.until).max().unwrap_or(Moment::MIN);
        let is_cut_off = gaps.partitions.iter().any(|partition| partition.is_cut_off);
        let synced_at = gaps.partitions.iter().map(|partition| partition.synced_at).min();
        self.closed_until.set(closed_until);
        self.whole_since.set(if is_cut_off { Moment::MAX } else { closed_until });
        self.synced_at.set(synced_at.unwrap_or(Moment::MAX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(30);

    #[test]
    fn trust_lasts_from_the_last_sync_or_the_load_whether_or_not_the_link_is_known_to_be_down() {
        let (trust, now) = (Trust::new(GRACE), Moment::now());
        for set in [Trust::synced, Trust::cut_off] {
            set(&trust, 0, now);
            trust.synced(1, now + GRACE);
            assert_eq!(trust.cap(now - GRACE * 5, 0), now + GRACE);
            assert_eq!(trust.cap(now + GRACE, 0), now + GRACE * 2);
        }
        trust.synced(0, now + GRACE * 9);
        assert_eq!(trust.cap(now - GRACE * 5, 0), now + GRACE * 2);
    }

    #[test]
    fn no_grace_at_all_still_leaves_a_connected_node_its_hits() {
        let (trust, now) = (Trust::new(Duration::ZERO), Moment::now());
        trust.synced(0, now);
        assert_eq!(trust.cap(now, 0), now + MIN_LEASE);
        trust.cut_off(0, now);
        assert_eq!(trust.cap(now, 0), now);
    }

    #[test]
    fn later_gaps_never_extend_an_earlier_cap() {
        let (trust, start) = (Trust::new(GRACE), Moment::now() - GRACE * 100);
        for gap in 0..20 {
            trust.add_gap(start + GRACE * gap);
            assert_eq!(trust.cap(start, 0), start + GRACE);
        }
        assert_eq!(trust.cap(Moment::now(), 0), Moment::MAX);
    }
}
