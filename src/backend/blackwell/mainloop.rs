//! Blackwell's mainloops: which one a GEMM gets, and what each needs. Their CUDA is in `templates/mainloop/`.

use serde_json::{Value, json};

use crate::Arch;
use crate::codegen::epilogue::EpiloguePlan;
use crate::codegen::tiling::{Candidate, Limits};
use crate::codegen::tma::{self, descriptors};
use crate::codegen::{
    self, BLOCK_K, Block, FRAGMENT_ROWS, Form, Gemm, KernelKey, Pipeline, Plan, SUBTILE, WG_COLS, cost,
};
use crate::common::schedule::Stages;

/// The most stages that the pipeline holds at once.
const MAX_STAGES: u32 = 8;

/// A consumer has half of tensor memory, and each row of a tile takes one column of that.
const CONSUMER_COLUMNS: u32 = 256;

/// The tallest tile of which four stages fit beside the usual epilogues.
const TALLEST: u32 = 192;

/// `ConsumerStorage`: a fragment of floats for each consumer, four barriers, and the address of tensor memory.
const CONSUMER_BYTES: u32 = 2 * FRAGMENT_ROWS * WG_COLS * 4 + 4 * 8 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mainloop {
    /// TMA loads both operands, in bf16 or f16. The epilogue reads the product from tensor memory.
    SixteenBit,
    /// An extra warpgroup writes the quantised operands into each stage as bf16. Sums are scaled in registers.
    Dequantizing,
}

impl Mainloop {
    pub fn of(key: &KernelKey) -> Self {
        if key.is_quantized() { Self::Dequantizing } else { Self::SixteenBit }
    }

    /// With two, a consumer reads one part of K while the next is being multiplied.
    fn accumulator_buffers(self) -> u32 {
        match self {
            Self::SixteenBit => 1,
            Self::Dequantizing => 2,
        }
    }

    /// What a thread of each warpgroup takes with `setmaxnreg`. Three warpgroups are launched with 168, and four with 128.
    fn registers(self, key: &KernelKey) -> Value {
        let (consumer, extra) = match self {
            Self::SixteenBit => (224, 0),
            // A weight gradient has the most to dequantise, and the smallest epilogue.
            Self::Dequantizing if key.form == Form::Wgrad => (184, 88),
            Self::Dequantizing => (192, 72),
        };
        json!({ "consumer": consumer, "producer": 56, "extra": extra })
    }
}

impl codegen::Mainloop for Mainloop {
    fn template(&self) -> &'static str {
        match self {
            Self::SixteenBit => "mainloop_16bit",
            Self::Dequantizing => "mainloop_dequantizing",
        }
    }

    /// The extra warpgroup has registers for only one.
    fn fixed_wg_tiles(&self, _: Arch) -> Option<u32> {
        (*self == Self::Dequantizing).then_some(1)
    }

    fn has_rows_on_m(&self) -> bool {
        false
    }

    fn extends_k(&self) -> bool {
        false
    }

    fn limits(&self, key: &KernelKey, epilogue: &EpiloguePlan) -> Limits {
        let rows = match self {
            Self::SixteenBit => TALLEST,
            // Its sums are in registers, of which the extra warpgroup takes some.
            Self::Dequantizing => (epilogue.max_rows() - 2 * SUBTILE).max(64),
        };
        Limits {
            max_rows: rows.min(CONSUMER_COLUMNS / self.accumulator_buffers()),
            // TMA loads an MN-major B in atoms of 64 rows.
            row_multiple: if key.b_is_mn_major() { 64 } else { FRAGMENT_ROWS },
            preferred_grain: FRAGMENT_ROWS,
            wg_tiles: 1,
            preferred_stages: 0,
            stages: key.lines.stages.unwrap_or(Stages::Auto),
            epilogue_stages: epilogue.usual_stages(key.lines.buffers),
            unrolls_epilogue: false,
            advice: ", or try the schedule line `backend portable`, which needs less",
            tmem_columns: Some(CONSUMER_COLUMNS),
        }
    }

    /// A schedule's count of stages was written for 16-bit operands, so for others it is only a limit.
    fn fit(&self, tile: &Candidate) -> Result<(Block, Pipeline), String> {
        let dequantizes = *self == Self::Dequantizing;
        let stage = tile.stage(BLOCK_K, WG_COLS * 128, tile.rows, dequantizes);
        let needs = tma::Needs {
            // The consumers read float32 scales themselves, so a stage has no table of them.
            stage: stage.without_scales(),
            stage_counts: match tile.stages {
                Stages::Auto => (3, MAX_STAGES),
                Stages::Exactly(count) => (if dequantizes { 3 } else { count }, count),
            },
            // `full` and `empty`, then `vacant` for the extra warpgroup.
            stage_barriers: if dequantizes { 3 } else { 2 },
            has_extra_warpgroup: dequantizes,
            consumer_bytes: CONSUMER_BYTES,
        };
        tma::fit(tile, &needs)
    }

    fn cluster(&self, asked: Option<u32>, blocks: usize) -> u32 {
        asked.unwrap_or(match self {
            Self::SixteenBit => cost::cluster(blocks),
            // Dequantising takes longer than the loads that a cluster would share.
            Self::Dequantizing => 1,
        })
    }

    fn holes(&self, plan: &Plan, _: &Gemm) -> Value {
        let (quantized, buffers) = (&plan.epilogue.quantized, self.accumulator_buffers());
        json!({
            "registers": self.registers(&plan.key),
            "accumulator_buffers": buffers,
            "buffer_columns": CONSUMER_COLUMNS / buffers,
            "work_queue": tma::WORK_QUEUE,
            "releasing_warps": 1,
            "atom": descriptors::atom(plan),
            "gathers_a": false,
            "gathers_b": false,
            "io_warp_fences": !quantized.stores.is_empty(),
            "consumers_meet": quantized.cooperating_wgs == 2,
        })
    }
}
