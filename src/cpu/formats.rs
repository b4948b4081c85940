//! Low precision: operands are widened to the numbers that their formats hold, and outputs are quantised at the end.

use std::borrow::Cow;
use std::ops::Range;

use super::{View, ranges, row_key};
use crate::call::{Argument, Checked, Side};
use crate::quant::{self, Recipe, hadamard};
use crate::{Call, DType, Operand, Result, Tensor};

/// An operand as it is multiplied.
type Factor<'a> = Tensor<Cow<'a, [u8]>>;

/// `x`, in blocks along k.
pub fn activations<'a>(call: &Call<&[u8]>, x: &Operand<&'a [u8]>) -> Result<Factor<'a>> {
    let (Some(x), Some(recipe)) = (x.plain(), call.recipe(Side::B)) else { return as_given(x) };
    rounded(call, Side::B, x, recipe).map(owned)
}

/// `w`, in blocks along k unless it came with others.
pub fn weights<'a>(call: &Call<&[u8]>, w: &Operand<&'a [u8]>) -> Result<Factor<'a>> {
    let (Some(w), Some(recipe)) = (w.plain(), call.recipe(Side::A)) else { return as_given(w) };
    quant::rounded(w, recipe, None).map(owned)
}

/// The rows that each group has in the operands of a weight gradient. A transform fills up its last block.
pub fn summed_groups(call: &Call<&[u8]>, groups: &[Range<usize>]) -> Vec<Range<usize>> {
    let multiple = if call.recipe(Side::B).is_some_and(Recipe::is_transformed) { hadamard::LENGTH } else { 1 };
    let ends = groups.iter().scan(0, |end, group| {
        *end += group.len().next_multiple_of(multiple);
        Some(*end)
    });
    ranges(&ends.collect::<Vec<_>>())
}

/// Such an operand, in blocks that run down its columns from each group's first row.
pub fn summed<'a>(
    checked: &Checked<&[u8]>,
    side: Side,
    operand: &View<'a>,
    groups: &[Range<usize>],
) -> Result<Factor<'a>> {
    let Some(recipe) = checked.call.recipe(side) else { return cast(operand, checked.multiplied_as()) };
    let (places, size) = (summed_groups(checked.call, groups), DType::F32.size());
    let mut whole = Tensor::zeros(DType::F32, &[operand.shape[1], places.last().map_or(0, |last| last.end)])?;
    for (group, place) in groups.iter().zip(places).filter(|(group, _)| !group.is_empty()) {
        let part = rounded(checked.call, side, &rows(operand, group.clone()).transposed(), recipe)?;
        for (to, from) in whole.data.chunks_mut(whole.strides[0] * size).zip(part.data.chunks(part.strides[0] * size)) {
            to[place.start * size..place.end * size].copy_from_slice(&from[..place.len() * size]);
        }
    }
    Ok(owned(whole.transposed()))
}

/// A gradient's lines draw random numbers as an epilogue's rows do.
fn rounded(call: &Call<&[u8]>, side: Side, matrix: &View, recipe: Recipe) -> Result<Tensor> {
    let Some(place) = call.rounding_place(side) else { return quant::rounded(matrix, recipe, None) };
    let keys: Vec<_> = (0..matrix.shape[0]).map(|line| row_key(call, place, line)).collect();
    quant::rounded(matrix, recipe, Some(&|line, at| keys[line].uniform(at as u32)))
}

fn as_given<'a>(operand: &Operand<&'a [u8]>) -> Result<Factor<'a>> {
    Ok(match operand {
        Operand::Plain(plain) => plain.with_data(plain.data.into()),
        Operand::Quantized(quantized) => owned(quant::dequantize(quantized, DType::F32)?),
        Operand::Transposed(quantized) => owned(quant::dequantize(quantized, DType::F32)?.transposed()),
    })
}

/// The output at `index` under its name, or its parts if it is wanted in a format.
pub fn output(checked: &Checked<&[u8]>, index: usize, computed: Tensor) -> Result<Vec<(String, Tensor)>> {
    let declared = &checked.call.epilogue.outputs()[index];
    let Some(recipe) = checked.output_recipe(index) else {
        return Ok(vec![(declared.name.clone(), computed)]);
    };
    let given = declared.tensor_scale.as_ref().zip(checked.tensor_scale(index)).map(|(name, argument)| {
        let scale = match argument {
            Argument::Number(number) => number,
            Argument::Tensor(tensor) => tensor.at(0),
        };
        recipe.format.check_tensor_scale(name, scale as f32)?;
        Tensor::from_fn(DType::F32, &[], |_| scale)
    });
    Ok(quant::quantize_by(&computed, recipe, given.transpose()?.as_ref())?.into_parts(&declared.name).collect())
}

fn cast<'a>(tensor: &View<'a>, dtype: DType) -> Result<Factor<'a>> {
    if tensor.dtype == dtype {
        return Ok(tensor.with_data(tensor.data.into()));
    }
    Tensor::from_fn(dtype, &tensor.shape, |index| tensor.at(tensor.offset(index))).map(owned)
}

fn owned<'a>(Tensor { data, dtype, shape, strides }: Tensor) -> Factor<'a> {
    Tensor { data: data.into(), dtype, shape, strides }
}

fn rows<'a>(matrix: &View<'a>, rows: Range<usize>) -> View<'a> {
    // A matrix without columns has no bytes, whatever its strides say.
    let skipped = if matrix.count() == 0 { 0 } else { rows.start * matrix.strides[0] * matrix.dtype.size() };
    Tensor { shape: vec![rows.len(), matrix.shape[1]], ..matrix.with_data(&matrix.data[skipped..]) }
}
