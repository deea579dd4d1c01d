//! The default limit in front of backends that cannot keep up. It must save them without being tuned.

use crate::traffic::*;
use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{cell::Cell, time::Duration};
use tokio::time::{Instant, timeout, timeout_at};
use tower::{Layer, ServiceExt};
use tower_stampede::ConcurrencyLimitLayer;

/// Calls of 20 to 100 ms, on a pool of 8 to 40, from up to three nodes.
struct Fleet {
    time: f64,
    pool: usize,
    nodes: Vec<Node>,
}

impl Fleet {
    fn new(time: f64, pool: usize, nodes: usize) -> Self {
        let database = Database::with_pool(pool);
        Self { time, pool, nodes: (0..nodes).map(|_| database.node()).collect() }
    }

    fn draw(rng: &mut StdRng) -> Self {
        Self::new((draw(rng, 20.0..100.0)).round() / 1000.0, rng.random_range(8..40), rng.random_range(1..=3))
    }

    fn capacity(&self) -> f64 {
        self.pool as f64 / self.time
    }

    /// Of `seconds` of `answers`, 85% of `capacity` must be served, with a p99 of at most 500 ms.
    fn keeps_up(&self, answers: &Answers, capacity: f64, seconds: f64) -> Result<(), String> {
        let (share, p99) = (answers.served() as f64 / capacity / seconds, answers.p99(0));
        require(share >= 0.85 && p99 <= 0.5, || {
            let (Self { time, pool, nodes }, offered) = (self, (answers.served() + answers.shed()) as f64);
            let load = offered / capacity / seconds;
            format!(
                "{share:.2} of capacity, p99 {p99} s: {load:.1}x of {time} s on {pool}, {} nodes",
                nodes.len()
            )
        })
    }
}

/// The figures of the `redis-down` scenario, in which 500 hits a second go on.
#[test]
fn the_loss_of_redis_is_handled_as_well_as_by_a_limit_set_by_hand() {
    for_each_seed(async |rng| {
        let database = Database::with_pool(16);
        let by_hand = [(); 3].map(|()| database.behind(&ConcurrencyLimitLayer::new(Routes).max(5)));
        let mut lose_redis = async |nodes: &[Node]| {
            let rate = |second| if second < 13.0 { 103.0 } else { 503.0 };
            offer(rng, nodes, 28.0, rate, |_, _| taking(0.08)).await.from(13.0)
        };
        let (by_hand, untuned) =
            (lose_redis(&by_hand).await, lose_redis(&Fleet::new(0.08, 16, 3).nodes).await);
        let (points, p99) = ((untuned.served() as f64 - by_hand.served() as f64) / 150.0, untuned.p99(7500));
        require(points >= -2.0 && p99 <= 0.3, || format!("{points:+.1} points, p99 {p99} s"))
    });
}

#[test]
fn overload_from_a_cold_start() {
    for_each_seed(async |rng| {
        for (fleet, load) in [(Fleet::new(0.08, 16, 3), 2.5), (Fleet::draw(rng), draw(rng, 1.2..4.0))] {
            let rate = load * fleet.capacity();
            let answers = offer(rng, &fleet.nodes, 20.0, |_| rate, |_, _| taking(fleet.time)).await;
            fleet.keeps_up(&answers.from(10.0), fleet.capacity(), 10.0)?;
        }
        Ok(())
    });
}

#[test]
fn overload_of_a_warm_backend_with_uneven_calls_ends_with_the_overload() {
    for_each_seed(async |rng| {
        let (fleet, load, sigma) = (Fleet::draw(rng), draw(rng, 1.2..4.0), rng.random_range(0.0..0.3_f64));
        let call = |rng: &mut _, _| taking(fleet.time * lognormal(rng, sigma) / (sigma * sigma / 2.0).exp());
        let rate = |second| fleet.capacity() * if second < 6.0 { 0.4 } else { load };
        let answers = offer(rng, &fleet.nodes, 21.0, rate, call).await;
        fleet.keeps_up(&answers.from(11.0), fleet.capacity(), 10.0)?;
        let shed = offer(rng, &fleet.nodes, 10.0, |_| 0.5 * fleet.capacity(), call).await.from(3.0).shed();
        require(shed == 0, || format!("{shed} shed afterwards"))
    });
}

#[test]
fn a_pool_that_becomes_too_slow_for_its_usual_traffic() {
    for_each_seed(async |rng| {
        let fleet = Fleet::draw(rng);
        let call = |_: &mut _, second| taking(if second < 6.0 { fleet.time / 4.0 } else { fleet.time });
        let answers = offer(rng, &fleet.nodes, 26.0, |_| 2.0 * fleet.capacity(), call).await;
        fleet.keeps_up(&answers.from(16.0), fleet.capacity(), 10.0)
    });
}

