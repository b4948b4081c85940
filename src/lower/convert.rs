//! The steps that quantise and dequantise a whole tensor.

use super::Step;
use super::quantized::{self, GivenScale, stack};
use crate::call::Gather;
use crate::codegen::Backend;
use crate::codegen::abi::{Value, record};
use crate::codegen::helpers::{Direction, Helper, QUANTIZE_SIDE, Quantizer, THREADS, blocks_for_runs};
use crate::codegen::layout::{ALIGNMENT, Address, Dimension, Workspace};
use crate::quant::{Quantized, Recipe, Role, Scope};
use crate::{DType, Result, Tensor};

/// A tensor to quantise.
#[derive(Clone)]
pub struct Source<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor<Address>,
    pub recipe: Recipe,
    /// If its rows lie in groups, their ends and their number. Later rows count as zeros.
    pub groups: Option<(Address, usize)>,
    /// If its rows are gathered.
    pub gather: Option<&'a Gather<Address>>,
    /// If it is rounded stochastically: the kernel's `Random`, and the place at which it draws.
    pub random: Option<(Value, u32)>,
}

impl<'a> Source<'a> {
    pub fn whole(name: &'a str, tensor: &'a Tensor<Address>, recipe: Recipe) -> Self {
        Self { name, tensor, recipe, groups: None, gather: None, random: None }
    }

    /// The number of groups, if the blocks run down the rows of each.
    fn summed_groups(&self) -> Option<usize> {
        self.groups.filter(|_| self.recipe.role == Role::Summed).map(|(_, groups)| groups)
    }

    /// As it is once quantised: matrices, lines and their length.
    fn extents(&self) -> Result<[usize; 3]> {
        let [matrices, lines, length] = stack(self.name, self.tensor)?.map(|dimension| dimension.extent);
        Ok(match self.summed_groups() {
            Some(groups) => [quantized::grouped_matrices(lines, groups), length, QUANTIZE_SIDE],
            None => [matrices, lines, length],
        })
    }

    /// Room for it as a GEMM's operand. Its lines are padded to 16 bytes. Where the GEMM reads only one block's scales at
    /// a time, those of neighbouring lines are neighbours.
    pub fn in_workspace(&self, workspace: &mut Workspace) -> Result<Quantized<Address>> {
        let (Recipe { format, role }, [matrices, lines, length]) = (self.recipe, self.extents()?);
        let per_byte = format.parts().0.per_byte();
        let padded =
            |multiple| Quantized::layout(self.name, format, &[matrices, lines, length.next_multiple_of(multiple)]);
        let mut layout = Quantized { values: padded(ALIGNMENT * per_byte)?.values, ..padded(per_byte)? };
        if let [matrices, lines, blocks] = layout.scales.shape[..]
            && (role == Role::Summed || format.is_promoted())
        {
            layout.scales = Tensor::new((), layout.scales.dtype, &[matrices, blocks, lines]).transposed();
        }
        layout.tensor_scale = self.recipe.scope().map(|scope| match scope {
            Scope::Line => Tensor::new((), DType::F32, &[matrices, lines, 1]),
            _ => Tensor::new((), DType::F32, &[self.summed_groups().unwrap_or(matrices)]),
        });
        layout.try_map("", &mut |_, part| Ok(part.with_data(workspace.take(part.span().next_multiple_of(ALIGNMENT)))))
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
        match source.gather.filter(|_| source.recipe.role == Role::Rows && source.recipe.scope().is_none()) {
            Some(gather) => self.quantize_gathered(source, &gather.inverse, to),
            None => self.passes(source, to, given, None),
        }
    }

    /// For rows whose scales each come from one block. See [`Gather`] for what their source is like.
    fn quantize_gathered(&mut self, source: &Source, copies: &Tensor<Address>, to: &Quantized<Address>) -> Result<()> {
        let &Source { name, tensor, recipe, .. } = source;
        let (rows, runs, block) = (copies.shape[0], tensor.shape[1] / 8, recipe.format.run().expect("it has blocks"));
        let threads_per_row = runs.next_multiple_of(block / 8);
        let pass = record! {
            data: tensor.data, copies: copies.data, rows, runs, copies_each: copies.shape[1], threads_per_row,
            width: to.values.shape[2], to: quantized::destination(name, to, recipe, None)?,
        };
        let (backend, direction) = (self.backend, Direction::Gathered);
        let quantizer = Quantizer { backend, recipe, dtype: tensor.dtype, direction, measures: false };
        let blocks = (rows * threads_per_row).div_ceil(THREADS as usize);
        self.steps.push(Step::helper(Helper::Quantize(quantizer), blocks, pass));
        Ok(())
    }

