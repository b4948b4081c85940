//! The switch that puts a whole GEMM in low precision.

use super::Format;
use crate::common::words::word_enum;

word_enum! {
    /// The formats that a GEMM's operands are quantised to, each in blocks along the product's length.
    ///
    /// It follows the recipes that models are trained with, so its bytes may differ from those of
    /// [`quantize`](super::quantize).
    #[non_exhaustive]
    pub enum Precision ("precision") {
        /// DeepSeek-V3's: `fp8_1x128` for activations and gradients, and `fp8_128x128` for weights.
        Fp8Block = "fp8_block",
        /// `mxfp8` for all, with the scales rounded up.
        Mxfp8 = "mxfp8",
        /// `mxfp4` for all, with the scales rounded up.
        Mxfp4 = "mxfp4",
        /// `nvfp4` for all, with blocks of 16 x 16 in weights, a second scale for each row or group, and a Hadamard
        /// transform before a weight gradient. Gradients round stochastically if the call or the layer has a seed.
        Nvfp4 = "nvfp4",
    }
}

impl Precision {
    /// The format of activations and their gradients.
    pub const fn activations(self) -> Format {
        match self {
            Self::Fp8Block => Format::Fp8Block1x128,
            Self::Mxfp8 => Format::Mxfp8,
            Self::Mxfp4 => Format::Mxfp4,
            Self::Nvfp4 => Format::Nvfp4,
        }
    }

    /// The format of weights.
    pub const fn weights(self) -> Format {
        match self {
            Self::Fp8Block => Format::Fp8Block128x128,
            _ => self.activations(),
        }
    }

    /// The format of both operands of a weight gradient. In block FP8 they stay in 16 bits: with a scale for each row
    /// and for each column, and two transposing passes, FP8 is slower there.
    pub const fn weight_gradients(self) -> Option<Format> {
        match self {
            Self::Fp8Block => None,
            _ => Some(self.activations()),
        }
    }
}
