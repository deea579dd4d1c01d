//! Measures tower-stampede against other crates and servers. Run it with `scripts/bench`.

mod cases;
mod endurance;
mod remote;
mod suite;

use anyhow::Result;
use clap::Parser;
use std::{path::PathBuf, process::ExitCode, time::Duration};
use suite::Suite;
use yardstick::measure::Timing;

/// Measures tower-stampede against other crates and servers, and prints Markdown tables.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Options {
    /// What to measure
    #[arg(default_value = "targets")]
    suites: Vec<Suite>,
    /// Exit with 1 if a target is missed
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    timing: Timing,
    /// How long the soak lasts
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// A file with one key on each line, plain or `.gz`, for `traces`
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
    /// Run this suite in this process, and exit as with --check
    #[arg(long, hide = true)]
    here: Option<Suite>,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(options: &Options) -> Result<bool> {
    let Some(suite) = options.here else {
        return Ok(Suite::run_apart(&options.suites)? || !options.check);
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let _context = runtime.enter();
    suite.run(options)
}
