//! Settings that cannot work.

use crate::backend::ms;
use std::{ops::RangeInclusive, panic::catch_unwind};
use tower_stampede::{CircuitBreakerLayer, ConcurrencyLimitLayer};

#[test]
fn a_bad_setting_panics_with_its_name() {
    let cases: [(&str, fn()); 12] = [
        ("consecutive_failures", || drop(CircuitBreakerLayer::http().consecutive_failures(0))),
        ("failure_rate", || drop(CircuitBreakerLayer::http().failure_rate(50.0, 100))),
        ("failure_rate", || drop(CircuitBreakerLayer::http().failure_rate(f64::NAN, 100))),
        ("failure_rate", || drop(CircuitBreakerLayer::http().failure_rate(0.5, 0))),
        ("slow_call", || drop(CircuitBreakerLayer::http().slow_call(ms(0)))),
        ("cooldown", || drop(CircuitBreakerLayer::http().cooldown(ms(0)))),
        ("probes", || drop(CircuitBreakerLayer::http().probes(0))),
        ("max", || drop(ConcurrencyLimitLayer::http().max(0))),
        ("adaptive", || drop(ConcurrencyLimitLayer::http().adaptive(0..=8))),
        ("adaptive", || drop(ConcurrencyLimitLayer::http().adaptive(RangeInclusive::new(8, 4)))),
        ("rate", || drop(ConcurrencyLimitLayer::http().rate(0, ms(1)))),
        ("rate", || drop(ConcurrencyLimitLayer::http().rate(1, ms(0)))),
    ];
    for (setting, configure) in cases {
        let message = catch_unwind(configure).unwrap_err().downcast::<String>().unwrap();
        assert!(message.starts_with(&format!("invalid `{setting}`")), "{message}");
    }
}
