//! Cases that involve other processes. Each is started here, on a loopback port, and ends with this program.

pub mod fleet;
pub mod hit;
pub mod loopback;
mod proxies;

use anyhow::{Result, ensure};
use std::{path::Path, process::Command};
use testkit::Redis;

pub fn redis(args: &[&str]) -> Result<Redis> {
    script("install-redis")?;
    Redis::start_with(args)
}

/// Runs one of the repository's scripts, keeping its output out of the tables.
fn script(name: &str) -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts").join(name);
    ensure!(Command::new(path).stdout(std::io::stderr()).status()?.success(), "scripts/{name} failed");
    Ok(())
}
