//! The small kernels that run before or after the one with the epilogue. Their templates are in `templates/helpers/`.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Backend, Templates, abi, parameters, quantized};
use crate::DType;
use crate::quant::{Format, Recipe, Scope, hadamard};

/// The elements that each warp takes in the kernels that repack and dequantise.
const ELEMENTS_PER_WARP: u32 = 512;

/// The most reductions that one launch of `sum_slots` finishes.
pub const MAX_REDUCTIONS: usize = 8;

/// The side of the square of elements that one block quantises.
pub const QUANTIZE_SIDE: usize = 128;

/// Threads in a block of any of them but those that route and make narrow products.
pub const THREADS: u32 = 256;

/// The grid of a kernel that repacks or dequantises so many `runs` of neighbouring elements.
pub fn blocks_for_runs(runs: usize, length: usize) -> usize {
    (runs * length.div_ceil(ELEMENTS_PER_WARP as usize)).div_ceil(THREADS as usize / 32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Helper {
    /// Copies a tensor from one layout and type to another.
    Repack,
    /// The same for a transpose of whole 16-byte chunks, whose elements have so many bytes.
    Transpose(usize),
    /// The final reduce, which combines the slots of reductions in a fixed order.
    SumSlots,
    /// Finds the first difference between two buffers.
    Compare,
    Quantize(Quantizer),
    Dequantize(Format),
    /// Sorts the tokens' choices by their ids, which have this type.
    Route(DType),
    /// Gathers rows, or sums each token's.
    Combine,
    Narrow(NarrowKernel),
}

/// Makes an adapter's narrow products. One that makes neither adds up the others' slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NarrowKernel {
    pub dtype: DType,
    pub projects: bool,
    pub sums_gradient: bool,
    /// Whether a block of a projection takes every slab of its rows, and so needs no slots.
    pub takes_whole_rows: bool,
}

impl NarrowKernel {
    /// It pads the ranks to this. With twice as many, a GEMM is as fast.
    pub const RANKS: usize = 16;

    /// The columns that a block takes at a time.
    pub const SLAB: usize = 256;
    pub const THREADS: usize = 128;

    /// With more, a thread would spill.
    pub const BLOCKS_PER_SM: usize = 6;

    /// The most rows of a block that takes them whole. Their sums lie in shared memory.
    pub const MAX_WHOLE_ROWS: usize = 224;

    /// The fastest, as measured. Five leave room for fewer blocks, which then find more of their gathered rows in L2.
    fn stages(self) -> usize {
        match (self.projects, self.sums_gradient) {
            (true, true) => 5,
            (true, false) if !self.takes_whole_rows => 3,
            _ => 2,
        }
    }

    fn sums_slots(self) -> bool {
        !self.projects && !self.sums_gradient
    }

    fn holes(self) -> Value {
        json!({
            "dtype": self.dtype.word(), "projects": self.projects, "sums_gradient": self.sums_gradient,
            "ranks": Self::RANKS, "slab": Self::SLAB, "stages": self.stages(),
            "blocks_per_sm": Self::BLOCKS_PER_SM, "whole_rows": if self.takes_whole_rows { Self::MAX_WHOLE_ROWS } else { 0 },
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantizer {
    /// It supplies the instructions that round to the format.
    pub backend: &'static dyn Backend,
    pub recipe: Recipe,
    pub dtype: DType,
    pub direction: Direction,
    /// Whether the kernel only finds the largest magnitudes, for a scale that covers more than one block's square.
    pub measures: bool,
}

/// Which way the scale blocks of a tensor that is being quantised run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Along the source's contiguous axis.
    Along,
    Across,
    /// Along it for one result, and across it for the transpose.
    Both,
    /// Down the rows of each group.
    Grouped,
    /// Along rows that are gathered, each of which is quantised only once. This has a kernel of its own.
    Gathered,
}

impl Helper {
    /// Its name in `gt.record()`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Quantize(Quantizer { measures: true, .. }) => "amax",
            Self::Quantize(_) => "quantize",
            Self::Transpose(_) => "repack",
            Self::Narrow(kernel) if kernel.sums_slots() => "sum_slots",
            _ => self.template(),
        }
    }

    /// The name of its entry point.
    pub fn entry(self) -> String {
        format!("grouptile_{}", self.kind())
    }

    fn template(self) -> &'static str {
        match self {
            Self::Repack => "repack",
            Self::Transpose(_) => "transpose",
            Self::SumSlots => "sum_slots",
            Self::Compare => "compare",
            Self::Quantize(Quantizer { direction: Direction::Gathered, .. }) => "quantize_gathered",
            Self::Quantize(_) => "quantize",
            Self::Dequantize(_) => "dequantize",
            Self::Route(_) => "route",
            Self::Combine => "combine",
            Self::Narrow(_) => "narrow",
        }
    }

    pub fn parameter(self) -> abi::Struct {
        match self {
            Self::Repack => parameters::repack(),
            Self::Transpose(_) => parameters::transpose(),
            Self::SumSlots => parameters::sum_slots(),
            Self::Compare => parameters::compare(),
            Self::Quantize(Quantizer { direction: Direction::Gathered, .. }) => parameters::quantize_gathered(),
            Self::Quantize(_) => parameters::quantize(),
            Self::Dequantize(_) => parameters::dequantize(),
            Self::Route(_) => parameters::route(),
            Self::Combine => parameters::combine(),
            Self::Narrow(_) => parameters::narrow(),
        }
    }

    pub fn threads(self) -> u32 {
        match self {
            Self::Route(_) => 1024,
            Self::Narrow(_) => NarrowKernel::THREADS as u32,
            _ => THREADS,
        }
    }

    /// Whether it waits by itself for the kernel before it, where it needs to.
    pub fn waits_for_previous(self) -> bool {
        matches!(self, Self::SumSlots | Self::Quantize(_) | Self::Route(_) | Self::Combine | Self::Narrow(_))
    }

    /// Its CUDA C.
    pub fn emit(self) -> String {
        static SHARED: LazyLock<Templates> = LazyLock::new(|| Templates::with(&[]));
        let common = json!({
            "kind": self.kind(),
            "threads": self.threads(),
            "per_warp": ELEMENTS_PER_WARP,
            "warps": self.threads() / 32,
            "max_reductions": MAX_REDUCTIONS,
            // The kernels number the types as Rust does.
            "types": DType::ALL.iter().map(|dtype| format!("{dtype:?}")).collect::<Vec<_>>().join(", "),
        });
        let of_format = |format: Format| [json!({ "format": format.word() }), quantized::holes([format])];
        let (templates, own) = match self {
            Self::Repack | Self::SumSlots | Self::Compare | Self::Combine => (&*SHARED, Vec::new()),
            Self::Transpose(bytes) => (&*SHARED, vec![json!({ "element_bytes": bytes })]),
            Self::Route(id) => (&*SHARED, vec![json!({ "id": id.word() })]),
            Self::Narrow(kernel) => (&*SHARED, vec![kernel.holes()]),
            Self::Dequantize(format) => (&*SHARED, of_format(format).into()),
            Self::Quantize(quantizer) => (
                quantizer.backend.templates(),
                [&of_format(quantizer.recipe.format)[..], &[quantizer.holes()]].concat(),
            ),
        };
        let types = [self.parameter().into()];
        templates.render(self.template(), own.into_iter().chain([common, abi::holes(&types)]))
            + &abi::assertions(&types)
    }
}

impl Quantizer {
    fn holes(self) -> Value {
        // Other blocks must load while one encodes. Four leave a thread 64 registers, half of which hold a 16-bit square.
        let is_light = self.dtype.size() == 2 && self.recipe.scope().is_none();
        json!({
            "blocks_per_sm": if is_light { 4 } else { 1 },
            "dtype": self.dtype.word(),
            "measures": self.measures,
            "by_line": self.recipe.scope() == Some(Scope::Line),
            "by_matrix": self.recipe.scope() == Some(Scope::Matrix),
            "block_lines": self.recipe.block_lines(),
            "hadamard": self.recipe.is_transformed(),
            "signs": format!("{:#x}", hadamard::SIGNS),
            "stochastic": self.recipe.is_stochastic(),
            "across": matches!(self.direction, Direction::Across | Direction::Grouped),
            "both_ways": self.direction == Direction::Both,
            "grouped": self.direction == Direction::Grouped,
        })
    }
}
