//! Turns a call into the steps of a launch: copies for tensors that a kernel cannot use as they lie, the main kernel,
//! and the sums of its slots.

use std::sync::Arc;

use super::kernels::Helper;
use super::launch::{Bindings, Launch, Step, Vector};
use super::layout::{ALIGNMENT, Address, Layout, Workspace};
use super::{DevicePtr, Gpu, listed, totals};
use crate::call::{Argument, Checked, Gather, Operands};
use crate::emit::MAX_FOLDS;
use crate::error::refuse;
use crate::ir::{Across, Axes};
use crate::plan::{Form, Plan, Shape};
use crate::{Along, Call, DType, Pairs, Reduce, Result, Tensor};

pub fn launch(gpu: &Arc<Gpu>, call: &Call<DevicePtr>) -> Result<Launch> {
    let mut checked = Checked::new(call)?;
    let kernel = gpu.kernels.planned(&gpu.device, &call.epilogue, gpu.winners.complete(&mut checked)?)?;
    let (plan, outputs) = (&kernel.0, checked.named_outputs());
    let shape = Shape::new(plan, &checked, gpu.sms())?;
    let mut stager = Stager {
        gpu,
        plan,
        listed: call.places.as_deref(),
        places: Vec::new(),
        workspace: Workspace::default(),
        before: Vec::new(),
        after: Vec::new(),
    };

    let halves = plan.formula.inputs[0].axes.halves();
    let operands = match (&call.operands, plan.variant.form) {
        (Operands::Linear { x, w }, form) => {
            let (Some(x), Some(w)) = (x.plain(), w.plain()) else {
                refuse!(Unavailable, "the GPU does not multiply quantised operands")
            };
            let by_line = form == Form::Rows { transposed: false };
            Some([
                stager.grouped(Layout::weights(w, halves, call.options.pairs), w.dtype, by_line, false)?,
                stager.operand(x)?,
            ])
        }
        (Operands::Wgrad { dy, x }, _) => Some([stager.operand(x)?, stager.operand(dy)?]),
        (Operands::Stored(_), _) => None,
    };
    let gathered = call.gather.zip(operands).map(|(Gather { side, index }, operands)| (operands[side as usize], index));
    if gathered.is_some_and(|(layout, _)| !matches!(layout.address, Address::Given(_))) {
        refuse!(Argument, "the rows of a gathered operand must start at multiples of {ALIGNMENT} bytes");
    }
    let ends = call.offs.as_ref().map(|offs| stager.offsets(offs)).transpose()?;

    let given = |index: usize| {
        let tensor = match (checked.inputs[index], &call.operands) {
            (Some(Argument::Number(number)), _) => return Err(*number as f32),
            (Some(Argument::Tensor(tensor)), _) | (None, Operands::Stored(tensor)) => tensor,
            (None, _) => unreachable!("an input that is read is present"),
        };
        Ok(Layout::of(tensor, Address::Given(tensor.data), plan.formula.inputs[index].axes, call.options.pairs))
    };
    let wanted = |index: usize| {
        Layout::of(&outputs[index].1, Address::Output(index), plan.formula.outputs[index].axes, call.options.pairs)
    };
    let mut bindings = Bindings { operands, gathered, ..Bindings::default() };
    for stream in &plan.dock.streams {
        let layout = match stream.is_output {
            true => wanted(stream.index),
            false => given(stream.index).expect("only an input without axes is a number"),
        };
        bindings.streams.push(match plan.variant.form {
            Form::Wgrad => stager.grouped(layout, stream.dtype, false, stream.is_output)?,
            _ => stager.mapped(layout, stream.dtype, false)?,
        });
    }
    for &index in &plan.vectors {
        bindings.vectors.push(match given(index) {
            Ok(layout) => Vector::Tensor(stager.paired(layout)?),
            Err(number) => Vector::Number(number),
        });
    }
    let mut rounds: Vec<Vec<_>> = Vec::new();
    for total in &plan.totals {
        let output = stager.paired(wanted(total.output))?;
        let route =
            totals::route(total, plan.reduce().unwrap_or(Reduce::Slots), &shape, &output, &mut stager.workspace);
        if route.cleared > 0 {
            stager.before.push(Step::Fill {
                to: route.deposits,
                value: total.reduction.identity() as f32,
                floats: route.cleared,
            });
        }
        bindings.deposits.push(route.deposits);
        rounds.resize(rounds.len().max(route.folds.len()), Vec::new());
        for (round, fold) in rounds.iter_mut().zip(route.folds) {
            round.extend((fold.lines(shape.sizes.groups) * fold.width > 0).then_some(fold));
        }
    }

    let Stager { workspace, before: mut steps, after, places, .. } = stager;
    bindings.places = places;
    if shape.sizes.cols > 0 {
        steps.push(Step::Main(bindings));
    }
    for folds in rounds.iter().flat_map(|round| round.chunks(MAX_FOLDS)) {
        steps.push(Step::Fold(gpu.kernels.helper(&gpu.device, Helper::SumSlots)?, folds.to_vec()));
    }
    steps.extend(after);
    Ok(Launch { gpu: gpu.clone(), kernel, shape, ends, steps, outputs, workspace_bytes: workspace.bytes })
}

