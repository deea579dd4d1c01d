//! The `chaos` command: runs each scenario's arms, then writes the reports.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use loadtests::Overloaded;
use tempfile::TempDir;

use crate::cli::Chaos;
use crate::interrupt;
use crate::max_rate::Search;
use crate::plan::Plan;
use crate::report::{Files, Report, RunReport, ScenarioReport, Verdict, terminal};
use crate::run::{self, Arm};
use crate::scenario::units::Count;
use crate::scenario::{MAX_RATE, Scenario, Subject};

const ALL: &str = "all";

pub fn execute(arguments: &Chaos) -> Result<Verdict> {
    let scenarios = match &*arguments.scenario {
        ALL => Scenario::all()?,
        one => vec![Scenario::find(one)?],
    };
    ensure!(!arguments.find_max_rate || scenarios.len() == 1, "--find-max-rate takes one scenario");
    // Everything that can be wrong with the input shows before the first minute is spent.
    let plans = scenarios.into_iter().map(|scenario| {
        let arms = arms(arguments, &scenario)?;
        let mut plan = arguments.load.plan(scenario)?;
        plan.scenario.baseline = arguments.baseline(&plan.scenario, arms[0])?;
        Ok((plan, arms))
    });
    let plans: Vec<_> = plans.collect::<Result<_>>()?;
    let files = Files::create(&arguments.outputs, plans.len())?;
    let scratch = TempDir::with_prefix("stampede-logs-")?;
    let logs = arguments.outputs.logs.as_deref().unwrap_or(scratch.path());
    interrupt::catch()?;
    // A stalled service has thousands of connections open, and the usual soft limit is 1,024.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;

    let mut results = Vec::new();
    for (plan, arms) in plans {
        let result = match arguments.find_max_rate {
            true => find_max_rate(plan, arms[0], logs)?,
            false => run_arms(&plan, arms, logs),
        };
        interrupt::check()?;
        println!("{}", terminal::scenario(&result));
        results.push(result);
    }
    let report = Report::new(results);
    if report.scenarios.len() > 1 {
        println!("{}", terminal::summary(&report));
    }
    files.write(&report)?;
    Ok(report.verdict)
}

/// The arms to run. The first is the one that is judged.
fn arms(arguments: &Chaos, scenario: &Scenario) -> Result<&'static [Arm]> {
    let is_demo = matches!(scenario.subject, Subject::Demo(_));
    Ok(if arguments.unprotected {
        ensure!(
            scenario.has_control(),
            "--unprotected needs a control: set `control_env` under [service] to the variables \
             that switch your protections off"
        );
        &[Arm::Control]
    } else if arguments.semaphore {
        ensure!(is_demo, "--semaphore needs [demo]; your own service's control is --unprotected");
        &[Arm::Semaphore]
    } else if arguments.no_control || arguments.scenario == ALL || !scenario.has_control() {
        &[Arm::Protected]
    } else if is_demo {
        &[Arm::Protected, Arm::Semaphore, Arm::Control]
    } else {
        &[Arm::Protected, Arm::Control]
    })
}

fn run_arms(plan: &Plan, arms: &[Arm], logs: &Path) -> ScenarioReport {
    let mut report = ScenarioReport::new(&plan.scenario);
    for &arm in arms {
        let run = run_arm(plan, arm, logs);
        report.add(arm, run);
        if report.verdict == Verdict::NotRun {
            break;
        }
    }
    report
}

/// One stall of a shared machine says nothing about the service, so such a run is repeated once. A
/// run with a failure that the stall does not explain never is.
fn run_arm(plan: &Plan, arm: Arm, logs: &Path) -> Result<RunReport> {
    let logs = logs.join(&plan.scenario.name).join(arm.to_string());
    let run = || run::record(plan, arm, &logs).map(|recording| RunReport::new(plan, arm, &recording));
    let first = run()?;
    if first.only_lagged() { Ok(run()?.after(&first)) } else { Ok(first) }
}

/// The report is that of the highest rate that held, or else of the last try.
fn find_max_rate(mut plan: Plan, arm: Arm, logs: &Path) -> Result<ScenarioReport> {
    let mut search = Search::new(plan.scenario.load.rate.0, MAX_RATE);
    let mut best = ScenarioReport::new(&plan.scenario);
    let mut tries = Vec::new();
    // Whether the lowest rate that did not hold says anything about the service.
    let mut ceiling = Verdict::NotRun;
    while let Some(rate) = search.next_rate() {
        plan.scenario.load.rate = Count(rate);
        let run = run_arm(&plan, arm, logs);
        interrupt::check()?;
        let is_broken = run.as_ref().map_or_else(|error| !error.is::<Overloaded>(), RunReport::was_cut_short);
        let mut report = ScenarioReport::new(&plan.scenario);
        report.add(arm, run);
        let line = format!("at {rate} requests/s: {}", report.outcome());
        eprintln!("{line}");
        tries.push(line);

        let held = report.verdict == Verdict::Passed;
        search.note(rate, held);
        if !held {
            ceiling = report.verdict;
        }
        if held || search.held.is_none() {
            best = report;
        }
        if is_broken {
            break;
        }
    }
    best.conclude_search(search.held, ceiling, &tries);
    Ok(best)
}
