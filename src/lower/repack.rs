//! Finds each tensor a layout that a kernel can use, by a copy if need be.

use super::Step;
use super::quantized::stack;
use crate::codegen::abi::record;
use crate::codegen::helpers::{Helper, THREADS, blocks_for_runs};
use crate::codegen::layout::{ALIGNMENT, Address, Layout, Workspace};
use crate::ir::{Across, Axes};
use crate::{Along, DType, Pairs, Result, Tensor};

pub struct Repacker {
    /// How the kernel wants pairs to lie.
    pairs: Pairs,
    pub workspace: Workspace,
    /// The steps before and after the kernel.
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

impl Repacker {
    pub fn new(pairs: Pairs) -> Self {
        Self { pairs, workspace: Workspace::default(), before: Vec::new(), after: Vec::new() }
    }

    pub fn fits(&self, layout: &Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> bool {
        // An output's rows are written and cleared 16 bytes at a time, even if there is only one.
        let has_whole_rows = !is_output || (layout.line.stride * dtype.size()).is_multiple_of(ALIGNMENT);
        layout.dtype == dtype && layout.has(self.pairs) && layout.is_addressable(lines_innermost) && has_whole_rows
    }

    /// For a tensor that the kernel copies 16 bytes at a time.
    pub fn mapped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> Layout {
        match self.fits(&layout, dtype, lines_innermost, is_output) {
            true => layout,
            false => self.repack(layout, dtype, lines_innermost, ALIGNMENT / dtype.size(), is_output),
        }
    }

    /// The same for an input that threads read in whole chunks, whose lines must therefore end in zeros.
    pub fn zero_padded(&mut self, layout: Layout, lines_innermost: bool) -> Layout {
        let (inner, dtype) = (if lines_innermost { layout.line } else { layout.col }, layout.dtype);
        let chunk = ALIGNMENT / dtype.size();
        if layout.is_empty() || inner.extent.is_multiple_of(chunk) {
            return self.mapped(layout, dtype, lines_innermost, false);
        }
        let packed = layout.packed(&mut self.workspace, dtype, self.pairs, lines_innermost, chunk);
        let floats = packed.batch.extent * packed.batch.stride * dtype.size() / 4;
        self.before.push(Step::Fill { to: packed.address, value: 0.0, floats });
        self.copy(layout, packed, lines_innermost, false);
        packed
    }

    /// The one-byte scales of MX and NVFP4 are read 8 aligned bytes at a time. So the caller's are copied unless each
    /// line's are contiguous and the tensor ends on an 8-byte boundary.
    pub fn byte_scales(&mut self, scales: Tensor<Address>) -> Result<Tensor<Address>> {
        let ([batch, line, col], Address::Buffer { misalignment, .. }) = (stack("scales", &scales)?, scales.data)
        else {
            return Ok(scales);
        };
        let ends_whole = (usize::from(misalignment) + scales.span()).is_multiple_of(8);
        if scales.count() == 0 || (col.stride == 1 || col.extent == 1) && ends_whole {
            return Ok(scales);
        }
        let layout = Layout { batch, line, col, ..Layout::matrix(&Tensor::new(scales.data, DType::U8, &[1, 1])) };
        let Layout { address, batch, line, .. } = self.repack(layout, DType::U8, false, 8, false);
        let strides = [batch.stride, line.stride, 1][3 - scales.shape.len()..].to_vec();
        Ok(Tensor { data: address, strides, ..scales })
    }

    /// One element, as a float32.
    pub fn float(&mut self, tensor: &Tensor<Address>) -> Tensor<Address> {
        let layout = Layout::of(tensor, Axes::default(), Pairs::Halves);
        let layout = if tensor.dtype == DType::F32 { layout } else { self.repack(layout, DType::F32, false, 1, false) };
        Tensor::new(layout.address, DType::F32, &[])
    }

    /// For plain loads and stores, which take any strides.
    pub fn paired(&mut self, layout: Layout, is_output: bool) -> Layout {
        let dtype = if layout.dtype.is_float() { layout.dtype } else { DType::F32 };
        if layout.has(self.pairs) { layout } else { self.repack(layout, dtype, false, 1, is_output) }
    }

    pub fn offsets(&mut self, offs: &Tensor<Address>) -> Address {
        let layout = Layout::of(offs, Axes { along: Along::None, across: Across::Col }, Pairs::Halves);
        let fits = offs.dtype == DType::I32 && (layout.col.stride == 1 || layout.col.extent == 1);
        if fits { layout } else { self.repack(layout, DType::I32, false, 1, false) }.address
    }

    fn repack(
        &mut self,
        layout: Layout,
        dtype: DType,
        lines_innermost: bool,
        multiple: usize,
        is_output: bool,
    ) -> Layout {
        let packed = layout.packed(&mut self.workspace, dtype, self.pairs, lines_innermost, multiple);
        self.copy(layout, packed, lines_innermost, is_output);
        packed
    }

    pub fn copy(&mut self, theirs: Layout, ours: Layout, by_line: bool, is_output: bool) {
        if theirs.is_empty() {
            return;
        }
        let (steps, ends) =
            if is_output { (&mut self.after, [ours, theirs]) } else { (&mut self.before, [theirs, ours]) };
        if let Some(step) = transpose(&ends) {
            return steps.push(step);
        }
        let [from, to] = ends.map(|Layout { address, dtype, batch, line, col, half, pairs }| {
            let block = pairs.block(col.extent);
            record! {
                data: address, batch_stride: batch.stride, line_stride: line.stride, half_stride: half.stride,
                block_stride: 2 * block * col.stride, col_stride: col.stride, block, type: dtype,
            }
        });
        let [batches, lines, halves, cols] =
            [ours.batch, ours.line, ours.half, ours.col].map(|dimension| dimension.extent);
        let (inner, outer) = if by_line { (lines, cols) } else { (cols, lines) };
        let copy = record! { from, to, batches, lines, halves, cols, by_line };
        steps.push(Step::helper(Helper::Repack, blocks_for_runs(batches * outer * halves, inner), copy));
    }
}

/// The fast kernel for a copy that only swaps which dimension is contiguous, if all of its chunks are whole.
fn transpose([from, to]: &[Layout; 2]) -> Option<Step> {
    let (bytes, has_lines_innermost) = (from.dtype.size(), from.is_addressable(true));
    let side = ALIGNMENT / bytes;
    let [(inner, outer), (to_outer, _)] =
        [from, to].map(|of| if has_lines_innermost { (of.line, of.col) } else { (of.col, of.line) });
    let fits = from.dtype == to.dtype && bytes <= 2 && from.half.extent == 1;
    let is_whole = inner.extent.is_multiple_of(side) && outer.extent.is_multiple_of(side);
    if !(fits && is_whole && from.is_addressable(has_lines_innermost) && to.is_addressable(!has_lines_innermost)) {
        return None;
    }
    let (batches, across, down) = (from.batch.extent, inner.extent / side, outer.extent / side);
    let transposition = record! {
        from: from.address, to: to.address, batches, across, down,
        from_batch: from.batch.stride / side, from_pitch: outer.stride / side,
        to_batch: to.batch.stride / side, to_pitch: to_outer.stride / side,
    };
    let warps = batches * across.div_ceil(8) * down.div_ceil(4);
    Some(Step::helper(Helper::Transpose(bytes), warps.div_ceil(THREADS as usize / 32), transposition))
}
