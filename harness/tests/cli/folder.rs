//! A place to run the harness in.

use std::fs;
use std::net::TcpStream;
use std::process::{Command, Output, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

use crate::service;

const HARNESS: &str = env!("CARGO_BIN_EXE_stampede-harness");
/// A scenario starts this test program with it as `$SERVICE`. Its first test then turns into the service.
const PLAY_SERVICE: &str = "PLAY_SERVICE";

/// A folder with `chaos.toml` in it. Only one exists at a time, so that runs do not starve each other.
pub struct Folder {
    pub dir: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Folder {
    pub fn new(scenario: &[&str]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        if std::env::var_os(PLAY_SERVICE).is_some() {
            service::serve();
        }
        let folder = Self { dir: TempDir::new().unwrap(), _turn: turn };
        folder.write("chaos.toml", &scenario.concat());
        folder
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap_or_default()
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.command_after("", arguments)
    }

    /// `preamble` runs first, in the shell that becomes the harness.
    pub fn command_after(&self, preamble: &str, arguments: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("{preamble}\nexec \"$HARNESS\" {arguments}")]).current_dir(&self.dir);
        command.env("HARNESS", HARNESS).env("TMPDIR", self.dir.path());
        command.env("SERVICE", std::env::current_exe().unwrap());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs the harness, and checks how it exits and that it says `words`.
    pub fn expect(&self, arguments: &str, status: i32, words: &str) -> String {
        expect(self.command(arguments).output().unwrap(), status, words)
    }

    /// The first run in `report.json`.
    pub fn run(&self) -> Value {
        serde_json::from_str::<Value>(&self.read("report.json")).unwrap()["scenarios"][0]["runs"][0].take()
    }

    pub fn open_ports(&self) -> usize {
        let is_open = |port: &&str| TcpStream::connect(format!("127.0.0.1:{port}")).is_ok();
        self.read("ports").split_whitespace().filter(is_open).count()
    }
}

/// Returns all that was printed.
pub fn expect(output: Output, status: i32, words: &str) -> String {
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{text}");
    assert!(text.contains(words), "{text}");
    text
}
