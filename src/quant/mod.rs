//! The FP8, MX and NVFP4 formats, bit for bit, on the CPU.
//!
//! ```
//! use grouptile::quant::{Format, dequantize, quantize};
//! use grouptile::{DType, Tensor};
//!
//! let x = Tensor::from_fn(DType::Bf16, &[1, 4], |index| [1.0, -3.0, 5.0, 12.0][index])?;
//! let quantized = quantize(&x, Format::Mxfp4, None)?;
//! assert_eq!(quantized.values.data, [0xb1, 0x74]);
//! assert_eq!(quantized.scales.data, [128]);
//! assert_eq!(dequantize(&quantized, DType::F32)?.values().collect::<Vec<_>>(), [1.0, -3.0, 4.0, 12.0]);
//! # Ok::<(), grouptile::Error>(())
//! ```

mod block;
mod element;
mod format;
mod precision;
mod quantized;
mod scale;

pub use format::Format;
pub use precision::Precision;
pub use quantized::Quantized;

use crate::error::refuse;
use crate::{DType, Result, Tensor};

/// Quantises `x`, which is bf16, f16 or f32, in blocks along its last dimension.
///
/// An infinity or a NaN makes NaN of every scale that is computed from it. Only NVFP4 takes a `tensor_scale`, and
/// without one it computes one from all of `x`.
pub fn quantize<D: AsRef<[u8]>>(x: &Tensor<D>, format: Format, tensor_scale: Option<&Tensor<D>>) -> Result<Quantized> {
    if !matches!(x.dtype, DType::Bf16 | DType::F16 | DType::F32) {
        refuse!(Type, "`x` has type {}; expected bf16, f16 or f32", x.dtype);
    }
    let (element, scale, block) = format.parts();
    let (layout, block_of) = (Quantized::layout("x", format, &x.shape)?, block.of_element(&x.shape));
    let grid = layout.scales.shape;
    let given = tensor_scale.map(|given| usable(given, format, &x.shape)).transpose()?;
    let mut values = Tensor::zeros(DType::U8, &layout.values.shape)?;

    let mut amaxes = collected("scales", &Tensor::zeros(DType::F32, &grid)?, |zero| zero as f32)?;
    for (index, value) in x.readable("x")?.values().enumerate() {
        let amax = &mut amaxes[block_of(index)];
        *amax = scale::amax(*amax, value as f32);
    }
    let tensor_scale = match given {
        None if format == Format::Nvfp4 => {
            let amax = amaxes.iter().copied().fold(0.0, scale::amax);
            Some(Tensor::from_fn(DType::F32, &[], |_| scale::for_tensor(amax).into())?)
        }
        given => given,
    };
    let outer = tensor_scale_of_block(tensor_scale.as_ref(), amaxes.len())?;
    let scales = Tensor::from_fn(scale.dtype(), &grid, |block| scale.choose(amaxes[block], element, outer(block)))?;

    let inner = collected("scales", &scales, |stored| scale.decode(stored))?;
    for (index, value) in x.values().enumerate() {
        let block = block_of(index);
        let code = element.encode(scale.shrink(value as f32, inner[block], outer(block)));
        values.data[index / element.per_byte()] |= code << (index % element.per_byte() * element.bits());
    }
    Ok(Quantized { format, values, scales, tensor_scale })
}

/// The exact product of each value and its scales, rounded once to `dtype`.
pub fn dequantize<D: AsRef<[u8]>>(quantized: &Quantized<D>, dtype: DType) -> Result<Tensor> {
    if !dtype.is_float() {
        refuse!(Type, "`dtype` is {dtype}; expected bf16, f16, f32 or f64");
    }
    quantized.check()?;
    let ((element, scale, block), shape) = (quantized.format.parts(), quantized.shape());
    let block_of = block.of_element(&shape);
    let bytes = collected("values", &quantized.values, |byte| byte as u8)?;
    let inner = collected("scales", &quantized.scales, |stored| scale.decode(stored))?;
    let outer = tensor_scale_of_block(quantized.tensor_scale.as_ref(), inner.len())?;
    Tensor::from_fn(dtype, &shape, |index| {
        let code = bytes[index / element.per_byte()] >> (index % element.per_byte() * element.bits());
        let block = block_of(index);
        f64::from(element.decode(code)) * f64::from(inner[block]) * f64::from(outer(block))
    })
}

/// A copy of the caller's tensor scale, if a tensor of this shape can be quantised under it.
fn usable<D: AsRef<[u8]>>(given: &Tensor<D>, format: Format, shape: &[usize]) -> Result<Tensor> {
    quantized::check_tensor_scale(given, format, shape)?;
    let numbers = collected("tensor_scale", given, |number| number as f32)?;
    if let Some(bad) = numbers.iter().find(|number| !(scale::LEAST_TENSOR_SCALE..=f32::MAX).contains(number)) {
        refuse!(Argument, "`tensor_scale` holds {bad:?}; expected a finite number of at least 2^-120");
    }
    Tensor::from_fn(DType::F32, &given.shape, |index| numbers[index].into())
}

/// The tensor scale above each of so many blocks, which is 1 in a format without one.
fn tensor_scale_of_block<D: AsRef<[u8]>>(
    tensor_scale: Option<&Tensor<D>>,
    blocks: usize,
) -> Result<impl Fn(usize) -> f32 + use<D>> {
    let numbers = tensor_scale.map_or(Ok(vec![1.0]), |given| collected("tensor_scale", given, |n| n as f32))?;
    let blocks_each = blocks / numbers.len().max(1);
    Ok(move |block: usize| numbers[block / blocks_each])
}

/// The converted elements, in row-major order.
fn collected<D: AsRef<[u8]>, T>(name: &str, tensor: &Tensor<D>, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    if elements.try_reserve_exact(tensor.count()).is_err() {
        refuse!(Argument, "there is not enough memory for `{name}` of shape {:?}", tensor.shape);
    }
    elements.extend(tensor.readable(name)?.values().map(convert));
    Ok(elements)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_few_bytes_are_an_error() {
        let short = Tensor::new(vec![0; 7], DType::F32, &[2]);
        let error = quantize(&short, Format::Mxfp8, None).unwrap_err();
        assert_eq!(error.to_string(), "`x` has 7 bytes; its shape and strides need 8");
    }

    #[test]
    fn parts_that_no_longer_fit_are_an_error() -> Result<()> {
        let mut quantized = quantize(&Tensor::zeros(DType::F32, &[2, 64])?, Format::Mxfp4, None)?;
        quantized.values.data.pop();
        let error = dequantize(&quantized, DType::F32).unwrap_err();
        assert_eq!(error.to_string(), "`values` has 63 bytes; its shape and strides need 64");
        quantized.format = Format::Fp8Row;
        let error = dequantize(&quantized, DType::F32).unwrap_err();
        assert_eq!(error.to_string(), "`scales` has type u8; expected f32");
        Ok(())
    }
}
