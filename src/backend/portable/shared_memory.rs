//! How the portable kernels lay out their shared memory.

use crate::codegen::SharedMemory;
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::tiling::Candidate;

/// The epilogue stages take the pipeline's place once a tile is multiplied, so `buffer_bytes` is the larger of the two.
pub fn gemm(tile: &Candidate, buffer_bytes: u32, queue_bytes: u32) -> SharedMemory {
    let buffers = "union { char pipeline[STAGES * STAGE_BYTES]; EpilogueStages epilogue_stages[WG_TILES]; }";
    SharedMemory::default()
        .field("pipeline", buffers, buffer_bytes)
        .field("queue", "Dequantizers::Queue queue", queue_bytes)
        .field("hoisted", "Hoisted hoisted[WG_TILES]", tile.wg_tiles * tile.epilogue.hoisted_bytes(tile.rows))
        // Each lane of warp 0 keeps its scheduler here, out of the registers.
        .field("schedulers", "TileScheduler schedulers[32]", 32 * 64)
        // The current tile and the next, and the index of the newer.
        .field("work", "WorkTileInfo work[2]", 2 * 24)
        .field("index", "u32 index, padding[3]", 16)
        .quant_buffers(tile.epilogue.quantized.bytes(tile.wg_tiles))
}

pub fn stored(epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> SharedMemory {
    SharedMemory::default()
        .field("epilogue_stages", "EpilogueStages epilogue_stages", stages.bytes())
        .field("hoisted", "Hoisted hoisted", epilogue.hoisted_bytes(rows))
        .quant_buffers(epilogue.quantized.bytes(1))
}
