//! Single-flight: what it costs a call that is alone, and a crowd.

use super::{OURS, calling};
use cpu_time::ProcessTime;
use std::{convert::Infallible, fmt::Debug, time::Duration};
use tokio::{task::JoinSet, time::sleep};
use tower::{Layer, Service, service_fn};
use tower_resilience_coalesce::CoalesceLayer;
use tower_stampede::{Cache, Keyed, SingleFlightLayer};
use yardstick::{
    backend::Loads,
    cells,
    goal::Goal,
    measure::{Case, ask, block_on},
    rounds::{interleave, median},
    table::{Table, target},
};

const WAITERS: usize = 500;
const LOAD: Duration = Duration::from_millis(20);

fn ours() -> SingleFlightLayer<Keyed<u64, u64, u64>> {
    SingleFlightLayer::new(&Cache::keyed("bench", |key: &u64| Some(*key)).build())
}

/// No two calls have the same key.
pub fn cases() -> [Case; 1] {
    let loads = Loads::default();
    let backend = service_fn(move |key: u64| loads.yielding(key));
    [Case {
        name: "single-flight, uncontended",
        goal: Goal::default(),
        ours: calling(OURS, ours().layer(backend)).spawning(),
        rivals: vec![calling("tower-resilience", CoalesceLayer::new(u64::clone).layer(backend)).spawning()],
    }]
}

pub fn waiters() -> bool {
    let loads = Loads::default();
    let backend = service_fn(move |key: u64| async move {
        loads.add();
        sleep(LOAD).await;
        Ok::<_, Infallible>(key)
    });
    let (ours, theirs) = (ours().layer(backend), CoalesceLayer::new(u64::clone).layer(backend));
    let crowds: [&dyn Fn() -> f64; 2] = [&|| crowd(&ours, loads), &|| crowd(&theirs, loads)];
    let times: Vec<_> = interleave(&crowds, 21, |crowd| crowd()).into_iter().map(median).collect();

    let (ours, theirs, lead) = (times[0], times[1], times[1] / times[0]);
    let mut table = Table::new(&["Case", "Ours, CPU ms", "tower-resilience, CPU ms", "Lead"]);
    let cells =
        cells!["{WAITERS} tasks wait for one load of {LOAD:?}", "{ours:.2}", "{theirs:.2}", "{lead:.1}x"];
    table.row(cells, target("4x", lead >= 4.0));
    table.finish()
}

/// The milliseconds of CPU that the process spends on a crowd, spawning it included.
fn crowd<S>(service: &S, loads: Loads) -> f64
where
    S: Service<u64, Response = u64, Error: Debug, Future: Send> + Clone + Send + 'static,
{
    // On a busy machine the last of a crowd can come after the load has ended. That round does not count.
    let attempt = |_| {
        let (before, began) = (loads.count(), ProcessTime::now());
        let waiters = std::iter::repeat_n(service.clone(), WAITERS);
        let crowd: JoinSet<_> =
            waiters.map(|mut service| async move { ask(&mut service, 1).await }).collect();
        assert_eq!(block_on(crowd.join_all()), [1; WAITERS]);
        (loads.count() == before + 1).then(|| began.elapsed().as_secs_f64() * 1e3)
    };
    (0..10).find_map(attempt).expect("a crowd that shares one load")
}
