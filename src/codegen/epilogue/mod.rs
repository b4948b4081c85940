//! The epilogue's part of a plan: how each of its tensors moves, and what it costs in registers and instructions.

mod aux_tensor;
mod cuda;
mod emit;
mod hoist;
mod quantized_store;

pub use aux_tensor::{AuxTensor, EpilogueStages};
pub use emit::holes;
use hoist::Hoisted;
pub use quantized_store::{QuantizedStores, fused_format};

use super::key::LowRankKey;
use super::{FRAGMENT_ROWS, KIB, KernelKey, SUBTILE, WG_COLS};
use crate::ir::listing::Names;
use crate::ir::{Across, Along, Formula, Reduction};

/// The height of a light epilogue's tile. Taller tiles are no faster.
const TALLEST: u32 = 192;

/// With the rows on M: those that one MMA takes.
const ROW_BLOCK: u32 = 64;

/// A warp's share of the room for epilogue stages, with one row block and with two. Four or three mainloop stages still fit.
const WARP_STAGE_BYTES: [u32; 2] = [12 * KIB, 8 * KIB];

/// The most instructions for one fragment, and the most registers, that a light epilogue takes.
const LIGHT_COST: u32 = 192;
const LIGHT_REGISTERS: u32 = 28;

#[derive(Clone, Debug)]
pub struct EpiloguePlan {
    /// Lowered, with only the wanted outputs.
    pub formula: Formula,
    pub aux: Vec<AuxTensor>,
    /// The indices of the inputs that lack an axis of the product. The kernel reads them straight from global memory.
    pub broadcasts: Vec<usize>,
    pub reductions: Vec<ReducedOutput>,
    pub quantized: QuantizedStores,
    /// See [`Mainloop::has_rows_on_m`](super::Mainloop::has_rows_on_m).
    pub has_rows_on_m: bool,
    hoisted: Hoisted,
    low_rank: Option<LowRankKey>,
}

/// An output that is reduced over rows or columns.
#[derive(Clone, Copy, Debug)]
pub struct ReducedOutput {
    /// Its index among the wanted outputs.
    pub output: usize,
    pub reduction: Reduction,
    pub onto: Onto,
    pub by_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Onto {
    /// `[row]`
    Row,
    /// `[col]` or `[group, col]`, and their pair forms.
    Col,
    /// `[group]`, or a single number.
    Whole,
}

impl EpiloguePlan {
    pub fn new(formula: &Formula, key: &KernelKey) -> Self {
        let present: Vec<_> = (0..).zip(&key.inputs).map(|(index, dtype)| index == 0 || dtype.is_some()).collect();
        let formula = formula.lower(&present, &key.outputs.iter().map(Option::is_some).collect::<Vec<_>>());
        let reads = formula.reads();
        let broadcasts = (1..reads.len()).filter(|&index| reads[index] && !formula.inputs[index].axes.is_element());
        let reductions = formula.outputs.iter().enumerate().filter_map(|(index, output)| {
            let onto = match (output.axes.along, output.axes.across) {
                (Along::Row, Across::None) => Onto::Row,
                (Along::Row, _) => return None,
                (_, Across::None) => Onto::Whole,
                _ => Onto::Col,
            };
            let by_group = output.axes.along == Along::Group;
            Some(ReducedOutput { output: index, reduction: output.reduction?, onto, by_group })
        });
        Self {
            aux: aux_tensor::lay_out(&formula, key, &reads),
            broadcasts: broadcasts.collect(),
            reductions: reductions.collect(),
            quantized: QuantizedStores::of(&formula, key),
            has_rows_on_m: key.has_rows_on_m(),
            hoisted: Hoisted::of(&formula),
            low_rank: key.low_rank_in_epilogue(),
            formula,
        }
    }

    /// Whether the kernel needs a seed.
    pub fn is_random(&self) -> bool {
        !self.hoisted.draws.is_empty()
    }

    /// The epilogue's name, as CUDA can spell it.
    pub fn identifier(&self) -> String {
        cuda::identifier(&self.formula.name)
    }

    /// What CUDA calls each input and each output. No two are the same.
    pub fn stems(&self) -> [Vec<String>; 2] {
        emit::stems(&self.formula, &mut Names::default())
    }

    /// 2 if the product's columns are pairs, and otherwise 1.
    pub fn product_halves(&self) -> u32 {
        self.formula.inputs[0].axes.halves() as u32
    }

    /// The epilogue's columns in one warpgroup tile. A pair counts as one.
    pub fn wg_cols(&self) -> u32 {
        WG_COLS / self.product_halves()
    }

    /// The epilogue tiles, of 16 rows by 64 columns, in one fragment.
    pub fn tiles_per_fragment(&self) -> u32 {
        2 / self.product_halves()
    }

    /// The most that one warpgroup has of a tile's `rows`.
    pub fn wg_rows(&self, rows: u32) -> u32 {
        if self.has_rows_on_m { rows.div_ceil(2).next_multiple_of(ROW_BLOCK) } else { rows }
    }

    /// The rows that share one slot of a reduction.
    pub fn subtile(&self) -> u32 {
        if self.has_rows_on_m { FRAGMENT_ROWS } else { SUBTILE }
    }

