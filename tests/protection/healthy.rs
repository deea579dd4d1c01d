//! The default limit in front of backends that are not overloaded. It must shed nothing.

use crate::traffic::*;
use rand::{RngExt, rngs::StdRng};
use std::time::Duration;
use tower::ServiceExt;
use tower_stampede::{Cache, Values};

/// Draws a rate that keeps up to 900 calls of this mean time in flight, and offers about 15,000 calls.
async fn sheds_nothing(
    rng: &mut StdRng,
    mean: f64,
    call: impl FnMut(&mut StdRng, f64) -> Call,
) -> Result<(), String> {
    let rate = (draw(rng, 5.0..900.0) / mean).min(2000.0);
    let shed = offer(rng, &[Database::unbounded().node()], 15_000.0 / rate, |_| rate, call).await.shed();
    require(shed == 0, || format!("{shed} shed at {rate:.0}/s of {mean:.3} s"))
}

#[test]
fn constant_latency() {
    for_each_seed(async |rng| {
        let time = draw(rng, 0.002..15.0);
        sheds_nothing(rng, time, |_, _| taking(time)).await
    });
}

#[test]
fn bimodal_latency_on_one_route_or_two() {
    for_each_seed(async |rng| {
        let (quick, slow, share) = (draw(rng, 0.002..0.1), draw(rng, 0.3..8.0), rng.random_range(0.01..0.95));
        let slow_route = rng.random_range(0..2);
        sheds_nothing(rng, quick + slow * share, |rng, _| {
            if rng.random_bool(share) { Call { route: slow_route, seconds: slow } } else { taking(quick) }
        })
        .await
    });
}

#[test]
fn heavy_tailed_latency_on_several_routes() {
    for_each_seed(async |rng| {
        let medians: Vec<_> = (0..rng.random_range(1..8)).map(|_| draw(rng, 0.005..1.0)).collect();
        let sigma: f64 = rng.random_range(0.3..1.5);
        let mean = medians.iter().sum::<f64>() / medians.len() as f64 * (sigma * sigma / 2.0).exp();
        sheds_nothing(rng, mean, |rng, _| {
            let route = rng.random_range(0..medians.len());
            Call { route: route as u8, seconds: medians[route] * lognormal(rng, sigma) }
        })
        .await
    });
}

#[test]
fn latency_that_is_slow_in_bursts() {
    for_each_seed(async |rng| {
        let (usual, burst, period) = (draw(rng, 0.003..0.1), draw(rng, 0.05..1.5), draw(rng, 2.0..10.0));
        let slow = usual * draw(rng, 3.0..50.0);
        sheds_nothing(rng, slow, |rng, second| {
            taking(rng.random_range(0.9..1.1) * if second % period > period - burst { slow } else { usual })
        })
        .await
        .map_err(|problem| format!("{problem}; usually {usual:.3} s, slow for {burst:.2} s of {period:.1} s"))
    });
}

#[test]
fn a_client_that_sends_many_slow_calls_at_once_among_quick_ones() {
    for_each_seed(async |rng| {
        let (quick, slow, rate) = (draw(rng, 0.002..0.05), draw(rng, 0.3..10.0), draw(rng, 5.0..500.0));
        let (nodes, batch) = ([Database::unbounded().node()], rng.random_range(15..500));
        let (steady, batches) =
            tokio::join!(offer(rng, &nodes, 30.0, |_| rate, |_, _| taking(quick)), async {
                let mut shed = 0;
                for _ in 0..3 {
                    tokio::time::sleep(Duration::from_secs(5)).await;
                    shed += at_once(&nodes[0], vec![taking(slow); batch]).await.shed();
                }
                shed
            });
        require(steady.shed() + batches == 0, || {
            format!(
                "{} and {batches} shed: {rate:.0}/s of {quick:.3} s, {batch} of {slow:.1} s",
                steady.shed()
            )
        })
    });
}

#[test]
fn five_hundred_at_once_are_served_within_five_call_times() {
    let burst = async |node: &Node, time: f64| {
        let answers = at_once(node, vec![taking(time); 500]).await;
        require(answers.shed() == 0 && answers.slowest() <= 5.0 * time, || {
            format!("{} shed, and {:.3} s for calls of {time:.3} s", answers.shed(), answers.slowest())
        })
    };
    for_each_seed(async |rng| {
        for time in [0.2, 2.0, 15.0, draw(rng, 0.005..15.0)] {
            burst(&Database::unbounded().node(), time).await?;
            let warm = [Database::unbounded().node()];
            offer(rng, &warm, 100.0 * time, |_| 2.0 / time, |_, _| taking(time)).await;
            burst(&warm[0], time).await?;
        }
        Ok(())
    });
}

