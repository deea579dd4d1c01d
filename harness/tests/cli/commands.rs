//! The commands, and the processes that they start.

use std::process::Command;
use std::time::Duration;

use testkit::wait_until;

use crate::folder::Folder;
use crate::{DEMO, calm, phase};

/// Stands in for a user's service: a demo node, of which only the readiness path is asked for. It
/// records the ports that it is given.
const FLEET: &str = r#"
version = 1
request = [{ name = "read", path = "/ready" }]
helper = [{ name = "side-db", command = 'cd "$SIDE_DB_DIR" && exec "$HARNESS" demo-node control 127.0.0.1:$PORT ""' }]

[service]
setup = 'printf %s "$GREETING" > greeting'
command = '''
echo $PORT $REDIS_PORT $SIDE_DB_PORT >> ports
"$HARNESS" demo-node control 127.0.0.1:$SIDE_DB_PORT ""'''
ready = "/ready"
nodes = 2
env = { GREETING = "$(echo no); 'a b'" }
"#;

#[test]
fn a_frozen_service_shows_in_the_latency_of_requests_that_were_due_meanwhile() {
    let frozen = phase("frozen", "1500ms", "'service-frozen'", "p99 <= 250ms");
    let folder = Folder::new(&[DEMO, &calm("500ms"), &frozen]);
    folder.expect("chaos chaos.toml --unprotected --json report.json", 1, "FAILED");

    let phase = &folder.run()["phases"][1];
    assert_eq!(phase["requests"], 150);
    assert!(phase["p99"].as_f64() > Some(1.0) && phase["p50"].as_f64() > Some(0.5), "{phase}");
}

#[test]
fn a_wrong_body_fails_the_run_whatever_the_gates() {
    let lenient = phase("calm", "500ms", "'traffic'", "errors <= 100%");
    let folder = Folder::new(&[&DEMO.replace("item {path}", "item /products/1"), &lenient]);
    folder.expect("chaos chaos.toml --unprotected", 1, "status 200, body \"item /products/");
}

#[test]
fn a_log_is_replayed_in_a_loop() {
    let folder = Folder::new(&[DEMO, &calm("1s")]);
    folder.write("paths", "/a?b=c d\nPOST /orders\nHEAD /absent/1\n//elsewhere.invalid/x\n");
    folder.expect("chaos chaos.toml --unprotected --replay paths --json report.json", 0, "paths: 3 requests");
    assert_eq!(folder.run()["phases"][0]["requests"], 100);

    folder.write("paths", "POST /orders\n");
    folder.expect("chaos chaos.toml --replay paths", 2, "nothing to replay");
}

#[test]
fn an_own_service_gets_its_environment_and_is_stopped_afterwards() {
    let node_down = phase("node", "1s", "'node-down'", "success >= 100%");
    let helper_down = phase("helper", "1s", "{ helper-down = 'side-db' }", "success >= 100%");
    let folder = Folder::new(&[FLEET, &node_down, &helper_down]);
    folder.expect("chaos chaos.toml", 0, "PASSED");

    assert_eq!(folder.read("greeting"), "$(echo no); 'a b'");
    assert_eq!(folder.read("ports").lines().count(), 3, "two nodes, and one restart");
    assert_eq!(folder.open_ports(), 0);
}

#[test]
fn a_fault_that_cannot_reach_the_service_voids_the_run() {
    let fault = phase("fault", "500ms", "'redis-down'", "success >= 100%");
    let folder = Folder::new(&[FLEET, &calm("500ms"), &fault]);
    folder.expect("chaos chaos.toml", 2, "make it connect to $REDIS_URL");
}

#[test]
fn a_service_that_cannot_start_is_quoted() {
    let broken = FLEET.replace("echo $PORT", "echo no database; exit 3;");
    let folder = Folder::new(&[&broken, &calm("500ms")]);
    folder.expect("chaos chaos.toml", 2, "(exit status: 3); its last output:\nno database");
    folder.expect("chaos chaos.toml --unprotected", 2, "set `control_env`");
}

#[test]
fn a_missing_redis_comes_with_the_cure() {
    let folder = Folder::new(&[]);
    let output = folder.command("chaos redis-down").env("PATH", folder.dir.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stdout).contains("apt-get install redis-server"));
}

#[test]
fn another_host_needs_a_flag() {
    // `check` starts nothing and sends nothing.
    let folder = Folder::new(&[FLEET, "host = 'shop.invalid'\n", &calm("1s")]);
    folder.expect("check chaos.toml", 2, "pass --allow-remote");
    folder.expect("check chaos.toml --allow-remote", 0, "calm: 1s");
}

#[test]
fn init_writes_a_valid_file_and_never_overwrites_one() {
    let folder = Folder::new(&["mine"]);
    folder.expect("init", 2, "exists");
    assert_eq!(folder.read("chaos.toml"), "mine");
    folder.expect("init new.toml", 0, "Wrote new.toml");
    folder.expect(
        "check new.toml --rate 7 --duration 70s --nodes 5",
        0,
        "steady: 10s of product, home at 7/s",
    );
}

#[test]
fn no_child_outlives_the_harness() {
    for (signal, status) in [("INT", Some(130)), ("KILL", None)] {
        let folder = Folder::new(&[FLEET, &calm("60s")]);
        let mut harness = folder.command("chaos chaos.toml").spawn().unwrap();
        let limit = Duration::from_secs(30);
        wait_until("every server", limit, || Ok(folder.open_ports() == 6)).unwrap();

        let kill = format!("kill -s {signal} {}", harness.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert_eq!(harness.wait().unwrap().code(), status);
        wait_until("no server", limit, || Ok(folder.open_ports() == 0)).unwrap();
    }
}
