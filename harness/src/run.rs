//! One run: starts the rig and the load, and walks through the phases.

use std::fmt;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use loadtests::{Attack, Overloaded};
use serde::Serialize;

use crate::plan::Plan;
use crate::progress::Progress;
use crate::recording::{FaultTimes, Reading, Recording};
use crate::rig::Rig;
use crate::scenario::Phase;
use crate::{interrupt, monitor};

const TICK: Duration = Duration::from_millis(50);

/// The sides of the experiment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Arm {
    Protected,
    /// The demo with an ordinary cache, and a semaphore in front of the backend.
    Semaphore,
    /// The same service with an ordinary cache.
    Control,
}

impl fmt::Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Protected => "protected",
            Self::Semaphore => "semaphore",
            Self::Control => "control",
        })
    }
}

/// An error means that the run could not be made, never that the service did badly.
pub fn record(plan: &Plan, arm: Arm, logs: &Path) -> Result<Recording> {
    let scenario = &plan.scenario;
    std::fs::create_dir_all(logs).with_context(|| format!("cannot create {}", logs.display()))?;
    let mut rig = Rig::start(scenario, arm, logs)?;
    let attack = Attack::launch(plan.workload(), rig.targets())?;
    let mut run = Run {
        readings: monitor::start(rig.meter(), attack.start()),
        attack,
        progress: Progress::new(format!("{} ({arm})", scenario.name), scenario.length()),
        recording: Recording::new(scenario),
        healed_at: Duration::ZERO,
    };
    for (index, phase) in scenario.phases.iter().enumerate() {
        if let Err(error) = run.go_through(index, phase, &mut rig) {
            run.give_up(index, error, scenario.load.deadline.0)?;
            break;
        }
    }
    if run.recording.cut_short.is_none() {
        std::fs::write(logs.join("goose.txt"), run.finish(scenario.length())?)?;
        if let Err(error) = rig.confirm_faults() {
            run.recording.cut_short_at(0, format!("{error:#}"));
        }
    }
    run.recording.crashes = rig.crashes()?;
    Ok(run.recording)
}

struct Run {
    attack: Attack,
    readings: Receiver<(Duration, Reading)>,
    progress: Progress,
    recording: Recording,
    /// When the last fault was gone.
    healed_at: Duration,
}

impl Run {
    fn go_through(&mut self, index: usize, phase: &Phase, rig: &mut Rig) -> Result<()> {
        self.progress.begin(phase);
        let end = self.recording.phases[index].span.end;
        let mut injected = Vec::new();
        let mut start = self.healed_at;
        for fault in &phase.faults {
            let context = || format!("the fault in `{}` ({fault}) did not take", phase.name);
            let injection = rig.inject(fault, phase.duration.0).with_context(context)?;
            let began = self.time_of(injection.began);
            ensure!(began < end, "{}: its phase was over first", context());
            start = began;
            injected.push((fault, began, injection.cure));
        }
        self.recording.start_phase_after(index, self.healed_at..start);
        self.watch_until(end)?;
        for (fault, began, cure) in injected.into_iter().rev() {
            cure(rig).with_context(|| format!("at the end of `{}` ({fault})", phase.name))?;
            self.healed_at = self.now();
            self.recording.faults.push(FaultTimes { fault: fault.clone(), span: began..self.healed_at });
        }
        Ok(())
    }

    /// Keeps the phases before `phase`, as a failure in them stands.
    fn give_up(&mut self, phase: usize, error: anyhow::Error, deadline: Duration) -> Result<()> {
        if error.is::<Overloaded>() {
            return Err(error);
        }
        if phase > 0 {
            self.watch_until(self.recording.phases[phase - 1].span.end + deadline + TICK)?;
        }
        interrupt::check()?;
        self.collect();
        self.recording.cut_short_at(phase, format!("{error:#}"));
        Ok(())
    }

    /// Waits for the last answers, and returns goose's tables.
    fn finish(&mut self, length: Duration) -> Result<String> {
        // The last reading comes after the end of the last phase.
        self.watch_until(length + monitor::BEAT)?;
        while self.attack.tables()?.is_none() {
            self.watch_until(self.now() + TICK)?;
        }
        self.collect();
        Ok(self.attack.tables()?.unwrap_or_default().to_owned())
    }

    fn now(&self) -> Duration {
        self.time_of(Instant::now())
    }

    fn time_of(&self, moment: Instant) -> Duration {
        moment - self.attack.start()
    }

    fn watch_until(&mut self, end: Duration) -> Result<()> {
        while self.now() < end {
            interrupt::check()?;
            // A generator that has given up ends the run at once.
            self.attack.tables()?;
            self.collect();
            std::thread::sleep(end.saturating_sub(self.now()).min(TICK));
        }
        Ok(())
    }

    fn collect(&mut self) {
        for sample in self.attack.new_samples() {
            self.progress.count(sample.outcome);
            self.recording.add_sample(sample);
        }
        for (start, reading) in self.readings.try_iter() {
            self.recording.add_reading(start, &reading);
        }
        self.progress.update(self.now());
    }
}
