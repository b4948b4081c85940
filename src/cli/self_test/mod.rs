//! `doctor --self-test`. A child process runs the cases, so that a hang or a fault ends only the case that had it.

mod cases;
mod child;
mod gemms;
mod layers;
mod worker;

use std::ffi::OsString;
use std::time::Duration;

use self::cases::{Case, Test};
use self::child::{Child, Verdict};
use super::arguments::SelfTest;
use super::io::console;
use crate::Result;
use crate::common::error::{quoted, refuse};

/// How many of the lines that the child printed during a case are reported, and how many characters of each.
const NOTES: usize = 6;
const WIDTH: usize = 400;

/// `launcher` starts the command line in a new process.
pub fn run(arguments: &SelfTest, launcher: &[OsString]) -> Result<()> {
    if !arguments.worker.is_empty() {
        return worker::run(&cases::named(&arguments.worker)?);
    }
    let (mut cases, limit) = (cases::selected(&arguments.only)?, Duration::from_secs(arguments.time_limit.into()));
    cases.retain(|case| !(arguments.no_timing && matches!(case.test, Test::Timed(..))));
    let (mut child, machine) = Child::start(launcher, &cases, limit)?;
    console::print(&format!("{machine}\n\n"))?;

    let mut failed = Vec::new();
    for (at, case) in cases.iter().enumerate() {
        let verdict = child.verdict();
        console::print(&entry(case, &verdict))?;
        if verdict.outcome.is_ok() {
            continue;
        }
        failed.push(case.name);
        // A fault leaves the process's context unusable, so the rest get a new one.
        if let rest @ [_, ..] = &cases[at + 1..] {
            drop(child);
            child = match Child::start(launcher, rest, limit) {
                Ok((next, _)) => next,
                Err(cause) => refuse!(Cuda, "{} failed, and the cases after that did not run: {cause}", quoted(failed)),
            };
        }
    }
    match failed.len() {
        0 => console::print(&format!("\nAll {} cases passed.", cases.len())),
        count => refuse!(Cuda, "{count} of {} cases failed: {}", cases.len(), quoted(failed)),
    }
}

fn entry(case: &Case, Verdict { outcome, notes }: &Verdict) -> String {
    let (word, text) = outcome.as_ref().map_or_else(|why| ("FAILED", why), |finding| ("ok", finding));
    let lines = text.lines().chain(notes.iter().map(String::as_str)).filter(|line| !line.trim().is_empty());
    let lines: Vec<String> =
        lines.take(1 + NOTES).map(|line| without_paths(line).chars().take(WIDTH).collect()).collect();
    format!("{word:<8}{:<18}{}", case.name, lines.join(&format!("\n{:26}", "")))
}

/// The report is for pasting in public, and a path often has a user's name in it.
fn without_paths(line: &str) -> String {
    let is_path = |word: &str| word.contains('/') && !["TFLOP/s", "GB/s"].contains(&word.trim_end_matches(','));
    line.split(' ').map(|word| if is_path(word) { "<path>" } else { word }).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_short_and_has_no_paths() {
        let notes =
            ["cannot write /home/ann lee/.cache, at 3 GB/s".to_owned()].into_iter().chain(vec!["x".repeat(999); 99]);
        let verdict = Verdict { outcome: Err("NVRTC (/opt/ann/nvrtc.so) failed".into()), notes: notes.collect() };
        let entry = entry(&cases::ALL[1], &verdict);
        let lines: Vec<_> = entry.lines().map(str::trim).collect();
        assert_eq!(
            lines[..2],
            ["FAILED  fc1               NVRTC <path> failed", "cannot write <path> <path> at 3 GB/s"]
        );
        assert_eq!((lines.len(), lines[2].len()), (1 + NOTES, WIDTH));
    }
}
