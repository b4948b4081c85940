//! The steps that quantise and dequantise a whole tensor.

use super::Step;
use super::quantized::{self, GivenScale, stack};
use crate::codegen::Backend;
use crate::codegen::abi::record;
use crate::codegen::helpers::{Direction, Helper, QUANTIZE_SIDE, Quantizer, blocks_for_runs};
use crate::codegen::layout::{ALIGNMENT, Address, Dimension, Workspace};
use crate::quant::{Format, Quantized};
use crate::{Result, Tensor};

/// A tensor to quantise.
pub struct Source<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor<Address>,
    /// If its rows lie in groups, their ends and their number. Later rows count as zeros.
    pub groups: Option<(Address, usize)>,
    /// If its rows are gathered.
    pub index: Option<Address>,
    /// Whether the blocks run down the rows of each group.
    pub is_summed: bool,
}

impl<'a> Source<'a> {
    pub fn whole(name: &'a str, tensor: &'a Tensor<Address>) -> Self {
        Self { name, tensor, groups: None, index: None, is_summed: false }
    }

    /// As it is once quantised: matrices, lines and their length.
    pub fn extents(&self) -> Result<[usize; 3]> {
        let [matrices, lines, length] = stack(self.name, self.tensor)?.map(|dimension| dimension.extent);
        Ok(match self.groups.filter(|_| self.is_summed) {
            Some((_, groups)) => [quantized::grouped_matrices(lines, groups), length, QUANTIZE_SIDE],
            None => [matrices, lines, length],
        })
    }
}

/// Adds the steps of conversions to those of a launch.
pub struct Converter<'a> {
    pub backend: &'static dyn Backend,
    pub workspace: &'a mut Workspace,
    pub steps: &'a mut Vec<Step>,
}

impl Converter<'_> {
    /// `to` must have contiguous lines, which may be longer than the source's.
    pub fn quantize(&mut self, source: &Source, to: &Quantized<Address>, given: Option<&GivenScale>) -> Result<()> {
        let (tensor, format) = (source.tensor, to.format);
        let ([matrix, line, k], [matrices, lines, length]) = (stack(source.name, tensor)?, source.extents()?);
        let (direction, outer, inner) = match source.groups {
            _ if source.is_summed => (Direction::Grouped, line, k),
            None if line.stride == 1 && k.stride > 1 => (Direction::Across, k, line),
            _ => (Direction::Along, line, k),
        };
        let is_aligned = |Dimension { stride, .. }| (stride * tensor.dtype.size()).is_multiple_of(ALIGNMENT);
        let loads_whole = tensor.data.is_aligned() && inner.stride == 1 && is_aligned(outer) && is_aligned(matrix);
        let width = stack(source.name, &to.values)?[2].extent;
        let stores_whole = width.is_multiple_of(8 / format.parts().0.per_byte());

        let amaxes = match format {
            Format::Fp8Row => Some(matrices * lines),
            _ => (format.has_tensor_scale() && given.is_none()).then_some(1),
        };
        let amaxes = amaxes.filter(|&floats| floats > 0).map(|floats| {
            let to = self.workspace.take(4 * floats);
            self.steps.push(Step::Fill { to, value: 0.0, floats });
            to
        });
        // Even an empty tensor has its tensor-wide scale written.
        let [line_tiles, k_tiles] = [lines, length].map(|extent| extent.div_ceil(QUANTIZE_SIDE).max(1));
        let blocks = matrices.max(1) * line_tiles * k_tiles;
        let (lines, length) =
            (if matrices == 0 { 0 } else { lines }, if source.is_summed { line.extent } else { length });
        if lines == 0 && to.scales.count() + to.tensor_scale.as_ref().map_or(0, Tensor::count) == 0 {
            return Ok(());
        }

        let (ends, groups) = source.groups.unzip();
        let pass = record! {
            data: tensor.data, matrix_stride: matrix.stride, outer_stride: outer.stride, inner_stride: inner.stride,
            index: source.index, ends, amaxes, groups: groups.unwrap_or(0), lines, length, line_tiles, k_tiles, width,
            loads_whole, stores_whole, to: quantized::destination(source.name, to, given)?,
        };
        for measures in [true, false].into_iter().skip(usize::from(amaxes.is_none())) {
            let quantizer = Quantizer { backend: self.backend, format, dtype: tensor.dtype, direction, measures };
            self.steps.push(Step::helper(Helper::Quantize(quantizer), blocks, pass.clone()));
        }
        Ok(())
    }
}

/// `to` is contiguous.
pub fn dequantize(from: &Quantized<Address>, to: &Tensor<Address>) -> Result<Option<Step>> {
    let [matrices, lines, length] = stack("values", to)?.map(|dimension| dimension.extent);
    let [matrix_stride, line_stride, k_stride] = stack("values", &from.values)?.map(|dimension| dimension.stride);
    let pass = record! {
        packed: from.values.data, matrix_stride, line_stride, k_stride, scales: quantized::scales("values", from)?,
        result: to.data, matrices, lines, length, type: to.dtype,
    };
    Ok((to.count() > 0)
        .then(|| Step::helper(Helper::Dequantize(from.format), blocks_for_runs(matrices * lines, length), pass)))
}
