//! The invalidations that this node has yet to see in a partition's log, in the order in which they were made.

use crate::policy::{Change, Strength};
use std::collections::{HashMap, VecDeque};

/// A place in the queue. Once it [has been sent](Outbox::has_sent), so has everything before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Queued {
    ticket: Ticket,
    change: Change,
    /// The table's generation before it was made.
    generation: u64,
}

pub struct Outbox {
    capacity: usize,
    queue: VecDeque<Queued>,
    /// Each change's last ticket in the queue, and its minimum version.
    latest: HashMap<Change, (Ticket, Option<u64>)>,
    last: Ticket,
    /// Up to here changes may be on their way, so one that is made again must be sent again.
    taken: Ticket,
    sent: Ticket,
}

/// The changes for one call, each with its minimum version.
#[derive(Default)]
pub struct Page {
    pub changes: Vec<(Change, Option<u64>)>,
    through: Ticket,
}

/// The outbox was full. It now holds one invalidation of everything.
pub struct Overflowed;

impl Outbox {
    pub fn new(capacity: usize) -> Self {
        let none = Ticket::default();
        Self { capacity, queue: VecDeque::new(), latest: HashMap::new(), last: none, taken: none, sent: none }
    }

    pub fn push(
        &mut self,
        change: Change,
        min_version: Option<u64>,
        generation: u64,
    ) -> Result<(), Overflowed> {
        if let Some((ticket, highest)) = self.latest.get_mut(&change)
            && *ticket > self.taken
        {
            *highest = min_version.max(*highest);
            return Ok(());
        }
        if self.queue.len() >= self.capacity {
            let oldest = self.queue[0].generation;
            (self.queue, self.latest) = Default::default();
            return self.push(Change::of_all(Strength::Invalidate), None, oldest).and(Err(Overflowed));
        }
        self.last.0 += 1;
        self.queue.push_back(Queued { ticket: self.last, change, generation });
        let latest = self.latest.entry(change).or_default();
        *latest = (self.last, min_version.max(latest.1));
        Ok(())
    }

    /// The ticket for all that has been queued so far.
    pub fn ticket(&self) -> Ticket {
        self.last
    }

    pub fn has_sent(&self, ticket: Ticket) -> bool {
        self.sent >= ticket
    }

    /// Redis has every invalidation that this node made up to this generation. `None` if it has them all.
    pub fn sent_generation(&self) -> Option<u64> {
        self.queue.front().map(|oldest| oldest.generation)
    }

    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.latest.keys().copied()
    }

    /// The oldest changes. They stay until they are [confirmed](Self::confirm).
    pub fn first_page(&mut self, size: usize) -> Page {
        let queued = self.queue.iter().take(size);
        let through = queued.clone().next_back().map_or(self.sent, |last| last.ticket);
        let changes = queued.map(|queued| (queued.change, self.latest[&queued.change].1)).collect();
        self.taken = self.taken.max(through);
        Page { changes, through }
    }

    /// The node has read the page back from the log.
    pub fn confirm(&mut self, page: &Page) {
        self.sent = self.sent.max(page.through);
        while let Some(Queued { ticket, change, .. }) =
            self.queue.pop_front_if(|queued| queued.ticket <= self.sent)
        {
            if self.latest[&change].0 == ticket {
                self.latest.remove(&change);
            }
        }
        if self.queue.is_empty() {
            self.queue.shrink_to(64);
            self.latest.shrink_to(64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Digest;

    fn key(key: u128) -> Change {
        Change::of_key(Digest(key), Strength::Invalidate)
    }

    #[test]
    fn a_change_merges_with_one_that_waits_but_not_with_one_that_is_on_its_way() {
        let mut outbox = Outbox::new(10);
        assert!(outbox.push(key(2), Some(7), 0).is_ok() && outbox.push(key(2), Some(5), 1).is_ok());
        let page = outbox.first_page(10);
        assert_eq!(page.changes, [(key(2), Some(7))]);
        assert!(outbox.push(key(2), None, 2).is_ok());
        outbox.confirm(&page);
        assert_eq!((outbox.has_sent(outbox.ticket()), outbox.sent_generation()), (false, Some(2)));
    }

    #[test]
    fn a_full_outbox_becomes_one_invalidation_of_everything() {
        let mut outbox = Outbox::new(3);
        let overflowed = [2, 3, 4, 5].map(|number| outbox.push(key(number), None, number as u64).is_err());
        assert_eq!((overflowed, outbox.sent_generation()), ([false, false, false, true], Some(2)));
        assert_eq!(outbox.first_page(10).changes, [(Change::of_all(Strength::Invalidate), None)]);
    }
}
