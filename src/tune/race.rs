//! Runs one round of the search on the card: compiles the new schedules side by side, checks their bits, and times all.

use std::collections::HashMap;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::candidates::Candidate;
use super::timing::Timing;
use crate::Result;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::gpu::{Launch, Track};

/// How often each schedule is timed in a round, whatever the round's budget.
const LEAST_REPEATS: usize = 9;
const MOST_REPEATS: usize = 200;

pub struct Race<'a> {
    track: &'a Track,
    /// Those whose bits have been checked.
    checked: HashMap<ScheduleOptions, Launch>,
    bar: ProgressBar,
}

impl<'a> Race<'a> {
    pub fn new(track: &'a Track, title: &str, shows_progress: bool) -> Self {
        let style = ProgressStyle::with_template("{prefix} {msg:9} {bar:30} {pos}/{len} schedules, {elapsed}");
        let bar = if shows_progress { ProgressBar::new(0) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.expect("the template is fixed")).with_prefix(title.to_owned());
        Self { track, checked: HashMap::new(), bar: bar.with_finish(ProgressFinish::AndClear) }
    }

    /// The very first candidate sets the bits that all others must give.
    pub fn round(&mut self, candidates: &[Candidate], budget: Duration) -> Result<Vec<Timing>> {
        self.check(candidates.iter().filter(|candidate| !self.checked.contains_key(&candidate.planned)).collect())?;
        self.bar.set_message("racing");
        let launches: Vec<_> = candidates.iter().map(|candidate| &self.checked[&candidate.planned]).collect();
        let repeat_ms: f64 = self.track.time(&launches)?.iter().sum();
        let count = ((1e3 * budget.as_secs_f64() / repeat_ms) as usize).clamp(LEAST_REPEATS, MOST_REPEATS);
        // The clock follows the load with a lag, so the first repeats only warm the card up.
        let repeats = self.repeats(&launches, count / 4 + count)?;
        Ok(Timing::of(&repeats[count / 4..]))
    }

    fn check(&mut self, new: Vec<&Candidate>) -> Result<()> {
        self.bar.inc_length(new.len() as u64);
        self.bar.set_message("compiling");
        let compile = |candidate: &&Candidate| self.track.prepare(&candidate.planned).inspect(|_| self.bar.inc(1));
        let launches = new.par_iter().with_max_len(1).map(compile).collect::<Result<Vec<_>>>()?;
        self.bar.set_message("checking");
        for (Candidate { planned, changes, .. }, launch) in new.into_iter().zip(launches) {
            if self.checked.is_empty() {
                self.track.expect(&launch)?;
            } else if let Some((output, element)) = self.track.difference(&launch)? {
                refuse!(
                    Cuda,
                    "with `{changes}`, element {element} of `{output}` has other bits than with the default schedule; \
                     unless an input changed meanwhile, that is a bug in grouptile, so please report it"
                );
            }
            self.checked.insert(planned.clone(), launch);
        }
        Ok(())
    }

    /// Each launch's time in each repeat. The launches alternate in shuffled order, so all see the same clock speeds.
    fn repeats(&self, launches: &[&Launch], count: usize) -> Result<Vec<Vec<f64>>> {
        let (width, mut rng) = (launches.len(), fastrand::Rng::with_seed(0));
        let mut order: Vec<_> = (0..count * width).map(|run| run % width).collect();
        order.chunks_mut(width).for_each(|repeat| rng.shuffle(repeat));
        let times = self.track.time(&order.iter().map(|&launch| launches[launch]).collect::<Vec<_>>())?;
        let mut repeats = vec![vec![0.0; width]; count];
        for (run, (launch, time)) in order.into_iter().zip(times).enumerate() {
            repeats[run / width][launch] = time;
        }
        Ok(repeats)
    }
}
