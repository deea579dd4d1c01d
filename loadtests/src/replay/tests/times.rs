use itertools::Itertools;

use super::*;

fn log_of(times: impl Iterator<Item = f64>) -> Log {
    let text = times.map(|time| format!("{},/{time}\n", NOON + time)).join("");
    open(format!("time,path\n{text}").as_bytes()).0.unwrap()
}

fn play(log: &Log, speed: f64, seconds: u64) -> Vec<(Duration, Entry)> {
    log.at_own_times(speed, Duration::from_secs(seconds), SmallRng::seed_from_u64(1)).try_collect().unwrap()
}

#[test]
fn rotated_and_reversed_logs_replay_in_order_of_time() {
    let newer_file_first = (11_000..22_000).chain(0..11_000).collect_vec();
    let reversed = (0..22_000).rev().collect_vec();
    for seconds in [newer_file_first, reversed] {
        let sent = play(&log_of(seconds.into_iter().map(f64::from)), 1000.0, 22);
        let sent = sent.into_iter().map(|(due, entry)| (due.as_millis(), entry.path));
        assert!(sent.eq((0..22_000).map(|second| (second, format!("/{second}")))));
    }
}

#[test]
fn whole_seconds_are_spread_and_exact_times_are_kept() {
    let sent = play(&log_of(std::iter::repeat_n(0.0, 4000)), 1.0, 1);
    assert_eq!(sent.len(), 4000);
    let quarters = sent.iter().counts_by(|(due, _)| due.as_millis() / 250);
    assert!(quarters.values().all(|count| (900..1100).contains(count)), "{quarters:?}");

    let sent = play(&log_of([0.25, 0.75, 0.5].into_iter()), 1.0, 2);
    assert_eq!(sent.iter().map(|(due, _)| due.as_millis()).collect_vec(), [0, 250, 500, 1500, 1750]);
}

#[test]
fn the_peak_rate_is_that_of_the_busiest_second() {
    let log = log_of([0.0, 99.0].into_iter().chain([50.0; 30]));
    let peak = |speed| Replay::new(log.clone(), speed).unwrap().own_peak_rate();
    assert_eq!(
        [None, Some(0.5), Some(1.0), Some(8.0), Some(1000.0)].map(peak),
        [0.0, 15.0, 30.0, 30.0, 320.0]
    );
}
