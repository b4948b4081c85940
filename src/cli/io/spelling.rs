//! How safetensors spells our types and formats.

use safetensors::Dtype;

use crate::DType;
use crate::quant::{Element, Format, Scale};

pub const fn theirs(dtype: DType) -> Dtype {
    match dtype {
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
    }
}

pub fn ours(dtype: Dtype) -> Option<DType> {
    DType::ALL.iter().copied().find(|&ours| theirs(ours) == dtype)
}

/// The types that a format's values are read as. They are written as the first.
pub const fn of_values(format: Format) -> &'static [Dtype] {
    match format.parts() {
        (Element::E4m3, ..) => &[Dtype::F8_E4M3],
        (Element::E2m1, ..) => &[Dtype::U8, Dtype::F4],
    }
}

/// The same for its scales.
pub const fn of_scales(format: Format) -> &'static [Dtype] {
    match format.parts() {
        (_, Scale::F32, _) => &[Dtype::F32],
        (_, Scale::E8m0, _) => &[Dtype::F8_E8M0, Dtype::U8],
        (_, Scale::E4m3, _) => &[Dtype::F8_E4M3],
    }
}

/// The key of the metadata that names a tensor's format.
pub fn format_key(tensor: &str) -> String {
    format!("{tensor}.format")
}
