//! One circuit, shared between threads. While it is closed, a successful call takes no lock and writes to no
//! memory that another thread uses.

use super::{
    controller::Controller,
    evidence::CachedFailure,
    machine::{CircuitState, Epoch, UNCOUNTED},
    policy::BreakerSettings,
};
use crate::{
    cache::context::{KeyId, LoadContext, WeakContext},
    clock::{AtomicMoment, Moment, nanos},
    layer::admission::{Recycled, Spare},
    protocol::Health,
};
use crossbeam_utils::CachePadded;
use metrics::{Counter, counter};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
    },
    thread::LocalKey,
    time::Duration,
};
use thread_local::ThreadLocal;

const NOT_CLOSED: Epoch = Epoch::MAX;

/// Under the outage rule a probe starts while earlier ones still run. The loads of this many are tracked.
const MAX_OVERLAPPING_PROBES: usize = 64;

/// The least time after which a call counts as hung, unless `slow_call` is set.
pub const HUNG_AFTER: Duration = Duration::from_secs(10);

/// A longer success is always noted, since it may keep the slowest one in force.
const LONG_SUCCESS_NANOS: i64 = 500_000_000;

/// The slowest success is forgotten if no other has taken half as long for this time.
const SLOWEST_SUCCESS_LASTS: Duration = Duration::from_secs(600);

/// Whether a circuit follows its evidence, or has been [forced](crate::CircuitBreakerLayer::force).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CircuitMode {
    /// It opens and closes by itself.
    Auto,
    /// Every call is rejected.
    Open,
    /// Every call reaches the backend, and none counts.
    Closed,
}

impl CircuitMode {
    pub(super) fn forced_state(self) -> Option<CircuitState> {
        match self {
            Self::Auto => None,
            Self::Open => Some(CircuitState::Open),
            Self::Closed => Some(CircuitState::Closed),
        }
    }
}

pub struct Circuit {
    pub settings: Arc<BreakerSettings>,
    /// `None` for the circuit that calls with no route share.
    route: Option<Box<str>>,
    /// The nanoseconds of the slowest success. They stay below `slow_call`.
    slowest_success: AtomicI64,
    slowest_success_at: AtomicMoment,
    /// The controller's epoch while it is closed, and not forced.
    closed: AtomicU64,
    /// Each thread's successes. Only a failure can open the circuit, so only a failure adds them up.
    successes: ThreadLocal<CachePadded<AtomicU64>>,
    locked: Mutex<Locked>,
    /// The loads that the latest probes are for.
    probes: Mutex<VecDeque<WeakContext>>,
    has_a_fallback: AtomicBool,
}

struct Locked {
    controller: Controller,
    /// The controller's state at the last update, which is the one that the gauge counts.
    reported_state: CircuitState,
    /// How many of the successes the controller has been given.
    successes: u64,
    mode: CircuitMode,
}

impl Locked {
    fn state(&self) -> CircuitState {
        self.mode.forced_state().unwrap_or(self.reported_state)
    }

    fn closed_epoch(&self) -> Epoch {
        let is_closed = self.mode == CircuitMode::Auto && self.reported_state == CircuitState::Closed;
        if is_closed { self.controller.closed_epoch() } else { NOT_CLOSED }
    }
}

thread_local!(static SPARE: Spare<Circuit> = const { Spare::new(None) });

impl Recycled for Circuit {
    const SPARE: &'static LocalKey<Spare<Self>> = &SPARE;
}

impl Circuit {
    pub fn new(settings: &Arc<BreakerSettings>, route: Option<&str>) -> Arc<Self> {
        let controller = Controller::new(settings);
        Arc::new(Self {
            settings: settings.clone(),
            route: route.map(Into::into),
            slowest_success: AtomicI64::new(0),
            slowest_success_at: AtomicMoment::new(Moment::MIN),
            closed: AtomicU64::new(controller.closed_epoch()),
            successes: ThreadLocal::new(),
            probes: Mutex::default(),
            has_a_fallback: AtomicBool::new(false),
            locked: Mutex::new(Locked {
                controller,
                reported_state: CircuitState::Closed,
                successes: 0,
                mode: CircuitMode::Auto,
            }),
        })
    }

    pub fn route(&self) -> Option<&str> {
        self.route.as_deref()
    }

    #[inline]
    pub fn has_a_fallback(&self) -> bool {
        self.has_a_fallback.load(Relaxed)
    }

    pub fn note_fallback(&self) {
        self.has_a_fallback.store(true, Relaxed);
    }

    /// Whether a success that took this many nanoseconds is no news.
    #[inline]
    pub fn is_usual_time(&self, nanos: i64) -> bool {
        nanos <= self.slowest_success.load(Relaxed).min(LONG_SUCCESS_NANOS)
    }

    pub fn note_success_time(&self, took: Duration) {
        if !self.is_usual_time(nanos(took))
            && nanos(took) >= self.slowest_success.fetch_max(nanos(took), Relaxed) / 2
        {
            self.slowest_success_at.set(Moment::now());
        }
    }

    pub fn slowest_success(&self) -> Duration {
        if self.slowest_success_at.get().elapsed() > SLOWEST_SUCCESS_LASTS {
            self.slowest_success.store(0, Relaxed);
        }
        Duration::from_nanos(self.slowest_success.load(Relaxed) as u64)
    }

    pub fn hung_after(&self) -> Duration {
        self.settings.slow_call.unwrap_or_else(|| HUNG_AFTER.max(2 * self.slowest_success()))
    }

    /// Admits a call, or says how long to stay away.
    #[inline]
    pub fn admit(&self) -> Result<Epoch, Duration> {
        match self.closed.load(Relaxed) {
            NOT_CLOSED => self.admit_probe(),
            epoch => Ok(epoch),
        }
    }

