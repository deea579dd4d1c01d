//! The preset in front of any service.

use super::{OURS, Recipe, build, zipf};
use std::hash::Hash;
use tower::Layer;
use tower_stampede::{Cache, StampedeLayer};
use yardstick::{
    backend::{HOUR, Loads},
    goal::Goal,
    keys::Keys,
    measure::{Case, ask, hitting},
    others::keyed::resilience,
};

const CASES: &[Recipe] = &[
    ("`Keyed` hit, hot key", |name| Case { goal: Goal::lead(2.0), ..hit(name, Keys::hot(), number) }),
    ("`Keyed` hit, Zipf over 10,000", |name| Case { goal: Goal::lead(2.0), ..hit(name, zipf(), number) }),
    ("`Keyed` hit, a million keys", |name| Case {
        goal: Goal::lead_on_one_thread(1.2),
        ..hit(name, Keys::zipf(1_000_000), number)
    }),
];

pub fn cases(only: &str) -> impl Iterator<Item = Case> {
    build(CASES, only)
}

pub fn number(key: usize) -> u64 {
    key as u64
}

/// `request` makes the request for a key. A request is its own key.
pub fn hit<K>(name: &'static str, keys: Keys, request: impl Fn(usize) -> K + Copy + Sync + 'static) -> Case
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
{
    let room = keys.count.max(10_000);
    let backend = |loads: Loads| loads.serving(|| 7_u64);
    let cache = Cache::values("bench").max_entries(room as u64).build();
    let ours = |loads| StampedeLayer::new(&cache, HOUR).layer(backend(loads));
    let rivals = resilience(room).map(|(name, layer)| {
        let build = |loads| layer.layer(backend(loads));
        hitting(name, keys, build, async move |service, key| ask(service, request(key)).await)
    });
    Case {
        name,
        goal: Goal::default(),
        ours: hitting(OURS, keys, ours, async move |service, key| ask(service, request(key)).await),
        rivals: rivals.into(),
    }
}
