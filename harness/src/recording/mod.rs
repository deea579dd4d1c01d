//! Everything that was observed in one run, as totals: a longer run takes no more memory.

mod slices;
mod tally;
mod times;

use std::ops::Range;
use std::time::Duration;

use loadtests::{Outcome, Sample};

pub use self::tally::{Reading, Tally, combine};
use crate::monitor::BEAT;
use crate::scenario::{Fault, Scenario};

const TIMELINE_STEP: Duration = Duration::from_millis(500);
const MAX_TIMELINE_STEPS: f64 = 200.0;
/// How many digits of a latency are kept.
const PHASE_DIGITS: u8 = 3;
const TIMELINE_DIGITS: u8 = 2;
const EXAMPLES: usize = 3;
/// Less lag than this is the timer's and the scheduler's usual noise.
const NOTICEABLE_LAG: Duration = Duration::from_millis(10);
/// A fault that is in place this soon counts as having filled its phase.
const PROMPT: Duration = Duration::from_millis(50);

/// The raw material of gates and reports.
#[derive(Debug)]
pub struct Recording {
    pub phases: Vec<Stretch>,
    /// The phases once more, without the harm that the generator's lag may have done.
    pub excused_phases: Vec<Stretch>,
    pub timeline: Vec<Stretch>,
    pub faults: Vec<FaultTimes>,
    pub wrong_answers: u64,
    /// The first wrong answers and the first errors.
    pub examples: Vec<Sample>,
    /// One note for each process that ended unasked.
    pub crashes: Vec<String>,
    /// Why the run ended early.
    pub cut_short: Option<String>,
    /// The times during which a phase's faults were being put in place.
    onsets: Vec<Range<Duration>>,
}

/// When a fault was really in place.
#[derive(Debug)]
pub struct FaultTimes {
    pub fault: Fault,
    pub span: Range<Duration>,
}

/// A part of the run. A request belongs to the moment when it was due.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub span: Range<Duration>,
    pub all: Tally,
    /// Empty in the timeline.
    pub by_request: Vec<Tally>,
    pub backend: Reading,
}

impl Recording {
    pub fn new(scenario: &Scenario) -> Self {
        let phase = |(_, span)| Stretch::new(span, PHASE_DIGITS, scenario.requests.len());
        let phases: Vec<_> = scenario.timetable().map(phase).collect();
        let length = scenario.length();
        let step =
            TIMELINE_STEP * (length.div_duration_f64(TIMELINE_STEP) / MAX_TIMELINE_STEPS).ceil() as u32;
        let starts = (0..).map(|nth| step * nth).take_while(|&start| start < length);
        Self {
            excused_phases: phases.clone(),
            phases,
            timeline: starts
                .map(|start| Stretch::new(start..length.min(start + step), TIMELINE_DIGITS, 0))
                .collect(),
            faults: Vec::new(),
            wrong_answers: 0,
            examples: Vec::new(),
            crashes: Vec::new(),
            cut_short: None,
            onsets: Vec::new(),
        }
    }

    /// Makes a phase start when the faults before it were healed and its own were in place. Of the
    /// `onset` in between, it gets only the failures. This must come before the phase's first sample.
    pub fn start_phase_after(&mut self, phase: usize, onset: Range<Duration>) {
        let span = &self.phases[phase].span;
        if onset.end > span.start + PROMPT {
            let start = onset.end.min(span.end);
            self.onsets.push(onset.start.max(span.start)..start);
            self.phases[phase].span.start = start;
            self.excused_phases[phase].span.start = start;
        }
    }

    /// Forgets the phases from `phase` on, which are not what the scenario says.
    pub fn cut_short_at(&mut self, phase: usize, cause: String) {
        for stretch in self.phases[phase..].iter_mut().chain(&mut self.excused_phases[phase..]) {
            *stretch = Stretch::new(stretch.span.clone(), PHASE_DIGITS, stretch.by_request.len());
        }
        self.cut_short = Some(cause);
    }

