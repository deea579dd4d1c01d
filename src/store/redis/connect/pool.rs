//! The connections that caches share: one `T` for each address.

use super::connection::within;
use crate::clock::Moment;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use redis::{ConnectionAddr, RedisError, RedisResult};
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Another attempt starts beside the earlier ones this often. So a slow connection gets its time, and a server that
/// returns just after a lost SYN is still in use within a second.
const NEXT_ATTEMPT_AFTER: Duration = Duration::from_millis(700);

/// For this long a failed attempt stands for everyone's.
const FAILURE_LIFETIME: Duration = Duration::from_millis(100);

pub trait Pooled {
    fn is_closed(&self) -> bool;
}

/// It is locked while its connection is being made.
type PoolSlot<T> = Arc<tokio::sync::Mutex<PoolSlotState<T>>>;

enum PoolSlotState<T> {
    Empty,
    Open(Arc<T>),
    Failed(RedisError, Moment),
}

pub struct Pool<T>(Mutex<Vec<(ConnectionAddr, PoolSlot<T>)>>);

impl<T: Pooled> Pool<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub async fn get<F: Future<Output = RedisResult<T>>>(
        &self,
        address: &ConnectionAddr,
        connect: impl Fn() -> F,
    ) -> RedisResult<Arc<T>> {
        let slot = self.slot(address);
        let get = async {
            let mut slot = slot.lock().await;
            match &*slot {
                PoolSlotState::Open(open) if !open.is_closed() => return Ok(open.clone()),
                PoolSlotState::Failed(error, at) if at.elapsed() < FAILURE_LIFETIME => {
                    return Err(error.clone());
                }
                _ => *slot = PoolSlotState::Empty,
            }
            let made = first_to_end(connect).await.map(Arc::new);
            *slot = made
                .clone()
                .map_or_else(|error| PoolSlotState::Failed(error, Moment::now()), PoolSlotState::Open);
            made
        };
        let got = within(CONNECT_TIMEOUT, get).await;
        if got.as_ref().is_err_and(RedisError::is_timeout) {
            // Its lock may be held by a task that is never polled again.
            self.0.lock().retain(|(_, known)| !Arc::ptr_eq(known, &slot));
        }
        // A server that cannot be reached may be gone for good, and its address given to another.
        self.remove_if(
            |slot| matches!(slot, PoolSlotState::Failed(_, at) if at.elapsed() >= FAILURE_LIFETIME),
        );
        got
    }

    pub fn addresses(&self) -> Vec<ConnectionAddr> {
        self.0.lock().iter().map(|(address, _)| address.clone()).collect()
    }

    pub fn close_unused(&self) {
        self.remove_if(|slot| !matches!(slot, PoolSlotState::Open(open) if Arc::strong_count(open) > 1));
    }

    /// Those who have a connection keep it.
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn remove_if(&self, is_useless: impl Fn(&PoolSlotState<T>) -> bool) {
        let is_idle = |slot: &PoolSlot<T>| Arc::strong_count(slot) == 1;
        self.0
            .lock()
            .retain(|(_, slot)| !(is_idle(slot) && slot.try_lock().is_ok_and(|slot| is_useless(&slot))));
    }

    fn slot(&self, address: &ConnectionAddr) -> PoolSlot<T> {
        let mut slots = self.0.lock();
        if let Some((_, slot)) = slots.iter().find(|(known, _)| known == address) {
            return slot.clone();
        }
        slots.push_mut((address.clone(), Arc::new(PoolSlotState::Empty.into()))).1.clone()
    }
}

async fn first_to_end<F: Future>(attempt: impl Fn() -> F) -> F::Output {
    let mut attempts = FuturesUnordered::new();
    loop {
        attempts.push(attempt());
        tokio::select! {
            biased;
            Some(ended) = attempts.next() => return ended,
            () = sleep(NEXT_ATTEMPT_AFTER) => {}
        }
    }
}
