//! Faults on helpers, and faults made of the user's commands.

use std::time::Duration;

use testkit::wait_until;

use crate::folder::Folder;
use crate::{DATABASE, SERVICE, calm, phase, request};

#[test]
fn the_proxy_slows_cuts_and_resets_a_helper() {
    let folder = Folder::new(&[
        SERVICE,
        DATABASE,
        &request("/query"),
        &phase("slow", "1s", "{ helper-slow = { name = 'db', delay = '150ms' } }", "p50 >= 150ms"),
        &phase("cut", "2s", "{ helper-cut = 'db' }", "errors >= 60%"),
        &phase("reset", "1s", "{ helper-reset = 'db' }", "errors >= 80%"),
        &phase("healed", "1s", "[]", "success >= 80%"),
    ]);
    folder.expect("chaos chaos.toml --json report.json", 0, "db answers 150ms late");
    let phases = &folder.run()["phases"];
    assert!(phases[1]["by_request"]["read"]["statuses"]["504"].as_u64() > Some(100), "{phases}");
    assert!(phases[2]["statuses"]["502"].as_u64() > Some(70), "{phases}");
}

#[test]
fn a_helper_that_the_service_goes_around_voids_the_run() {
    let cut = phase("cut", "500ms", "{ helper-cut = 'db' }", "success >= 100%");
    let folder = Folder::new(&[SERVICE, DATABASE, &request("/status/200"), &cut]);
    folder.expect("chaos chaos.toml", 2, "the service sent nothing to db");
}

#[test]
fn a_freeze_reaches_a_descendant_in_a_session_of_its_own() {
    let forking = DATABASE.replace(r#"exec "$SERVICE""#, r#"setsid "$SERVICE" & echo $PORT > ports; wait"#);
    let frozen = phase("frozen", "2s", "{ helper-frozen = 'db' }", "errors >= 60%");
    let folder = Folder::new(&[SERVICE, &forking, &request("/query"), &calm("500ms"), &frozen]);
    folder.expect("chaos chaos.toml", 0, "PASSED");
    wait_until("it to end", Duration::from_secs(10), || Ok(folder.open_ports() == 0)).unwrap();
}

#[test]
fn several_faults_are_in_place_at_once() {
    let faults = "[{ helper-reset = 'db' }, { commands = { break = 'touch broken', heal = 'rm broken' } }]";
    let folder =
        Folder::new(&[SERVICE, DATABASE, &request("/query"), &phase("both", "1s", faults, "errors >= 80%")]);
    folder.expect("chaos chaos.toml --json report.json", 0, "only its exit status confirms");

    let run = folder.run();
    let faults = run["faults"].as_array().unwrap();
    assert_eq!(faults.len(), 2);
    assert!(
        faults.iter().all(|fault| fault["start"].as_f64() < Some(0.5) && fault["end"].as_f64() >= Some(1.0))
    );
}

#[test]
fn commands_are_confirmed_by_their_probe_and_always_healed() {
    for (breaks, status, words) in [
        ("touch broken", 0, "PASSED"),
        ("true", 2, "did not take or did not last"),
        ("touch broken; (sleep 0.3; rm broken) &", 2, "did not take or did not last"),
        ("touch broken; echo no such container; false", 2, "no such container"),
    ] {
        let fault = format!(
            "{{ commands = {{ break = '{breaks}', heal = 'echo healed > heals; rm -f broken', probe = '! [ -e broken ]' }} }}"
        );
        let folder = Folder::new(&[
            SERVICE,
            &request("/status/200"),
            &phase("fault", "1s", &fault, "success >= 100%"),
        ]);
        folder.expect("chaos chaos.toml", status, words);
        assert_eq!(folder.read("heals"), "healed\n");
    }
}

#[test]
fn failures_while_a_fault_is_being_put_in_place_count() {
    let fault = "{ commands = { break = 'touch broken; sleep 0.3; rm broken', heal = 'true' } }";
    let folder =
        Folder::new(&[SERVICE, &request("/unless-broken"), &phase("fault", "3s", fault, "errors <= 0%")]);
    folder.expect("chaos chaos.toml", 1, "FAILED");
}

#[test]
fn a_recovery_starts_when_the_fault_is_healed() {
    let fault = "{ commands = { break = 'touch broken', heal = 'sleep 0.6; rm broken', probe = '! [ -e broken ] || sleep 60' } }";
    let fault = phase("fault", "1s", fault, "errors >= 90%");
    let recovery = phase("recovery", "2s", "[]", "success >= 100%");
    let folder = Folder::new(&[SERVICE, &request("/unless-broken"), &fault, &recovery]);
    folder.expect("chaos chaos.toml", 0, "PASSED");

    folder.write(
        "chaos.toml",
        &[SERVICE, &request("/unless-broken"), &fault, &recovery.replace("2s", "1s")].concat(),
    );
    folder.expect("chaos chaos.toml", 2, "the fault before `recovery` was healed");
}