    pub fn add_sample(&mut self, sample: Sample) {
        let onset = self.onsets.iter().find(|onset| onset.contains(&sample.due));
        let time = onset.filter(|_| sample.outcome != Outcome::Success).map_or(sample.due, |onset| onset.end);
        for (stretches, time) in [(&mut self.phases, time), (&mut self.timeline, sample.due)] {
            if let Some(stretch) = stretch_at(stretches, time) {
                stretch.add(&sample);
            }
        }
        if let Some(stretch) = stretch_at(&mut self.excused_phases, time) {
            stretch.add_excused(&sample);
        }
        self.wrong_answers += u64::from(sample.outcome == Outcome::Wrong);
        let alike = self.examples.iter().filter(|example| example.outcome == sample.outcome);
        if sample.problem.is_some() && alike.count() < EXAMPLES {
            self.examples.push(sample);
        }
    }

    /// For the first kind of request, which is the one that a log supplies.
    pub fn share_of_2xx(&self) -> Option<f64> {
        let counts = self.phases.iter().flat_map(|phase| &phase.by_request[0].statuses);
        let all: u64 = counts.clone().map(|(_, count)| count).sum();
        let good: u64 = counts.filter(|(status, _)| status.is_success()).map(|(_, count)| count).sum();
        (all > 0).then(|| good as f64 / all as f64)
    }

    /// `reading` covers one beat from `start`.
    pub fn add_reading(&mut self, start: Duration, reading: &Reading) {
        // By its last moment, so that a phase which starts late has the beat in which it starts.
        let time = start + BEAT - Duration::from_nanos(1);
        for stretches in [&mut self.phases, &mut self.excused_phases, &mut self.timeline] {
            if let Some(stretch) = stretch_at(stretches, time) {
                stretch.backend.extend(reading);
                let slice = stretch.all.slices.at(time - stretch.span.start);
                slice.in_flight = combine(slice.in_flight, reading.in_flight, f64::max);
                slice.backend_calls += reading.calls.unwrap_or_default();
            }
        }
    }
}

fn stretch_at(stretches: &mut [Stretch], time: Duration) -> Option<&mut Stretch> {
    let index = stretches.partition_point(|stretch| stretch.span.end <= time);
    stretches.get_mut(index).filter(|stretch| stretch.span.contains(&time))
}

impl Stretch {
    fn new(span: Range<Duration>, digits: u8, kinds: usize) -> Self {
        let all = Tally::new(digits);
        Self { span, by_request: vec![all.clone(); kinds], all, backend: Reading::default() }
    }

    pub fn seconds(&self) -> f64 {
        (self.span.end - self.span.start).as_secs_f64()
    }

    /// The requests of one kind, or of all.
    pub fn requests(&self, kind: Option<usize>) -> &Tally {
        kind.map_or(&self.all, |kind| &self.by_request[kind])
    }

    fn add(&mut self, sample: &Sample) {
        let offset = sample.due.saturating_sub(self.span.start);
        self.all.add(sample, offset);
        if let Some(tally) = self.by_request.get_mut(sample.request) {
            tally.add(sample, offset);
        }
    }

    /// Lag adds to latency, eats into the deadline, and sends a burst that a service may well shed.
    /// It does not explain an error or a wrong answer.
    fn add_excused(&mut self, sample: &Sample) {
        if sample.lag < NOTICEABLE_LAG {
            return self.add(sample);
        }
        let (outcome, latency) = match sample.outcome {
            Outcome::Shed | Outcome::Timeout => (Outcome::Success, Duration::ZERO),
            other => (other, sample.latency.saturating_sub(sample.lag)),
        };
        self.add(&Sample { outcome, latency, ..sample.clone() });
        self.all.slices.at(sample.due.saturating_sub(self.span.start)).lagged = true;
    }
}
