//! Hopper's mainloops: which one a GEMM gets, and what each needs. Their CUDA is in `templates/mainloop/`.

use serde_json::{Value, json};

use super::wgmma;
use crate::Arch;
use crate::call::Side;
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::tiling::{Candidate, Limits};
use crate::codegen::tma::{self, descriptors};
use crate::codegen::{
    self, BLOCK_K, Block, FRAGMENT_ROWS, Form, Gemm, KIB, KernelKey, Pipeline, Plan, SUBTILE, Stage, WG_COLS, cost,
};
use crate::common::schedule::Stages;
use crate::quant::Format;

/// The most stages that the pipeline holds at once.
const MAX_STAGES: u32 = 8;

/// The other consumer's mainloop hides an epilogue. So unrolling one is worth its time to compile only up to this many
/// instructions a fragment, where the loop itself would be most of the work.
const UNROLLED_COST: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mainloop {
    /// TMA loads both operands, in bf16 or f16.
    SixteenBit,
    /// The same, but an extra warpgroup gathers the rows of one operand.
    Gathering(Side),
    /// An extra warpgroup writes the quantised operands into each stage as bf16.
    Dequantizing,
    /// K-major 4-bit weights under bf16 rows. The consumers dequantise them in registers.
    MixedInput,
    /// FP8, with a scale for each column of A.
    ScaledFp8,
    /// FP8, with a scale for each warpgroup tile of A or for each half of one. The rows lie on wgmma's M axis.
    BlockwiseFp8,
}

/// The registers that a thread of each warpgroup takes with `setmaxnreg`.
struct Registers {
    consumer: u32,
    /// Of the warpgroup that has the producer, scheduler and epilogue I/O warps.
    producer: u32,
    /// Of the fourth warpgroup, or 0 if there is none.
    extra: u32,
}

impl Mainloop {
    pub fn of(key: &KernelKey) -> Self {
        match (key.formats, key.gathers) {
            _ if key.a_scales == WG_COLS => Self::ScaledFp8,
            _ if key.promotes() => Self::BlockwiseFp8,
            ([Some(Format::Mxfp4 | Format::Nvfp4), None], _) if key.form == Form::Rows { n_major: false } => {
                Self::MixedInput
            }
            ([None, None], Some(side)) => Self::Gathering(side),
            ([None, None], None) => Self::SixteenBit,
            _ => Self::Dequantizing,
        }
    }

    /// Three warpgroups are launched with 168 registers a thread, and four with 128.
    fn registers(self, key: &KernelKey) -> Registers {
        let (consumer, extra) = match self {
            Self::SixteenBit | Self::MixedInput | Self::ScaledFp8 | Self::BlockwiseFp8 => (232, 0),
            Self::Gathering(_) => (224, 24),
            // A weight gradient has the most to dequantise, and the smallest epilogue.
            Self::Dequantizing if key.form == Form::Wgrad => (192, 88),
            Self::Dequantizing => (200, 72),
        };
        Registers { consumer, producer: 40, extra }
    }

    /// The barriers of each stage: `full` and `empty`, then `vacant` for an extra warpgroup, then `gathered`.
    fn stage_barriers(self) -> u32 {
        match self {
            Self::SixteenBit | Self::MixedInput | Self::ScaledFp8 | Self::BlockwiseFp8 => 2,
            Self::Dequantizing => 3,
            Self::Gathering(_) => 4,
        }
    }

    fn stage(self, tile: &Candidate) -> Stage {
        match self {
            Self::SixteenBit | Self::Gathering(_) => tile.stage(BLOCK_K, WG_COLS * 128, tile.rows, false),
            Self::Dequantizing => tile.stage(BLOCK_K, WG_COLS * 128, tile.rows, true),
            Self::MixedInput => tile.stage(BLOCK_K, WG_COLS * BLOCK_K / 2, tile.rows, false),
            Self::ScaledFp8 => tile.stage(2 * BLOCK_K, WG_COLS * 128, tile.rows, false),
            Self::BlockwiseFp8 => tile.stage(2 * BLOCK_K, WG_COLS * 128, tile.rows, false).without_scales(),
        }
    }

