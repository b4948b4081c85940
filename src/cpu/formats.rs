//! Low precision: operands are widened to the numbers that their formats hold, and outputs are quantised at the end.

use std::borrow::Cow;
use std::ops::Range;

use super::View;
use crate::call::{Argument, Checked};
use crate::quant::{self, Format};
use crate::{DType, Operand, Result, Tensor};

/// An operand as it is multiplied.
type Factor<'a> = Tensor<Cow<'a, [u8]>>;

/// `x`, in blocks along k. Rows of no group must not reach a tensor-wide scale, so they become zeros.
pub fn activations<'a>(x: &Operand<&'a [u8]>, format: Option<Format>, groups: &[Range<usize>]) -> Result<Factor<'a>> {
    let (Some(x), Some(format)) = (x.plain(), format) else { return weights(x, None) };
    let mut rounded = quant::rounded(&grouped(x, groups), format, None)?;
    rounded.shape[0] = x.shape[0];
    rounded.data.resize(rounded.span(), 0);
    Ok(owned(rounded))
}

/// `w`, in blocks along k unless it came with others.
pub fn weights<'a>(w: &Operand<&'a [u8]>, format: Option<Format>) -> Result<Factor<'a>> {
    Ok(match (w, format) {
        (Operand::Plain(w), None) => w.with_data(w.data.into()),
        (Operand::Plain(w), Some(format)) => owned(quant::rounded(w, format, None)?),
        (Operand::Quantized(w), _) => owned(quant::dequantize(w, DType::F32)?),
        (Operand::Transposed(w), _) => owned(quant::dequantize(w, DType::F32)?.transposed()),
    })
}

/// An operand of a weight gradient, in blocks that run down its columns from each group's first row.
pub fn along_rows<'a>(operand: &View<'a>, format: Option<Format>, groups: &[Range<usize>]) -> Result<Factor<'a>> {
    let Some(format) = format else { return Ok(operand.with_data(operand.data.into())) };
    let tensor_scale =
        format.has_tensor_scale().then(|| quant::tensor_scale_for(&grouped(operand, groups))).transpose()?;
    let (mut whole, size) = (Tensor::zeros(DType::F32, &[operand.shape[1], operand.shape[0]])?, DType::F32.size());
    for group in groups.iter().filter(|group| !group.is_empty()) {
        let part = quant::rounded(&rows(operand, group.clone()).transposed(), format, tensor_scale.clone())?;
        for (to, from) in whole.data.chunks_mut(whole.strides[0] * size).zip(part.data.chunks(part.strides[0] * size)) {
            to[group.start * size..group.end * size].copy_from_slice(&from[..group.len() * size]);
        }
    }
    Ok(owned(whole.transposed()))
}

/// The output at `index` under its name, or its parts if it is wanted in a format.
pub fn output(checked: &Checked<&[u8]>, index: usize, computed: Tensor) -> Result<Vec<(String, Tensor)>> {
    let declared = &checked.call.epilogue.outputs()[index];
    let Some(format) = checked.quantized[index].as_ref().map(|parts| parts.format) else {
        return Ok(vec![(declared.name.clone(), computed)]);
    };
    let given = declared.tensor_scale.as_ref().zip(checked.tensor_scale(index)).map(|(name, argument)| {
        let scale = match argument {
            Argument::Number(number) => number,
            Argument::Tensor(tensor) => tensor.at(0),
        };
        format.check_tensor_scale(name, scale as f32)?;
        Tensor::from_fn(DType::F32, &[], |_| scale)
    });
    Ok(quant::quantize(&computed, format, given.transpose()?.as_ref())?.into_parts(&declared.name).collect())
}

fn owned<'a>(Tensor { data, dtype, shape, strides }: Tensor) -> Factor<'a> {
    Tensor { data: data.into(), dtype, shape, strides }
}

/// The rows that belong to groups.
fn grouped<'a>(matrix: &View<'a>, groups: &[Range<usize>]) -> View<'a> {
    rows(matrix, 0..groups.last().map_or(0, |group| group.end))
}

fn rows<'a>(matrix: &View<'a>, rows: Range<usize>) -> View<'a> {
    // A matrix without columns has no bytes, whatever its strides say.
    let skipped = if matrix.count() == 0 { 0 } else { rows.start * matrix.strides[0] * matrix.dtype.size() };
    Tensor { shape: vec![rows.len(), matrix.shape[1]], ..matrix.with_data(&matrix.data[skipped..]) }
}
