//! The tile scheduler, which orders the tiles. `templates/tile_scheduler.cu` finds each tile by arithmetic, and this
//! file sorts a list of them, so each is a check on the other.

use std::ops::Range;

use super::{Form, Plan, cost};
use crate::Result;
use crate::call::{Checked, Sizes};
use crate::common::error::refuse;
use crate::common::schedule::{Loop, Mix, Order};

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
pub struct TileScheduler {
    /// The height of the tallest tile.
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
    /// The number of sets of columns, where a set is what one warp holds.
    pub col_sets: usize,
    /// The rows that share one slot of a reduction.
    pub subtile: usize,
    /// The row tiles in a band, which run side by side and so share L2.
    pub band: usize,
    /// Blocks that share a tile's rows.
    pub cluster: u32,
    pub blocks: usize,
    clusters: usize,
}

impl Shape {
    pub fn new<D>(plan: &Plan, checked: &Checked<D>, sms: u32) -> Result<Self> {
        let (sizes, is_wgrad, gemm) = (checked.sizes, plan.key.form == Form::Wgrad, plan.gemm.as_ref());
        let (wg_tiles, blocks_per_sm) = gemm.map_or((1, 1), |gemm| (gemm.wg_tiles, gemm.pipeline.blocks_per_sm));
        let (wg_cols, max_rows) = (plan.epilogue.wg_cols() as usize, plan.scheduler.max_rows as usize);
        let across = sizes.cols.div_ceil(wg_cols * wg_tiles as usize);
        let asked = if plan.epilogue.quantized.spans_cluster { Some(2) } else { checked.lines.cluster };
        let cluster = gemm.map_or(1, |gemm| gemm.mainloop.cluster(asked, across));
        let (cluster_cols, col_tiles) = (wg_cols * (cluster * wg_tiles) as usize, across.div_ceil(cluster as usize));

        let spare = checked.lines.spare.filter(|_| gemm.is_some()).unwrap_or(0);
        let clusters = (sms.saturating_sub(spare) / cluster * blocks_per_sm) as usize;
        if clusters == 0 {
            refuse!(
                Plan,
                "`spare {spare}` leaves no room: {spare} + a cluster of {cluster} is more than the card's {sms} SMs"
            );
        }
        let blocks = match gemm {
            Some(_) => clusters * cluster as usize,
            None => (sizes.rows / max_rows + sizes.groups).max(1) * col_tiles,
        };
        let (halves, subtile) = (plan.epilogue.product_halves() as usize, plan.epilogue.subtile() as usize);
        let col_sets = sizes.cols.div_ceil(wg_cols) * plan.epilogue.col_sets() as usize;
        let k = if is_wgrad { sizes.rows / sizes.groups.max(1) } else { sizes.k };
        let k_bytes = if plan.key.formats[1].is_some() { k } else { 2 * k };
        let band =
            plan.scheduler.order.band.map_or(cost::band(max_rows, sizes.cols * halves, k_bytes), |band| band as usize);
        Ok(Self {
            sizes,
            is_wgrad,
            halves,
            cluster_cols,
            col_tiles,
            col_sets,
            subtile,
            band,
            cluster,
            blocks,
            clusters,
        })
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

impl TileScheduler {
    /// A *light* tile belongs to a group that fits in one tile's height, so it is bound by memory. With `mix on`, light
    /// tiles are spread among the others, but so many for each cluster are kept for the end.
    pub const LIGHT_TAIL: u32 = 1;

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
            let row_tiles = extent.div_ceil(self.max_rows as usize);
            for (row, col) in (0..row_tiles).flat_map(|row| (0..shape.col_tiles).map(move |col| (row, col))) {
                let height = extent.div_ceil(row_tiles).next_multiple_of(self.grain as usize);
                let band =
                    if self.evens_bands() { row_tiles.div_ceil(row_tiles.div_ceil(shape.band)) } else { shape.band };
                let counters = self.order.loops.iter().map(|level| match level {
                    Loop::Group => group,
                    Loop::Band => row / band,
                    Loop::Col => col,
                    Loop::Row => row,
                });
                let top = row * height;
                let tile = shape.tile(group, col * shape.cluster_cols, first_row + top, height.min(extent - top));
                if is_light { &mut lights } else { &mut heavies }.push((counters.collect::<Vec<_>>(), tile));
            }
        }
        let [lights, heavies] = [lights, heavies].map(|mut tiles| {
            tiles.sort_by(|a, b| a.0.cmp(&b.0));
            tiles.into_iter().map(|(_, tile)| tile).collect()
        });
        mix(lights, heavies, Self::LIGHT_TAIL as usize * shape.clusters)
    }
}

/// Spreads the light tiles evenly among the heavy ones, but for `kept` of them at the end.
fn mix(lights: Vec<Tile>, heavies: Vec<Tile>, kept: usize) -> Vec<Tile> {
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
