//! How these kernels lay out their shared memory.

use crate::codegen::epilogue::{EpiloguePlan, EpilogueStages};
use crate::codegen::tiling::Candidate;
use crate::codegen::{Block, FRAGMENT_ROWS, KIB, Pipeline, SharedMemory, Stage, quantized};

/// The entries in the queue through which the scheduler warp hands out work tiles.
pub const WORK_QUEUE: u32 = 16;

const BARRIER_BYTES: u32 = 8;
const WORK_TILE_BYTES: u32 = 32;

/// Two barriers for each epilogue stage, and the hoisted values with theirs.
fn epilogue_barriers(epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> u32 {
    (2 * stages.count + 1) * BARRIER_BYTES + epilogue.hoisted_bytes(rows)
}

/// What a mainloop asks of its block.
pub struct Needs {
    pub stage: Stage,
    /// The stages that must fit, and the most that may be in flight.
    pub stage_counts: (u32, u32),
    /// The barriers of each stage.
    pub stage_barriers: u32,
    pub has_extra_warpgroup: bool,
    /// The size of the back end's `ConsumerStorage`, a multiple of 16.
    pub consumer_bytes: u32,
}

/// The pipeline takes all the shared memory that is left, in whole KiB.
pub fn fit(tile: &Candidate, needs: &Needs) -> Result<(Block, Pipeline), String> {
    let &Needs { stage, stage_counts: (least, stages), .. } = needs;
    let queued = quantized::queued_bytes(tile, &stage);
    let queued_k_tiles = [8, 4].into_iter().find(|count| count * queued <= 48 * KIB).unwrap_or(2);
    let layout = |bytes| gemm(tile, needs, bytes, queued_k_tiles * queued);
    let (rest, limit) = (layout(0).bytes(), tile.key.arch.shared_bytes(1));
    let bytes = limit.saturating_sub(rest) / KIB * KIB;
    if bytes < least * stage.bytes {
        let (each, sum) = (stage.bytes, least * stage.bytes + rest);
        return Err(format!(
            "{least} stages x {each} bytes + {rest} of buffers and barriers = {sum}, and a block has {limit}"
        ));
    }
    let threads = 128 * if needs.has_extra_warpgroup { 4 } else { 3 };
    let height_step = if tile.key.b_is_mn_major() { tile.rows.min(64) } else { FRAGMENT_ROWS };
    Ok((
        Block { threads, shared: layout(bytes).padded_to(limit), epilogue_stages: tile.epilogue_stages },
        Pipeline { stages, stage, bytes, queued_k_tiles, height_step, blocks_per_sm: 1 },
    ))
}

/// A GEMM has two consumers, each with an epilogue pipeline of its own.
fn gemm(tile: &Candidate, needs: &Needs, pipeline_bytes: u32, queue_bytes: u32) -> SharedMemory {
    let stage_barriers = needs.stage_counts.1 * needs.stage_barriers;
    let &Candidate { epilogue, epilogue_stages, rows, .. } = tile;
    let for_each_consumer = epilogue_barriers(epilogue, epilogue_stages, rows);
    SharedMemory::default()
        .field("pipeline", "char pipeline[PIPELINE_BYTES]", pipeline_bytes)
        .field("epilogue_stages", "EpilogueStages epilogue_stages[2]", 2 * epilogue_stages.bytes())
        .field("queue", "Dequantizers::Queue queue", queue_bytes)
        .field("consumers", "ConsumerStorage consumers", needs.consumer_bytes)
        .field("work", "WorkTile work[WORK_QUEUE]", WORK_QUEUE * WORK_TILE_BYTES)
        .field("barriers", "Policy::Barriers barriers", (stage_barriers + WORK_QUEUE + 1) * BARRIER_BYTES)
        .field("epilogue_barriers", "EpilogueBarriers epilogue_barriers[2]", 2 * for_each_consumer)
        .quant_buffers(epilogue.quantized.bytes(2))
}

/// Without a GEMM, a block is one warpgroup and its epilogue I/O warp.
pub fn stored_block(epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> Block {
    let shared = SharedMemory::default()
        .field("epilogue_stages", "EpilogueStages epilogue_stages", stages.bytes())
        .field("epilogue_barriers", "EpilogueBarriers epilogue_barriers", epilogue_barriers(epilogue, stages, rows))
        .quant_buffers(epilogue.quantized.bytes(1));
    Block { threads: 128 + 32, shared, epilogue_stages: stages }
}