    /// Quantises a stack of matrices and its transpose, in a format whose blocks are square.
    pub fn quantize_both_ways(&mut self, source: &Source, [to, transposed]: [&Quantized<Address>; 2]) -> Result<()> {
        match stack(source.name, source.tensor)? {
            [_, line, k] if line.stride == 1 && k.stride > 1 => {
                let tensor = &source.tensor.clone().transposed();
                self.passes(&Source { tensor, ..source.clone() }, transposed, None, Some(to))
            }
            _ => self.passes(source, to, None, Some(transposed)),
        }
    }

    fn passes(
        &mut self,
        source: &Source,
        to: &Quantized<Address>,
        given: Option<&GivenScale>,
        transposed: Option<&Quantized<Address>>,
    ) -> Result<()> {
        let (tensor, recipe, is_summed) = (source.tensor, source.recipe, source.recipe.role == Role::Summed);
        let ([matrix, line, k], [matrices, lines, length]) = (stack(source.name, tensor)?, source.extents()?);
        let (direction, outer, inner) = match source.groups {
            _ if is_summed => (Direction::Grouped, line, k),
            _ if transposed.is_some() => (Direction::Both, line, k),
            None if line.stride == 1 && k.stride > 1 => (Direction::Across, k, line),
            _ => (Direction::Along, line, k),
        };
        let is_aligned = |Dimension { stride, .. }| (stride * tensor.dtype.size()).is_multiple_of(ALIGNMENT);
        let loads_whole = tensor.data.is_aligned() && inner.stride == 1 && is_aligned(outer) && is_aligned(matrix);
        let output = |to: &Quantized<Address>| -> Result<Value> {
            let width = stack(source.name, &to.values)?[2].extent;
            let stores_whole = width.is_multiple_of(8 / recipe.format.parts().0.per_byte());
            Ok(record! { to: quantized::destination(source.name, to, recipe, given)?, width, stores_whole })
        };

        let amaxes = recipe.scope().filter(|_| given.is_none()).map(|scope| match scope {
            Scope::Tensor => 1,
            Scope::Matrix => source.summed_groups().unwrap_or(matrices),
            Scope::Line => matrices * lines,
        });
        let amaxes = amaxes.filter(|&floats| floats > 0).map(|floats| {
            let to = self.workspace.take(4 * floats);
            self.steps.push(Step::Fill { to, value: 0.0, floats });
            to
        });
        // Even an empty tensor has its tensor-wide scale written.
        let [line_tiles, k_tiles] = [lines, length].map(|extent| extent.div_ceil(QUANTIZE_SIDE).max(1));
        let blocks = matrices.max(1) * line_tiles * k_tiles;
        let (lines, length) = (if matrices == 0 { 0 } else { lines }, if is_summed { line.extent } else { length });
        if lines == 0 && to.scales.count() + to.tensor_scale.as_ref().map_or(0, Tensor::count) == 0 {
            return Ok(());
        }

        let (ends, groups) = source.groups.unzip();
        let (random, place) = source.random.clone().unwrap_or((Value::Zeros, 0));
        let pass = record! {
            data: tensor.data, matrix_stride: matrix.stride, outer_stride: outer.stride, inner_stride: inner.stride,
            index: source.gather.map(|gather| gather.index.data), ends, amaxes, groups: groups.unwrap_or(0),
            lines, length, line_tiles, k_tiles, loads_whole, random, place,
            output: output(to)?, transposed: transposed.map_or(Ok(Value::Zeros), output)?,
        };
        for measures in [true, false].into_iter().skip(usize::from(amaxes.is_none())) {
            let quantizer = Quantizer { backend: self.backend, recipe, dtype: tensor.dtype, direction, measures };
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
