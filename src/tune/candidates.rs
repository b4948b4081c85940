//! The schedules that are worth a race. The planner says which are legal, and which come to the same thing.

use std::collections::HashSet;
use std::sync::Arc;

use crate::backend::planned_lines;
use crate::call::Checked;
use crate::common::environment::Environment;
use crate::common::schedule::{ScheduleOptions, TileShape};
use crate::{Call, Result};

const TILE_ROWS: [u32; 5] = [192, 160, 128, 96, 64];

/// Changes that are tried whatever the tile.
const CHANGES: [&str; 20] = [
    "cluster 1",
    "cluster 2",
    "order group, band 2, col, row",
    "order group, band 4, col, row",
    "order group, band 8, col, row",
    "order group, band 16, col, row",
    "order group, col, row",
    "order group, row, col",
    "mix on",
    "mix off",
    "claim dynamic",
    "claim static",
    "heights fitted",
    "heights fixed",
    "stages 3",
    "stages 4",
    "buffers 2",
    "buffers 3",
    "buffers 4",
    "buffers 6",
];

#[derive(Clone, Debug)]
pub struct Candidate {
    /// What the search asked for, where the user's lines leave a choice.
    pub asked: ScheduleOptions,
    /// Every line, as the planner completed that. These are raced, printed and remembered.
    pub planned: ScheduleOptions,
    /// The planned lines that are not the default's, on one line.
    pub changes: String,
}

/// Hands out each schedule of one call at most once.
pub struct Candidates<D> {
    pub default: Candidate,
    call: Call<D>,
    sms: u32,
    written: ScheduleOptions,
    seen: HashSet<ScheduleOptions>,
}

impl<D> Candidates<D> {
    pub fn new(call: Call<D>, sms: u32) -> Result<Self> {
        let (written, planned) = (Checked::new(&call, Environment::read()?)?.lines, planned_lines(&call, sms)?);
        let default = Candidate { asked: ScheduleOptions::default(), planned: planned.clone(), changes: String::new() };
        Ok(Self { default, call, sms, written, seen: [planned].into() })
    }

    /// Those that are one choice away from the default.
    pub fn neighbours(&mut self) -> Result<Vec<Candidate>> {
        let mut changes = CHANGES.map(str::to_owned).to_vec();
        if let Some(TileShape { cols, .. }) = self.default.planned.tile {
            changes.extend(TILE_ROWS.map(|rows| format!("tile {rows} x {cols}")));
            // A tile's width and the cluster together set how wide a cluster's tile is, so they change together.
            let cols = if cols == 128 { 256 } else { 128 };
            for cluster in [1, 2] {
                changes.extend([192, 128].map(|rows| format!("tile {rows} x {cols}; cluster {cluster}")));
            }
        }
        let changes = changes.iter().map(|text| ScheduleOptions::parse(text)).collect::<Result<Vec<_>>>()?;
        Ok(changes.into_iter().filter_map(|asked| self.propose(asked)).collect())
    }

    /// The schedule with these lines, unless the card cannot hold it or it has been handed out.
    pub fn propose(&mut self, asked: ScheduleOptions) -> Option<Candidate> {
        let mut lines = self.written.over(&asked);
        // An order would otherwise turn mixing off.
        lines.mix = lines.mix.or(self.default.planned.mix);
        self.call.options.schedule = Some(Arc::new(lines.into()));
        let planned = planned_lines(&self.call, self.sms).ok().filter(|planned| self.seen.insert(planned.clone()))?;
        Some(Candidate { asked, changes: planned.changes_from(&self.default.planned), planned })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tune::tests::{linear, scheduled};

    fn neighbours(written: &str) -> Vec<Candidate> {
        Candidates::new(scheduled(linear([8, 4096, 512, 512]), written), 132).unwrap().neighbours().unwrap()
    }

    #[test]
    fn there_are_a_dozen_or_two_and_no_two_are_alike() {
        for backend in ["backend hopper", "backend portable"] {
            let changes: Vec<_> = neighbours(backend).into_iter().map(|candidate| candidate.changes).collect();
            assert!((12..=26).contains(&changes.len()), "{changes:?}");
            assert!(changes.contains(&"order group, row, col".to_owned()) && !changes.contains(&String::new()));
            assert_eq!(changes.iter().collect::<HashSet<_>>().len(), changes.len());
        }
    }

    #[test]
    fn lines_that_the_user_wrote_stay() {
        let lines = ["tile 96 x 128", "consumers cooperative", "cluster 1", "order col, group, row", "spare 8"];
        for line in lines.into_iter().chain(["mix off", "stages 3", "buffers 2", "reduce atomic"]) {
            let neighbours = neighbours(line);
            assert!(!neighbours.is_empty());
            for Candidate { planned, .. } in neighbours {
                assert!(planned.to_string().contains(line), "{line}:\n{planned}");
            }
        }
    }

    #[test]
    fn a_whole_schedule_leaves_none() {
        assert!(neighbours(&neighbours("")[0].planned.to_string()).is_empty());
    }
}