    /// The stages that must fit, and the most that may be in flight.
    ///
    /// Three must always fit: a stage is released only once the next is in use, and the room of one may be lost where
    /// the pipeline wraps round. A schedule's count was written for 16-bit stages, so for others it is only a limit.
    fn stage_counts(self, stages: Stages) -> (u32, u32) {
        match (stages, self) {
            (Stages::Auto, _) => (3, MAX_STAGES),
            (Stages::Exactly(count), Self::SixteenBit | Self::Gathering(_)) => (count.max(3), count),
            (Stages::Exactly(count), _) => (3, count),
        }
    }

    /// The tallest tile that leaves enough registers.
    fn max_rows(self, key: &KernelKey, epilogue: &EpiloguePlan) -> u32 {
        let usual = epilogue.max_rows();
        let rows = match self {
            Self::SixteenBit | Self::Gathering(_) => usual,
            // The extra warpgroup takes up to 40 of each consumer's registers, and can hold 128 quantised rows.
            Self::Dequantizing if key.formats[Side::B as usize].is_some() => (usual - SUBTILE - FRAGMENT_ROWS).min(128),
            Self::Dequantizing => usual - SUBTILE,
            // A dequantised k-tile of A takes as many registers as two fragments.
            Self::MixedInput => usual - 2 * FRAGMENT_ROWS,
            // Each row also takes a register for partial sums, and a quarter of one for its scale.
            Self::ScaledFp8 => usual.min(96),
            // Each consumer has half of the rows.
            Self::BlockwiseFp8 => 2 * usual,
        };
        rows.max(64)
    }

    /// Whether a lone consumer would leave the tensor cores idle, as it has arithmetic to do between its MMAs. Both
    /// consumers then multiply at once, so no mainloop hides their epilogues.
    fn needs_both_consumers(self) -> bool {
        matches!(self, Self::MixedInput | Self::ScaledFp8 | Self::BlockwiseFp8)
    }

    fn epilogue_stages(self, key: &KernelKey, epilogue: &EpiloguePlan) -> EpilogueStages {
        let mut stages = epilogue.usual_stages(key.lines.buffers);
        // A short group's gradient waits for its stores, and larger epilogue stages are handed over less often. Five
        // mainloop stages still fit.
        if key.form == Form::Wgrad && stages.bytes() < 9 * KIB {
            stages.tiles_per_stage = 3;
        }
        // Nothing hides an epilogue in FP8, so it gets a third stage if four mainloop stages still fit.
        if self == Self::ScaledFp8 && epilogue.quantized.stores.is_empty() && 3 * stages.stage_bytes() <= 20 * KIB {
            stages.count = key.lines.buffers.unwrap_or(3);
        }
        stages
    }
}

