use std::time::Duration;

use loadtests::Outcome::{self, Error, Shed, Success, Timeout};
use loadtests::{Sample, Status};

use super::*;
use crate::recording::{Reading, Recording};
use crate::scenario::Scenario;
use crate::scenario::tests::parse;

/// Three nodes; `steady` for 1 s, then `fault` for 10 s.
pub const SCENARIO: &str = r#"
version = 1
demo = {}
request = [{ name = "read", path = "/a" }, { name = "other", path = "/b" }]
phase = [
    { name = "steady", duration = "1s" },
    { name = "fault", duration = "10s", fault = "redis-down", gates = ["success >= 99%"] },
]"#;

pub fn sample(due_ms: u64, outcome: Outcome, latency_ms: u64) -> Sample {
    Sample {
        request: 0,
        due: Duration::from_millis(due_ms),
        lag: Duration::ZERO,
        latency: Duration::from_millis(latency_ms),
        outcome,
        status: Status::Timeout,
        source: None,
        staleness: None,
        problem: None,
    }
}

/// One sample every 10 ms, made for its time in milliseconds.
pub fn record(scenario: &Scenario, sample: impl Fn(u64) -> Sample) -> Recording {
    let mut recording = Recording::new(scenario);
    (0..scenario.length().as_millis() as u64).step_by(10).for_each(|ms| recording.add_sample(sample(ms)));
    recording
}

/// Of [`SCENARIO`]. Each request ends as `end` says for its time.
pub fn recording(end: impl Fn(u64) -> (Outcome, u64)) -> Recording {
    record(&parse(SCENARIO).unwrap(), |ms| sample(ms, end(ms).0, end(ms).1))
}

fn judgement(gate: &str, recording: &Recording) -> Judgement {
    let scenario = parse(SCENARIO).unwrap();
    Gate::try_from(gate.to_owned()).unwrap().judge(&scenario.phases[1].name, &scenario, recording)
}

/// The figure, to the three digits that latencies are kept to, and whether the gate held.
fn judge(gate: &str, recording: &Recording) -> (Option<f64>, bool) {
    let Judgement { measured, ruling, .. } = judgement(gate, recording);
    (measured.map(|figure| format!("{figure:.2e}").parse().unwrap()), ruling == Ruling::Held)
}

#[test]
fn a_bound_is_inclusive() {
    let one_in_1000 = recording(|ms| if ms == 5000 { (Error, 1) } else { (Success, 1) });
    assert_eq!(judge("success >= 99.9%", &one_in_1000), (Some(0.999), true));
    assert!(!judge("success >= 99.91%", &one_in_1000).1);
    assert!(judge("errors<=0.1%", &one_in_1000).1);
}

#[test]
fn only_a_prompt_success_or_shed_is_an_answer() {
    let ends = [(Success, 1), (Shed, 1), (Shed, 501), (Error, 1)];
    let mixed = recording(|ms| ends[ms as usize / 10 % 4]);
    assert_eq!(judge("answered(0.5s) >= 99%", &mixed), (Some(0.5), false));
}

#[test]
fn timeouts_count_in_the_latency() {
    let timing_out =
        |count: u64| recording(|ms| if ms >= 11_000 - count * 10 { (Timeout, 2000) } else { (Success, 4) });
    assert_eq!(judge("p99 <= 250ms", &timing_out(10)), (Some(0.004), true));
    assert_eq!(judge("p99 <= 250ms", &timing_out(11)), (Some(2.0), false));
}

#[test]
fn a_relative_bound_follows_the_other_phase() {
    let slower = recording(|ms| (Success, if ms < 1000 { 10 } else { 25 }));
    assert!(judge("read.p50 <= 251% of steady", &slower).1);
    assert!(!judge("read.p50 <= 240% of steady", &slower).1);
}

#[test]
fn a_bound_relative_to_zero_fails() {
    let shedding = recording(|_| (Shed, 1));
    assert!(matches!(judgement("success >= 99% of steady", &shedding).ruling, Ruling::FailedBecause(_)));
}

#[test]
fn a_gate_without_samples_is_not_measured() {
    let healthy = recording(|_| (Success, 1));
    for gate in ["other.errors <= 100%", "hits >= 0%", "staleness <= 1h", "backend_calls <= 9"] {
        assert!(matches!(judgement(gate, &healthy).ruling, Ruling::Unmeasured(_)), "{gate}");
    }
}

#[test]
fn recovery_must_last() {
    let failing = |spans: &[(u64, u64)]| {
        recording(|ms| {
            if spans.iter().any(|&(from, to)| (from..to).contains(&ms)) { (Shed, 1) } else { (Success, 1) }
        })
    };
    let gate = "recovery(99%) <= 3s";
    assert_eq!(judge(gate, &failing(&[(1000, 3000), (9000, 9010)])), (Some(2.0), true));
    assert_eq!(judge(gate, &failing(&[(1000, 3000), (7000, 8000)])), (Some(7.0), false));
    assert_eq!(judge(gate, &failing(&[(10_500, 11_000)])), (Some(f64::INFINITY), false));
}

#[test]
fn the_backend_is_judged_by_its_readings_in_the_phase() {
    let mut recording = recording(|_| (Success, 1));
    for (ms, calls, in_flight) in [(900, 999.0, 99.0), (1000, 30.0, 15.0), (1100, 20.0, 2.0)] {
        let (calls, in_flight) = (Some(calls), Some(in_flight));
        let reading = Reading { calls, in_flight, useful_seconds: Some(4.0), gap: None };
        recording.add_reading(Duration::from_millis(ms), &reading);
    }
    assert_eq!(judge("backend_in_flight <= 5 per node", &recording), (Some(15.0), true));
    assert_eq!(judge("backend_rate <= 4/s", &recording), (Some(5.0), false));
    assert_eq!(judge("backend_goodput >= 85%", &recording), (Some(0.8), false));

    // With a node unread, only a figure that is already too high is known.
    recording
        .add_reading(Duration::from_secs(2), &Reading { gap: Some("unread".into()), ..Reading::default() });
    assert_eq!(judgement("backend_in_flight <= 15", &recording).ruling, Ruling::Unmeasured("unread".into()));
    assert_eq!(judgement("backend_in_flight <= 14", &recording).ruling, Ruling::Failed);
}

#[test]
fn a_figure_never_rounds_to_all_or_nothing() {
    let shown = [0.0, 0.000_01, 0.999_99, 1.0].map(|share| Unit::Share.show(share));
    assert_eq!(shown, ["0%", "0.01%", "99.99%", "100%"]);
}
