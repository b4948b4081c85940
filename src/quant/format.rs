//! The formats, and what each is made of.

use super::block::Block;
use super::element::Element;
use super::scale::{LEAST_TENSOR_SCALE, Scale};
use crate::Result;
use crate::common::error::refuse;
use crate::common::words::word_enum;

word_enum! {
    /// A way to store a tensor as narrow values and their scales.
    #[non_exhaustive]
    pub enum Format ("format") {
        /// e4m3, with one float32 scale.
        Fp8Tensor = "fp8_tensor",
        /// e4m3, with a float32 scale for each row.
        Fp8Row = "fp8_row",
        /// e4m3, with a float32 scale for each 1 x 128: DeepSeek-V3's activations.
        Fp8Block1x128 = "fp8_1x128",
        /// e4m3, with a float32 scale for each 128 x 128: DeepSeek-V3's weights.
        Fp8Block128x128 = "fp8_128x128",
        /// e4m3, with an e8m0 scale for each 32, by OCP Microscaling 1.0.
        Mxfp8 = "mxfp8",
        /// e2m1, with an e8m0 scale for each 32, by OCP Microscaling 1.0.
        Mxfp4 = "mxfp4",
        /// e2m1, with an e4m3 scale for each 16 and a float32 scale for the tensor.
        Nvfp4 = "nvfp4",
    }
}

impl Format {
    pub(crate) const fn parts(self) -> (Element, Scale, Block) {
        match self {
            Self::Fp8Tensor => (Element::E4m3, Scale::F32, Block::Tensor),
            Self::Fp8Row => (Element::E4m3, Scale::F32, Block::Row),
            Self::Fp8Block1x128 => (Element::E4m3, Scale::F32, Block::Run(128)),
            Self::Fp8Block128x128 => (Element::E4m3, Scale::F32, Block::Square(128)),
            Self::Mxfp8 => (Element::E4m3, Scale::E8m0, Block::Run(32)),
            Self::Mxfp4 => (Element::E2m1, Scale::E8m0, Block::Run(32)),
            Self::Nvfp4 => (Element::E2m1, Scale::E4m3, Block::Run(16)),
        }
    }

    /// The neighbours in a row that share a scale, unless the whole row does.
    pub(crate) const fn run(self) -> Option<usize> {
        match self.parts() {
            (.., Block::Run(length) | Block::Square(length)) => Some(length),
            _ => None,
        }
    }

    /// Whether its scales are float32. A product then applies them to its partial sums, as no 16-bit float holds a
    /// value times such a scale.
    pub(crate) const fn is_promoted(self) -> bool {
        matches!(self.parts(), (_, Scale::F32, _))
    }

    /// Whether it has a scale for the whole tensor, which may be given.
    pub(crate) const fn has_tensor_scale(self) -> bool {
        matches!(self, Self::Fp8Tensor | Self::Nvfp4)
    }

    /// Checks a tensor-wide scale that the caller knows as `name`. It may be as small as a computed one.
    pub(crate) fn check_tensor_scale(self, name: &str, scale: f32) -> Result<()> {
        let least = if self == Self::Nvfp4 { LEAST_TENSOR_SCALE } else { f32::MIN_POSITIVE };
        if !(least..=f32::MAX).contains(&scale) {
            refuse!(
                Argument,
                "`{name}` holds {scale:?}; expected a finite number of at least 2^{}",
                libm::ilogbf(least)
            );
        }
        Ok(())
    }
}
