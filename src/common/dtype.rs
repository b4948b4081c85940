//! Element types, and their conversion to and from `f64`.

use half::{bf16, f16};

use crate::common::words::word_enum;

word_enum! {
    /// The type of a tensor's elements.
    #[allow(missing_docs)]
    #[non_exhaustive]
    pub enum DType ("type") {
        Bf16 = "bf16",
        F16 = "f16",
        F32 = "f32",
        F64 = "f64",
        Bool = "bool",
        U8 = "u8",
        I8 = "i8",
        I16 = "i16",
        I32 = "i32",
        I64 = "i64",
    }
}

impl DType {
    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::Bf16 | Self::F16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16 | Self::F32 | Self::F64)
    }

    /// The type of an epilogue's arithmetic and reductions when the operands have this one.
    pub(crate) const fn arithmetic(self) -> Self {
        if matches!(self, Self::F64) { Self::F64 } else { Self::F32 }
    }

    /// Reads the element at the start of `bytes`.
    pub(crate) fn read(self, bytes: &[u8]) -> f64 {
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            std::array::from_fn(|i| bytes[i])
        }
        match self {
            Self::Bf16 => bf16::from_le_bytes(first(bytes)).to_f64(),
            Self::F16 => f16::from_le_bytes(first(bytes)).to_f64(),
            Self::F32 => f32::from_le_bytes(first(bytes)).into(),
            Self::F64 => f64::from_le_bytes(first(bytes)),
            Self::Bool => u8::from(bytes[0] != 0).into(),
            Self::U8 => bytes[0].into(),
            Self::I8 => bytes[0].cast_signed().into(),
            Self::I16 => i16::from_le_bytes(first(bytes)).into(),
            Self::I32 => i32::from_le_bytes(first(bytes)).into(),
            Self::I64 => i64::from_le_bytes(first(bytes)) as f64,
        }
    }

    /// Writes `value` at the start of `bytes`, rounded once, to nearest even.
    pub(crate) fn write(self, value: f64, bytes: &mut [u8]) {
        let mut put = |encoded: &[u8]| bytes[..encoded.len()].copy_from_slice(encoded);
        match self {
            Self::Bf16 => put(&bf16::from_f32(round_to_odd(value)).to_le_bytes()),
            Self::F16 => put(&f16::from_f32(round_to_odd(value)).to_le_bytes()),
            Self::F32 => put(&(value as f32).to_le_bytes()),
            Self::F64 => put(&value.to_le_bytes()),
            Self::Bool => put(&[u8::from(value != 0.0)]),
            Self::U8 => put(&[value as u8]),
            Self::I8 => put(&(value as i8).to_le_bytes()),
            Self::I16 => put(&(value as i16).to_le_bytes()),
            Self::I32 => put(&(value as i32).to_le_bytes()),
            Self::I64 => put(&(value as i64).to_le_bytes()),
        }
    }
}

/// Narrows so that a second rounding, to a shorter type, gives what a single one would have.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bf16_bits(value: f64) -> u16 {
        let mut bytes = [0; 2];
        DType::Bf16.write(value, &mut bytes);
        u16::from_le_bytes(bytes)
    }

    #[test]
    fn narrowing_rounds_once() {
        let tie = 1.0 + 2f64.powi(-8);
        assert_eq!(bf16_bits(tie), 0x3f80);
        assert_eq!(bf16_bits(tie + 2f64.powi(-40)), 0x3f81);
        assert_eq!(bf16_bits(tie + 2f64.powi(-7) - 2f64.powi(-40)), 0x3f81);
        assert_eq!(bf16_bits(1e300), 0x7f80);
        assert_eq!(bf16_bits(-1e-300), 0x8000);
    }

    #[test]
    fn every_type_reads_what_it_wrote() {
        for &dtype in DType::ALL {
            let mut bytes = [0; 8];
            dtype.write(1.0, &mut bytes);
            assert_eq!(dtype.read(&bytes[..dtype.size()]), 1.0, "{dtype}");
        }
    }
}
