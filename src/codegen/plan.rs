//! Every number that a kernel is built from. Sizes are not among them, so one kernel serves nearly every shape.

use std::sync::Arc;

use super::epilogue::{EpiloguePlan, EpilogueStages};
use super::{Form, KernelKey, Mainloop, SharedMemory, TileScheduler, emit, tiling};
use crate::common::schedule::{Claim, Heights, Stages};
use crate::ir::Formula;
use crate::{Arch, Reduce, Result};

/// How one kernel is built: its tiles, its pipeline and its shared memory.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) key: KernelKey,
    pub(crate) epilogue: EpiloguePlan,
    pub(crate) block: Block,
    pub(crate) scheduler: TileScheduler,
    /// There is none if the epilogue reads a stored tensor.
    pub(crate) gemm: Option<Gemm>,
}

/// A thread block.
#[derive(Clone, Debug)]
pub struct Block {
    pub threads: u32,
    pub shared: SharedMemory,
    pub epilogue_stages: EpilogueStages,
}

#[derive(Clone, Debug)]
pub struct Gemm {
    pub mainloop: Arc<dyn Mainloop>,
    /// The warpgroup tiles that lie side by side in a block's tile: 1 or 2.
    pub wg_tiles: u32,
    pub pipeline: Pipeline,
    /// Whether the epilogue's loop over fragments is unrolled.
    pub unrolls_epilogue: bool,
    /// These three lines of the schedule, completed.
    pub stages: Stages,
    pub claim: Claim,
    pub heights: Heights,
}

/// The mainloop pipeline: the stages in shared memory through which the operands pass.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    /// The most stages in flight.
    pub stages: u32,
    pub stage: Stage,
    /// Of all stages together.
    pub bytes: u32,
    /// The k-tiles of packed values that wait in shared memory to be dequantised.
    pub queued_k_tiles: u32,
    /// A tile is multiplied at a height that is a multiple of this.
    pub height_step: u32,
    pub blocks_per_sm: u32,
}

/// One stage of the tallest tile. It holds A for each warpgroup tile, then B, and then any float32 scales.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub block_k: u32,
    /// Of one warpgroup tile.
    pub a_bytes: u32,
    pub scale_bytes: u32,
    pub bytes: u32,
    /// For A and for B, whether threads read it 16 bytes at a time and write it into the stage as bf16.
    pub dequantizes: [bool; 2],
}

impl Stage {
    /// For a mainloop that keeps its float32 scales elsewhere.
    pub fn without_scales(self) -> Self {
        Self { scale_bytes: 0, bytes: self.bytes - self.scale_bytes, ..self }
    }
}

impl Plan {
    /// A tile's height is rounded up to a multiple of this.
    pub(crate) fn height_step(&self) -> u32 {
        self.gemm.as_ref().map_or(1, |gemm| gemm.pipeline.height_step)
    }

    pub(crate) fn of(formula: &Formula, key: KernelKey) -> Result<Self> {
        let epilogue = EpiloguePlan::new(formula, &key);
        if key.form == Form::Stored { tiling::stored(key, epilogue) } else { tiling::gemm(key, epilogue) }
    }

    /// The kernel's CUDA C.
    pub fn emit(&self) -> String {
        emit::kernel(self)
    }

    /// The name of the kernel's entry point.
    pub(crate) fn entry(&self) -> String {
        format!("grouptile_{}", self.epilogue.identifier())
    }

    /// The target that the CUDA C is for.
    pub fn arch(&self) -> Arch {
        self.key.arch
    }

    /// How the kernel ends its reductions, if it has any.
    pub fn reduce(&self) -> Option<Reduce> {
        self.key.lines.reduce.filter(|_| !self.epilogue.reductions.is_empty())
    }

    /// Bytes of shared memory a block.
    pub fn shared_bytes(&self) -> u32 {
        self.block.shared.bytes()
    }
}
