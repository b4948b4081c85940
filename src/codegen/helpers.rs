//! The small kernels that run before or after the one with the epilogue. Their templates are in `templates/helpers/`.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Backend, Templates, quantized};
use crate::DType;
use crate::quant::Format;

/// The elements that each warp takes in the kernels that repack and dequantise.
pub const ELEMENTS_PER_WARP: u32 = 512;

/// The most reductions that one launch of `sum_slots` finishes.
pub const MAX_REDUCTIONS: usize = 8;

/// The side of the square of elements that one block quantises.
pub const QUANTIZE_SIDE: usize = 128;

/// Threads in a block of any of them.
pub const THREADS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Helper {
    /// Copies a tensor from one layout and type to another.
    Repack,
    /// The final reduce, which combines the slots of reductions in a fixed order.
    SumSlots,
    /// Finds the first difference between two buffers.
    Compare,
    Quantize(Quantizer),
    Dequantize(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantizer {
    /// It supplies the instructions that round to the format.
    pub backend: &'static dyn Backend,
    pub format: Format,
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
    /// Down the rows of each group.
    Grouped,
}

impl Helper {
    /// Its name in `gt.record()`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Quantize(Quantizer { measures: true, .. }) => "amax",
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
            Self::SumSlots => "sum_slots",
            Self::Compare => "compare",
            Self::Quantize(_) => "quantize",
            Self::Dequantize(_) => "dequantize",
        }
    }

    /// Its CUDA C.
    pub fn emit(self) -> String {
        static SHARED: LazyLock<Templates> = LazyLock::new(|| Templates::with(&[]));
        let common = json!({
            "kind": self.kind(),
            "threads": THREADS,
            "per_warp": ELEMENTS_PER_WARP,
            "warps": THREADS / 32,
            "max_reductions": MAX_REDUCTIONS,
            // The kernels number the types as Rust does.
            "types": DType::ALL.iter().map(|dtype| format!("{dtype:?}")).collect::<Vec<_>>().join(", "),
        });
        let of_format = |format: Format| [json!({ "format": format.word() }), quantized::holes([format])];
        let (templates, own) = match self {
            Self::Repack | Self::SumSlots | Self::Compare => (&*SHARED, Vec::new()),
            Self::Dequantize(format) => (&*SHARED, of_format(format).into()),
            Self::Quantize(quantizer) => {
                (quantizer.backend.templates(), [&of_format(quantizer.format)[..], &[quantizer.holes()]].concat())
            }
        };
        templates.render(self.template(), own.into_iter().chain([common]))
    }
}

impl Quantizer {
    fn holes(self) -> Value {
        json!({
            "dtype": self.dtype.word(),
            "measures": self.measures,
            "by_line": self.format == Format::Fp8Row,
            "square": self.format == Format::Fp8Block128x128,
            "across": self.direction != Direction::Along,
            "grouped": self.direction == Direction::Grouped,
        })
    }
}