#[test]
fn a_backend_that_hangs_gets_few_calls_and_its_callers_hear_soon() {
    for_each_seed(async |rng| {
        let (database, time, rate) = (Database::unbounded(), draw(rng, 0.005..0.05), draw(rng, 50.0..400.0));
        let call = |_: &mut _, second| taking(if second < 6.0 { time } else { 60.0 });
        let shed = offer(rng, &[database.node()], 16.0, |_| rate, call).await.from(10.0).shed();
        require(database.peak() <= 200 && shed as f64 >= 0.8 * 6.0 * rate, || {
            format!("{} in flight, {shed} shed: {rate:.0}/s of {time:.3} s", database.peak())
        })
    });
}

#[test]
fn long_polls_do_not_keep_a_crowded_backends_limit_shut() {
    for_each_seed(async |rng| {
        let (database, polls) = (Database::with_pool(16), Database::unbounded());
        let work = move |call: Call| if call.seconds > 1.0 { &polls } else { &database }.work(call.seconds);
        let nodes = [Node::new(ConcurrencyLimitLayer::new(Routes).layer(tower::service_fn(work)))];
        // On a route of their own, or on the crowded one.
        let polls = vec![Call { route: rng.random_range(0..2), seconds: 100.0 }; 100];
        let rate = |second| if (10.0..13.0).contains(&second) { 600.0 } else { 80.0 };
        let (answers, _) = tokio::join!(offer(rng, &nodes, 30.0, rate, |_, _| taking(0.08)), async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            at_once(&nodes[0], polls).await
        });
        let shed = answers.from(18.0).shed();
        require(shed == 0, || format!("{shed} shed"))
    });
}

#[test]
fn what_the_ceiling_cannot_hold_is_shed_quickly() {
    for_each_seed(async |rng| {
        let (ceiling, time) = (rng.random_range(16..200), draw(rng, 0.05..0.3));
        let nodes = [Database::unbounded().behind(&ConcurrencyLimitLayer::new(Routes).adaptive(2..=ceiling))];
        let answers =
            offer(rng, &nodes, 10.0, |_| 2.0 * ceiling as f64 / time, |_, _| taking(time)).await.from(5.0);
        let (share, p99) = (answers.served() as f64 * time / ceiling as f64 / 5.0, answers.p99(0));
        require(share >= 0.9 && p99 <= time + 0.06, || {
            format!("{share:.2} of {ceiling}, p99 {p99} s for {time:.3} s")
        })
    });
}

/// Runs `client_count` clients for `seconds`, each of which sends `call` again when it has ended. Returns how many were served.
async fn count_served_in_loops(node: &Node, client_count: usize, call: Call, seconds: u64) -> usize {
    let (end, served) = (Instant::now() + Duration::from_secs(seconds), Cell::new(0));
    let run_client = async |_| {
        while let Ok(result) = timeout_at(end, node.clone().oneshot(call)).await {
            served.update(|count| count + usize::from(result.is_ok()));
        }
    };
    join_all((0..client_count).map(run_client)).await;
    served.get()
}

#[tokio::test(start_paused = true)]
async fn a_route_with_few_clients_does_not_starve_one_with_many() {
    let node = Database::with_pool(10).node();
    let run =
        |client_count, route| count_served_in_loops(&node, client_count, Call { route, seconds: 0.05 }, 30);
    offer(
        &mut StdRng::seed_from_u64(0),
        std::slice::from_ref(&node),
        5.0,
        |_| 50.0,
        |rng, _| Call { route: rng.random_range(0..2), seconds: 0.05 },
    )
    .await;
    let (of_many, of_few) = tokio::join!(run(300, 0), run(60, 1));
    assert!(3 * of_many > of_few, "served {of_many} and {of_few}");
}

#[tokio::test(start_paused = true)]
async fn queued_callers_are_served_when_the_calls_in_flight_hang_and_no_caller_arrives() {
    let (database, hung) = (Database::with_pool(10), Database::unbounded());
    let work = move |call: Call| if call.seconds > 1.0 { &hung } else { &database }.work(call.seconds);
    let nodes = [Node::new(ConcurrencyLimitLayer::new(Routes).layer(tower::service_fn(work)))];
    let rate = |second| if second < 5.0 { 50.0 } else { 600.0 };
    offer(&mut StdRng::seed_from_u64(0), &nodes, 10.0, rate, |_, _| taking(0.05)).await;
    // The queue is no longer being shed then, but the limit is still low.
    tokio::time::sleep(Duration::from_millis(700)).await;
    let calls = [taking(3600.0); 20].into_iter().chain([taking(0.05); 10]);
    let results: Vec<_> = calls.map(|call| tokio::spawn(nodes[0].clone().oneshot(call))).collect();
    let last_results = timeout(Duration::from_secs(60), join_all(results.into_iter().skip(20))).await;
    assert!(last_results.unwrap().into_iter().all(|result| result.unwrap().is_ok()));
}
