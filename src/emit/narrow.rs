//! Fills the holes of `templates/quantized/`: the formats, and the kernels that convert to and from them.

use serde_json::{Value, json};

use super::{REPACK_RUN, REPACK_THREADS, render, types};
use crate::DType;
use crate::common::schedule::Backend;
use crate::quant::Format;

/// Threads in a block of the quantising kernel, and the side of the square that they take.
pub const QUANTIZE_THREADS: u32 = 256;
pub const QUANTIZE_SIDE: usize = 128;

/// Which way the blocks of a tensor that is being quantised run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Along the source's contiguous axis.
    Along,
    Across,
    /// Down the rows of each group.
    Grouped,
}

/// One quantising kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantizer {
    pub backend: Backend,
    pub format: Format,
    pub dtype: DType,
    pub direction: Direction,
    /// Whether it only finds the largest magnitudes, for a scale that is wider than its square.
    pub measures: bool,
}

impl Quantizer {
    pub fn kind(self) -> &'static str {
        if self.measures { "amax" } else { "quantize" }
    }

    pub fn emit(self) -> String {
        let holes = json!({
            "kind": self.kind(),
            "hopper": self.backend == Backend::Hopper,
            "format": self.format.word(),
            "dtype": self.dtype.word(),
            "measures": self.measures,
            "by_line": self.format == Format::Fp8Row,
            "square": self.format == Format::Fp8Block128x128,
            "across": self.direction != Direction::Along,
            "grouped": self.direction == Direction::Grouped,
        });
        render(self.backend, "quantize", [holes, formats([self.format])])
    }
}

/// The CUDA C of the kernel that dequantises a tensor.
pub fn dequantize(format: Format) -> String {
    let holes = json!({ "format": format.word(), "run": REPACK_RUN, "threads": REPACK_THREADS });
    render(Backend::Portable, "dequantize", [holes, types(), formats([format])])
}

/// Defines each of the formats once.
pub fn formats(used: impl IntoIterator<Item = Format>) -> Value {
    let defined = std::collections::BTreeSet::from_iter(used).into_iter().map(|format| {
        let (element, scale, _) = format.parts();
        let (element, scale) = (format!("{element:?}"), format!("{scale:?}"));
        json!({ "word": format.word(), "element": element, "scale": scale, "block": format.run().unwrap_or(0) })
    });
    json!({ "formats": defined.collect::<Vec<_>>() })
}