    /// The sets into which the warps divide a warpgroup tile's columns.
    pub fn col_sets(&self) -> u32 {
        if self.has_rows_on_m { 1 } else { 4 }
    }

    /// Tiles must start at multiples of this from their group's first row. A reduction over rows needs whole subtiles.
    pub fn grain(&self) -> u32 {
        if self.reductions.iter().any(|reduced| reduced.onto != Onto::Row) { self.subtile() } else { FRAGMENT_ROWS }
    }

    /// The bytes that are loaded for one epilogue tile.
    pub fn input_bytes(&self) -> u32 {
        self.aux.iter().filter(|aux| !aux.is_output).map(AuxTensor::bytes).sum()
    }

    /// The size of the kernel's `Hoisted`, for tiles of up to `rows` rows.
    pub fn hoisted_bytes(&self, rows: u32) -> u32 {
        self.hoisted.bytes(self.wg_rows(rows), self.wg_cols())
    }

    /// Stages of one fragment each, or of one epilogue tile if that would be large. Unless their `count` is given,
    /// there are three if inputs must be loaded well ahead, and otherwise two.
    ///
    /// With the rows on M, a stage has an epilogue tile for each warp. No mainloop hides that epilogue, so there are as
    /// many stages as a whole tile needs, if they fit. It then never waits for a store.
    pub fn usual_stages(&self, count: Option<u32>) -> EpilogueStages {
        let tile_bytes = self.tile_bytes();
        if self.has_rows_on_m {
            let in_tile = self.max_rows() / ROW_BLOCK * self.tiles_per_fragment();
            let fitting = (WARP_STAGE_BYTES[usize::from(self.allows_two_row_blocks())] / tile_bytes).clamp(1, in_tile);
            return EpilogueStages { count: count.unwrap_or(fitting).min(fitting), tiles_per_stage: 4, tile_bytes };
        }
        let tiles_per_stage =
            if self.tiles_per_fragment() * tile_bytes > 8 * KIB { 1 } else { self.tiles_per_fragment() };
        EpilogueStages {
            count: count.unwrap_or(if self.input_bytes() > 0 { 3 } else { 2 }),
            tiles_per_stage,
            tile_bytes,
        }
    }

    /// The buffer of one epilogue tile.
    fn tile_bytes(&self) -> u32 {
        self.aux.iter().map(|aux| aux.offset + aux.bytes()).fold(KIB, u32::max)
    }

    /// Roughly, the instructions that a thread runs for one fragment.
    pub fn fragment_cost(&self) -> u32 {
        8 * self.tiles_per_fragment() * self.hoisted.element_cost
    }

    /// Whether it is cheap enough for the tallest tile, and for an unrolled loop.
    pub fn is_light(&self) -> bool {
        let only_maps = self.reductions.is_empty() && self.quantized.stores.is_empty();
        only_maps
            && !self.low_rank.is_some_and(|low_rank| low_rank.loops)
            && self.fragment_cost() <= LIGHT_COST
            && self.registers() <= LIGHT_REGISTERS
    }

    /// The most rows of a warpgroup whose accumulators leave it enough registers, if the mainloop needs hardly any.
    pub fn max_rows(&self) -> u32 {
        if self.has_rows_on_m {
            return ROW_BLOCK * if self.allows_two_row_blocks() { 2 } else { 1 };
        }
        // Each k-step of a low-rank product takes as many registers as one more fragment.
        let low_rank = self.low_rank.map_or(0, |low_rank| low_rank.k_steps * FRAGMENT_ROWS);
        match self.registers() + low_rank {
            _ if self.is_light() => TALLEST - low_rank,
            0..=48 => 160,
            49..=80 => 128,
            81..=112 => 96,
            _ => 64,
        }
    }

    /// Its code is unrolled, a row block's quantised values stay in registers until their scales are known, and inputs
    /// should all be loaded during the mainloop.
    fn allows_two_row_blocks(&self) -> bool {
        let halves = self.quantized.stores.iter().map(|store| store.halves).sum::<u32>();
        let loads_ahead =
            self.input_bytes() == 0 || 2 * self.tiles_per_fragment() * self.tile_bytes() <= WARP_STAGE_BYTES[1];
        halves <= self.product_halves() && loads_ahead && self.registers() <= 96 && self.fragment_cost() <= 512
    }

    /// An estimate of the registers that it needs beside the accumulators.
    fn registers(&self) -> u32 {
        let (hoisted, tiles) = (&self.hoisted, self.tiles_per_fragment());
        let partials = self.reductions.iter().map(|reduced| match reduced.onto {
            Onto::Row => 4,
            Onto::Col => 2 * tiles * self.formula.outputs[reduced.output].values.len() as u32,
            Onto::Whole => 1,
        });
        let aux = self.aux.iter().map(|aux| aux.bytes() / 512);
        let quantized = self.quantized.stores.iter().map(|store| 16 + 8 * tiles * store.halves);
        let kept = hoisted.by_tile.len() + 2 * hoisted.by_col.len() + 4 * hoisted.words_by_row();
        let temporaries = hoisted.element_width + (hoisted.element_cost / 16).min(16);
        partials.chain(aux).chain(quantized).sum::<u32>() + kept as u32 + temporaries
    }
}
