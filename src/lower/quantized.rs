//! Describes quantised tensors to kernels, as `[matrix][line][k]` with their scale blocks along k.

use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::QUANTIZE_SIDE;
use crate::codegen::layout::{Address, Dimension};
use crate::common::error::refuse;
use crate::quant::{self, Format, Quantized, Recipe};
use crate::{Result, Tensor};

/// The last two dimensions, and all before them as one. A single element has no stride.
pub fn stack<D>(name: &str, tensor: &Tensor<D>) -> Result<[Dimension; 3]> {
    let mut stack = [Dimension { extent: 1, stride: 0 }; 3];
    for (from_last, (&extent, &stride)) in tensor.shape.iter().zip(&tensor.strides).rev().enumerate() {
        let joined = &mut stack[2 - from_last.min(2)];
        if joined.extent > 1 && extent > 1 && stride != joined.extent * joined.stride {
            refuse!(Argument, "`{name}` has strides {:?}; expected evenly spaced matrices on the GPU", tensor.strides);
        }
        joined.stride = if joined.extent == 1 && extent > 1 { stride } else { joined.stride };
        joined.extent *= extent;
    }
    if stack.iter().any(|dimension| dimension.extent > 1 << 30) {
        refuse!(Argument, "`{name}` has shape {:?}; the limit for one dimension on the GPU is 2^30", tensor.shape);
    }
    Ok(stack)
}

/// The tensor-wide scale of a tensor that is being quantised, where the caller gives it.
#[derive(Clone, Debug)]
pub enum GivenScale {
    Number(f32),
    /// Float32: one, or one for each matrix.
    Tensor(Tensor<Address>),
}

/// The distance between the elements of a tensor that has one for each matrix, or just one.
fn stride_of(name: &str, tensor: &Tensor<Address>) -> Result<usize> {
    let column = Tensor {
        shape: [&tensor.shape[..], &[1, 1]].concat(),
        strides: [&tensor.strides[..], &[0, 0]].concat(),
        ..*tensor
    };
    Ok(stack(name, &column)?[0].stride)
}

/// The matrices that a weight gradient's quantised operand has: see `codegen/templates/quantized/operands.cu`.
pub fn grouped_matrices(rows: usize, groups: usize) -> usize {
    rows / QUANTIZE_SIDE + groups
}

/// A kernel's `Scales`. A tensor scale with as many dimensions as the values has one for each line.
pub fn scales(name: &str, quantized: &Quantized<Address>) -> Result<Value> {
    let Quantized { format, values, scales, tensor_scale } = quantized;
    if scales.span() > u32::MAX as usize - 8 {
        refuse!(Argument, "the scales of `{name}` span {} bytes; the limit is 4 GiB", scales.span());
    }
    let is_empty = scales.count() == 0;
    let [matrix, line, block] = stack(name, scales)?.map(|dimension| if is_empty { 0 } else { dimension.stride });
    let (tensor_stride, half_stride, line_stride) = match tensor_scale {
        Some(pairs) if quantized.scales_halves() => {
            let mut firsts = pairs.clone();
            firsts.shape.pop();
            let half_stride = firsts.strides.pop().unwrap_or(0);
            (stride_of(name, &firsts)?, half_stride, 0)
        }
        Some(of_lines) if of_lines.shape.len() == values.shape.len() => {
            let [matrix, line, _] = stack(name, of_lines)?;
            (matrix.stride, 0, line.stride)
        }
        Some(scale) => (stride_of(name, scale)?, 0, 0),
        None => (0, 0, 0),
    };
    Ok(record! {
        data: if is_empty { Address::Zeros } else { scales.data },
        of_tensor: tensor_scale.as_ref().map(|scale| scale.data),
        matrix,
        line,
        block,
        shift: if *format == Format::Fp8Block128x128 { 7u32 } else { 0 },
        tensor_stride,
        half_stride,
        line_stride,
    })
}

/// A kernel's `Destination`.
pub fn destination(name: &str, to: &Quantized<Address>, recipe: Recipe, given: Option<&GivenScale>) -> Result<Value> {
    let [matrix, line, _] = stack(name, &to.values)?;
    let given = match given {
        Some(GivenScale::Tensor(tensor)) => {
            record! { data: tensor.data, number: 0f32, stride: stride_of("tensor_scale", tensor)? }
        }
        Some(&GivenScale::Number(number)) => record! { data: None, number, stride: 0u32 },
        None => Value::Zeros,
    };
    let (scales, carry) = (scales(name, to)?, quant::carry(recipe));
    Ok(record! { packed: to.values.data, matrix: matrix.stride, pitch: line.stride, scales, given, carry })
}
