//! Starts the process that runs the cases, and reads what it says.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::cases::Case;
use crate::Result;
use crate::cli::io::console;
use crate::common::error::refuse;
use crate::common::words::word_enum;

/// A start may import PyTorch and wake the driver, so it gets this long whatever the limit for a case.
const START: Duration = Duration::from_secs(120);

/// How long a child that has failed gets to flush what its kernels printed.
const LAST_WORDS: Duration = Duration::from_secs(5);

word_enum! {
    /// What the child says about opening the GPU, and then about each case. It ends after a failure.
    pub enum Message ("message") {
        /// The time limit starts again.
        Progress = "progress",
        /// With what it found.
        Passed = "passed",
        /// With the reason.
        Failed = "failed",
    }
}

impl Message {
    /// It takes a line of its own, since warnings, panics and kernels write to the same pipe.
    pub fn send(self, text: &str) -> Result<()> {
        console::print(&format!("\n{}", serde_json::json!([self.word(), text])))
    }

    fn read(line: &str) -> Option<(Self, String)> {
        let (word, text): (String, String) = serde_json::from_str(line).ok()?;
        Some((word.parse().ok()?, text))
    }
}

pub struct Verdict {
    pub outcome: Result<String, String>,
    /// Whatever else the child printed meanwhile.
    pub notes: Vec<String>,
}

/// It is killed when it is dropped, which also ends a kernel that hangs.
pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
    limit: Duration,
    notes: Vec<String>,
}

impl Child {
    /// Also gives its description of the machine. `limit` is for each case.
    pub fn start(launcher: &[OsString], cases: &[&Case], limit: Duration) -> Result<(Self, String)> {
        let mut child = match Self::spawn(launcher, cases, limit) {
            Ok(child) => child,
            Err(cause) => refuse!(Io, "cannot start a process for the self-test: {cause}"),
        };
        match child.outcome(limit.max(START)) {
            Ok(machine) => Ok((child, machine)),
            Err(why) => {
                let lines: Vec<_> = [why].into_iter().chain(child.notes.drain(..)).collect();
                refuse!(Unavailable, "the self-test cannot start: {}", lines.join("\n"))
            }
        }
    }

    fn spawn(launcher: &[OsString], cases: &[&Case], limit: Duration) -> std::io::Result<Self> {
        let (program, arguments) = launcher.split_first().ok_or(std::io::ErrorKind::NotFound)?;
        let names: Vec<_> = cases.iter().map(|case| case.name).collect();
        let ((reader, writer), (sender, lines)) = (std::io::pipe()?, mpsc::channel());
        let process = Command::new(program)
            .args(arguments)
            .args(["doctor", "--self-test", "--worker", &names.join(",")])
            .env("GROUPTILE_TUNED", "0") // so that reports from two machines are about the same kernels
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let child = Self { process, lines, limit, notes: Vec::new() };
        std::thread::Builder::new().spawn(move || {
            let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines
                .filter(|line| !line.is_empty())
                .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into()))
        })?;
        Ok(child)
    }

    /// Waits for the end of the next case.
    pub fn verdict(&mut self) -> Verdict {
        let outcome = self.outcome(self.limit);
        Verdict { outcome, notes: std::mem::take(&mut self.notes) }
    }

    fn outcome(&mut self, limit: Duration) -> Result<String, String> {
        loop {
            match self.message(limit) {
                Ok((Message::Progress, _)) => {}
                Ok((Message::Passed, finding)) => return Ok(finding),
                Ok((Message::Failed, why)) => {
                    let _ = self.message(LAST_WORDS);
                    return Err(why);
                }
                Err(RecvTimeoutError::Timeout) => {
                    return Err(format!("it hangs: no answer within {} s", limit.as_secs()));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let status =
                        self.process.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
                    return Err(format!("the process ended without an answer ({status})"));
                }
            }
        }
    }

    /// The lines before it become notes.
    fn message(&mut self, limit: Duration) -> Result<(Message, String), RecvTimeoutError> {
        let began = Instant::now();
        loop {
            let line = self.lines.recv_timeout(limit.checked_sub(began.elapsed()).ok_or(RecvTimeoutError::Timeout)?)?;
            match Message::read(&line) {
                Some(message) => return Ok(message),
                None => self.notes.push(line),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
