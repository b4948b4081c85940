//! What a back end must supply. No method has a default, so a new back end never inherits another's behaviour.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde_json::Value;

use super::abi;
use super::epilogue::{EpiloguePlan, EpilogueStages};
use super::layout::{Address, Layout};
use super::tiling::{Candidate, Limits};
use super::{Block, Gemm, KernelKey, Pipeline, Plan, Shape, Templates};
use crate::Arch;
use crate::call::Side;
use crate::common::schedule::{BackendName, ScheduleOptions};

/// One family of kernels: how they load, multiply and store, and which cards run them.
pub trait Backend: Debug + Sync {
    /// Its word in a schedule.
    fn name(&self) -> BackendName;

    fn cards(&self) -> Cards;

    /// The shared templates and its own. It supplies `kernel`, and every partial that the shared ones leave open.
    fn templates(&self) -> &Templates;

    /// Whether a GEMM with this schedule can gather the rows of a 16-bit operand as it loads them.
    fn can_gather(&self, side: Side, lines: &ScheduleOptions) -> bool;

    /// The mainloop of a GEMM.
    fn mainloop(&self, key: &KernelKey) -> Arc<dyn Mainloop>;

    /// The thread block of a kernel that has no GEMM, and runs the epilogue on tiles of `rows` rows.
    fn stored_block(&self, epilogue: &EpiloguePlan, stages: EpilogueStages, rows: u32) -> Block;

    /// The holes of its own templates, for such a kernel.
    fn stored_holes(&self, plan: &Plan) -> Value;

    /// The type of the `TensorMap` that tells its kernels where a tensor lies.
    fn tensor_map(&self) -> abi::Type;

    /// The types of `a` and `b` in a GEMM's `Operands`: each is a `TensorMap`, or an array of them.
    fn operand_maps(&self, plan: &Plan) -> [abi::Type; 2];

    /// The `TensorMap` through which the epilogue loads or stores an auxiliary tensor.
    fn aux_descriptor(&self, layout: &Layout) -> abi::Value;

    /// The values of `a` and `b`, for operands that lie like this.
    fn operand_descriptors(&self, plan: &Plan, shape: &Shape, layouts: &[Layout; 2]) -> [abi::Value; 2];

    fn launch_attributes(&self, plan: &Plan) -> LaunchAttributes;

    fn tensor_cores(&self, plan: &Plan) -> TensorCores;
}

/// The cards that a back end runs on.
#[derive(Clone, Copy, Debug)]
pub enum Cards {
    All,
    /// Only these, where it is the default.
    Tested(&'static [Arch]),
    /// Only these. It has never run on one, so it must be asked for.
    Untested(&'static [Arch]),
}

impl PartialEq for dyn Backend {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for dyn Backend {}

impl Hash for dyn Backend {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

/// One way to multiply a tile. Each back end implements this for an enum of its own mainloops.
pub trait Mainloop: Debug + Send + Sync {
    /// The template that defines the CUDA `struct Mainloop`.
    fn template(&self) -> &'static str;

    /// The warpgroup tiles in a block's tile, if it works with only one number of them.
    fn fixed_wg_tiles(&self, arch: Arch) -> Option<u32>;

    /// Whether the rows lie on the MMA's M axis, and not on N as usual. The back end then supplies the templates
    /// `rows_on_m/`, for the parts of an epilogue that depend on which thread holds which element.
    fn has_rows_on_m(&self) -> bool;

    /// Whether it can take the factors of a low-rank product as further k-tiles, if they have the operands' type.
    fn extends_k(&self) -> bool;

    /// Where the search for a tile starts.
    fn limits(&self, key: &KernelKey, epilogue: &EpiloguePlan) -> Limits;

    /// Lays out a thread block for one tile. The error spells out the sum that does not fit in shared memory.
    fn fit(&self, candidate: &Candidate) -> Result<(Block, Pipeline), String>;

    /// The blocks in a cluster, for a product that is `blocks` tiles wide and a schedule that has `asked` for so many.
    fn cluster(&self, asked: Option<u32>, blocks: usize) -> u32;

    /// The holes of its back end's own templates.
    fn holes(&self, plan: &Plan, gemm: &Gemm) -> Value;
}

/// The arguments of `cuTensorMapEncodeTiled`. Each array starts with the innermost dimension, and has `rank` entries
/// that count.
#[derive(Clone, Copy, Debug)]
pub struct TmaMap {
    pub address: Address,
    pub element_bytes: usize,
    pub rank: usize,
    pub extents: [u64; 5],
    /// In bytes. The driver takes all but the first.
    pub strides: [u64; 5],
    /// The extents of the box that one copy moves.
    pub box_extents: [u32; 5],
    /// The bytes from `address` on that surely exist. The extents may reach far past them.
    pub allocated_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct LaunchAttributes {
    /// Whether the kernel must be launched in clusters of [`Shape::cluster`] blocks, even if that is 1.
    pub clusters: bool,
    /// Whether it waits for the kernel before it by itself, and so allows programmatic dependent launch.
    pub pdl: bool,
}

/// What a timeline measures a GEMM against.
#[derive(Clone, Copy, Debug)]
pub struct TensorCores {
    /// An MMA takes its rows and columns in multiples of these.
    pub row_step: u32,
    pub col_step: u32,
    /// The multiply-adds of one multiprocessor in a cycle, if that is known.
    pub fmas_per_cycle: Option<f64>,
}
