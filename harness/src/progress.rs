//! Live progress, on standard error.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use loadtests::Outcome;

use crate::scenario::Phase;

const REFRESH: Duration = Duration::from_secs(1);

/// A bar with the current rates in a terminal; elsewhere, only a line for each phase.
pub struct Progress {
    bar: ProgressBar,
    label: String,
    shown_at: Duration,
    /// The successes, sheds and failures since then.
    counts: [u32; 3],
}

impl Progress {
    pub fn new(label: String, length: Duration) -> Self {
        let style = ProgressStyle::with_template("  {bar:30} {elapsed:>3} {wide_msg}");
        let bar = ProgressBar::new(length.as_millis() as u64);
        Self {
            bar: bar.with_style(style.expect("the template is valid")),
            label,
            shown_at: Duration::ZERO,
            counts: [0; 3],
        }
    }

    pub fn begin(&self, phase: &Phase) {
        let fault = phase.trouble().map(|fault| format!(": {fault}"));
        let line = format!("{}, {} for {}", self.label, phase.name, phase.duration);
        self.bar.suspend(|| eprintln!("{line}{}", fault.unwrap_or_default()));
    }

    pub fn count(&mut self, outcome: Outcome) {
        let [successes, sheds, failures] = &mut self.counts;
        match outcome {
            Outcome::Success => *successes += 1,
            Outcome::Shed => *sheds += 1,
            Outcome::Error | Outcome::Timeout | Outcome::Wrong => *failures += 1,
        }
    }

    pub fn update(&mut self, now: Duration) {
        self.bar.set_position(now.as_millis() as u64);
        let elapsed = now - self.shown_at;
        if elapsed >= REFRESH {
            self.shown_at = now;
            let rates =
                std::mem::take(&mut self.counts).map(|count| f64::from(count) / elapsed.as_secs_f64());
            let [successes, sheds, failures] = rates;
            self.bar.set_message(format!(
                "{successes:>5.0}/s succeed {sheds:>5.0}/s shed {failures:>5.0}/s fail"
            ));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