/// Finds each tensor a layout that the main kernel can use, by a copy if need be.
struct Stager<'a> {
    gpu: &'a Gpu,
    plan: &'a Plan,
    /// The addresses of listed matrices, and the kernel's table for them.
    listed: Option<&'a [DevicePtr]>,
    places: Vec<usize>,
    workspace: Workspace,
    before: Vec<Step>,
    after: Vec<Step>,
}

impl Stager<'_> {
    fn operand(&mut self, tensor: &Tensor<DevicePtr>) -> Result<Layout> {
        self.mapped(Layout::matrix(tensor), tensor.dtype, false)
    }

    fn fits(&self, layout: &Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> bool {
        // An output's rows are written and cleared 16 bytes at a time, even if there is only one.
        let has_whole_rows = !is_output || (layout.line.stride * dtype.size()).is_multiple_of(ALIGNMENT);
        layout.dtype == dtype
            && layout.has(self.plan.variant.pairs)
            && layout.is_addressable(lines_innermost)
            && has_whole_rows
    }

    /// For copies of 16 bytes.
    fn mapped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool) -> Result<Layout> {
        match self.fits(&layout, dtype, lines_innermost, layout.is_output()) {
            true => Ok(layout),
            false => self.repack(layout, dtype, lines_innermost, ALIGNMENT / dtype.size()),
        }
    }

    /// The same for a matrix a group, which may be listed.
    fn grouped(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, is_output: bool) -> Result<Layout> {
        let Some(listed) = self.listed else { return self.mapped(layout, dtype, lines_innermost) };
        if let Some((spanning, places)) = listed::spanning(layout, listed).filter(|_| self.plan.variant.listed)
            && self.fits(&spanning, dtype, lines_innermost, is_output)
        {
            self.places = places;
            return Ok(spanning);
        }
        let (pairs, unit) = (self.plan.variant.pairs, ALIGNMENT / dtype.size());
        let packed = layout.packed(&mut self.workspace, dtype, pairs, lines_innermost, unit);
        let Address::Workspace(start) = packed.address else { unreachable!("packed tensors lie in the workspace") };
        for (group, &place) in listed.iter().enumerate() {
            let copy = packed.matrix_at(Address::Workspace(start + group * packed.batch.stride * dtype.size()));
            self.copy(layout.matrix_at(Address::Given(place)), copy, lines_innermost, is_output)?;
        }
        self.places = (0..listed.len()).filter(|_| self.plan.variant.listed).collect();
        Ok(packed)
    }

    /// For plain loads and stores, which take any strides.
    fn paired(&mut self, layout: Layout) -> Result<Layout> {
        let dtype = if layout.dtype.is_float() { layout.dtype } else { DType::F32 };
        if layout.has(self.plan.variant.pairs) { Ok(layout) } else { self.repack(layout, dtype, false, 1) }
    }

    fn offsets(&mut self, offs: &Tensor<DevicePtr>) -> Result<Address> {
        let axes = Axes { along: Along::None, across: Across::Col };
        let layout = Layout::of(offs, Address::Given(offs.data), axes, Pairs::Halves);
        let fits = offs.dtype == DType::I32 && (layout.col.stride == 1 || layout.col.extent == 1);
        Ok(if fits { layout } else { self.repack(layout, DType::I32, false, 1)? }.address)
    }

    fn repack(&mut self, layout: Layout, dtype: DType, lines_innermost: bool, unit: usize) -> Result<Layout> {
        let packed = layout.packed(&mut self.workspace, dtype, self.plan.variant.pairs, lines_innermost, unit);
        self.copy(layout, packed, lines_innermost, layout.is_output())?;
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
