//! Runs a heat on the card: compiles the newcomers side by side, checks their bits, and times all in turns.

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

/// The rounds that count in a heat, whatever its budget.
const LEAST_ROUNDS: usize = 9;
const MOST_ROUNDS: usize = 200;

pub struct Race<'a> {
    track: &'a Track,
    /// Those whose bits have been checked.
    admitted: HashMap<ScheduleOptions, Launch>,
    bar: ProgressBar,
}

impl<'a> Race<'a> {
    pub fn new(track: &'a Track, title: &str, shows_progress: bool) -> Self {
        let style = ProgressStyle::with_template("{prefix} {msg:9} {bar:30} {pos}/{len} schedules, {elapsed}");
        let bar = if shows_progress { ProgressBar::new(0) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.expect("the template is fixed")).with_prefix(title.to_owned());
        Self { track, admitted: HashMap::new(), bar: bar.with_finish(ProgressFinish::AndClear) }
    }

    /// The first that is ever entered sets the bits that all others must give.
    pub fn heat(&mut self, field: &[Candidate], budget: Duration) -> Result<Vec<Timing>> {
        self.admit(field.iter().filter(|candidate| !self.admitted.contains_key(&candidate.planned)).collect())?;
        self.bar.set_message("racing");
        let launches: Vec<_> = field.iter().map(|candidate| &self.admitted[&candidate.planned]).collect();
        let round_ms: f64 = self.track.time(&launches)?.iter().sum();
        let count = ((1e3 * budget.as_secs_f64() / round_ms) as usize).clamp(LEAST_ROUNDS, MOST_ROUNDS);
        // The clock follows the load with a lag, so the first rounds only warm the card up.
        let rounds = self.rounds(&launches, count / 4 + count)?;
        Ok(Timing::of(&rounds[count / 4..]))
    }

    fn admit(&mut self, newcomers: Vec<&Candidate>) -> Result<()> {
        self.bar.inc_length(newcomers.len() as u64);
        self.bar.set_message("compiling");
        let compile = |candidate: &&Candidate| self.track.prepare(&candidate.planned).inspect(|_| self.bar.inc(1));
        let launches = newcomers.par_iter().with_max_len(1).map(compile).collect::<Result<Vec<_>>>()?;
        self.bar.set_message("checking");
        for (Candidate { planned, changes, .. }, launch) in newcomers.into_iter().zip(launches) {
            if self.admitted.is_empty() {
                self.track.expect(&launch)?;
            } else if let Some((output, element)) = self.track.difference(&launch)? {
                refuse!(
                    Cuda,
                    "with `{changes}`, element {element} of `{output}` has other bits than with the default schedule; \
                     unless an input changed meanwhile, that is a bug in grouptile, so please report it"
                );
            }
            self.admitted.insert(planned.clone(), launch);
        }
        Ok(())
    }

    /// Each one's lap in each round. They take turns call by call in shuffled order, so that all share one clock.
    fn rounds(&self, launches: &[&Launch], count: usize) -> Result<Vec<Vec<f64>>> {
        let (runners, mut rng) = (launches.len(), fastrand::Rng::with_seed(0));
        let mut turns: Vec<_> = (0..count * runners).map(|turn| turn % runners).collect();
        turns.chunks_mut(runners).for_each(|round| rng.shuffle(round));
        let laps = self.track.time(&turns.iter().map(|&runner| launches[runner]).collect::<Vec<_>>())?;
        let mut rounds = vec![vec![0.0; runners]; count];
        for (turn, (runner, lap)) in turns.into_iter().zip(laps).enumerate() {
            rounds[turn / runners][runner] = lap;
        }
        Ok(rounds)
    }
}
