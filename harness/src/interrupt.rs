//! Turns Ctrl-C and SIGTERM into an error, so that destructors stop the children and remove their
//! files.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Must come before goose starts, or goose takes the signal for itself.
pub fn catch() -> Result<()> {
    Ok(ctrlc::set_handler(|| {
        INTERRUPTED.store(true, Ordering::Relaxed);
    })?)
}

/// Fails once a signal has come. Every loop that waits calls this.
pub fn check() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
