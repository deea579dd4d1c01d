//! For tests that limit or measure their whole process.

use std::{env, process::Command};

/// Runs the test `name` again in a child process, and fails if that does. True in the child, which does the work.
pub fn in_own_process(name: &str) -> bool {
    if env::var_os("IN_OWN_PROCESS").is_some() {
        return true;
    }
    // Without the trap, a write past the file size limit would kill the child.
    let output = Command::new("sh")
        .args(["-c", "trap '' XFSZ; exec \"$0\" --exact \"$1\" --nocapture"])
        .arg(env::current_exe().unwrap())
        .arg(name)
        .env("IN_OWN_PROCESS", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{printed}");
    assert!(output.status.success() && printed.contains(" 1 passed"));
    false
}
