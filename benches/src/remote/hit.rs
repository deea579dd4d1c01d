//! An HTTP hit in Redis, with the memory tier off.

use crate::cases::{OURS, http::site};
use anyhow::{Result, ensure};
use std::time::Duration;
use tower_stampede::Cache;
use yardstick::{
    cells,
    crowd::Reader,
    keys::Keys,
    measure::block_on,
    others,
    page::Pages,
    rounds::{interleave, median, ratio},
    table::{Table, target},
};

const CALLERS: usize = 64;
const ROUNDS: usize = 15;
const SLICE: Duration = Duration::from_millis(60);

pub fn run() -> Result<bool> {
    let mut table =
        Table::new(&["Redis hit, 1 KiB", "Ours", "hitbox-redis", "tower-http-cache", "Bare GET", "Ratio"]);
    for (load, keys) in Keys::standard() {
        let (redis, pages) = (super::redis(&[])?, Pages::new(keys.count, 1024));
        let cache = Cache::http("bench").max_entries(0).redis(redis.url())?.build();
        ensure!(block_on(cache.ready()), "the cache did not reach Redis");
        let ours = Reader::of_site(OURS, keys, pages, |loads| site(&cache, pages, loads));
        let [hitbox, tower, bare] = others::redis::readers(&redis.url(), keys, pages)?;
        let rounds =
            |callers| interleave(&[&ours, &hitbox, &tower, &bare], ROUNDS, |one| one.rate(callers, SLICE));
        let medians = |rates: &[Vec<f64>]| [0, 1, 2, 3].map(|reader| median(rates[reader].clone()));

        let rates = rounds(CALLERS);
        let [ours, hitbox, tower, bare] = medians(&rates).map(|rate| rate / 1e3);
        let lead = ratio(&rates[0], &rates[1]).min(ratio(&rates[0], &rates[2]));
        let cells = cells![
            "{load}, {CALLERS} callers, thousands a second",
            "{ours:.0}",
            "{hitbox:.0}",
            "{tower:.0}",
            "{bare:.0}",
            "{lead:.2}x the better cache",
        ];
        table.row(cells, target("over 1x", lead > 1.0));

        let rates = rounds(1);
        let [ours, hitbox, tower, bare] = medians(&rates).map(|rate| 1e6 / rate);
        let cost = ratio(&rates[3], &rates[0]);
        let cells = cells![
            "{load}, 1 caller, µs",
            "{ours:.1}",
            "{hitbox:.1}",
            "{tower:.1}",
            "{bare:.1}",
            "{cost:.2}x the GET"
        ];
        table.row(cells, target("at most 1.5x", cost <= 1.5));
        ensure!(cache.stats().memory_hits == 0, "a hit came from memory");
    }
    Ok(table.finish())
}