#[test]
fn a_burst_on_a_small_pool_is_bounded_and_served() {
    for_each_seed(async |rng| {
        let drawn = (rng.random_range(100..1000), draw(rng, 0.003..0.05), rng.random_range(8..30));
        for (calls, time, pool) in [(600, 0.2, 16), (500, 0.005, 10), drawn] {
            let database = Database::with_pool(pool);
            let shed = at_once(&database.node(), vec![taking(time); calls]).await.shed();
            require(shed == 0 && database.peak() <= 16 * pool.max(16), || {
                format!("{shed} shed and {} in flight, of {calls} of {time:.3} s on {pool}", database.peak())
            })?;
        }
        Ok(())
    });
}

#[tokio::test(start_paused = true)]
async fn two_thousand_direct_loads_on_a_small_pool_are_bounded_and_served() {
    let (database, cache) =
        (Database::with_pool(10), Cache::<Values<u64, ()>>::values("rows").tokio_clock().build());
    let load = |key| {
        let (cache, database) = (cache.clone(), database.clone());
        tokio::spawn(async move { cache.get_or_load(key, Duration::MAX, move || database.work(0.05)).await })
    };
    for answer in futures_util::future::join_all((0..2000).map(load)).await {
        answer.unwrap().unwrap();
    }
    assert!(database.peak() <= 256, "{} in flight", database.peak());
}

#[test]
fn a_fixed_number_of_clients_on_a_small_pool() {
    for_each_seed(async |rng| {
        let (clients, time, pool) =
            (rng.random_range(40..400), draw(rng, 0.005..0.1), rng.random_range(4..30));
        let node = Database::with_pool(pool).node();
        let client = async |node: Node| {
            let mut shed = 0;
            for _ in 0..30 {
                shed += usize::from(node.clone().oneshot(taking(time)).await.is_err());
            }
            shed
        };
        let shed: usize =
            futures_util::future::join_all(vec![node; clients].into_iter().map(client)).await.iter().sum();
        require(shed == 0, || format!("{shed} shed: {clients} clients of {time:.3} s on {pool}"))
    });
}

#[test]
fn a_second_after_a_stall() {
    for_each_seed(async |rng| {
        let (time, stall) = (draw(rng, 0.003..0.4), draw(rng, 0.1..8.0));
        let rate = draw(rng, 20.0..1000.0);
        // With a pool, it is at most half busy.
        let pool = [1_000_000, (rate * time * draw(rng, 2.0..10.0)) as usize + 2][rng.random_range(0..2)];
        let (nodes, end) = ([Database::with_pool(pool).stalling(8.0..8.0 + stall).node()], 8.0 + stall);
        let shed = offer(rng, &nodes, end + 6.0, |_| rate, |_, _| taking(time)).await.from(end + 1.0).shed();
        require(shed == 0, || {
            format!("{shed} shed: {rate:.0}/s of {time:.3} s on {pool}, stalled for {stall:.1} s")
        })
    });
}

#[test]
fn ten_seconds_after_becoming_five_times_slower() {
    for_each_seed(async |rng| {
        let time = draw(rng, 0.003..1.0);
        let (rate, routes) = ((draw(rng, 5.0..900.0) / (5.0 * time)).min(500.0), rng.random_range(1..4));
        let call = |rng: &mut StdRng, second| Call {
            route: rng.random_range(0..routes),
            seconds: time * rng.random_range(0.9..1.1) * if second < 15.0 { 1.0 } else { 5.0 },
        };
        let shed = offer(rng, &[Database::unbounded().node()], 45.0, |_| rate, call).await.from(25.0).shed();
        require(shed == 0, || format!("{shed} shed: {rate:.0}/s of {time:.3} s on {routes} routes"))
    });
}

#[test]
fn slow_calls_of_a_while_ago_do_not_hold_a_burst_back() {
    for_each_seed(async |rng| {
        let (nodes, time) = ([Database::unbounded().node()], draw(rng, 0.01..0.3));
        offer(rng, &nodes, 20.0, |_| 10.0, |_, _| taking(time)).await;
        for calls in [12, 4] {
            at_once(&nodes[0], vec![taking(5.0 * time); calls]).await;
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
        let answers = at_once(&nodes[0], vec![taking(time); 500]).await;
        require(answers.shed() == 0 && answers.slowest() <= 7.0 * time, || {
            format!("{:.1} call times", answers.slowest() / time)
        })
    });
}

#[test]
fn latency_that_triples_at_once_with_many_calls_in_flight() {
    for_each_seed(async |rng| {
        let (rate, seconds) = (draw(rng, 800.0..1500.0), draw(rng, 0.07..0.1));
        let call = |_: &mut _, second| taking(if second < 3.0 { seconds } else { 3.0 * seconds });
        let shed = offer(rng, &[Database::unbounded().node()], 6.0, |_| rate, call).await.shed();
        require(shed == 0, || format!("{shed} shed at {rate:.0}/s of {seconds:.3} s"))
    });
}
