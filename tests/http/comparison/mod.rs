//! The default layer beside the same service without it, and under overload beside a semaphore that knows the pool.
//!
//! Rates and latencies are drawn for a few seeds, or for those of `COMPARISON_SEEDS=100..200`.

mod model;

use self::model::{Arrivals, Call, Capacity, Client, ONSET, Protection, Workload, count_served};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{ops::Range, sync::Arc};

const HANG_SECONDS: f64 = 1000.0;

fn compare(reference: Protection, min_share: f64, draw_workload: impl Fn(&mut StdRng) -> Workload) {
    compare_on_seeds(0..2, reference, min_share, draw_workload);
}

/// Asserts that the defaults serve at least `min_share` of what `reference` serves, on every seed.
fn compare_on_seeds(
    default_seeds: Range<u64>,
    reference: Protection,
    min_share: f64,
    draw_workload: impl Fn(&mut StdRng) -> Workload,
) {
    let seeds = std::env::var("COMPARISON_SEEDS").map_or(default_seeds, |seeds| {
        let (first, end) = seeds.split_once("..").expect("COMPARISON_SEEDS is a range");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let find_shortfall = |seed| {
        let workload = Arc::new(draw_workload(&mut StdRng::seed_from_u64(seed)));
        let [served, expected] =
            [Protection::Defaults, reference].map(|side| count_served(&workload, side, seed));
        (expected == 0 || (served as f64) < min_share * expected as f64)
            .then(|| format!("seed {seed}: served {served}, reference {expected}"))
    };
    let shortfalls: Vec<_> = seeds.filter_map(find_shortfall).collect();
    assert!(shortfalls.is_empty(), "expected a share of at least {min_share}, got {shortfalls:#?}");
}

fn assert_serves_all_that_no_layer_does(draw_workload: impl Fn(&mut StdRng) -> Workload) {
    compare(Protection::None, 1.0, draw_workload);
}

/// For a workload whose count varies with the order of random draws.
fn assert_keeps_up_with_no_layer(draw_workload: impl Fn(&mut StdRng) -> Workload) {
    compare(Protection::None, 0.99, draw_workload);
}

fn draw_quick_client(rng: &mut StdRng) -> Client {
    Client::steady(rng.random_range(10.0..150.0), Call::taking(rng.random_range(0.004..0.05)))
}

/// A client that starts at the onset, and whose requests are expected to fail.
fn create_failing_client(rate: f64, call: Call) -> Client {
    Client { is_counted: false, ..Client::new(Arrivals::Rate { before: 0.0, after: rate }, move |_| call) }
}

#[test]
fn clients_that_start_on_slow_keys_of_a_quick_route() {
    assert_keeps_up_with_no_layer(|rng| {
        let slow = Client::new(Arrivals::Clients(50), |_| Call::taking(0.3));
        Workload::new([Client::steady(rng.random_range(10.0..150.0), Call::taking(0.01)), slow])
    });
}

#[test]
fn traffic_and_latency_that_double_together() {
    assert_serves_all_that_no_layer_does(|rng| {
        let (rate, seconds) = (rng.random_range(20.0..150.0), rng.random_range(0.05..0.5));
        let get_call = move |now| Call::taking(if now < ONSET { seconds } else { 2.0 * seconds });
        let client = Client::new(Arrivals::Rate { before: rate, after: 2.0 * rate }, get_call);
        Workload { deadline_seconds: 8.0 * seconds, ..Workload::new([client]) }
    });
}

#[test]
fn a_cut_that_does_not_reduce_latency_is_undone() {
    assert_serves_all_that_no_layer_does(|rng| {
        let (rate, seconds) = (rng.random_range(50.0..150.0), rng.random_range(0.1..0.3));
        // Latency grows while the probes run, as it would under congestion.
        let get_call = move |now: f64| Call::taking(seconds + (now - ONSET).clamp(0.0, 4.0 * seconds));
        let client = Client::new(Arrivals::Rate { before: rate, after: 2.0 * rate }, get_call);
        Workload { deadline_seconds: 30.0 * seconds, ..Workload::new([client]) }
    });
}

#[test]
fn slow_periods_of_a_backend_whose_latency_varies_widely() {
    assert_keeps_up_with_no_layer(|rng| {
        let (rate, period_seconds) = (rng.random_range(50.0..100.0), rng.random_range(0.8..1.4));
        let get_call = move |now| Call {
            spread: 2.2,
            ..Call::taking(if now % 4.0 < period_seconds { 0.3 } else { 0.02 })
        };
        let client = Client::new(Arrivals::Rate { before: rate, after: rate }, get_call);
        Workload { deadline_seconds: 1.5, duration_seconds: 60.0, ..Workload::new([client]) }
    });
}

#[test]
fn a_backend_that_pauses_for_three_seconds() {
    assert_serves_all_that_no_layer_does(|rng| {
        let rate = rng.random_range(20.0..200.0);
        let get_call =
            |now: f64| Call::taking(0.02 + if now < ONSET { 0.0 } else { (ONSET + 3.0 - now).max(0.0) });
        let client = Client::new(Arrivals::Rate { before: rate, after: rate }, get_call);
        Workload { deadline_seconds: 10.0, ..Workload::new([client]) }
    });
}

#[test]
fn long_polls_or_long_calls_beside_a_quick_route() {
    for (arrivals, seconds) in
        [(Arrivals::Burst(1200), 25.0), (Arrivals::Rate { before: 0.0, after: 250.0 }, 5.0)]
    {
        let draw_workload = |rng: &mut StdRng, is_counted, deadline_seconds| {
            let long = Client {
                has_own_route: true,
                is_counted,
                ..Client::new(arrivals, move |_| Call::taking(seconds))
            };
            let quick = Client::steady(rng.random_range(20.0..100.0), Call::taking(0.005));
            Workload { deadline_seconds, ..Workload::new([quick, long]) }
        };
        assert_serves_all_that_no_layer_does(|rng| draw_workload(rng, true, 1.25 * seconds + 3.0));
        // The quick route is served promptly.
        assert_keeps_up_with_no_layer(|rng| draw_workload(rng, false, 0.2));
    }
}

#[test]
fn a_pool_at_half_load_recovers_within_a_second_after_a_bursts_clients_leave() {
    assert_serves_all_that_no_layer_does(|rng| {
        let call = Call::on_pool(rng.random_range(0.03..0.1));
        let burst = Client { is_counted: false, ..Client::new(Arrivals::Burst(5000), move |_| call) };
        Workload {
            count_from_second: ONSET + 2.0,
            ..Workload::new([Client::steady(6.0 / call.seconds, call), burst])
        }
    });
}

#[test]
fn a_route_that_hangs_or_is_overloaded_beside_a_healthy_one() {
    for (rate, call) in [(100.0, Call::taking(HANG_SECONDS)), (400.0, Call::on_pool(0.08))] {
        assert_keeps_up_with_no_layer(|rng| {
            Workload::new([
                draw_quick_client(rng),
                Client { has_own_route: true, ..create_failing_client(rate, call) },
            ])
        });
    }
}

#[test]
fn an_outage_of_200_ms() {
    for has_one_key in [false, true] {
        assert_serves_all_that_no_layer_does(|rng| {
            // One key's entry expires during some of these outages.
            let period = rng.random_range(1.5..3.0);
            let get_call =
                move |now| if now % period < 0.2 { Call::failing(503) } else { Call::taking(0.005) };
            let client = Client::new(Arrivals::Rate { before: 100.0, after: 100.0 }, get_call);
            Workload::new([Client { has_one_key, ..client }])
        });
    }
}

#[test]
fn one_of_two_shards_is_down() {
    assert_serves_all_that_no_layer_does(|rng| {
        Workload::new([draw_quick_client(rng), create_failing_client(100.0, Call::failing(503))])
    });
}

#[test]
fn bad_requests_that_draw_500_on_a_quiet_route() {
    assert_serves_all_that_no_layer_does(|_| {
        let clients =
            [Client::steady(0.2, Call::taking(0.01)), create_failing_client(5.0, Call::failing(500))];
        Workload { duration_seconds: 120.0, ..Workload::new(clients) }
    });
}

#[test]
fn a_surge_on_three_nodes() {
    compare(Protection::Semaphore(4), 0.9, |rng| {
        let (call, load) = (Call::on_pool(rng.random_range(0.05..0.1)), rng.random_range(1.3..3.0));
        let arrivals = Arrivals::Rate { before: 6.0 / call.seconds, after: load * 12.0 / call.seconds };
        Workload { node_count: 3, ..Workload::new([Client::new(arrivals, move |_| call)]) }
    });
}

#[test]
fn long_queries_that_become_twice_as_slow_at_the_usual_rate() {
    compare(Protection::Semaphore(12), 0.85, |rng| {
        let rate = rng.random_range(0.7..0.9) * 12.0 / 0.4;
        let get_call = |now| Call::on_pool(if now < ONSET { 0.4 } else { 0.8 });
        let client = Client::new(Arrivals::Rate { before: rate, after: rate }, get_call);
        Workload { deadline_seconds: 2.4, duration_seconds: 66.0, ..Workload::new([client]) }
    });
}

#[test]
fn a_surge_on_a_backend_whose_calls_slow_each_other_down() {
    // On seed 7, the first slow calls and the probes take equally long.
    compare_on_seeds(6..8, Protection::Semaphore(12), 0.8, |rng| {
        let call =
            Call { spread: 2.2, capacity: Capacity::Thrashing, ..Call::taking(rng.random_range(0.04..0.07)) };
        let arrivals = Arrivals::Rate { before: 6.0 / call.seconds, after: 36.0 / call.seconds };
        Workload { is_cancellable: false, ..Workload::new([Client::new(arrivals, move |_| call)]) }
    });
}

#[test]
fn a_latency_beyond_the_clients_deadline_does_not_become_a_nodes_baseline() {
    // On seed 3, one node sees only calls that outlast their callers.
    compare_on_seeds(2..4, Protection::Semaphore(3), 0.6, |rng| {
        let rate = rng.random_range(35.0..45.0);
        let get_call = |now| Call { spread: 1.8, ..Call::on_pool(if now < ONSET { 0.09 } else { 0.55 }) };
        Workload {
            node_count: 3,
            pool_size: 8,
            is_cancellable: false,
            deadline_seconds: 1.7,
            duration_seconds: 66.0,
            ..Workload::new([Client::new(Arrivals::Rate { before: rate, after: rate }, get_call)])
        }
    });
}
