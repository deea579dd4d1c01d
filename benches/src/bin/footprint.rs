//! Counts allocations and bytes. Exits with 1 if a target is missed.

use axum::body::Body;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use std::{alloc::System, process::ExitCode};
use tower::{Layer, ServiceExt};
use tower_stampede::{Cache, StampedeLayer, Stats};
use yardstick::{
    backend::{HOUR, Loads},
    cells,
    keys::Keys,
    page::Pages,
    table::{Table, target},
};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const HITS: u64 = 1_000_000;

/// glibc adds a word to every block and rounds it up to 16 bytes, which comes to 16 on average.
const MALLOC: usize = 16;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if allocations().await & overhead().await & full_http_cache().await {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

async fn allocations() -> bool {
    let mut table = Table::new(&["Case", "Allocations in a million hits"]);
    for (load, keys) in Keys::standard() {
        let loads = Loads::default();
        let cache = Cache::keyed("bench", |key: &u64| Some(*key)).build();
        let mut service = StampedeLayer::new(&cache, HOUR).layer(loads.serving(|| 7_u64));
        let count = count_hits(keys, loads, async |key| {
            (&mut service).oneshot(key as u64).await.expect("an answer");
        })
        .await;
        table.row(
            cells!["`Keyed` hit, {load}", "{count}"],
            target("none in 99.9% of hits", count <= HITS / 1000),
        );

        let (loads, pages) = (Loads::default(), Pages::new(keys.count, 1024));
        let backend = loads.serving(|| pages.response().map(Body::from));
        let mut service = StampedeLayer::new(&Cache::http("bench").build(), HOUR).layer(backend);
        let count = count_hits(keys, loads, async |key| {
            pages.read((&mut service).oneshot(pages.request(key)).await.expect("an answer")).await;
        })
        .await;
        table.row(cells!["HTTP hit, {load}", "{count}"], None);
    }
    table.finish()
}

async fn count_hits(keys: Keys, loads: Loads, mut get: impl AsyncFnMut(usize)) -> u64 {
    for key in (0..keys.count).chain(0..keys.count) {
        get(key).await;
    }
    let region = Region::new(HEAP);
    for number in 0..HITS {
        get(keys.at(number)).await;
    }
    let change = region.change();
    assert_eq!(loads.count(), keys.count as u64, "a miss among the hits");
    (change.allocations + change.reallocations) as u64
}

async fn overhead() -> bool {
    let mut table = Table::new(&["`Keyed` entries", "Empty cache, KiB", "Overhead per entry, bytes"]);
    for entries in [1000, 10_000, 100_000, 1_000_000] {
        let region = Region::new(HEAP);
        let cache = Cache::keyed("bench", |key: &u64| Some(*key)).max_entries(entries).build();
        let mut service = StampedeLayer::new(&cache, HOUR).layer(Loads::default().serving(|| 7_u64));
        let empty = held(&region);
        // The eviction policy and the index are at their largest once entries have been evicted for a while.
        for key in 0..3 * entries {
            (&mut service).oneshot(key).await.expect("an answer");
        }
        assert_eq!(cache.stats().entries, entries);
        let (each, empty) =
            ((held(&region) - empty) / entries as usize - size_of::<(u64, u64)>(), empty / 1024);
        table.row(cells!["{entries}", "{empty}", "{each}"], target("at most 250", each <= 250));
    }
    table.finish()
}

/// Whether `max_bytes` counts what the heap holds.
async fn full_http_cache() -> bool {
    const ROOM: usize = 16 << 20;

    let mut table =
        Table::new(&["Body, bytes", "Entries in a full HTTP cache of 16 MiB", "Heap / `max_bytes`"]);
    for size in [100, 1024, 65_536] {
        let count = 2 * ROOM / size.max(1024);
        let pages = Pages::new(count, size);
        let cache = Cache::http("bench").max_bytes(ROOM as u64).build();
        let backend = Loads::default().serving(|| pages.response().map(Body::from));
        let mut service = StampedeLayer::new(&cache, HOUR).layer(backend);
        let region = Region::new(HEAP);
        for key in 0..count {
            pages.read((&mut service).oneshot(pages.request(key)).await.expect("an answer")).await;
        }
        let Stats { entries, evictions, .. } = cache.stats();
        assert!(evictions > 0, "the cache is not full");
        let share = held(&region) as f64 / ROOM as f64;
        table.row(cells!["{size}", "{entries}", "{share:.2}"], target("at most 1.3", share <= 1.3));
    }
    table.finish()
}

/// The bytes that have been allocated in `region` and not freed.
fn held(region: &Region<System>) -> usize {
    let change = region.change();
    let blocks = change.allocations.saturating_sub(change.deallocations);
    change.bytes_allocated.saturating_sub(change.bytes_deallocated) + blocks * MALLOC
}
