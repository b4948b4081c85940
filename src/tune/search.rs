//! Which schedules meet in which heat. It climbs from the default, one change at a time.

use std::time::Duration;

use super::Trial;
use super::candidates::{Candidate, Candidates};
use super::timing::Timing;
use crate::Result;
use crate::common::schedule::ScheduleOptions;

/// The card's time for a heat, and for the final.
const HEAT: Duration = Duration::from_millis(300);
const FINAL: Duration = Duration::from_millis(400);

/// The most heats that add a change to the leader, and the most changes that one tries.
const CLIMBS: usize = 2;
const ADDITIONS: usize = 8;

/// A change that is slower than this on its own is not added to others.
const HOPELESS: f64 = 0.97;

/// How many go on from one heat to the next, beside the default.
const SURVIVORS: usize = 3;

struct Placing {
    candidate: Candidate,
    timing: Timing,
    default: Timing,
}

impl Placing {
    fn speedup(&self) -> f64 {
        self.default.ms / self.timing.ms
    }

    fn is_default(&self) -> bool {
        self.candidate.changes.is_empty()
    }
}

/// The winner, its speedup, and every trial. `time` races a field, whose first is the default, for about so long.
pub fn run<D>(
    mut candidates: Candidates<D>,
    mut time: impl FnMut(&[Candidate], Duration) -> Result<Vec<Timing>>,
) -> Result<(ScheduleOptions, f64, Vec<Trial>)> {
    let (default, mut trials) = (candidates.default.clone(), Vec::new());
    let mut heat = |rivals: Vec<Candidate>, budget| -> Result<Vec<Placing>> {
        let field = [vec![default.clone()], rivals].concat();
        let timings = time(&field, budget)?;
        let placed = |(candidate, &timing)| Placing { candidate, timing, default: timings[0] };
        let mut placings: Vec<_> = field.into_iter().zip(&timings).map(placed).collect();
        placings.sort_by(|a, b| a.timing.ms.total_cmp(&b.timing.ms));
        record(&mut trials, &placings);
        Ok(placings)
    };

    let mut placings = heat(candidates.neighbours()?, HEAT)?;
    let promising = placings.iter().filter(|placing| placing.speedup() > HOPELESS);
    let changes: Vec<_> = promising.map(|placing| placing.candidate.asked.clone()).collect();
    for _ in 0..CLIMBS {
        let leader = placings[0].candidate.clone();
        let added = changes.iter().filter_map(|change| candidates.propose(leader.asked.over(change)));
        let added: Vec<_> = added.take(ADDITIONS).collect();
        if added.is_empty() {
            break;
        }
        placings = heat([survivors(&placings), added].concat(), HEAT)?;
        if placings[0].candidate.planned == leader.planned {
            break;
        }
    }

    // The fastest of many was also lucky, so only a fresh race among a few can say what it gains.
    let best = heat(survivors(&placings), FINAL)?.remove(0);
    Ok(match best.timing.beats(best.default) {
        true => (best.candidate.planned.clone(), best.speedup(), trials),
        false => (default.planned, 1.0, trials),
    })
}

fn survivors(placings: &[Placing]) -> Vec<Candidate> {
    let rivals = placings.iter().filter(|placing| !placing.is_default());
    rivals.take(SURVIVORS).map(|placing| placing.candidate.clone()).collect()
}

/// Puts a heat's results first, in place of those that its runners had before.
fn record(trials: &mut Vec<Trial>, placings: &[Placing]) {
    let trial = |placing: &Placing| Trial {
        changes: placing.candidate.changes.clone(),
        ms: placing.timing.ms,
        speedup: placing.speedup(),
    };
    trials.retain(|old| placings.iter().all(|placing| placing.candidate.changes != old.changes));
    trials.splice(..0, placings.iter().map(trial));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tune::tests::linear;

    /// The winner's changes and speedup on a card where each of these lines scales the time, and any other costs 1%.
    fn search(factors: &[(&str, f64)], noise: f64) -> (String, f64) {
        let factor = |line: &str| factors.iter().find(|(known, _)| *known == line).map_or(1.01, |&(_, factor)| factor);
        let timing = |candidate: &Candidate| Timing {
            ms: candidate.changes.split_terminator("; ").map(factor).product(),
            noise,
        };
        let candidates = Candidates::new(linear([8, 4096, 512, 512]), 132).unwrap();
        let default = candidates.default.planned.clone();
        let (winner, speedup, trials) = run(candidates, |field, _| Ok(field.iter().map(timing).collect())).unwrap();
        assert_eq!(trials.iter().filter(|trial| trial.changes.is_empty()).count(), 1);
        (winner.changes_from(&default), speedup)
    }

    #[test]
    fn gains_are_combined() {
        let factors = [("tile 96 x 128", 0.8), ("tile 64 x 128", 0.9), ("claim static", 0.5), ("mix off", 0.625)];
        assert_eq!(search(&factors, 0.0), ("tile 96 x 128; mix off; claim static".to_owned(), 4.0));
    }

    #[test]
    fn the_default_stays_unless_it_is_clearly_beaten() {
        assert_eq!(search(&[], 0.0), (String::new(), 1.0));
        assert_eq!(search(&[("claim static", 0.997)], 0.0), (String::new(), 1.0));
        assert_eq!(search(&[("claim static", 0.97)], 0.01), (String::new(), 1.0));
    }
}
