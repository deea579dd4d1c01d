//! Admission: who holds a permit, and who gets the next one.
//!
//! While nobody waits, a call costs one atomic addition to enter and one to leave. A flag in the same word sends
//! both through the lock as soon as somebody does, so nobody is overtaken and no wake-up is lost.

mod queueing;
mod report;

pub use queueing::{Applicant, Origin, ShedReason};
pub use report::LimitState;

use self::queueing::{Verdicts, Waiter};
use super::{
    adaptive::{Adaptive, ArrivalCount, Ending, Exemptions, LimiterSample, RouteId, TICK, Tracked},
    pressure::{Level, Pressure},
    queue::{Priority, Queue, QueuePosition},
    rate::Rate,
    sampling::Sampling,
    settings::LimitSettings,
};
use crate::{
    background::BackgroundTask,
    cache::context::permits::PermitId,
    clock::Moment,
    layer::admission::{Handle, Recycled, Spare},
    signal::LoadInterest,
};
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::{
        Arc, Once,
        atomic::{
            AtomicU32, AtomicU64,
            Ordering::{AcqRel, Relaxed},
        },
    },
    thread::LocalKey,
    time::Duration,
};
use tokio::time::sleep;

/// Set in [`Limiter::word`] while entering needs the lock: see [`LimiterState::needs_lock`].
const LOCKED: u32 = 1 << 31;
const ARRIVAL: u64 = 1 << 32;

/// The adaptive limit looks through its calls no more often than this.
const REVIEW_INTERVAL: Duration = Duration::from_millis(1);

pub struct Limiter {
    pub settings: LimitSettings,
    id: u32,
    /// The lower half has the permits taken, plus [`LOCKED`]; a call that finds no room is counted until it has
    /// backed out. The upper half counts arrivals, and so numbers the calls.
    word: CachePadded<AtomicU64>,
    limit: AtomicU32,
    /// A call that finds room is timed if its number has none of these bits.
    untimed_bits: AtomicU32,
    state: CachePadded<Mutex<LimiterState>>,
    shed: AtomicU64,
    announced: Once,
    /// Publishes the gauges.
    reporter: BackgroundTask,
    /// Held by the one waiter that wakes up when the rate allows another call.
    pub rate_timer: tokio::sync::Mutex<()>,
}

struct LimiterState {
    queue: Queue<Waiter>,
    pressure: Pressure,
    rate: Option<Rate>,
    /// `None` while the limit is fixed or forced.
    adaptive: Option<Adaptive>,
    is_forced: bool,
    /// The limit has changed, and its gauge must be published once the lock is free.
    has_new_limit: bool,
    /// How often the limit has been forced or released. `adaptive` knows only the calls that began since.
    epoch: u32,
    sampling: Sampling,
    /// The moving mean of the timed calls.
    call_time: Option<Duration>,
    next_review: Moment,
    /// When the next upload may pass beyond twice the limit.
    next_excess: Moment,
    /// The permits that are lent to a call inside their own, each with the calls that wait to borrow it next.
    lent: HashMap<PermitId, VecDeque<QueuePosition>>,
}

thread_local!(static SPARE: Spare<Limiter> = const { Spare::new(None) });

impl Recycled for Limiter {
    const SPARE: &'static LocalKey<Spare<Self>> = &SPARE;
}

