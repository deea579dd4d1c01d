//! `--baseline` and `--find-max-rate`.

use serde_json::Value;

use crate::folder::Folder;
use crate::{SERVICE, phase, request};

#[test]
fn a_run_is_compared_with_an_earlier_one() {
    let scenario =
        |path| [SERVICE, &request(path), &phase("calm", "500ms", "[]", "p50 <= 300% of baseline")].concat();
    let folder = Folder::new(&[&scenario("/status/200")]);
    folder.expect("chaos chaos.toml", 2, "needs --baseline FILE");
    folder.expect("chaos chaos.toml --no-baseline --json quick.json", 0, "skipped");
    folder.expect("chaos chaos.toml --baseline quick.json --rate 50", 2, "its `rate` was 100");
    folder.expect("chaos chaos.toml --baseline quick.json --json quick.json", 2, "would overwrite");

    folder.write("chaos.toml", &scenario("/call"));
    folder.expect("chaos chaos.toml --baseline quick.json --json slow.json", 1, "FAILED");
    folder.expect("chaos chaos.toml --baseline slow.json", 2, "its run did not pass");
    folder.expect("chaos chaos.toml --no-baseline --json slow.json", 0, "held 2 of 2 gates");
    folder.expect("chaos chaos.toml --baseline slow.json", 0, "PASSED");
}

#[test]
fn the_highest_rate_that_holds_is_found() {
    // Each try starts a new node, so the gate holds up to 50 requests a second on a machine of any speed.
    let gated = phase("calm", "1s", "[]", "success >= 100%");
    let folder = Folder::new(&[SERVICE, &request("/first-50"), &gated]);
    folder.expect(
        "chaos chaos.toml --find-max-rate --rate 32 --json report.json",
        0,
        "at 64 requests/s: FAILED",
    );

    let report: Value = serde_json::from_str(&folder.read("report.json")).unwrap();
    let max_rate = report["scenarios"][0]["max_rate"].as_u64().unwrap();
    assert_eq!(max_rate, 48);
}
