//! The order of waiting calls. It shares nothing.

use super::adaptive::RouteId;
use crate::clock::Moment;
use std::collections::{BTreeMap, HashMap, hash_map::Entry};

/// In the order of admission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// It is part of a call that was admitted before, so it is never shed.
    Continuing,
    /// A caller whose route has [few waiters](Queue::is_minor_route), which an overloaded route must not starve.
    /// These callers and the others are admitted in turns, so that the reverse cannot happen either.
    MinorRoute,
    Caller,
    Background,
}

impl Priority {
    pub const ALL: [Self; 4] = [Self::Continuing, Self::MinorRoute, Self::Caller, Self::Background];
}

/// A position in the queue. The order of the fields is the order of admission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    priority: Priority,
    serial: u64,
    pub since: Moment,
    route: RouteId,
}

pub struct Queue<T> {
    waiters: BTreeMap<QueuePosition, T>,
    /// The number of waiters of each route that has any.
    route_counts: HashMap<RouteId, usize, foldhash::fast::RandomState>,
    serial: u64,
    was_minor_route_last: bool,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            waiters: BTreeMap::new(),
            route_counts: HashMap::default(),
            serial: 0,
            was_minor_route_last: false,
        }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Whether `route` has under half as many waiters as the average route.
    pub fn is_minor_route(&self, route: RouteId) -> bool {
        2 * self.route_counts.get(&route).unwrap_or(&0) * self.route_counts.len() < self.len()
    }

    pub fn push(&mut self, waiter: T, route: RouteId, priority: Priority, now: Moment) -> QueuePosition {
        *self.route_counts.entry(route).or_default() += 1;
        self.serial += 1;
        let position = QueuePosition { priority, serial: self.serial, since: now, route };
        self.waiters.insert(position, waiter);
        position
    }

    /// The next waiter to be admitted.
    pub fn peek(&self) -> Option<&T> {
        self.waiters.get(&self.find_next()?)
    }

    pub fn pop(&mut self) -> Option<T> {
        let position = self.find_next()?;
        self.was_minor_route_last = position.priority == Priority::MinorRoute;
        self.remove(position)
    }

    fn find_next(&self) -> Option<QueuePosition> {
        let first = *self.waiters.keys().next()?;
        let must_yield = first.priority == Priority::MinorRoute && self.was_minor_route_last;
        Some(must_yield.then(|| self.oldest(Priority::Caller)).flatten().unwrap_or(first))
    }

    pub fn oldest(&self, priority: Priority) -> Option<QueuePosition> {
        self.iterate_positions(priority).next()
    }

    pub fn newest(&self, priority: Priority) -> Option<QueuePosition> {
        self.iterate_positions(priority).next_back()
    }

    /// Removes the waiters of the routes for which `is_selected` holds.
    pub fn remove_routes(&mut self, is_selected: impl Fn(RouteId) -> bool) -> Vec<T> {
        self.route_counts.retain(|&route, _| !is_selected(route));
        self.waiters
            .extract_if(.., |position, _| is_selected(position.route))
            .map(|(_, waiter)| waiter)
            .collect()
    }

    pub fn remove(&mut self, position: QueuePosition) -> Option<T> {
        let waiter = self.waiters.remove(&position)?;
        match self.route_counts.entry(position.route) {
            Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
            count => _ = count.and_modify(|count| *count -= 1),
        }
        Some(waiter)
    }

    fn iterate_positions(&self, priority: Priority) -> impl DoubleEndedIterator<Item = QueuePosition> {
        let position = |serial| QueuePosition { priority, serial, since: Moment::MIN, route: 0 };
        self.waiters.range(position(0)..position(u64::MAX)).map(|(position, _)| *position)
    }
}
