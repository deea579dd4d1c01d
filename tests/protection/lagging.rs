//! The default limit on a node whose own tasks run late. That says nothing about its backend.

use crate::{backend::ms, traffic::*};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{convert::Infallible, ops::Range, time::Duration};
use tokio::time::{Instant, advance, sleep, sleep_until};
use tower::{Layer, service_fn};
use tower_stampede::ConcurrencyLimitLayer;

/// In these `seconds`, other work holds the thread for `lag` seconds at a time.
async fn hog(seconds: Range<f64>, lag: f64) {
    let [start, end] = [seconds.start, seconds.end].map(|at| Instant::now() + Duration::from_secs_f64(at));
    sleep_until(start).await;
    while Instant::now() < end {
        hold_the_thread(lag).await;
    }
}

/// Paused time moves on only when no task can run, so all that became due meanwhile then have their turn.
async fn hold_the_thread(seconds: f64) {
    advance(Duration::from_secs_f64(seconds)).await;
    sleep(ms(1)).await;
}

#[test]
fn a_surge_on_a_lagging_node_is_not_shed() {
    for_each_seed(async |rng| {
        let drawn = (draw(rng, 0.002..0.1), draw(rng, 0.005..0.15), draw(rng, 0.5..6.0), draw(rng, 2.0..8.0));
        for (time, lag, lasts, factor) in [(0.003, 0.05, 1.0, 4.0), (0.003, 0.1, 1.0, 4.0), drawn] {
            let (nodes, surge) = ([Database::unbounded().node()], 10.0..10.0 + lasts);
            let rate = |second| if surge.contains(&second) { 200.0 * factor } else { 200.0 };
            let (answers, ()) = tokio::join!(
                offer(rng, &nodes, surge.end + 2.0, rate, |_, _| taking(time)),
                hog(surge.clone(), lag)
            );
            let shed = answers.shed();
            require(shed == 0, || {
                format!("{shed} shed: {factor:.1}x of {time:.3} s for {lasts:.1} s, {lag:.3} s late")
            })?;
        }
        Ok(())
    });
}

/// The lag is uneven, has breaks, and may outlast the time for which the old baseline is kept.
#[test]
fn calls_that_wait_several_times_on_a_lagging_node_are_not_shed() {
    for_each_seed(async |rng| {
        let (waits, lag, lasts) = (rng.random_range(1..5), draw(rng, 0.006..0.08), draw(rng, 1.0..25.0));
        let handler = service_fn(move |_: Call| async move {
            for _ in 0..waits {
                sleep(ms(2)).await;
            }
            Ok::<_, Infallible>(())
        });
        let nodes = [Node::new(ConcurrencyLimitLayer::new(Routes).layer(handler))];
        let (mut own_rng, surge_rate) = (StdRng::from_rng(rng), draw(rng, 400.0..2000.0));
        let uneven_hog = async {
            let end = Instant::now() + Duration::from_secs_f64(6.0 + lasts);
            sleep(ms(6000)).await;
            while Instant::now() < end {
                hold_the_thread(lag * own_rng.random_range(0.5..1.0)).await;
                if own_rng.random_ratio(1, 10) {
                    sleep(ms(4)).await;
                }
            }
        };
        let rate = |second| if second < 6.0 { 200.0 } else { surge_rate };
        let (answers, ()) =
            tokio::join!(offer(rng, &nodes, 7.0 + lasts, rate, |_, _| taking(0.0)), uneven_hog);
        let shed = answers.shed();
        require(shed == 0, || {
            format!("{shed} shed: {surge_rate:.0}/s with {waits} waits for {lasts:.1} s, {lag:.3} s late")
        })
    });
}

#[test]
fn a_crowded_backend_is_still_saved_by_a_lagging_node() {
    for_each_seed(async |rng| {
        let (time, pool) = (draw(rng, 0.04..0.1), rng.random_range(8..40));
        let (lag, load, database) = (draw(rng, 0.003..0.02), draw(rng, 1.5..4.0), Database::with_pool(pool));
        let (nodes, capacity) = ([database.node()], pool as f64 / time);
        let rate = |second| capacity * if second < 6.0 { 0.4 } else { load };
        let (answers, ()) =
            tokio::join!(offer(rng, &nodes, 21.0, rate, |_, _| taking(time)), hog(6.0..21.0, lag));
        let answers = answers.from(11.0);
        let (share, p99) = (answers.served() as f64 / capacity / 10.0, answers.p99(0));
        require(share >= 0.7 && p99 <= 0.5, || {
            format!(
                "{share:.2} of capacity, p99 {p99} s: {load:.1}x of {time:.3} s on {pool}, {lag:.3} s late"
            )
        })
    });
}

#[test]
fn handlers_that_need_more_cpu_than_the_node_has_are_shed() {
    for_each_seed(async |rng| {
        let (cpu, load) = (draw(rng, 0.001..0.005), draw(rng, 1.5..4.0));
        let handler = service_fn(move |_: Call| async move {
            sleep(ms(10)).await;
            advance(Duration::from_secs_f64(cpu)).await;
            Ok::<_, Infallible>(())
        });
        let nodes = [Node::new(ConcurrencyLimitLayer::new(Routes).layer(handler))];
        let rate = |second| if second < 6.0 { 0.3 } else { load } / cpu;
        let answers = offer(rng, &nodes, 21.0, rate, |_, _| taking(0.0)).await.from(11.0);
        let (share, p99) = (answers.served() as f64 * cpu / 10.0, answers.p99(0));
        require(share >= 0.55 && p99 <= 0.5, || {
            format!("{share:.2} of capacity, p99 {p99} s: {load:.1}x of {cpu:.4} s")
        })
    });
}
