//! Finds each tensor a layout that the main kernel can use, by a copy if need be.

use super::coded::stack;
use super::convert::Converter;
use super::kernels::Helper;
use super::launch::Step;
use super::{DevicePtr, Gpu, listed};
use crate::codegen::Plan;
use crate::codegen::layout::{ALIGNMENT, Address, Layout, Workspace};
use crate::ir::{Across, Axes};
use crate::{Along, DType, Pairs, Result, Tensor};

pub struct Stager<'a> {
    pub gpu: &'a Gpu,
    pub plan: &'a Plan,
    /// The addresses of listed matrices, and the kernel's table for them.
    pub listed: Option<&'a [DevicePtr]>,
    pub places: Vec<usize>,
    pub workspace: Workspace,
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

impl Stager<'_> {
    /// For steps before the main kernel, or else `after` it.
    pub fn converter(&mut self, after: bool) -> Converter<'_> {
        let steps = if after { &mut self.after } else { &mut self.before };
        Converter { gpu: self.gpu, backend: self.plan.key.backend, workspace: &mut self.workspace, steps }
    }

    fn fits(&self, layout: &Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> bool {
        // An output's rows are written and cleared 16 bytes at a time, even if there is only one.
        let has_whole_rows = !is_output || (layout.line.stride * dtype.size()).is_multiple_of(ALIGNMENT);
        layout.dtype == dtype
            && layout.has(self.plan.key.pairs)
            && layout.is_addressable(lines_innermost)
            && has_whole_rows
    }

    /// For copies of 16 bytes.
    pub fn mapped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> Result<Layout> {
        match self.fits(&layout, dtype, lines_innermost, is_output) {
            true => Ok(layout),
            false => self.repack(layout, dtype, lines_innermost, ALIGNMENT / dtype.size(), is_output),
        }
    }

    /// The same for a matrix a group, which may be listed.
    pub fn grouped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> Result<Layout> {
        let Some(listed) = self.listed else { return self.mapped(layout, dtype, lines_innermost, is_output) };
        if let Some((spanning, places)) = listed::spanning(layout, listed).filter(|_| self.plan.key.pointer_array)
            && self.fits(&spanning, dtype, lines_innermost, is_output)
        {
            self.places = places;
            return Ok(spanning);
        }
        let (pairs, unit) = (self.plan.key.pairs, ALIGNMENT / dtype.size());
        let packed = layout.packed(&mut self.workspace, dtype, pairs, lines_innermost, unit);
        let Address::Workspace(start) = packed.address else { unreachable!("packed tensors lie in the workspace") };
        for (group, &place) in listed.iter().enumerate() {
            let copy = packed.matrix_at(Address::Workspace(start + group * packed.batch.stride * dtype.size()));
            self.copy(layout.matrix_at(Address::Given(place)), copy, lines_innermost, is_output)?;
        }
        self.places = (0..listed.len()).filter(|_| self.plan.key.pointer_array).collect();
        Ok(packed)
    }

    /// The same for codes. Those that are `widened` are read 16 bytes at a time, so their lines must end in zeros.
    pub fn codes(&mut self, layout: Layout, lines_innermost: bool, widened: bool) -> Result<Layout> {
        let inner = if lines_innermost { layout.line } else { layout.col };
        if layout.is_empty() || !widened || inner.extent.is_multiple_of(ALIGNMENT) {
            return self.mapped(layout, DType::U8, lines_innermost, false);
        }
        let packed = layout.packed(&mut self.workspace, DType::U8, self.plan.key.pairs, lines_innermost, ALIGNMENT);
        self.before.push(Step::Fill {
            to: packed.address,
            value: 0.0,
            floats: packed.batch.extent * packed.batch.stride / 4,
        });
        self.copy(layout, packed, lines_innermost, false)?;
        Ok(packed)
    }

    /// Narrow scales are read an aligned 8 bytes at a time. The caller's are copied if those of a line are not
    /// neighbours, or if 8 bytes would reach past the last.
    pub fn narrow_scales(&mut self, scales: Tensor<Address>) -> Result<Tensor<Address>> {
        let ([batch, line, col], Address::Given(DevicePtr(start))) = (stack("scales", &scales)?, scales.data) else {
            return Ok(scales);
        };
        if scales.count() == 0
            || (col.stride == 1 || col.extent == 1) && (start as usize + scales.span()).is_multiple_of(8)
        {
            return Ok(scales);
        }
        let layout = Layout { batch, line, col, ..Layout::matrix(&Tensor::new(scales.data, DType::U8, &[1, 1])) };
        let Layout { address, batch, line, .. } = self.repack(layout, DType::U8, false, 8, false)?;
        let strides = [batch.stride, line.stride, 1][3 - scales.shape.len()..].to_vec();
        Ok(Tensor { data: address, strides, ..scales })
    }

    /// One element, as a float32.
    pub fn float(&mut self, tensor: &Tensor<&DevicePtr>) -> Result<Tensor<Address>> {
        let layout = Layout::of(tensor, Address::Given(*tensor.data), Axes::default(), Pairs::Halves);
        let layout =
            if tensor.dtype == DType::F32 { layout } else { self.repack(layout, DType::F32, false, 1, false)? };
        Ok(Tensor::new(layout.address, DType::F32, &[]))
    }

    /// For plain loads and stores, which take any strides.
    pub fn paired(&mut self, layout: Layout, is_output: bool) -> Result<Layout> {
        let dtype = if layout.dtype.is_float() { layout.dtype } else { DType::F32 };
        if layout.has(self.plan.key.pairs) { Ok(layout) } else { self.repack(layout, dtype, false, 1, is_output) }
    }

    pub fn offsets(&mut self, offs: &Tensor<DevicePtr>) -> Result<Address> {
        let axes = Axes { along: Along::None, across: Across::Col };
        let layout = Layout::of(offs, Address::Given(offs.data), axes, Pairs::Halves);
        let fits = offs.dtype == DType::I32 && (layout.col.stride == 1 || layout.col.extent == 1);
        Ok(if fits { layout } else { self.repack(layout, DType::I32, false, 1, false)? }.address)
    }

    fn repack(
        &mut self,
        layout: Layout,
        dtype: DType,
        lines_innermost: bool,
        unit: usize,
        is_output: bool,
    ) -> Result<Layout> {
        let packed = layout.packed(&mut self.workspace, dtype, self.plan.key.pairs, lines_innermost, unit);
        self.copy(layout, packed, lines_innermost, is_output)?;
        Ok(packed)
    }

    fn copy(&mut self, theirs: Layout, ours: Layout, lines_innermost: bool, is_output: bool) -> Result<()> {
        if !theirs.is_empty() {
            let kernel = self.gpu.kernels.helper(&self.gpu.device, Helper::Repack)?;
            match is_output {
                true => self.after.push(Step::Repack { kernel, from: ours, to: theirs, lines_innermost }),
                false => self.before.push(Step::Repack { kernel, from: theirs, to: ours, lines_innermost }),
            }
        }
        Ok(())
    }
}
