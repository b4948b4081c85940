//! Lowers a call: copies and conversions for tensors that its kernel cannot use as they lie, the kernel itself, and the
//! final reduce of its slots.

use super::convert::Source;
use super::legalize::Legalizer;
use super::quantized::{self, GivenScale};
use super::repack::Repacker;
use super::{Kernel, LoweredOp, Step, Target, operands, reduce};
use crate::call::{Argument, Checked, Operands};
use crate::codegen::abi::{Value, record};
use crate::codegen::layout::{Address, Layout};
use crate::codegen::parameters::{self, Argument as Field};
use crate::codegen::{Form, KernelKey, Shape};
use crate::program::Scatter;
use crate::quant::{Quantized, Recipe};
use crate::{Call, Reduce, Result, Tensor};

/// `outputs` are in the order of [`Call::outputs`].
pub fn lower(
    target: &Target,
    call: &Call<Address>,
    outputs: &[Address],
    scatter: Option<Scatter<Address>>,
) -> Result<LoweredOp> {
    let mut checked = Checked::new(call, target.environment)?;
    let key = match target.tuning {
        Some(tuning) => tuning.kernel_for(&mut checked)?,
        None => KernelKey::of(&checked, target.arch)?,
    };
    let kernel = Kernel::planned(&call.epilogue, key)?;
    let plan = kernel.plan.as_ref().expect("only a helper has no plan");
    let shape = Shape::new(plan, &checked, target.sms)?;
    let mut legalizer = Legalizer::new(plan, call.group_offsets.as_deref());

    let ends = call.offs.as_ref().map(|offs| legalizer.offsets(offs));
    let operands = operands::lower(&mut legalizer, &checked, &shape, ends)?;
    let outputs = destinations(&checked, &mut legalizer, outputs)?;
    let mut rounds = reduce::Rounds::new(scatter);
    let arguments = arguments(&checked, &mut legalizer, &outputs, &shape, &mut rounds)?;

    let Legalizer { repacker: Repacker { workspace, before: mut steps, after, .. }, group_indices, .. } = legalizer;
    let (sizes, Shape { col_tiles, col_sets, band, cluster, blocks, .. }) = (shape.sizes, shape);
    let problem = record! {
        ends, counter: Address::Counter, fault: Address::Fault,
        groups: sizes.groups, rows: sizes.rows, cols: sizes.cols, k: sizes.k,
        ranks: call.low_rank.as_ref().map_or(0, |factors| factors.rows.shape[1]),
        col_tiles, col_sets, band, cluster, group_indices: Value::from_iter(group_indices),
    };
    let main = (sizes.cols > 0).then_some((kernel, shape));
    steps.extend(main.map(|_| Step::Launch {
        kernel,
        blocks,
        cluster: plan.key.backend.launch_attributes(plan).clusters.then_some(cluster),
        parameters: kernel.pack(&[arguments, problem].into_iter().chain(operands).collect::<Vec<_>>()),
    }));
    steps.extend(rounds.steps(ends, &shape));
    steps.extend(after);
    Ok(LoweredOp { steps, workspace_bytes: workspace.bytes, main })
}

/// A wanted output, and where it goes.
struct Destination<'a> {
    name: &'a str,
    /// As the kernel writes it. One that is quantised afterwards lies in the workspace.
    tensor: Tensor<Address>,
    quantized: Option<(Quantized<Address>, Recipe, Option<GivenScale>)>,
}

