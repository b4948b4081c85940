//! The steps that quantise and dequantise a whole tensor.

use std::sync::Arc;

use super::coded::{self, Given, stack};
use super::kernels::Helper;
use super::launch::{Launch, Step};
use super::parameters::Draft;
use super::{DevicePtr, Gpu};
use crate::codegen::Backend;
use crate::codegen::helpers::{Direction, ELEMENTS_PER_WARP, QUANTIZE_SIDE, Quantizer, THREADS};
use crate::codegen::layout::{ALIGNMENT, Address, Dimension, Workspace};
use crate::common::environment::Environment;
use crate::driver::Grid;
use crate::quant::{self, Format, Quantized};
use crate::{DType, Result, Tensor};

/// A tensor to quantise.
pub struct Source<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor<Address>,
    /// If its rows lie in groups, their ends and their number. Later rows count as zeros.
    pub groups: Option<(Address, usize)>,
    /// If its rows are gathered.
    pub index: Option<DevicePtr>,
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
            Some((_, groups)) => [coded::grouped_matrices(lines, groups), length, QUANTIZE_SIDE],
            None => [matrices, lines, length],
        })
    }
}

/// Adds the steps of conversions to those of a launch.
pub struct Converter<'a> {
    pub gpu: &'a Gpu,
    pub backend: &'static dyn Backend,
    pub workspace: &'a mut Workspace,
    pub steps: &'a mut Vec<Step>,
}

impl Converter<'_> {
    /// `to` must have contiguous lines, which may be longer than the source's.
    pub fn quantize(&mut self, source: &Source, to: &Quantized<Address>, given: Option<&Given>) -> Result<()> {
        let (tensor, format) = (source.tensor, to.format);
        let ([matrix, line, depth], [matrices, lines, length]) = (stack(source.name, tensor)?, source.extents()?);
        let (direction, outer, inner) = match source.groups {
            _ if source.is_summed => (Direction::Grouped, line, depth),
            None if line.stride == 1 && depth.stride > 1 => (Direction::Across, depth, line),
            _ => (Direction::Along, line, depth),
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
        let [line_tiles, depth_tiles] = [lines, length].map(|extent| extent.div_ceil(QUANTIZE_SIDE).max(1));
        let grid = Grid { blocks: matrices.max(1) * line_tiles * depth_tiles, ..Grid::default() };
        let (lines, length) =
            (if matrices == 0 { 0 } else { lines }, if source.is_summed { line.extent } else { length });
        if lines == 0 && to.scales.count() + to.tensor_scale.as_ref().map_or(0, Tensor::count) == 0 {
            return Ok(());
        }

        let (ends, groups) = source.groups.unzip();
        let mut pass = Draft::default();
        pass.address(Some(tensor.data)).fields.longs(&[matrix.stride, outer.stride, inner.stride]);
        pass.address(source.index.map(Address::Given)).address(ends).address(amaxes);
        pass.fields.words(&[groups.unwrap_or(0), lines, length, line_tiles, depth_tiles, width]);
        pass.fields.words(&[loads_whole.into(), stores_whole.into()]);
        pass.destination(source.name, to, given)?;
        for measures in [true, false].into_iter().skip(usize::from(amaxes.is_none())) {
            let quantizer = Quantizer { backend: self.backend, format, dtype: tensor.dtype, direction, measures };
            let kernel = self.gpu.kernels.helper(&self.gpu.device, Helper::Quantize(quantizer))?;
            self.steps.push(Step::Convert { kernel, grid, pass: pass.clone() });
        }
        Ok(())
    }
}

/// The caller's tensor.
pub fn given(tensor: &Tensor<DevicePtr>) -> Tensor<Address> {
    tensor.with_data(Address::Given(tensor.data))
}

/// The same parts as the outputs from number `first` on.
pub fn as_outputs(layout: &Quantized<()>, first: usize) -> Result<Quantized<Address>> {
    let mut numbers = first..;
    layout.try_map("", &mut |_, part| Ok(part.with_data(Address::Output(numbers.next().unwrap_or(first)))))
}

impl Gpu {
    /// Prepares [`quant::quantize`] of a tensor on this GPU, with the same bits. The outputs are `values`,
    /// `values.scales` and in NVFP4 `values.tensor_scale`. A `tensor_scale` that cannot be used gives NaN.
    pub fn prepare_quantize(
        self: &Arc<Self>,
        x: &Tensor<DevicePtr>,
        format: Format,
        tensor_scale: Option<&Tensor<DevicePtr>>,
    ) -> Result<Launch> {
        let layout = quant::layout_for(x, format, tensor_scale)?;
        let (mut workspace, mut steps) = (Workspace::default(), Vec::new());
        let backend = crate::backend::select(self.arch(), Environment::read()?.backend)?;
        let tensor_scale = tensor_scale.map(|scale| Given::Tensor(given(scale)));
        Converter { gpu: self, backend, workspace: &mut workspace, steps: &mut steps }.quantize(
            &Source::whole("x", &given(x)),
            &as_outputs(&layout, 0)?,
            tensor_scale.as_ref(),
        )?;
        Ok(Launch {
            gpu: self.clone(),
            steps,
            outputs: layout.into_parts("values").collect(),
            workspace_bytes: workspace.bytes,
        })
    }

    /// Prepares [`quant::dequantize`] of a tensor on this GPU, with the same bits but for those of a NaN.
    pub fn prepare_dequantize(self: &Arc<Self>, quantized: &Quantized<DevicePtr>, dtype: DType) -> Result<Launch> {
        let result = quant::result_for(quantized, dtype)?;
        let quantized = quantized.try_map("", &mut |_, part| Ok(given(part)))?;
        let [matrices, lines, length] = stack("values", &result)?.map(|dimension| dimension.extent);
        let mut pass = Draft::default();
        pass.address(Some(quantized.values.data))
            .fields
            .longs(&stack("values", &quantized.values)?.map(|dimension| dimension.stride));
        pass.scales("values", &quantized)?.address(Some(Address::Output(0))).fields.words(&[
            matrices,
            lines,
            length,
            dtype as usize,
        ]);
        let warps = matrices * lines * length.div_ceil(ELEMENTS_PER_WARP as usize);
        let grid = Grid { blocks: warps.div_ceil(THREADS as usize / 32), ..Grid::default() };
        let mut steps = Vec::new();
        if warps > 0 {
            steps.push(Step::Convert {
                kernel: self.kernels.helper(&self.device, Helper::Dequantize(quantized.format))?,
                grid,
                pass,
            });
        }
        Ok(Launch { gpu: self.clone(), steps, outputs: vec![("values".to_owned(), result)], workspace_bytes: 0 })
    }
}
