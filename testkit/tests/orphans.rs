//! No child outlives its parent, even one that gets no chance to clean up.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use testkit::{Redis, wait_until};

const PLAY_PARENT: &str = "TESTKIT_PLAY_PARENT";
const LIMIT: Duration = Duration::from_secs(30);

#[test]
fn a_frozen_server_dies_with_a_killed_parent() -> Result<()> {
    if std::env::var_os(PLAY_PARENT).is_some() {
        let redis = Redis::start()?;
        redis.freeze()?;
        eprintln!("{}", redis.addr());
        std::thread::sleep(LIMIT);
        return Ok(());
    }

    // The killed parent cannot remove its folders, so they go inside one of ours.
    let scratch = tempfile::tempdir()?;
    let mut parent = Command::new(std::env::current_exe()?)
        .arg("--nocapture")
        .env(PLAY_PARENT, "1")
        .env("TMPDIR", scratch.path())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(parent.stderr.take().context("no pipe")?).lines();
    let addr: SocketAddr = lines.next().context("no address")??.parse()?;
    assert!(TcpStream::connect(addr).is_ok());

    parent.kill()?;
    parent.wait()?;
    wait_until("the orphan to die", LIMIT, || Ok(TcpStream::connect(addr).is_err()))
}
