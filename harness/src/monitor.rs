//! Reads the backend's figures at a steady beat, on a thread of its own.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::recording::Reading;

pub const BEAT: Duration = Duration::from_millis(100);

/// Returns what has happened since it was last called.
pub type Meter = Box<dyn FnMut() -> Reading + Send>;

/// Each reading comes with the start of its beat. The thread ends once the receiver is dropped.
pub fn start(mut meter: Meter, start: Instant) -> mpsc::Receiver<(Duration, Reading)> {
    let (sender, readings) = mpsc::channel();
    std::thread::spawn(move || {
        // What came before the start belongs to no phase.
        meter();
        loop {
            // Beats fall on multiples of `BEAT`, as phases do; any that were missed are skipped.
            let from = BEAT * start.elapsed().div_duration_f64(BEAT) as u32;
            std::thread::sleep((from + BEAT).saturating_sub(start.elapsed()));
            if sender.send((from, meter())).is_err() {
                return;
            }
        }
    });
    readings
}
