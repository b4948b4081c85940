//! The portable mainloops: which one a GEMM gets, and what each needs. Their CUDA is in `templates/mainloop/`.

use serde_json::{Value, json};

use super::shared_memory;
use crate::Arch;
use crate::codegen::epilogue::EpiloguePlan;
use crate::codegen::tiling::{Candidate, Limits};
use crate::codegen::{self, BLOCK_K, Block, FRAGMENT_ROWS, Gemm, KIB, KernelKey, Pipeline, Plan, SUBTILE, WG_COLS};
use crate::common::schedule::Stages;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mainloop {
    /// Both operands are bf16 or f16.
    SixteenBit,
    /// The threads write the quantised operands into one stage as bf16, while the other stage's are being loaded.
    Dequantizing,
}

/// Whether a multiprocessor has the shared memory for two blocks, which hide each other's epilogues.
fn holds_two_blocks(arch: Arch) -> bool {
    arch.shared_bytes(2) > 80 * KIB
}

impl Mainloop {
    pub fn of(key: &KernelKey) -> Self {
        if key.is_quantized() { Self::Dequantizing } else { Self::SixteenBit }
    }

    /// `mma.sync` takes its operands from registers, which leaves fewer for the accumulators. ptxas needs the fewest
    /// on sm_90a.
    fn max_rows(self, key: &KernelKey, epilogue: &EpiloguePlan, stages: Stages) -> u32 {
        let usual = epilogue.max_rows();
        let rows = match (self, key.arch) {
            (Self::Dequantizing, _) => (usual - 2 * SUBTILE).min(96),
            // At this height two blocks have room for only two stages each, so a schedule that names more gets less.
            (Self::SixteenBit, Arch::Sm90) if epilogue.is_light() && stages == Stages::Auto => usual,
            (Self::SixteenBit, Arch::Sm90) => usual - SUBTILE,
            (Self::SixteenBit, _) => usual - 2 * SUBTILE,
        };
        rows.max(64)
    }

    fn fit_with(self, tile: &Candidate, blocks_per_sm: u32) -> Result<(Block, Pipeline), String> {
        let (arch, stage) = (tile.key.arch, tile.stage(BLOCK_K, WG_COLS * 128, tile.rows, self == Self::Dequantizing));
        let layout = |bytes| shared_memory::gemm(tile, bytes, codegen::quantized::queued_bytes(tile, &stage));
        let (rest, limit) = (layout(0).bytes(), arch.shared_bytes(blocks_per_sm));
        let stages = match tile.stages {
            Stages::Exactly(count) => count,
            Stages::Auto => (limit.saturating_sub(rest) / stage.bytes).clamp(2, 4),
        };
        let (bytes, epilogue_bytes) = (stages * stage.bytes, tile.wg_tiles * tile.epilogue_stages.bytes());
        let shared = layout(bytes.max(epilogue_bytes));
        if shared.bytes() > limit {
            return Err(format!(
                "the larger of {stages} stages x {} bytes and {epilogue_bytes} of buffers, + {rest} for the rest = {}, \
                 and a block of {arch} has {limit}",
                stage.bytes,
                shared.bytes()
            ));
        }
        let height_step = if tile.rows.is_multiple_of(SUBTILE) { SUBTILE } else { FRAGMENT_ROWS };
        Ok((
            Block { threads: 128 * tile.wg_tiles, shared, epilogue_stages: tile.epilogue_stages },
            Pipeline { stages, stage, bytes, queued_k_tiles: 1, height_step, blocks_per_sm },
        ))
    }
}

impl codegen::Mainloop for Mainloop {
    fn template(&self) -> &'static str {
        match self {
            Self::SixteenBit => "mainloop_16bit",
            Self::Dequantizing => "mainloop_dequantizing",
        }
    }

    /// A small shared memory has room to dequantise only one.
    fn fixed_wg_tiles(&self, arch: Arch) -> Option<u32> {
        (*self == Self::Dequantizing && !holds_two_blocks(arch)).then_some(1)
    }

    fn has_rows_on_m(&self) -> bool {
        false
    }

    fn extends_k(&self) -> bool {
        false
    }

    fn limits(&self, key: &KernelKey, epilogue: &EpiloguePlan) -> Limits {
        let stages = match self {
            Self::SixteenBit => key.lines.stages.unwrap_or(Stages::Auto),
            Self::Dequantizing => Stages::Exactly(2),
        };
        Limits {
            max_rows: self.max_rows(key, epilogue, stages),
            row_multiple: FRAGMENT_ROWS,
            preferred_grain: FRAGMENT_ROWS,
            wg_tiles: if holds_two_blocks(key.arch) { 1 } else { 2 },
            preferred_stages: 0,
            stages,
            epilogue_stages: epilogue.usual_stages(key.lines.buffers),
            unrolls_epilogue: epilogue.is_light(),
            advice: "",
            tmem_columns: None,
        }
    }

    /// Two blocks share a multiprocessor if each is one warpgroup, and still has room for a pipeline.
    fn fit(&self, tile: &Candidate) -> Result<(Block, Pipeline), String> {
        match self.fit_with(tile, 2) {
            Ok(fitted) if tile.wg_tiles == 1 => Ok(fitted),
            _ => self.fit_with(tile, 1),
        }
    }

    fn cluster(&self, _: Option<u32>, _: usize) -> u32 {
        1
    }

    fn holes(&self, _: &Plan, _: &Gemm) -> Value {
        json!({})
    }
}