    #[cold]
    fn admit_probe(&self) -> Result<Epoch, Duration> {
        match self.mode() {
            CircuitMode::Auto => {}
            CircuitMode::Closed => return Ok(UNCOUNTED),
            CircuitMode::Open => {
                self.rejections().increment(1);
                return Err(self.settings.cooldown);
            }
        }
        let context = LoadContext::current();
        let key = context.clone().cached_call().and_then(|call| call.key());
        let (admitted, state) = self
            .update(|controller, now| (controller.admit(key, self.hung_after(), now), controller.state(now)));
        let mut probes = self.probes.lock();
        let may_overlap = self.settings.detects_outages();
        match admitted {
            Ok(_) => {
                probes.retain(|probe| !probe.has_ended());
                probes.push_front(context.downgrade());
                probes.truncate(if may_overlap {
                    MAX_OVERLAPPING_PROBES
                } else {
                    self.settings.probes as usize
                });
            }
            // A probe cannot succeed without the loads that it makes.
            Err(_)
                if (may_overlap || state == CircuitState::HalfOpen)
                    && probes.iter().any(|probe| context.is_inside(probe)) =>
            {
                return Ok(UNCOUNTED);
            }
            Err(_) => {
                drop(probes);
                self.rejections().increment(1);
            }
        }
        admitted
    }

    /// See [`Controller::set_streaming`].
    pub fn set_streaming(&self, epoch: Epoch, is_streaming: bool) {
        if self.closed.load(Relaxed) != epoch {
            self.update(|controller, now| controller.set_streaming(epoch, is_streaming, now));
        }
    }

    #[inline]
    pub fn record(&self, epoch: Epoch, health: Health) {
        match (self.closed.load(Relaxed) == epoch, health) {
            (true, Health::Healthy) => {
                let own = self.successes.get().unwrap_or_else(|| self.successes.get_or_default());
                own.store(own.load(Relaxed) + 1, Relaxed);
            }
            (true, Health::Unknown) => {}
            _ => self.update(|controller, now| controller.record(epoch, health, now)),
        }
    }

    pub fn record_outage_failure(&self, epoch: Epoch, key: Option<KeyId>) {
        self.update(|controller, now| controller.record_outage_failure(epoch, key, now));
    }

    pub fn record_cached(&self, epoch: Epoch, failure: CachedFailure) -> bool {
        self.update(|controller, now| controller.record_cached(epoch, failure, now))
    }

    pub fn state(&self) -> CircuitState {
        self.update(|controller, now| controller.advance(now));
        self.locked.lock().state()
    }

    pub fn mode(&self) -> CircuitMode {
        self.locked.lock().mode
    }

    pub fn force(&self, mode: CircuitMode) {
        let mut locked = self.locked.lock();
        self.count(locked.state(), -1.0);
        locked.mode = mode;
        self.count(locked.state(), 1.0);
        self.closed.store(locked.closed_epoch(), Relaxed);
    }

    pub fn last_failure(&self) -> Moment {
        self.locked.lock().controller.last_failure()
    }

    #[cold]
    fn update<T>(&self, change: impl FnOnce(&mut Controller, Moment) -> T) -> T {
        let mut locked = self.locked.lock();
        let before = locked.state();
        let Locked { controller, reported_state, successes, .. } = &mut *locked;
        let total = self.successes.iter().map(|count| count.load(Relaxed)).sum();
        controller.add_successes(total - std::mem::replace(successes, total));

        let now = Moment::now();
        let result = change(controller, now);
        *reported_state = controller.state(now);
        let after = locked.state();
        self.closed.store(locked.closed_epoch(), Relaxed);
        drop(locked);

        if before != after {
            self.announce(before, after);
        }
        result
    }

    fn announce(&self, before: CircuitState, after: CircuitState) {
        self.count(before, -1.0);
        self.count(after, 1.0);
        let (name, circuit) = (&*self.settings.name, self.route().unwrap_or("*"));
        match (before, after) {
            (CircuitState::Closed, _) => {
                self.openings().increment(1);
                tracing::warn!(name, circuit, "circuit opened: the backend is failing");
            }
            (_, CircuitState::Closed) => tracing::info!(name, circuit, "circuit closed: the backend is back"),
            (_, CircuitState::HalfOpen) => tracing::debug!(name, circuit, "circuit half open: probing"),
            (_, CircuitState::Open) => tracing::debug!(name, circuit, "circuit open again: a probe failed"),
        }
    }

    pub fn register_series(&self) {
        crate::telemetry::describe();
        drop([
            self.openings(),
            self.rejections(),
            counter!("stampede_fallback_total", "name" => self.settings.name.clone()),
        ]);
        self.count(CircuitState::Open, 0.0);
        self.count(CircuitState::HalfOpen, 0.0);
    }

    fn openings(&self) -> Counter {
        counter!("stampede_circuit_opened_total", "name" => self.settings.name.clone())
    }

    fn rejections(&self) -> Counter {
        counter!("stampede_circuit_rejected_total", "name" => self.settings.name.clone())
    }

    /// The gauge counts circuits rather than naming them, since a caller can make up hosts and methods.
    fn count(&self, state: CircuitState, change: f64) {
        let state = match state {
            CircuitState::Closed => return,
            CircuitState::HalfOpen => "half_open",
            CircuitState::Open => "open",
        };
        metrics::gauge!("stampede_circuit_state", "name" => self.settings.name.clone(), "state" => state)
            .increment(change);
    }
}

impl Drop for Circuit {
    fn drop(&mut self) {
        let state = self.locked.get_mut().state();
        self.count(state, -1.0);
    }
}
