//! Notices when the generator itself stands still, as an answer that arrives then is read late.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};

const BEAT: Duration = Duration::from_millis(5);
/// How long the answers that arrived during a pause may take to be read.
const CATCHING_UP: Duration = Duration::from_millis(50);

pub(super) struct Pauses(Mutex<State>);

#[derive(Clone, Copy)]
struct State {
    next_beat: Instant,
    last_pause: Duration,
    last_pause_ended: Instant,
}

impl Pauses {
    pub fn new() -> Self {
        let now = Instant::now();
        Self(Mutex::new(State { next_beat: now, last_pause: Duration::ZERO, last_pause_ended: now }))
    }

    /// Runs until it is dropped.
    pub async fn watch(&self) {
        loop {
            self.0.lock().expect("no holder panics").next_beat = Instant::now() + BEAT;
            sleep(BEAT).await;
            let mut state = self.0.lock().expect("no holder panics");
            let late = state.next_beat.elapsed();
            if late > BEAT {
                (state.last_pause, state.last_pause_ended) = (late, Instant::now());
            }
        }
    }

    /// The pause, if any, that may have delayed a request which was due at `due` and ends now.
    pub fn delay_since(&self, due: Instant) -> Duration {
        let state = *self.0.lock().expect("no holder panics");
        let just_ended = due < state.last_pause_ended && state.last_pause_ended.elapsed() < CATCHING_UP;
        let pause = if just_ended { state.last_pause } else { Duration::ZERO };
        pause.max(state.next_beat.elapsed()).min(due.elapsed())
    }
}
