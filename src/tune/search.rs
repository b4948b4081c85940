//! Which schedules meet in which round. It climbs from the default, one change at a time.

use std::time::Duration;

use super::Trial;
use super::candidates::{Candidate, Candidates};
use super::timing::Timing;
use crate::Result;
use crate::common::schedule::ScheduleOptions;

/// The card's time for a round, and for the last one.
const ROUND: Duration = Duration::from_millis(300);
const FINAL: Duration = Duration::from_millis(400);

/// The most rounds that add a change to the leader, and the most changes that one tries.
const CLIMBS: usize = 2;
const ADDITIONS: usize = 8;

/// A change that is slower than this on its own is not added to others.
const HOPELESS: f64 = 0.97;

/// How many go on from one round to the next, beside the default.
const SURVIVORS: usize = 3;

struct Ranked {
    candidate: Candidate,
    timing: Timing,
    default: Timing,
}

impl Ranked {
    fn speedup(&self) -> f64 {
        self.default.ms / self.timing.ms
    }

    fn is_default(&self) -> bool {
        self.candidate.changes.is_empty()
    }
}

/// The winner, its speedup, and every trial. `time` races some candidates for about so long. The first is the default.
pub fn run<D>(
    mut candidates: Candidates<D>,
    mut time: impl FnMut(&[Candidate], Duration) -> Result<Vec<Timing>>,
) -> Result<(ScheduleOptions, f64, Vec<Trial>)> {
    let (default, mut trials) = (candidates.default.clone(), Vec::new());
    let mut round = |rivals: Vec<Candidate>, budget| -> Result<Vec<Ranked>> {
        let entries = [vec![default.clone()], rivals].concat();
        let timings = time(&entries, budget)?;
        let placed = |(candidate, &timing)| Ranked { candidate, timing, default: timings[0] };
        let mut ranking: Vec<_> = entries.into_iter().zip(&timings).map(placed).collect();
        ranking.sort_by(|a, b| a.timing.ms.total_cmp(&b.timing.ms));
        record(&mut trials, &ranking);
        Ok(ranking)
    };

    let mut ranking = round(candidates.neighbours()?, ROUND)?;
    let promising = ranking.iter().filter(|ranked| ranked.speedup() > HOPELESS);
    let changes: Vec<_> = promising.map(|ranked| ranked.candidate.asked.clone()).collect();
    for _ in 0..CLIMBS {
        let leader = ranking[0].candidate.clone();
        let added = changes.iter().filter_map(|change| candidates.propose(leader.asked.over(change)));
        let added: Vec<_> = added.take(ADDITIONS).collect();
        if added.is_empty() {
            break;
        }
        ranking = round([survivors(&ranking), added].concat(), ROUND)?;
        if ranking[0].candidate.planned == leader.planned {
            break;
        }
    }

    // The fastest of many was also lucky, so only a fresh race among a few can say what it gains.
    let best = round(survivors(&ranking), FINAL)?.remove(0);
    Ok(match best.timing.beats(best.default) {
        true => (best.candidate.planned.clone(), best.speedup(), trials),
        false => (default.planned, 1.0, trials),
    })
}

fn survivors(ranking: &[Ranked]) -> Vec<Candidate> {
    let rivals = ranking.iter().filter(|ranked| !ranked.is_default());
    rivals.take(SURVIVORS).map(|ranked| ranked.candidate.clone()).collect()
}

/// Puts a round's results first, in place of those that its schedules had before.
fn record(trials: &mut Vec<Trial>, ranking: &[Ranked]) {
    let trial = |ranked: &Ranked| Trial {
        changes: ranked.candidate.changes.clone(),
        ms: ranked.timing.ms,
        speedup: ranked.speedup(),
    };
    trials.retain(|old| ranking.iter().all(|ranked| ranked.candidate.changes != old.changes));
    trials.splice(..0, ranking.iter().map(trial));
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
        let (winner, speedup, trials) = run(candidates, |entries, _| Ok(entries.iter().map(timing).collect())).unwrap();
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
