//! Turns a call into the steps of a launch: copies and conversions for tensors that a kernel cannot use as they lie,
//! the main kernel, and the sums of its slots.

use std::sync::Arc;

use super::coded::Given;
use super::convert::{Source, as_outputs};
use super::kernels::Helper;
use super::launch::{Bindings, Launch, Main, Step, Vector};
use super::parameters::Draft;
use super::stager::Stager;
use super::{DevicePtr, Gpu, operands, totals};
use crate::call::{Argument, Checked, Gather, Operands};
use crate::codegen::helpers::MAX_REDUCTIONS;
use crate::codegen::layout::{ALIGNMENT, Address, Layout, Workspace};
use crate::codegen::{Form, Shape};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::quant::Quantized;
use crate::{Call, Reduce, Result, Tensor};

/// A wanted output, and where it goes.
struct Wanted<'a> {
    name: &'a str,
    /// As the main kernel writes it. One that is quantised afterwards lies in the workspace.
    tensor: Tensor<Address>,
    quantized: Option<(Quantized<Address>, Option<Given>)>,
}

fn wanted<'a>(checked: &Checked<'a, DevicePtr>, stager: &mut Stager) -> Result<Vec<Wanted<'a>>> {
    let (mut all, mut number) = (Vec::new(), 0);
    for (index, (output, described)) in checked.call.epilogue.outputs().iter().zip(&checked.outputs).enumerate() {
        let Some(described) = described else { continue };
        let mut wanted =
            Wanted { name: &output.name, tensor: described.with_data(Address::Output(number)), quantized: None };
        if let Some(layout) = &checked.quantized[index] {
            let given = match checked.tensor_scale(index) {
                Some(Argument::Tensor(tensor)) => Some(Given::Tensor(stager.float(&tensor)?)),
                Some(Argument::Number(number)) => {
                    layout
                        .format
                        .check_tensor_scale(output.tensor_scale.as_deref().unwrap_or_default(), number as f32)?;
                    Some(Given::Number(number as f32))
                }
                None => None,
            };
            wanted.quantized = Some((as_outputs(layout, number)?, given));
            if stager.plan.epilogue.quantized.stores.iter().all(|tray| tray.index != all.len()) {
                wanted.tensor.data = stager.workspace.take(described.span());
            }
            number += 1 + usize::from(layout.tensor_scale.is_some());
        }
        number += 1;
        all.push(wanted);
    }
    Ok(all)
}

pub fn launch(gpu: &Arc<Gpu>, call: &Call<DevicePtr>, environment: Environment) -> Result<Launch> {
    let mut checked = Checked::new(call, environment)?;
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

    let ends = call.offs.as_ref().map(|offs| stager.offsets(offs)).transpose()?;
    let operands = operands::ready(&mut stager, &checked, ends)?;
    let gathered = call.gather.filter(|_| plan.key.gathers.is_some()).zip(operands.as_ref());
    let gathered = gathered.map(|(Gather { side, index }, operands)| (operands.layouts[side as usize], index));
    if gathered.is_some_and(|(layout, _)| !matches!(layout.address, Address::Given(_))) {
        refuse!(Argument, "the rows of a gathered operand must start at multiples of {ALIGNMENT} bytes");
    }
    let wanted = wanted(&checked, &mut stager)?;

    let given = |index: usize| {
        let tensor = match (checked.inputs[index], &call.operands) {
            (Some(Argument::Number(number)), _) => return Err(*number as f32),
            (Some(Argument::Tensor(tensor)), _) | (None, Operands::Stored(tensor)) => tensor,
            (None, _) => unreachable!("an input that is read is present"),
        };
        Ok(Layout::of(
            tensor,
            Address::Given(tensor.data),
            plan.epilogue.formula.inputs[index].axes,
            call.options.pairs,
        ))
    };
    let written = |index: usize| {
        let tensor = &wanted[index].tensor;
        Layout::of(tensor, tensor.data, plan.epilogue.formula.outputs[index].axes, call.options.pairs)
    };
    let mut bindings = Bindings { operands, gathered, ..Bindings::default() };
    for stream in &plan.epilogue.aux {
        let layout = match stream.is_output {
            true => written(stream.index),
            false => given(stream.index).expect("only an input without axes is a number"),
        };
        bindings.streams.push(match plan.key.form {
            Form::Wgrad => stager.grouped(layout, stream.dtype, false, stream.is_output)?,
            _ => stager.mapped(layout, stream.dtype, false, stream.is_output)?,
        });
    }
    for (index, Wanted { name, tensor, quantized }) in wanted.iter().enumerate() {
        let Some((to, given)) = quantized else { continue };
        if plan.epilogue.quantized.stores.iter().any(|tray| tray.index == index) {
            bindings.trays.get_or_insert_with(Draft::default).destination(name, to, given.as_ref())?;
        } else {
            stager.converter(true).quantize(&Source::whole(name, tensor), to, given.as_ref())?;
        }
    }
    for &index in &plan.epilogue.broadcasts {
        bindings.vectors.push(match given(index) {
            Ok(layout) => Vector::Tensor(stager.paired(layout, false)?),
            Err(number) => Vector::Number(number),
        });
    }
    let mut rounds: Vec<Vec<_>> = Vec::new();
    for total in &plan.epilogue.reductions {
        let output = stager.paired(written(total.output), true)?;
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
        steps.push(Step::Main(Box::new(Main { kernel: kernel.clone(), shape, ends, bindings })));
    }
    for folds in rounds.iter().flat_map(|round| round.chunks(MAX_REDUCTIONS)) {
        steps.push(Step::Fold {
            kernel: gpu.kernels.helper(&gpu.device, Helper::SumSlots)?,
            folds: folds.to_vec(),
            ends,
            sizes: shape.sizes,
        });
    }
    steps.extend(after);
    Ok(Launch { gpu: gpu.clone(), steps, outputs, workspace_bytes: workspace.bytes })
}
