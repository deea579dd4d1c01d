//! A breaker's circuits, by route, method or upstream. Callers may choose those, so their number is bounded.

use super::{
    call::CircuitCall,
    circuit::{Circuit, CircuitMode},
    machine::CircuitState,
    policy::BreakerSettings,
};
use crate::{clock::Moment, layer::admission::Handle};
use parking_lot::Mutex;
use std::{
    any::TypeId,
    fmt,
    sync::{Arc, Once},
    time::Duration,
};

const MAX_CIRCUITS: usize = 1024;
const MAX_KEY_BYTES: usize = 512;
/// A full table forgets the circuits that have not failed for this long, beyond their cooldown.
const FORGET_AFTER: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Circuits {
    /// For requests with no key, and those whose key finds no room.
    common: Arc<Circuit>,
    by_key: papaya::HashMap<Box<str>, Arc<Circuit>, foldhash::fast::RandomState>,
    /// Held while adding a circuit, which keeps the bound exact, and while forcing them all.
    next_sweep: Mutex<Moment>,
    announced: Once,
}

impl Circuits {
    pub(super) fn new(settings: BreakerSettings) -> Arc<Self> {
        let common = Circuit::new(&Arc::new(settings), None);
        Arc::new(Self {
            common,
            by_key: papaya::HashMap::default(),
            next_sweep: Mutex::new(Moment::MIN),
            announced: Once::new(),
        })
    }

    pub fn settings(&self) -> &BreakerSettings {
        &self.common.settings
    }

    /// Asks the circuit of `key` to admit a call. The error is how long to stay away.
    #[inline(always)]
    pub fn admit(
        &self,
        key: Option<&str>,
        request_type: Option<fn() -> TypeId>,
        has_a_fallback: bool,
    ) -> Result<CircuitCall, Duration> {
        let circuit = self.get(key);
        if has_a_fallback && !circuit.has_a_fallback() {
            circuit.note_fallback();
        }
        CircuitCall::request(circuit, request_type)
    }

    #[inline]
    fn get(&self, key: Option<&str>) -> Handle<Circuit> {
        match key {
            Some(key) if key.len() <= MAX_KEY_BYTES => {
                self.by_key.pin().get(key).map_or_else(|| self.add(key), Handle::new)
            }
            _ => Handle::new(&self.common),
        }
    }

    #[cold]
    fn add(&self, key: &str) -> Handle<Circuit> {
        let (mut next_sweep, by_key, now) = (self.next_sweep.lock(), self.by_key.pin(), Moment::now());
        if by_key.len() >= MAX_CIRCUITS && now >= *next_sweep {
            *next_sweep = now + SWEEP_INTERVAL;
            let horizon = now - self.settings().cooldown - FORGET_AFTER;
            self.by_key.pin().retain(|_, circuit| {
                circuit.last_failure() > horizon || circuit.mode() != self.common.mode()
            });
        }
        Handle::new(if by_key.len() < MAX_CIRCUITS {
            by_key.get_or_insert_with(key.into(), || {
                let circuit = Circuit::new(&self.common.settings, Some(key));
                circuit.force(self.common.mode());
                circuit
            })
        } else {
            by_key.get(key).unwrap_or(&self.common)
        })
    }

    /// Publishes every series for the first time. This waits for the layer to be used, when its settings are final.
    pub fn announce(&self) {
        self.announced.call_once(|| self.common.register_series());
    }

    /// It also holds for the circuits that are yet to be made.
    pub fn force_all(&self, mode: CircuitMode) {
        let _no_new_circuits = self.next_sweep.lock();
        self.by_key.pin().values().chain([&self.common]).for_each(|circuit| circuit.force(mode));
        tracing::warn!(name = &*self.settings().name, ?mode, "the mode of every circuit is set");
    }

    /// False if `key` can have no circuit of its own.
    pub fn force(&self, key: &str, mode: CircuitMode) -> bool {
        let circuit = self.get(Some(key));
        let is_its_own = circuit.route().is_some();
        if is_its_own {
            circuit.force(mode);
            tracing::warn!(
                name = &*self.settings().name,
                circuit = key,
                ?mode,
                "the mode of a circuit is set"
            );
        }
        is_its_own
    }

    /// Each circuit's name, state and mode. The one for calls with no route is `*`.
    #[cfg(feature = "admin")]
    pub fn list(&self) -> Vec<(String, CircuitState, CircuitMode)> {
        let describe =
            |circuit: &Arc<Circuit>| (circuit.route().unwrap_or("*").into(), circuit.state(), circuit.mode());
        self.by_key.pin().values().chain([&self.common]).map(describe).collect()
    }

    pub fn state_of(&self, key: &str) -> CircuitState {
        let of_a_new_one = || self.common.mode().forced_state().unwrap_or(CircuitState::Closed);
        self.by_key.pin().get(key).map_or_else(of_a_new_one, |circuit| circuit.state())
    }

    pub fn worst(&self) -> CircuitState {
        self.by_key.pin().values().map(|circuit| circuit.state()).fold(self.common.state(), Ord::max)
    }
}

impl fmt::Debug for Circuits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Circuits").field("settings", self.settings()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Health;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_keys_is_bounded_and_displaces_no_open_circuit() {
        let circuits =
            Circuits::new(BreakerSettings { consecutive_failures: 1, ..BreakerSettings::new("test") });
        let broken = circuits.get(Some("/broken"));
        broken.record(broken.admit().unwrap(), Health::Failed);

        for key in 0..10 * MAX_CIRCUITS {
            circuits.get(Some(&key.to_string()));
            assert!(circuits.by_key.len() <= MAX_CIRCUITS);
        }
        assert!(Arc::ptr_eq(&circuits.get(Some("/late")), &circuits.common));

        tokio::time::advance(SWEEP_INTERVAL).await;
        assert!(!Arc::ptr_eq(&circuits.get(Some("/late")), &circuits.common));
        assert_eq!(circuits.state_of("/broken"), CircuitState::Open);
    }
}
