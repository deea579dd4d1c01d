//! Inputs that have no target, to show what is out of line.

use super::{Recipe, build, http, keyed, miss, values, zipf};
use yardstick::{keys::Keys, measure::Case, page::Pages};

/// Headers that the cache does not know, and so adds to the key.
const CUSTOM: &[(&str, &str)] =
    &[("host", "shop.example.com"), ("x-tenant", "acme"), ("x-region", "eu-west")];

const CASES: &[Recipe] = &[
    ("`Keyed` hit, 1,000 keys", |name| keyed::hit(name, Keys::zipf(1000), keyed::number)),
    ("`Keyed` hit, 100,000 keys", |name| keyed::hit(name, Keys::zipf(100_000), keyed::number)),
    ("`Keyed` hit, `String` keys", |name| {
        let keys: &[_] =
            (0..10_000).map(|key| format!("tenant:acme:product:{key}")).collect::<Vec<_>>().leak();
        keyed::hit(name, zipf(), |key| keys[key].clone())
    }),
    ("`Keyed` miss, full at 1,000", |name| miss::keyed(name, 1000)),
    ("`Keyed` miss, full at 100,000", |name| miss::keyed(name, 100_000)),
    ("`Keyed` miss, full at a million", |name| miss::keyed(name, 1_000_000)),
    ("`get_or_load` hit", |name| values::hit(name, zipf())),
    ("absent hit, 1,000 keys", |name| values::absent(name, Keys::zipf(1000))),
    ("batch of 16 hits, per key", |name| values::batch(name, 16)),
    ("batch of 1,000 hits, per key", |name| values::batch(name, 1000)),
    ("`invalidate`, no Redis", values::invalidate),
    ("HTTP hit, 2 custom headers", |name| http::hit(name, zipf(), Pages::with_headers(10_000, 1024, CUSTOM))),
    ("HTTP hit, 100 B, 32 keys", |name| sized(name, 100)),
    ("HTTP hit, 64 KiB, 32 keys", |name| sized(name, 64 << 10)),
    ("HTTP hit, 1 MiB, 32 keys", |name| sized(name, 1 << 20)),
    // A recorder cannot be removed, so these come last.
    ("`Keyed` hit, with a recorder", |name| recorded(|| keyed::hit(name, zipf(), keyed::number))),
    ("`Keyed` miss, full at 1,000, with a recorder", |name| recorded(|| miss::keyed(name, 1000))),
    ("HTTP hit, with a recorder", |name| recorded(|| http::hit(name, zipf(), Pages::new(10_000, 1024)))),
];

pub fn cases(only: &str) -> impl Iterator<Item = Case> {
    build(CASES, only)
}

fn sized(name: &'static str, size: usize) -> Case {
    http::hit(name, Keys::zipf(32), Pages::new(32, size))
}

fn recorded(case: impl FnOnce() -> Case) -> Case {
    static INSTALLED: std::sync::Once = std::sync::Once::new();
    INSTALLED.call_once(|| {
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().expect("no other recorder");
    });
    case()
}
