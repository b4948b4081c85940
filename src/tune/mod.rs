//! Searches for the fastest schedule of one GEMM on one card. `docs/tuning.md` is its manual.
//!
//! ```no_run
//! use grouptile::gpu::{Gpu, Track};
//! use grouptile::tune::Tuner;
//! # fn example(call: grouptile::Call<Vec<u8>>) -> grouptile::Result<()> {
//! let tuned = Tuner::new("swiglu").tune(&Track::upload(&Gpu::open(0)?, &call)?)?;
//! println!("{tuned}");
//! # Ok(()) }
//! ```

mod candidates;
mod race;
mod search;
mod timing;

use std::fmt;

use self::candidates::Candidates;
use self::race::Race;
pub(crate) use self::timing::Timing;
use crate::gpu::{Problem, Track};
use crate::{Result, jit};

/// How to tune.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuner {
    /// The epilogue that the `schedule` block is written for. In a training step, that is the activation.
    pub name: String,
    /// Whether later calls of this shape on this card get the winner, in any process that shares the cache.
    pub remember: bool,
    /// Whether to draw a progress bar, if standard error is a terminal.
    pub progress: bool,
}

/// The result of a search. It displays as `.gt` text: the block, under the times as comments.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The winner, as a `schedule` block with every line. It is the default unless another was clearly faster.
    pub block: String,
    /// The default's time over the winner's.
    pub speedup: f64,
    /// Every schedule that was raced: those of the last round first, and the fastest first within a round.
    pub trials: Vec<Trial>,
    heading: String,
}

/// How one schedule did in the last round that it ran in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trial {
    /// The lines in which it differs from the default, with `; ` between them. The default has none.
    pub changes: String,
    /// Its median time, in milliseconds.
    pub ms: f64,
    /// The default's time in the same round over that.
    pub speedup: f64,
}

impl Tuner {
    /// One that remembers, and draws nothing.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), remember: true, progress: false }
    }

    /// Races schedules that keep the lines which the call has. Fails if any gives other bits than the default.
    pub fn tune(&self, track: &Track) -> Result<Tuned> {
        let Track { gpu, call, .. } = track;
        let (problem, title) = (Problem::of(call, gpu.arch())?, format!("{}.{}", self.name, call.kernel()));
        let mut race = Race::new(track, &title, self.progress);
        let (winner, speedup, trials) =
            search::run(Candidates::new(call.clone(), gpu.sms())?, |entries, budget| race.round(entries, budget))?;
        drop(race);
        if self.remember
            && let Err(error) = gpu.winners.remember(&problem, &title, &winner)
        {
            jit::warn(&format!("{error}. Only this process will remember the schedule of {title}."))?;
        }
        let heading = format!("{title} on {}: {problem}", gpu.name());
        Ok(Tuned { block: format!("schedule {title} {{\n{winner}}}\n"), speedup, trials, heading })
    }
}

impl fmt::Display for Tuned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# {}", self.heading)?;
        for Trial { changes, ms, speedup } in &self.trials {
            writeln!(f, "# {ms:9.4} ms  {speedup:.3}x  {}", if changes.is_empty() { "(default)" } else { changes })?;
        }
        match (self.trials.len(), self.speedup) {
            (1, _) => writeln!(f, "# The schedule leaves no line open, so there was nothing to race.")?,
            (count, 1.0) => {
                writeln!(f, "# All {count} gave the same bits, and none is clearly faster than the default:")?
            }
            (count, speedup) => {
                writeln!(f, "# All {count} gave the same bits, and this is {speedup:.3}x the default:")?
            }
        }
        f.write_str(&self.block)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::common::schedule::ScheduleOptions;
    use crate::{Call, DType, Epilogue, Plan, Tensor};

    fn swiglu() -> Epilogue {
        Epilogue::built_in().remove(0)
    }

    /// SwiGLU without bytes.
    pub fn linear([groups, rows, k, n]: [usize; 4]) -> Call<()> {
        let operand = |shape: &[usize]| Tensor::new((), DType::Bf16, shape);
        Call::linear(&swiglu(), operand(&[rows, k]), operand(&[groups, n, k]), Tensor::new((), DType::I32, &[groups]))
    }

    pub fn scheduled(mut call: Call<()>, text: &str) -> Call<()> {
        call.options.schedule = Some(swiglu().parse_schedule(text).unwrap().into());
        call
    }

    #[test]
    fn the_whole_report_can_be_pasted_and_gives_the_kernel_that_was_raced() {
        let call = linear([8, 4096, 512, 512]);
        let cuda = |text: &str| Plan::new(&scheduled(call.clone(), text)).unwrap().emit();
        let mut candidates = Candidates::new(call.clone(), 132).unwrap();
        for candidate in candidates.neighbours().unwrap() {
            let trials = vec![Trial { changes: candidate.changes, ms: 0.5, speedup: 1.25 }; 2];
            let block = format!("schedule swiglu.fc1 {{\n{}}}\n", candidate.planned);
            let report = Tuned { block, speedup: 1.25, trials, heading: "swiglu.fc1".to_owned() }.to_string();
            let raced = ScheduleOptions { mix: candidate.planned.mix, ..candidate.asked };
            assert!(cuda(&report) == cuda(&raced.to_string()), "{report}");
        }
    }
}