fn destinations<'a>(
    checked: &Checked<'a, Address>,
    legalizer: &mut Legalizer,
    outputs: &[Address],
) -> Result<Vec<Destination<'a>>> {
    let (mut all, mut outputs) = (Vec::new(), outputs.iter());
    let mut placed = |layout: &Tensor<()>| layout.with_data(*outputs.next().expect("each output has an address"));
    for (index, (output, layout)) in checked.call.epilogue.outputs().iter().zip(&checked.outputs).enumerate() {
        let (name, Some(layout)) = (output.name.as_str(), layout) else { continue };
        let (Some(parts), Some(recipe)) = (&checked.quantized[index], checked.output_recipe(index)) else {
            all.push(Destination { name, tensor: placed(layout), quantized: None });
            continue;
        };
        let given = match checked.tensor_scale(index) {
            Some(Argument::Tensor(tensor)) => {
                Some(GivenScale::Tensor(legalizer.float(&tensor.with_data(*tensor.data))))
            }
            Some(Argument::Number(number)) => {
                parts.format.check_tensor_scale(output.tensor_scale.as_deref().unwrap_or_default(), number as f32)?;
                Some(GivenScale::Number(number as f32))
            }
            None => None,
        };
        let to = parts.try_map("", &mut |_, part| Ok(placed(part)))?;
        let is_fused = legalizer.plan.epilogue.quantized.stores.iter().any(|store| store.index == all.len());
        let tensor = layout.with_data(if is_fused { to.values.data } else { legalizer.workspace.take(layout.span()) });
        all.push(Destination { name, tensor, quantized: Some((to, recipe, given)) });
    }
    Ok(all)
}

/// The kernel's `Arguments`.
fn arguments(
    checked: &Checked<Address>,
    legalizer: &mut Legalizer,
    outputs: &[Destination],
    shape: &Shape,
    rounds: &mut reduce::Rounds,
) -> Result<Value> {
    let (plan, pairs) = (legalizer.plan, checked.call.options.pairs);
    let (epilogue, formula) = (&plan.epilogue, &plan.epilogue.formula);
    let read = |index: usize| match (checked.inputs[index], &checked.call.operands) {
        (Some(&Argument::Number(number)), _) => Err(number as f32),
        (Some(Argument::Tensor(tensor)), _) | (None, Operands::Stored(tensor)) => {
            Ok(Layout::of(tensor, formula.inputs[index].axes, pairs))
        }
        (None, _) => unreachable!("an input that is read is present"),
    };
    let written = |index: usize| Layout::of(&outputs[index].tensor, formula.outputs[index].axes, pairs);

    let aux = epilogue.aux.iter().map(|aux| {
        let layout = if aux.is_output { written(aux.index) } else { read(aux.index).expect("a number has no axes") };
        match plan.key.form {
            Form::Wgrad => legalizer.grouped(layout, aux.dtype, false, aux.is_output),
            _ => legalizer.mapped(layout, aux.dtype, false, aux.is_output),
        }
    });
    let aux: Vec<_> = aux.collect();
    for (index, Destination { name, tensor, quantized }) in outputs.iter().enumerate() {
        if let Some((to, recipe, given)) =
            quantized.as_ref().filter(|_| epilogue.quantized.stores.iter().all(|store| store.index != index))
        {
            legalizer.converter(true).quantize(&Source::whole(name, tensor, *recipe), to, given.as_ref())?;
        }
    }

    let mut fields = Vec::new();
    for (name, field) in parameters::argument_fields(plan) {
        let value = match field {
            Field::AuxMap(at) => plan.key.backend.aux_descriptor(&aux[at]),
            Field::AuxMemory(at) => {
                record! { data: aux[at].address, pitch: aux[at].line.stride * aux[at].dtype.size() }
            }
            Field::Destination(at) => {
                let Destination { name, quantized, .. } = &outputs[epilogue.quantized.stores[at].index];
                let (to, recipe, given) = quantized.as_ref().expect("the kernel quantises only what has a format");
                quantized::destination(name, to, *recipe, given.as_ref())?
            }
            Field::Broadcast(at) => match read(epilogue.broadcasts[at]).map(|layout| legalizer.paired(layout, false)) {
                Ok(Layout { address, line, col, .. }) => {
                    record! { data: address, along: line.stride, across: col.stride, number: 0f32 }
                }
                Err(number) => record! { data: None, along: 0u32, across: 0u32, number },
            },
            Field::Reduction(at) => {
                let reduced = &epilogue.reductions[at];
                let output = legalizer.paired(written(reduced.output), true);
                rounds.add(reduced, plan.reduce().unwrap_or(Reduce::Slots), shape, &output, legalizer).into()
            }
            Field::Random => operands::random(checked.call),
            Field::LowRank => operands::low_rank(legalizer, checked)?,
        };
        fields.push((name, value));
    }
    fields.extend([("trace".to_owned(), Address::Trace(0).into()), ("log".to_owned(), Address::Trace(1).into())]);
    Ok(Value::Record(fields))
}
