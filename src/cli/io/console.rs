//! The standard streams. Unlike `println!`, nothing here panics when one is closed.

use std::io::{ErrorKind, Write};

use crate::Result;
use crate::common::error::refuse;

/// Prints a result, and ends its last line. A reader that has gone away, as `head` does, is no failure.
pub fn print(text: &str) -> Result<()> {
    match write(std::io::stdout().lock(), text) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => refuse!(Io, "cannot write to standard output: {cause}"),
        _ => Ok(()),
    }
}

/// Prints on standard error. If that fails, there is nowhere left to say so.
pub fn complain(text: &str) {
    let _ = write(std::io::stderr().lock(), text);
}

fn write(mut stream: impl Write, text: &str) -> std::io::Result<()> {
    stream.write_all(text.as_bytes())?;
    if !text.ends_with('\n') {
        stream.write_all(b"\n")?;
    }
    stream.flush()
}

/// `1 kernel`, `2 kernels`
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
