//! How Hopper's kernels lay out their shared memory.

use crate::codegen::SharedMemory;
use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::tiling::Candidate;

/// The entries in the queue through which the scheduler warp hands out work tiles.
pub const WORK_QUEUE: u32 = 16;

const BARRIER_BYTES: u32 = 8;
const WORK_TILE_BYTES: u32 = 32;

/// Two barriers for each epilogue stage, and the hoisted values with theirs.
fn epilogue_barriers(epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> u32 {
    (2 * stages.count + 1) * BARRIER_BYTES + epilogue.hoisted_bytes(rows)
}

/// A GEMM has two consumers, each with an epilogue pipeline of its own.
pub fn gemm(tile: &Candidate, pipeline_bytes: u32, queue_bytes: u32, stage_barriers: u32) -> SharedMemory {
    let &Candidate { epilogue, epilogue_stages, rows, .. } = tile;
    let for_each_consumer = epilogue_barriers(epilogue, epilogue_stages, rows);
    SharedMemory::default()
        .field("pipeline", "char pipeline[PIPELINE_BYTES]", pipeline_bytes)
        .field("epilogue_stages", "EpilogueStages epilogue_stages[2]", 2 * epilogue_stages.bytes())
        .field("queue", "Dequantizers::Queue queue", queue_bytes)
        .field("work", "WorkTile work[WORK_QUEUE]", WORK_QUEUE * WORK_TILE_BYTES)
        .field("barriers", "Policy::Barriers barriers", (stage_barriers + WORK_QUEUE + 1) * BARRIER_BYTES)
        .field("epilogue_barriers", "EpilogueBarriers epilogue_barriers[2]", 2 * for_each_consumer)
        .quant_buffers(epilogue.quantized.bytes(2))
}

pub fn stored(epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> SharedMemory {
    SharedMemory::default()
        .field("epilogue_stages", "EpilogueStages epilogue_stages", stages.bytes())
        .field("epilogue_barriers", "EpilogueBarriers epilogue_barriers", epilogue_barriers(epilogue, stages, rows))
        .quant_buffers(epilogue.quantized.bytes(1))
}
