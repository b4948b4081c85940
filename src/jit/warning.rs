//! Warnings, and where they go.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use crate::Result;

/// Receives a warning, on whichever thread met the trouble. If it returns an error, the call that warned fails with it.
pub type WarningHandler = fn(&str) -> Result<()>;

static HANDLER: RwLock<WarningHandler> = RwLock::new(|message| {
    say(&format!("warning: {message}"));
    Ok(())
});

/// Sends this process's warnings to `handler` instead of standard error.
pub fn set_warning_handler(handler: WarningHandler) {
    *HANDLER.write().unwrap_or_else(PoisonError::into_inner) = handler;
}

pub(crate) fn warn(message: &str) -> Result<()> {
    let handler = *HANDLER.read().unwrap_or_else(PoisonError::into_inner);
    handler(message)
}

/// A kind of warning that a process gives once. One that the handler turned into an error has not been given.
pub(crate) struct WarnOnce(AtomicBool);

impl WarnOnce {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    pub fn warn(&self, message: &str) -> Result<()> {
        if self.0.swap(true, Relaxed) {
            return Ok(());
        }
        warn(message).inspect_err(|_| self.0.store(false, Relaxed))
    }
}

/// Prints a line in one write, so that processes do not interleave. Unlike `eprintln!`, survives a closed stderr.
pub(super) fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("grouptile: {message}\n").as_bytes());
}
