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
pub(crate) mod hadamard;
mod precision;
mod quantized;
mod recipe;
mod scale;

pub(crate) use element::Element;
pub use format::Format;
pub use precision::Precision;
pub use quantized::Quantized;
pub(crate) use quantized::SUFFIXES;
pub(crate) use recipe::{Recipe, Role, Scope};
pub(crate) use scale::{Scale, carry};

use std::iter::repeat_n;

use self::block::Block;
use crate::common::error::refuse;
use crate::{DType, Result, Tensor};

/// Quantises `x`, which is bf16, f16 or f32, in blocks along its last dimension.
///
/// An infinity or a NaN makes NaN of every scale that is computed from it, and under a given scale is itself NaN. Only
/// `nvfp4` and `fp8_tensor` take a `tensor_scale`, and without one they compute one from all of `x`. `fp8_tensor` keeps
/// it as its `scales`.
pub fn quantize<D: AsRef<[u8]>>(x: &Tensor<D>, format: Format, tensor_scale: Option<&Tensor<D>>) -> Result<Quantized> {
    quantize_by(x, format.into(), tensor_scale)
}

/// The same by a recipe for stored tensors or for weights, or by one for rows in a format without a tensor scale.
pub(crate) fn quantize_by<D: AsRef<[u8]>>(
    x: &Tensor<D>,
    recipe: Recipe,
    tensor_scale: Option<&Tensor<D>>,
) -> Result<Quantized> {
    let layout = layout_for(x, recipe, tensor_scale)?;
    let given = tensor_scale.map(|given| usable(given, recipe.format)).transpose()?;
    encode(&collected("x", x, |value| value as f32)?, &layout, recipe, given, None)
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

/// The parts that [`quantize_by`] gives, if the types and shapes of its arguments fit.
pub(crate) fn layout_for<D>(x: &Tensor<D>, recipe: Recipe, tensor_scale: Option<&Tensor<D>>) -> Result<Quantized<()>> {
    if !matches!(x.dtype, DType::Bf16 | DType::F16 | DType::F32) {
        refuse!(Type, "`x` has type {}; expected bf16, f16 or f32", x.dtype);
    }
    let (format, mut layout) = (recipe.format, computed_layout(recipe, &x.shape)?);
    let Some(given) = tensor_scale else { return Ok(layout) };
    if !format.has_tensor_scale() {
        refuse!(Argument, "`tensor_scale` is given, but {format} has none; only nvfp4 and fp8_tensor take one");
    }
    quantized::check_tensor_scale(given, if format == Format::Nvfp4 { &x.shape } else { &[] })?;
    layout.tensor_scale = layout.tensor_scale.map(|_| Tensor::new((), DType::F32, &given.shape));
    Ok(layout)
}

/// The parts where any tensor scale is computed. A GEMM's operand has one for each matrix.
fn computed_layout(recipe: Recipe, shape: &[usize]) -> Result<Quantized<()>> {
    let layout = Quantized::layout("x", recipe.format, shape)?;
    let stack = if recipe.role == Role::Stored { &[] } else { &shape[..shape.len().saturating_sub(2)] };
    Ok(Quantized { tensor_scale: layout.tensor_scale.as_ref().map(|_| Tensor::new((), DType::F32, stack)), ..layout })
}

/// The result of [`dequantize`], if its arguments fit.
pub(crate) fn result_for<D>(quantized: &Quantized<D>, dtype: DType) -> Result<Tensor<()>> {
    if !dtype.is_float() {
        refuse!(Type, "`dtype` is {dtype}; expected bf16, f16, f32 or f64");
    }
    quantized.check().map(|()| Tensor::new((), dtype, &quantized.shape()))
}

/// A number in [0, 1) for each line and each place in it, by which values are rounded stochastically.
pub(crate) type Uniform<'a> = &'a dyn Fn(usize, usize) -> f32;

/// What a GEMM sees of the matrix or stack `x`, as f32. Its last dimension may be odd. If it is transformed, that
/// dimension grows to whole blocks.
pub(crate) fn rounded(x: &Tensor<&[u8]>, recipe: Recipe, uniform: Option<Uniform>) -> Result<Tensor> {
    let (&k, lines) = x.shape.split_last().expect("a GEMM's operand has dimensions");
    let padded = k.next_multiple_of(if recipe.is_transformed() { hadamard::LENGTH } else { 2 });
    let mut numbers = collected("x", x, |value| value as f32)?;
    if padded != k {
        numbers = numbers.chunks(k).flat_map(|line| line.iter().copied().chain(repeat_n(0.0, padded - k))).collect();
    }
    if recipe.is_transformed() {
        numbers.as_chunks_mut().0.iter_mut().for_each(hadamard::transform);
    }
    // A line with a tensor scale of its own is a matrix of a stack.
    let shape = [lines, if recipe.scope() == Some(Scope::Line) { &[1] } else { &[] }, &[padded]].concat();
    let wide = dequantize(&encode(&numbers, &computed_layout(recipe, &shape)?, recipe, None, uniform)?, DType::F32)?;
    let whole = Tensor::new(wide.data, DType::F32, &[lines, &[padded]].concat());
    Ok(if recipe.is_transformed() { whole } else { Tensor { shape: x.shape.clone(), ..whole } })
}

/// Each block's largest magnitude.
fn amaxes(numbers: &[f32], layout: &Quantized<()>, recipe: Recipe) -> Result<Vec<f32>> {
    let ((.., block), shape, grid) = (layout.format.parts(), layout.shape(), &layout.scales.shape);
    let mut amaxes = collected("scales", &Tensor::zeros(DType::F32, grid)?, |zero| zero as f32)?;
    for (run, block) in block.runs(&shape) {
        amaxes[block] = scale::amax(amaxes[block], &numbers[run]);
    }
    // Where the format has a scale for each line of a square block, all get the square's.
    if let (Block::Run(_), side @ 2.., &[.., lines @ (1..), across @ (1..)]) = (block, recipe.block_lines(), &grid[..])
    {
        for band in amaxes.chunks_mut(lines * across).flat_map(|matrix| matrix.chunks_mut(side * across)) {
            for first in 0..across {
                let largest =
                    band[first..].iter().step_by(across).fold(0.0, |largest, &own| scale::amax(largest, &[own]));
                band[first..].iter_mut().step_by(across).for_each(|own| *own = largest);
            }
        }
    }
    Ok(amaxes)
}

/// Fills `layout` from its elements in row-major order.
fn encode(
    numbers: &[f32],
    layout: &Quantized<()>,
    recipe: Recipe,
    given: Option<Tensor>,
    uniform: Option<Uniform>,
) -> Result<Quantized> {
    let (format, shape, grid) = (layout.format, layout.shape(), &layout.scales.shape);
    let ((element, scale, block), amaxes) = (format.parts(), amaxes(numbers, layout, recipe)?);
    let (scales, tensor_scale) = match (&layout.tensor_scale, given) {
        (None, given) => (given, None),
        (Some(computed), None) => {
            let each = amaxes.len() / computed.count().max(1);
            let of = |at: usize| scale::for_tensor(&amaxes[at * each..][..each]).into();
            (None, Some(Tensor::from_fn(DType::F32, &computed.shape, of)?))
        }
        (Some(_), given) => (None, given),
    };
    let outer = tensor_scale_of_block(tensor_scale.as_ref(), amaxes.len())?;
    let choose = |block| scale.choose(amaxes[block], recipe, outer(block));
    let scales = scales.map_or_else(|| Tensor::from_fn(scale.dtype(), grid, choose), Ok)?;

    let k = shape[shape.len() - 1];
    let inner = collected("scales", &scales, |stored| scale.decode(stored))?;
    let mut values = Tensor::zeros(DType::U8, &layout.values.shape)?;
    for (run, block) in block.runs(&shape) {
        let (inner, outer) = (inner[block], outer(block));
        for (index, &number) in run.clone().zip(&numbers[run]) {
            let (byte, shift) = element.place(index);
            let shrunk = if number.is_finite() { scale.shrink(number, inner, outer) } else { f32::NAN };
            let rounded =
                uniform.map_or(shrunk, |uniform| element.round_stochastically(shrunk, uniform(index / k, index % k)));
            values.data[byte] |= element.encode(rounded) << shift;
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
