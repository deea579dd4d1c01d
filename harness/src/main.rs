//! The chaos harness: puts a service under load, breaks what it depends on, and gives a verdict.
//!
//! A [`scenario`] says what to do. The [`rig`] starts the processes and injects the faults, while
//! [`run`] keeps time and makes a [`recording`]. Each [`gate`] is judged against that, and the
//! [`report`] shows the result. The [`demo`] is the service that the built-in scenarios test.

mod chaos;
mod cli;
mod demo;
mod gate;
mod interrupt;
mod max_rate;
mod monitor;
mod plan;
mod progress;
mod recording;
mod report;
mod rig;
mod run;
mod scenario;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::cli::{Cli, Command};
use crate::report::Verdict;
use crate::scenario::Scenario;

const STARTER: &str = include_str!("../templates/starter.toml");

fn main() -> ExitCode {
    match execute(Cli::parse().command) {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Failed) => ExitCode::from(1),
        Ok(Verdict::NotRun) => ExitCode::from(2),
        Err(_) if interrupt::check().is_err() => ExitCode::from(130),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn execute(command: Command) -> Result<Verdict> {
    let text = match command {
        Command::Chaos(arguments) => return chaos::execute(&arguments),
        Command::Check { scenario, options } => options.plan(Scenario::find(&scenario)?)?.describe()?,
        Command::List => list()?,
        Command::Show { name } => scenario::built_in(&name)?.to_owned(),
        Command::Init { file } => init(&file)?,
        Command::DemoNode(node) => return node.serve().map(|()| Verdict::Passed),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(Verdict::Passed)
}

fn list() -> Result<String> {
    let line = |s: &Scenario| format!("{:<19} {}\n", s.name, s.description);
    Ok(Scenario::all()?.iter().map(line).collect())
}

fn init(path: &Path) -> Result<String> {
    let shown = path.display();
    File::create_new(path)
        .and_then(|mut file| file.write_all(STARTER.as_bytes()))
        .with_context(|| format!("cannot create {shown}"))?;
    Ok(format!("Wrote {shown}. Set its command and requests, then run: stampede-harness chaos {shown}\n"))
}
