//! A run passes only if it measured what its file says, and the service is not blamed for the generator.

use std::process::Command;

use crate::folder::{Folder, expect};
use crate::{DATABASE, DEMO, SERVICE, calm, phase, request};

#[test]
fn a_semaphore_cannot_pass_the_headline_scenario() {
    Folder::new(&[]).expect("chaos hot-key-redis-down --semaphore --rate 500 --duration 9s", 1, "FAILED");
}

#[test]
fn metrics_that_get_slow_under_load_do_not_pass_for_low() {
    let metrics = ", metrics = { path = '/metrics', backend_in_flight = 'in_flight' } }";
    let busy = phase("busy", "1500ms", "'traffic'", "backend_in_flight <= 1000");
    let folder = Folder::new(&[&SERVICE.replace(" }", metrics), &request("/call"), &busy]);
    folder.expect("chaos chaos.toml", 2, "/metrics could not be read: it took over");
}

#[test]
fn a_replayed_request_is_judged_by_the_log_or_by_the_scenario() {
    let folder = Folder::new(&[SERVICE, &request("/"), &calm("500ms")]);
    let log =
        |status| format!("- - - [10/Oct/2020:13:55:36 +0000] \"GET /status/401 HTTP/1.1\" {status} 0\n");
    for (log, status, words) in [
        (log(401) + &log(200).replace("401", "200"), 0, "PASSED"),
        (log(401), 2, "no replayed request was answered with a 2xx"),
        (log(200), 1, "where 200 was expected"),
        ("/status/401\n".to_owned(), 1, "status 401"),
        ("/status/404\n".to_owned(), 2, "no replayed request was answered with a 2xx"),
    ] {
        folder.write("log", &log);
        folder.expect("chaos chaos.toml --replay log", status, words);
    }
    folder.write("chaos.toml", &[SERVICE, &request("/"), "expect.status = 204\n", &calm("500ms")].concat());
    folder.write("log", &log(401));
    folder.expect("chaos chaos.toml --replay log", 1, "where 204 was expected");
}

#[test]
fn a_log_whose_newer_half_comes_first_is_replayed_whole() {
    let folder = Folder::new(&[SERVICE, &request("/"), &calm("1s")]);
    let line = |second| {
        format!("{{\"time\":{},\"method\":\"GET\",\"path\":\"/note/{second}\"}}\n", 1_600_000_000 + second)
    };
    folder.write("log", &(20..40).chain(0..20).map(line).collect::<String>());
    folder.expect("chaos chaos.toml --replay log --speed 40", 0, "PASSED");
    let notes = folder.read("notes");
    assert!((0..40).all(|second| notes.contains(&format!("/note/{second} "))), "{notes}");
}

#[test]
fn a_fault_is_judged_and_drawn_from_when_it_began() {
    let slow_restart = DATABASE.replace("'PLAY", "'[ -e started ] && sleep 1; touch started; PLAY");
    let first = phase("first", "500ms", "{ helper-down = 'db' }", "success >= 100%");
    let late = phase("late", "3s", "'node-down'", "errors <= 100%");
    let folder = Folder::new(&[SERVICE, &slow_restart, &request("/status/200"), &first, &late]);
    folder.expect("chaos chaos.toml --json report.json", 2, "the fault in `late` began 1.");

    let run = folder.run();
    assert!(run["faults"][0]["end"].as_f64() > Some(1.5), "{}", run["faults"]);
    assert!(run["faults"][1]["start"].as_f64() > Some(1.5), "{}", run["faults"]);
    assert_eq!(run["phases"][1]["start"], run["faults"][1]["start"]);
}

#[test]
fn a_latency_gate_beyond_the_deadline_can_fail() {
    let hung = phase("hung", "500ms", "'traffic'", "p99 <= 3s");
    let folder = Folder::new(&[SERVICE, "load.deadline = '300ms'\n", &request("/hang"), &hung]);
    folder.expect("chaos chaos.toml", 1, "(timed out)");
}

#[test]
fn the_service_is_not_blamed_for_a_generator_that_pauses() {
    let folder = Folder::new(&[SERVICE, &request("/status/200"), &phase("calm", "2s", "[]", "p99 <= 100ms")]);
    let mut harness = folder.command("chaos chaos.toml").spawn().unwrap();
    let pause = format!("sleep 0.5; kill -s STOP {0}; sleep 0.19; kill -s CONT {0}", harness.id());
    while harness.try_wait().unwrap().is_none() {
        Command::new("sh").args(["-c", &pause]).status().unwrap();
    }
    expect(harness.wait_with_output().unwrap(), 2, "the load generator's own lag decided `p99 <= 100ms`");
}

#[test]
fn the_service_is_not_blamed_for_a_generator_without_descriptors() {
    let folder = Folder::new(&[SERVICE, &request("/call"), &calm("1s")]);
    let output = folder.command_after("ulimit -n 100", "chaos chaos.toml --rate 200").output();
    expect(output.unwrap(), 2, "ran out of file descriptors");
}

#[test]
fn the_demo_answers_its_own_paths_in_a_log() {
    let folder = Folder::new(&[DEMO, &calm("500ms")]);
    folder.write("log", "/ready\n/ready?verbose\n/report\n");
    folder.expect("chaos chaos.toml --no-control --replay log", 0, "PASSED");
}

#[test]
fn check_shows_the_requests_of_a_log_as_they_would_be_sent() {
    let folder = Folder::new(&[SERVICE, &request("/"), &calm("1s")]);
    folder.write("log.csv", "verb,page,args,status\nPOST,/orders,,201\nGET,/search,q=tea,404\n");
    folder.expect("check chaos.toml --replay log.csv", 2, "--path-field");
    let flags = "--replay log.csv --path-field page";
    let text =
        folder.expect(&format!("check chaos.toml {flags}"), 0, "read: GET /search?q=tea (expects 404)");
    assert!(!text.contains("GET /orders"), "{text}");
}

#[test]
fn a_phase_in_which_nothing_succeeds_passes_only_if_a_gate_says_so() {
    for (gate, status, words) in
        [("p99 <= 1s", 2, "no request succeeded in `all`"), ("shed >= 100%", 0, "PASSED")]
    {
        let folder = Folder::new(&[SERVICE, &request("/status/503"), &phase("all", "500ms", "[]", gate)]);
        folder.expect("chaos chaos.toml", status, words);
    }
}

#[test]
fn a_failure_stands_when_a_later_fault_does_not_take() {
    let unused = phase("unused", "500ms", "'redis-down'", "success >= 0%");
    let folder = Folder::new(&[SERVICE, &request("/status/500"), &calm("500ms"), &unused]);
    folder.expect("chaos chaos.toml", 1, "make it connect to $REDIS_URL");
}

#[test]
fn a_fault_in_the_first_phase_is_confirmed_afterwards() {
    let first = phase("first", "500ms", "'redis-down'", "success >= 100%");
    let folder = Folder::new(&[SERVICE, &request("/status/200"), &first, &calm("1s")]);
    folder.expect("chaos chaos.toml", 2, "make it connect to $REDIS_URL");
}