impl codegen::Mainloop for Mainloop {
    fn template(&self) -> &'static str {
        match self {
            Self::SixteenBit => "mainloop_16bit",
            Self::Gathering(_) => "mainloop_gathering",
            Self::Dequantizing => "mainloop_dequantizing",
            Self::MixedInput => "mainloop_mixed_input",
            Self::ScaledFp8 => "mainloop_scaled_fp8",
            Self::BlockwiseFp8 => "mainloop_blockwise_fp8",
        }
    }

    fn fixed_wg_tiles(&self, _: Arch) -> Option<u32> {
        match self {
            Self::SixteenBit | Self::Gathering(_) | Self::MixedInput | Self::ScaledFp8 => None,
            // The extra warpgroup has registers for only one. In FP8, a taller tile loads less than a wider one.
            Self::Dequantizing | Self::BlockwiseFp8 => Some(1),
        }
    }

    fn has_rows_on_m(&self) -> bool {
        *self == Self::BlockwiseFp8
    }

    fn extends_k(&self) -> bool {
        *self == Self::SixteenBit
    }

    fn limits(&self, key: &KernelKey, epilogue: &EpiloguePlan) -> Limits {
        // Gathered rows cross between a cluster's blocks too slowly for one warpgroup tile, so they serve two. A small
        // batch has few rows to cross, and needs narrow tiles to spread its weights over the card.
        let gathers_b = *self == Self::Gathering(Side::B) && !key.small_batch;
        let is_blockwise = *self == Self::BlockwiseFp8;
        Limits {
            max_rows: self.max_rows(key, epilogue),
            // TMA loads an MN-major B in atoms of 64 rows, and wgmma's M is 64.
            row_multiple: if key.b_is_mn_major() || is_blockwise { 64 } else { FRAGMENT_ROWS },
            // With its rows on M, a tile keeps both consumers equally busy at a multiple of 128 rows.
            preferred_grain: if is_blockwise { 128 } else { FRAGMENT_ROWS },
            wg_tiles: if gathers_b || self.needs_both_consumers() { 2 } else { 1 },
            preferred_stages: if gathers_b { 4 } else { 0 },
            stages: key.lines.stages.unwrap_or(Stages::Auto),
            epilogue_stages: self.epilogue_stages(key, epilogue),
            unrolls_epilogue: epilogue.is_light() && epilogue.fragment_cost() <= UNROLLED_COST,
            advice: ", or try the schedule line `backend portable`, which needs less",
            tmem_columns: None,
        }
    }

    fn fit(&self, tile: &Candidate) -> Result<(Block, Pipeline), String> {
        let needs = tma::Needs {
            stage: self.stage(tile),
            stage_counts: self.stage_counts(tile.stages),
            stage_barriers: self.stage_barriers(),
            has_extra_warpgroup: self.registers(tile.key).extra > 0,
            consumer_bytes: 0,
        };
        let (block, mut pipeline) = tma::fit(tile, &needs)?;
        // Each height has a tensor map, which takes the host time.
        if tile.rows > 128 && *self == Self::BlockwiseFp8 {
            pipeline.height_step *= 2;
        }
        Ok((block, pipeline))
    }

    fn cluster(&self, asked: Option<u32>, blocks: usize) -> u32 {
        match self {
            Self::Gathering(Side::B) => 2,
            // Dequantising takes longer than the loads that a cluster would share.
            Self::Dequantizing => asked.unwrap_or(1),
            _ => asked.unwrap_or(cost::cluster(blocks)),
        }
    }

    fn holes(&self, plan: &Plan, gemm: &Gemm) -> Value {
        let (key, quantized, step) = (&plan.key, &plan.epilogue.quantized, gemm.pipeline.height_step);
        let Registers { consumer, producer, extra } = self.registers(key);
        let own = json!({
            "registers": { "consumer": consumer, "producer": producer, "extra": extra },
            "work_queue": tma::WORK_QUEUE,
            "releasing_warps": 4,
            "atom": descriptors::atom(plan),
            "transposes": format!("{}, {}", u8::from(key.a_is_mn_major()), u8::from(key.b_is_mn_major())),
            "gathers": key.gathers.is_some(),
            "gathers_a": key.gathers == Some(Side::A),
            "gathers_b": key.gathers == Some(Side::B),
            "io_warp_fences": self.needs_both_consumers() || !quantized.stores.is_empty(),
            "consumers_meet": quantized.cooperating_wgs == 2,
        });
        let asm = match self {
            Self::SixteenBit | Self::Gathering(_) | Self::Dequantizing => wgmma::sixteen_bit(plan, step),
            Self::MixedInput => wgmma::mixed_input(plan),
            Self::ScaledFp8 => wgmma::scaled_fp8(plan),
            Self::BlockwiseFp8 => wgmma::blockwise_fp8(),
        };
        codegen::merged([own, wgmma::accumulators(plan, step), asm])
    }
}
