//! How a block's scale is chosen, stored and applied. Each step rounds to float32, as a kernel's would.

use super::Recipe;
use super::element::Element;
use crate::DType;
use crate::common::words::word_enum;

word_enum! {
    /// The type of a format's scales, each of which has its own rule for choosing them.
    pub(crate) enum Scale ("scale type") {
        F32 = "f32",
        E8m0 = "e8m0",
        E4m3 = "e4m3",
    }
}

const E8M0_BIAS: i32 = 127;
const E8M0_NAN: u8 = 0xff;

/// The least normal e4m3, 2^-6.
const LEAST_E4M3: f32 = 1.0 / 64.0;

/// 2^-120, so that the reciprocal of a block's two scales stays finite.
pub const LEAST_TENSOR_SCALE: f32 = f32::MIN_POSITIVE / LEAST_E4M3;

/// The largest magnitude of them all, or NaN if any is not finite.
pub fn amax(so_far: f32, values: &[f32]) -> f32 {
    // Magnitudes are ordered as their bits are, with infinity and the NaNs last.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(so_far.to_bits(), u32::max));
    if largest.is_finite() { largest } else { f32::NAN }
}

/// NVFP4's second scale for these values, under which their largest block gets the largest e4m3 as a scale.
pub fn for_tensor(values: &[f32]) -> f32 {
    ratio(amax(0.0, values), Element::E4m3.largest() * Element::E2m1.largest(), LEAST_TENSOR_SCALE)
}

/// What is added to the bits of an amax before its exponent is taken for an e8m0 scale. To round up, it carries if the
/// amax has a larger mantissa than the element's largest value has.
pub fn carry(recipe: Recipe) -> u32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    if recipe.rounds_scales_up() { MANTISSA - (recipe.format.parts().0.largest().to_bits() & MANTISSA) } else { 0 }
}

/// The float32 scale that takes `amax` to `largest`.
fn ratio(amax: f32, largest: f32, least: f32) -> f32 {
    if amax == 0.0 { 1.0 } else { (amax / largest).clamp(least, f32::MAX) }
}

impl Scale {
    /// What a tensor of these holds: the scales themselves, or their codes.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::E8m0 | Self::E4m3 => DType::U8,
        }
    }

    /// The scale of a block with this [`amax`], as it is stored.
    pub fn choose(self, amax: f32, recipe: Recipe, tensor_scale: f32) -> f64 {
        let (element, ..) = recipe.format.parts();
        match self {
            Self::F32 => ratio(amax, element.largest(), f32::MIN_POSITIVE).into(),
            Self::E8m0 if amax.is_nan() => E8M0_NAN.into(),
            Self::E8m0 => {
                let biased_exponent = (amax.to_bits() + carry(recipe)) >> 23;
                biased_exponent.saturating_sub(libm::ilogbf(element.largest()) as u32).into()
            }
            Self::E4m3 => {
                let wanted = amax / element.largest() / tensor_scale;
                Element::E4m3.encode(wanted.clamp(LEAST_E4M3, f32::MAX)).into()
            }
        }
    }

    /// What a stored scale stands for.
    pub fn decode(self, stored: f64) -> f32 {
        match self {
            Self::F32 => stored as f32,
            Self::E8m0 if stored as u8 == E8M0_NAN => f32::NAN,
            Self::E8m0 => libm::ldexpf(1.0, stored as i32 - E8M0_BIAS),
            Self::E4m3 => Element::E4m3.decode(stored as u8),
        }
    }

    /// `value` in units of its scales. Dividing and multiplying by a reciprocal round differently, so each rule keeps
    /// the order of the implementations whose bytes it reproduces.
    pub fn shrink(self, value: f32, scale: f32, tensor_scale: f32) -> f32 {
        match self {
            Self::F32 | Self::E8m0 => value / scale,
            Self::E4m3 => value * (tensor_scale.recip() / scale),
        }
    }
}