impl Limiter {
    pub fn new(settings: LimitSettings) -> Arc<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let adaptive = Adaptive::new(settings.range.clone(), settings.exempts_routes());
        let rate = settings.rate.map(|(calls, per)| Rate::new(calls, per));
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            word: AtomicU64::new(if rate.is_some() { LOCKED.into() } else { 0 }).into(),
            limit: AtomicU32::new(in_word(adaptive.limit())),
            untimed_bits: AtomicU32::new(0),
            state: Mutex::new(LimiterState {
                queue: Queue::new(),
                pressure: Pressure::new(Moment::MIN),
                rate,
                adaptive: settings.adapts().then_some(adaptive),
                is_forced: false,
                has_new_limit: false,
                epoch: 0,
                sampling: Sampling::new(),
                call_time: None,
                next_review: Moment::MIN,
                next_excess: Moment::MIN,
                lent: HashMap::new(),
            })
            .into(),
            shed: AtomicU64::new(0),
            announced: Once::new(),
            reporter: BackgroundTask::new(),
            rate_timer: tokio::sync::Mutex::new(()),
            settings,
        })
    }

    /// A permit, if there is room and nobody waits. The error is the id for the call to [apply](Self::apply) with.
    #[inline]
    pub fn try_enter(self: &Arc<Self>, route: impl FnOnce() -> RouteId) -> Result<Permit, PermitId> {
        let word = self.word.fetch_add(ARRIVAL + 1, AcqRel);
        let number = (word / ARRIVAL) as u32;
        let id = PermitId::new(self.id, number);
        if word as u32 >= self.limit.load(Relaxed) {
            self.leave();
            return Err(id);
        }
        let is_timed = number & self.untimed_bits.load(Relaxed) == 0;
        Ok(Permit { limiter: Handle::new(self), id, extra: is_timed.then(|| self.time(route())) })
    }

    #[cold]
    fn time(self: &Arc<Self>, route: RouteId) -> Box<Extra> {
        let (mut state, now) = (self.state.lock(), Moment::now());
        let stride = state.sampling.stride();
        let timing = state.start_timing(route, stride, self.arrivals(now));
        state.sampling.count_timed_call(now);
        if state.sampling.stride() != stride {
            self.untimed_bits.store(state.sampling.stride() - 1, Relaxed);
        }
        self.dispatch(state, Verdicts::new(), now);
        self.keep_reporting(now);
        Box::new(timing)
    }

    /// Fixes the limit at `calls`, or with `None` starts again from its settings.
    pub fn force(self: &Arc<Self>, calls: Option<usize>) {
        let mut state = self.state.lock();
        if calls.is_none() && !state.is_forced {
            return;
        }
        let adaptive = Adaptive::new(self.settings.range.clone(), self.settings.exempts_routes());
        self.limit.store(in_word(calls.unwrap_or(adaptive.limit())), Relaxed);
        state.adaptive = (calls.is_none() && self.settings.adapts()).then_some(adaptive);
        (state.is_forced, state.epoch) = (calls.is_some(), state.epoch.wrapping_add(1));
        self.dispatch(state, Verdicts::new(), Moment::now());
        self.publish_limit();
        match calls {
            Some(limit) => tracing::warn!(name = &*self.settings.name, limit, "the limit is forced"),
            None => tracing::warn!(name = &*self.settings.name, "the limit follows its settings again"),
        }
    }

    #[inline]
    pub(super) fn leave(self: &Arc<Self>) {
        if self.word.fetch_sub(1, AcqRel) as u32 & LOCKED != 0 {
            self.serve_queue();
        }
    }

    /// Takes over the adaptive limit, after a review if one is due.
    fn adapt(&self, state: &mut LimiterState, now: Moment) {
        let sample =
            (state.adaptive.is_some() && now >= state.next_review).then(|| self.take_sample(state, now));
        let Some(adaptive) = &mut state.adaptive else { return };
        if let Some(sample) = sample {
            adaptive.review(sample);
            state.next_review = now + REVIEW_INTERVAL;
        }
        let limit = in_word(adaptive.limit());
        if limit != self.limit.load(Relaxed) {
            self.limit.store(limit, Relaxed);
            state.has_new_limit = true;
        }
    }

    /// Shows the adaptive limit how late the caller's runtime runs its tasks, for as long as it wants to know.
    #[cold]
    fn start_ticks(self: &Arc<Self>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let tick = |limiter: Arc<Self>| {
            limiter.state.lock().adaptive.as_mut().is_some_and(|adaptive| adaptive.tick(Moment::now()))
        };
        let limiter = Arc::downgrade(self);
        runtime.spawn(async move {
            sleep(TICK).await;
            while limiter.upgrade().is_some_and(tick) {
                sleep(TICK).await;
            }
        });
    }

    fn take_sample(&self, state: &LimiterState, now: Moment) -> LimiterSample {
        let oldest = |priority| state.queue.oldest(priority).map(|position| position.since);
        LimiterSample {
            arrivals: self.arrivals(now),
            in_flight: self.in_flight(),
            queued: state.queue.len(),
            level: state.pressure.level(state.queue.len(), now),
            oldest_waiter: Priority::ALL.into_iter().filter_map(oldest).min(),
            call_time: state.call_time,
        }
    }

    #[cold]
    #[expect(clippy::boxed_local, reason = "freeing it here keeps every permit's drop small")]
    fn leave_with(self: &Arc<Self>, extra: Box<Extra>) {
        let mut guard = self.state.lock();
        let (state, now) = (&mut *guard, Moment::now());
        let mut verdicts = Verdicts::new();
        if !matches!(*extra, Extra::Exempt { .. }) {
            self.word.fetch_sub(1, AcqRel);
        }
        match *extra {
            Extra::Timed { since, tracked, ending, answered_at } => {
                let is_superseded =
                    ending == Ending::Dropped && LoadInterest::current() == LoadInterest::Superseded;
                let ending = if is_superseded { Ending::Superseded } else { ending };
                match ending {
                    Ending::Succeeded | Ending::TooLate | Ending::Failed => {
                        state.count_call_time(now.since(since))
                    }
                    // Its caller may have spent most of its deadline in the queue.
                    Ending::Dropped if !state.queue.is_empty() => state.pressure.count_shed(now),
                    Ending::Dropped | Ending::Superseded | Ending::Paused => {}
                }
                let sample = self.take_sample(state, now);
                if let Some((adaptive, (epoch, tracked))) = state.adaptive.as_mut().zip(tracked)
                    && epoch == state.epoch
                {
                    adaptive.end(tracked, answered_at.unwrap_or(now).since(since), ending, sample);
                }
            }
            Extra::Exempt { route, since, succeeded_at } => {
                if let Some((exemptions, succeeded_at)) = state.exemptions().zip(succeeded_at) {
                    exemptions.record_exempt_success(route, succeeded_at.since(since));
                }
            }
            Extra::Borrowed(lender) => self.lend_to_the_next(state, lender, &mut verdicts),
        }
        self.dispatch(guard, verdicts, now);
    }

    fn arrivals(&self, now: Moment) -> ArrivalCount {
        ArrivalCount { calls: (self.word.load(Relaxed) / ARRIVAL) as u32, at: now }
    }

    fn in_flight(&self) -> usize {
        (self.word.load(Relaxed) as u32 & !LOCKED) as usize
    }
}

