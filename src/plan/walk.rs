//! The order of the tiles. `templates/tile_scheduler.cu` finds each tile by arithmetic; this file sorts a list of them, so that
//! each is a check on the other.

use std::ops::Range;

use super::{Form, Plan, Side, cost};
use crate::Result;
use crate::call::{Checked, Sizes};
use crate::common::error::refuse;
use crate::common::schedule::{Backend, Loop, Mix, Order};

/// The part of the output that one cluster computes in one go.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tile {
    /// Its group.
    pub group: usize,
    /// Its rows. For a weight gradient they are rows of the group's own matrix.
    pub rows: Range<usize>,
    /// Its columns of the product.
    pub cols: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Walk {
    pub max_rows: u32,
    /// Tiles start at multiples of this from their group's first row.
    pub grain: u32,
    pub order: Order,
    pub mix: Mix,
}

/// A plan's numbers for one problem on one card. They are arguments of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub sizes: Sizes,
    is_wgrad: bool,
    halves: usize,
    /// The epilogue's columns in a whole cluster's tile.
    cluster_cols: usize,
    pub col_tiles: usize,
    /// Sets of columns that one warp holds.
    pub col_sets: usize,
    pub band: usize,
    /// Blocks that share a tile's rows.
    pub cluster: u32,
    pub blocks: usize,
    clusters: usize,
}

impl Shape {
    pub fn new<D>(plan: &Plan, checked: &Checked<D>, sms: u32) -> Result<Self> {
        let (sizes, is_wgrad) = (checked.sizes, plan.variant.form == Form::Wgrad);
        let (panels, resident) = plan.ring.as_ref().map_or((1, 1), |ring| (ring.panels, ring.memory.resident));
        let (tile_cols, max_rows) = (plan.tile_cols() as usize, plan.walk.max_rows as usize);
        let across = sizes.cols.div_ceil(tile_cols * panels as usize);
        let cluster = match (plan.ring.is_some() && plan.variant.backend == Backend::Hopper, plan.variant.gathers) {
            (false, _) => 1,
            (true, Some(Side::B)) => 2,
            // Widening takes longer than the loads that a cluster would share.
            (true, _) if plan.variant.widens() => checked.lines.cluster.unwrap_or(1),
            (true, _) => checked.lines.cluster.unwrap_or(cost::cluster(across)),
        };
        let (cluster_cols, col_tiles) = (tile_cols * (cluster * panels) as usize, across.div_ceil(cluster as usize));

        let spare = checked.lines.spare.filter(|_| plan.ring.is_some()).unwrap_or(0);
        let clusters = (sms.saturating_sub(spare) / cluster * resident) as usize;
        if clusters == 0 {
            refuse!(
                Plan,
                "`spare {spare}` leaves no room: {spare} + a cluster of {cluster} is more than the card's {sms} SMs"
            );
        }
        let blocks = match plan.ring {
            Some(_) => clusters * cluster as usize,
            None => (sizes.rows / max_rows + sizes.groups).max(1) * col_tiles,
        };
        let (halves, col_sets) = (plan.formula.inputs[0].axes.halves(), sizes.cols.div_ceil(tile_cols) * 4);
        let depth = if is_wgrad { sizes.rows / sizes.groups.max(1) } else { sizes.k };
        let depth = if plan.variant.formats[1].is_some() { depth } else { 2 * depth };
        let band = plan.walk.order.band.map_or(cost::band(max_rows, sizes.cols * halves, depth), |band| band as usize);
        Ok(Self { sizes, is_wgrad, halves, cluster_cols, col_tiles, col_sets, band, cluster, blocks, clusters })
    }

    /// A tile from its group, its first row and column as the kernel counts them, and its height.
    pub fn tile(&self, group: usize, col: usize, row: usize, rows: usize) -> Tile {
        self.part(group, col..col + self.cluster_cols, row..row + rows)
    }

    /// So much of a tile as lies inside the problem, from its columns as the kernel counts them.
    pub fn part(&self, group: usize, cols: Range<usize>, rows: Range<usize>) -> Tile {
        let [start, end] = [cols.start, cols.end].map(|col| col.min(self.sizes.cols) * self.halves);
        Tile { group, rows, cols: start..end }
    }
}

impl Walk {
    /// Light tiles that each cluster keeps for the end.
    pub const KEPT_LIGHTS: u32 = 1;

    /// Whether `level` is a loop outside `group`.
    pub fn sweeps(&self, level: Loop) -> bool {
        self.order.position(level).is_some_and(|at| Some(at) < self.order.position(Loop::Group))
    }

    /// Whether each group's bands are evened out. They can be only if the planner sizes them, inside the group.
    pub fn evens_bands(&self) -> bool {
        self.order.band.is_none() && self.order.position(Loop::Band).is_some() && !self.sweeps(Loop::Band)
    }

    /// Every tile, in the order in which they are handed out.
    pub fn tiles(&self, shape: &Shape, ends: &[usize]) -> Vec<Tile> {
        let (mut lights, mut heavies) = (Vec::new(), Vec::new());
        for (group, (&start, &end)) in [0].iter().chain(ends).zip(ends).enumerate() {
            let (first_row, extent) = if shape.is_wgrad { (0, shape.sizes.k) } else { (start, end - start) };
            let is_light = self.mix == Mix::On && end - start <= self.max_rows as usize;
            let cuts = extent.div_ceil(self.max_rows as usize);
            for (cut, col) in (0..cuts).flat_map(|cut| (0..shape.col_tiles).map(move |col| (cut, col))) {
                let height = extent.div_ceil(cuts).next_multiple_of(self.grain as usize);
                let band = if self.evens_bands() { cuts.div_ceil(cuts.div_ceil(shape.band)) } else { shape.band };
                let counters = self.order.loops.iter().map(|level| match level {
                    Loop::Group => group,
                    Loop::Band => cut / band,
                    Loop::Col => col,
                    Loop::Row => cut,
                });
                let top = cut * height;
                let tile = shape.tile(group, col * shape.cluster_cols, first_row + top, height.min(extent - top));
                if is_light { &mut lights } else { &mut heavies }.push((counters.collect::<Vec<_>>(), tile));
            }
        }
        let [lights, heavies] = [lights, heavies].map(|mut tiles| {
            tiles.sort_by(|a, b| a.0.cmp(&b.0));
            tiles.into_iter().map(|(_, tile)| tile).collect()
        });
        mingle(lights, heavies, Self::KEPT_LIGHTS as usize * shape.clusters)
    }
}

/// Spreads the light tiles evenly among the heavy ones, but for `kept` of them at the end.
fn mingle(lights: Vec<Tile>, heavies: Vec<Tile>, kept: usize) -> Vec<Tile> {
    let (total, spread) = (lights.len() + heavies.len(), lights.len().saturating_sub(kept));
    let mixed = spread + heavies.len();
    let shift = (usize::BITS - mixed.leading_zeros()).saturating_sub(16);
    let share = (spread >> shift << 16) / ((mixed >> shift) + 1);
    let (mut lights, mut heavies) = (lights.into_iter(), heavies.into_iter());
    let pick = |index: usize| {
        let is_light = ((index + 1) * share) >> 16 > (index * share) >> 16;
        if is_light { lights.next() } else { heavies.next().or_else(|| lights.next()) }
    };
    (0..total).filter_map(pick).collect()
}
