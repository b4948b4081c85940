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

pub(crate) use element::Element;
pub use format::Format;
pub use precision::Precision;
pub use quantized::Quantized;
pub(crate) use quantized::SUFFIXES;
pub(crate) use scale::Scale;

use crate::common::error::refuse;
use crate::{DType, Result, Tensor};

/// Quantises `x`, which is bf16, f16 or f32, in blocks along its last dimension.
///
/// An infinity or a NaN makes NaN of every scale that is computed from it, and under a given scale is itself NaN. Only
/// `nvfp4` and `fp8_tensor` take a `tensor_scale`, and without one they compute one from all of `x`. `fp8_tensor` keeps
/// it as its `scales`.
pub fn quantize<D: AsRef<[u8]>>(x: &Tensor<D>, format: Format, tensor_scale: Option<&Tensor<D>>) -> Result<Quantized> {
    let layout = layout_for(x, format, tensor_scale)?;
    let given = tensor_scale.map(|given| usable(given, format)).transpose()?;
    encode(&collected("x", x, |value| value as f32)?, &layout, given)
}

/// The exact product of each value and its scales, rounded once to `dtype`.
pub fn dequantize<D: AsRef<[u8]>>(quantized: &Quantized<D>, dtype: DType) -> Result<Tensor> {
    scaled(quantized, dtype, Element::decode)
}

/// For each element, the gap between the numbers round it that its block can hold, as f32.
pub(crate) fn steps(quantized: &Quantized) -> Result<Tensor> {
    scaled(quantized, DType::F32, Element::step)
}

/// What `meaning` makes of each code, times its scales.
fn scaled<D: AsRef<[u8]>>(quantized: &Quantized<D>, dtype: DType, meaning: fn(Element, u8) -> f32) -> Result<Tensor> {
    result_for(quantized, dtype)?;
    let ((element, scale, block), shape) = (quantized.format.parts(), quantized.shape());
    let bytes = collected("values", &quantized.values, |byte| byte as u8)?;
    let inner = collected("scales", &quantized.scales, |stored| scale.decode(stored))?;
    let outer = tensor_scale_of_block(quantized.tensor_scale.as_ref(), inner.len())?;
    let decoded: [f64; 256] = std::array::from_fn(|code| meaning(element, code as u8).into());

    let mut wide = Tensor::zeros(dtype, &shape)?;
    for (run, block) in block.runs(&shape) {
        let (inner, outer) = (f64::from(inner[block]), f64::from(outer(block)));
        for index in run {
            let (byte, shift) = element.place(index);
            let value = decoded[usize::from(bytes[byte] >> shift)] * inner * outer;
            dtype.write(value, &mut wide.data[index * dtype.size()..]);
        }
    }
    Ok(wide)
}

/// The parts that [`quantize`] gives, if the types and shapes of its arguments fit.
pub(crate) fn layout_for<D>(x: &Tensor<D>, format: Format, tensor_scale: Option<&Tensor<D>>) -> Result<Quantized<()>> {
    if !matches!(x.dtype, DType::Bf16 | DType::F16 | DType::F32) {
        refuse!(Type, "`x` has type {}; expected bf16, f16 or f32", x.dtype);
    }
    let mut layout = Quantized::layout("x", format, &x.shape)?;
    let Some(given) = tensor_scale else { return Ok(layout) };
    if !format.has_tensor_scale() {
        refuse!(Argument, "`tensor_scale` is given, but {format} has none; only nvfp4 and fp8_tensor take one");
    }
    quantized::check_tensor_scale(given, if format == Format::Nvfp4 { &x.shape } else { &[] })?;
    layout.tensor_scale = layout.tensor_scale.map(|_| Tensor::new((), DType::F32, &given.shape));
    Ok(layout)
}

/// The same for [`dequantize`].
pub(crate) fn result_for<D>(quantized: &Quantized<D>, dtype: DType) -> Result<Tensor<()>> {
    if !dtype.is_float() {
        refuse!(Type, "`dtype` is {dtype}; expected bf16, f16, f32 or f64");
    }
    quantized.check().map(|()| Tensor::new((), dtype, &quantized.shape()))
}

/// What a GEMM sees of `x` in this format, as f32. Its last dimension may be odd, and `tensor_scale` may be NaN.
pub(crate) fn rounded(x: &Tensor<&[u8]>, format: Format, tensor_scale: Option<Tensor>) -> Result<Tensor> {
    let (mut numbers, mut shape) = (collected("x", x, |value| value as f32)?, x.shape.clone());
    if let Some(k) = shape.last_mut().filter(|k| **k % 2 == 1) {
        numbers = numbers.chunks(*k).flat_map(|row| row.iter().copied().chain([0.0])).collect();
        *k += 1;
    }
    let quantized = encode(&numbers, &Quantized::layout("x", format, &shape)?, tensor_scale)?;
    Ok(Tensor { shape: x.shape.clone(), ..dequantize(&quantized, DType::F32)? })
}

/// The tensor scale that NVFP4 computes for `x`.
pub(crate) fn tensor_scale_for(x: &Tensor<&[u8]>) -> Result<Tensor> {
    scale::for_tensor(&collected("x", x, |value| value as f32)?)
}

/// Fills `layout` from its elements in row-major order.
fn encode(numbers: &[f32], layout: &Quantized<()>, given: Option<Tensor>) -> Result<Quantized> {
    let (format, shape, grid) = (layout.format, layout.shape(), &layout.scales.shape);
    let (element, scale, block) = format.parts();
    let mut amaxes = collected("scales", &Tensor::zeros(DType::F32, grid)?, |zero| zero as f32)?;
    for (run, block) in block.runs(&shape) {
        amaxes[block] = scale::amax(amaxes[block], &numbers[run]);
    }
    let (scales, tensor_scale) = match (format, given) {
        (Format::Fp8Tensor, given) => (given, None),
        (Format::Nvfp4, None) => (None, Some(scale::for_tensor(&amaxes)?)),
        (_, given) => (None, given),
    };
    let outer = tensor_scale_of_block(tensor_scale.as_ref(), amaxes.len())?;
    let choose = |block| scale.choose(amaxes[block], element, outer(block));
    let scales = scales.map_or_else(|| Tensor::from_fn(scale.dtype(), grid, choose), Ok)?;

    let inner = collected("scales", &scales, |stored| scale.decode(stored))?;
    let mut values = Tensor::zeros(DType::U8, &layout.values.shape)?;
    for (run, block) in block.runs(&shape) {
        let (inner, outer) = (inner[block], outer(block));
        for (index, &number) in run.clone().zip(&numbers[run]) {
            let (byte, shift) = element.place(index);
            let shrunk = if number.is_finite() { scale.shrink(number, inner, outer) } else { f32::NAN };
            values.data[byte] |= element.encode(shrunk) << shift;
        }
    }
    Ok(Quantized { format, values, scales, tensor_scale })
}

/// A copy of the caller's tensor scale, if a tensor can be quantised under it.
fn usable<D: AsRef<[u8]>>(given: &Tensor<D>, format: Format) -> Result<Tensor> {
    let numbers = collected("tensor_scale", given, |number| number as f32)?;
    numbers.iter().try_for_each(|&number| format.check_tensor_scale("tensor_scale", number))?;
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
    let (length, step) = tensor.shape.iter().zip(&tensor.strides).next_back().map_or((1, 0), |(&k, &step)| (k, step));
    for first in (0..tensor.readable(name)?.count()).step_by(length.max(1)).map(|index| tensor.offset(index)) {
        elements.extend((0..length).map(|col| convert(tensor.at(first + col * step))));
    }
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