/// Leaves room below [`LOCKED`] for the calls that pass the limit.
fn in_word(limit: usize) -> u32 {
    limit.min(LOCKED as usize / 2) as u32
}

impl LimiterState {
    fn start_timing(&mut self, route: RouteId, weight: u32, now: ArrivalCount) -> Extra {
        let tracked = self.adaptive.as_mut().map(|adaptive| (self.epoch, adaptive.start(route, weight, now)));
        Extra::Timed { since: now.at, tracked, ending: Ending::Dropped, answered_at: None }
    }

    fn exemptions(&mut self) -> Option<&mut Exemptions> {
        self.adaptive.as_mut()?.exemptions.as_mut()
    }

    fn is_backend_healthy(&self) -> bool {
        self.adaptive.as_ref().is_none_or(Adaptive::is_healthy)
    }

    fn is_queue_blocked(&self, now: Moment) -> bool {
        self.adaptive.as_ref().is_some_and(|adaptive| adaptive.is_queue_blocked(now))
    }

    /// Whether a free permit alone does not decide a call's admission.
    fn needs_lock(&mut self) -> bool {
        !self.queue.is_empty()
            || self.rate.is_some()
            || !self.is_backend_healthy()
            || self.exemptions().is_some_and(|exemptions| !exemptions.is_empty())
    }

    fn count_call_time(&mut self, took: Duration) {
        self.call_time = Some(self.call_time.map_or(took, |mean| (mean * 7 + took) / 8));
    }

    /// Whether callers wait no longer than `overload_wait`.
    fn is_shedding(&self, now: Moment) -> bool {
        self.pressure.level(self.queue.len(), now) == Level::Overloaded
            && (self.rate.is_some() || self.adaptive.as_ref().is_none_or(Adaptive::may_shed))
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("settings", &self.settings).field("state", &self.state()).finish()
    }
}

/// One call's share of the limit. Dropping it admits the next waiter.
pub struct Permit {
    pub(super) limiter: Handle<Limiter>,
    pub(super) id: PermitId,
    pub(super) extra: Option<Box<Extra>>,
}

/// What a few permits have to report when they are dropped.
pub(super) enum Extra {
    Timed {
        since: Moment,
        /// With the epoch in which it began.
        tracked: Option<(u32, Tracked)>,
        ending: Ending,
        /// When the head of the answer came.
        answered_at: Option<Moment>,
    },
    /// The call is not counted in flight.
    Exempt {
        route: RouteId,
        since: Moment,
        succeeded_at: Option<Moment>,
    },
    Borrowed(PermitId),
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        match self.extra.take() {
            Some(extra) => self.limiter.leave_with(extra),
            None => self.limiter.leave(),
        }
    }
}
