use std::time::Duration;

use anyhow::anyhow;
use loadtests::{Outcome, Sample};

use super::*;
use crate::gate::tests::{SCENARIO, record, recording, sample};
use crate::plan::Plan;
use crate::recording::{FaultTimes, Recording};
use crate::scenario::Fault;
use crate::scenario::tests::parse;

const MARKUP: &str = "<script>x</script> ]]> \"&\" | [a](b) \u{1b}[2J";

fn run(scenario: &Scenario, arm: Arm, recording: &Recording) -> RunReport {
    RunReport::new(&Plan::new(scenario.clone(), None).unwrap(), arm, recording)
}

/// A scenario that failed, with markup in every text, and one that could not be run.
fn report() -> Report {
    let mut scenario = parse(SCENARIO).unwrap();
    scenario.name = MARKUP.to_owned();
    scenario.description = format!("{MARKUP}\n# heading");
    let mut recording = record(&scenario, |ms| match ms {
        2000 => Sample { problem: Some(format!("GET /\n{MARKUP}")), ..sample(ms, Outcome::Wrong, 1) },
        _ => sample(ms, Outcome::Success, 1),
    });
    let span = Duration::from_millis(1200)..Duration::from_secs(11);
    recording.faults.push(FaultTimes { fault: Fault::RedisDown, span });

    let mut failed = ScenarioReport::new(&scenario);
    failed.add(Arm::Protected, Ok(run(&scenario, Arm::Protected, &recording)));
    let mut not_run = ScenarioReport::new(&scenario);
    not_run.add(Arm::Protected, Err(anyhow!(MARKUP)));
    Report::new(vec![failed, not_run])
}

#[test]
fn the_first_run_alone_decides_the_verdict() {
    let scenario = parse(SCENARIO).unwrap();
    let mut report = ScenarioReport::new(&scenario);
    for (arm, outcome) in [(Arm::Protected, Outcome::Success), (Arm::Control, Outcome::Timeout)] {
        report.add(arm, Ok(run(&scenario, arm, &recording(|_| (outcome, 1)))));
    }
    assert_eq!(report.verdict, Verdict::Passed);
    assert_eq!(report.headline(), "the protected run held 3 of 3 gates; the control run held 2 of 3 gates");
}

#[test]
fn only_a_run_that_lag_alone_spoiled_is_tried_again() {
    let scenario = parse(SCENARIO).unwrap();
    for (during_lag, afterwards, verdict) in [
        (Outcome::Timeout, Outcome::Success, Verdict::NotRun),
        (Outcome::Timeout, Outcome::Shed, Verdict::Failed),
        (Outcome::Error, Outcome::Success, Verdict::Failed),
    ] {
        let recording = record(&scenario, |ms| match ms {
            2000..3000 => Sample { lag: Duration::from_millis(500), ..sample(ms, during_lag, 2000) },
            _ => sample(ms, afterwards, 1),
        });
        let run = run(&scenario, Arm::Protected, &recording);
        assert_eq!((run.verdict(), run.only_lagged()), (verdict, verdict == Verdict::NotRun));
    }
}

#[test]
fn every_shipped_scenario_fails_a_service_that_sheds_most_requests_under_a_fault() {
    let manual = include_str!("../../../docs/scenarios.md").split("```toml\n").nth(1).unwrap();
    let texts = [
        crate::STARTER,
        manual.split("```").next().unwrap(),
        include_str!("../../../examples/postgres_shop/redis-down.toml"),
        include_str!("../../../examples/postgres_shop/slow-database.toml"),
    ];
    for scenario in Scenario::all().unwrap().into_iter().chain(texts.map(|text| parse(text).unwrap())) {
        for (phase, span) in scenario.timetable().filter(|(phase, _)| !phase.faults.is_empty()) {
            let is_shed = |ms| span.contains(&Duration::from_millis(ms)) && ms % 40 != 0;
            let outcome = |ms| if is_shed(ms) { Outcome::Shed } else { Outcome::Success };
            let recording = record(&scenario, |ms| sample(ms, outcome(ms), 1));
            let run = run(&scenario, Arm::Protected, &recording);
            assert_eq!(run.verdict(), Verdict::Failed, "{} in {}", phase.name, scenario.description);
        }
    }
}

#[test]
fn every_format_names_the_fault_and_shows_requests_statuses_and_lag() {
    let report = report();
    let terminal = terminal::scenario(&report.scenarios[0]);
    for text in [terminal, files::markdown(&report).unwrap(), files::html(&report).unwrap()] {
        for words in ["From 1.2 to 11.0 s: Redis is killed", "read", "timeout", "lag"] {
            assert!(text.contains(words), "{words}: {text}");
        }
    }
}

#[test]
fn json_holds_each_gate_with_its_figures() {
    let json: serde_json::Value = serde_json::from_str(&files::json(&report()).unwrap()).unwrap();
    assert_eq!((&json["version"], &json["verdict"]), (&1.into(), &"failed".into()));
    assert_eq!(json["scenarios"][1]["verdict"], "not-run");
    assert_eq!(
        json["scenarios"][0]["runs"][0]["gates"][0],
        serde_json::json!({
            "phase": "fault", "gate": "success >= 99%",
            "measured": 0.999, "bound": 0.99, "passed": true, "shown": "99.90%",
        })
    );
}

#[test]
fn junit_tells_a_failure_from_an_error_and_keeps_text_as_text() {
    let xml = files::junit(&report()).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let count = |tag| document.descendants().filter(|node| node.has_tag_name(tag)).count();
    assert_eq!(["testcase", "failure", "error", "script"].map(count), [4, 1, 1, 0]);
    let suite = document.root_element().first_element_child().unwrap();
    assert_eq!(suite.attribute("name"), Some(&*printable(MARKUP)));
}

#[test]
fn the_page_keeps_text_as_text_and_loads_nothing() {
    let html = files::html(&report()).unwrap();
    assert!(html.contains("&#60;script&#62;") && html.contains("<svg"));
    for markup in ["<script", "\u{1b}", "src=", "href=", "url("] {
        assert!(!html.contains(markup), "{markup}");
    }
}

#[test]
fn markdown_and_the_terminal_keep_text_as_text() {
    let report = report();
    let markdown = files::markdown(&report).unwrap();
    assert!(markdown.contains(r"\<script\>x\</script\>") && markdown.contains(r"\| \[a\](b)"));
    let mut prose = markdown.lines().filter(|line| !line.starts_with("    "));
    assert!(prose.all(|line| !line.contains("<script>") && !line.starts_with("# ")));
    assert!(!terminal::scenario(&report.scenarios[0]).contains('\u{1b}'));
}
