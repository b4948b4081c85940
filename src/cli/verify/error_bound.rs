//! How far the GPU's arithmetic may move each output, worked out by the CPU as further outputs of the same call.

use std::collections::HashMap;

use super::compare::mapped;
use crate::call::Checked;
use crate::common::environment::Environment;
use crate::ir::{Graph, Node, Op, Value};
use crate::{Call, DType, Input, Output, Reduction, Result, Tensor, cpu};

/// What float32 arithmetic may differ by, as a share of the size of its terms: the GPU's functions are good to a few
/// units in the last place, and its sums are grouped differently.
pub const ARITHMETIC: f64 = 1.0 / 65536.0;

/// The same for a product on Hopper's FP8 tensor cores, which keep about 13 bits inside each run of 128 along k.
const FP8_PRODUCT: f64 = 1.0 / 2048.0;

const BF16_STEP: f64 = 1.0 / 128.0;

type HostCall = Call<Vec<u8>>;

/// Adds error bounds to the outputs of a call on plain operands. For each of the `wanted` outputs, it gives the name of
/// the output that holds its bound, if it has one: a `sum` does, and so does any value of a low-precision product.
pub fn add(mut call: HostCall, wanted: &[&Output]) -> Result<(HostCall, Vec<Option<String>>)> {
    let (mut formula, format) =
        (call.epilogue.formula().clone(), Checked::new(&call, Environment::default())?.formats[0]);
    let (mut names, mut moved) = (formula.names(), Vec::new());
    if let Some(format) = format {
        let (index, axes, name) = (formula.inputs.len(), formula.inputs[0].axes, names.fresh("magnitudes"));
        // A product that is stored for a later stage may round the other way, and its statistics move about as far.
        let stored = if formula.has_statistics() { 2.0 * BF16_STEP } else { 0.0 };
        let (order, graph) = (formula.graph.reachable(&formula.roots()), &mut formula.graph);
        for (half, sign) in (0..axes.halves()).flat_map(|half| [(half, 1.0), (half, -1.0)]) {
            let share = graph.constant(sign * (stored + if format.is_promoted() { FP8_PRODUCT } else { ARITHMETIC }));
            let (product, magnitudes) = (graph.input(0, half, axes), graph.input(index, half, axes));
            let error = graph.apply(Op::Mul, &[share, magnitudes]);
            let off = graph.apply(Op::Add, &[product, error]);
            moved.push(substituted(graph, &order, product, off));
        }
        let magnitudes = magnitudes(&call)?;
        call = call.input(&name, magnitudes);
        formula.inputs.push(Input { name, axes, default: None });
    }

    let mut bounds = Vec::new();
    for output in wanted {
        let is_sum = output.reduction == Some(Reduction::Sum);
        let values = output.values.iter().map(|&value| bound(&mut formula.graph, value, is_sum, &moved));
        let values = values.collect::<Option<_>>();
        bounds.push(values.map(|values| {
            let name = names.fresh("error_bound");
            formula.outputs.push(Output::new(name.clone(), output.axes, output.reduction, values));
            name
        }));
    }
    call.epilogue = call.epilogue.derived(formula);
    let call = wanted.iter().fold(call, |call, output| call.output(&output.name, None));
    Ok((bounds.iter().flatten().fold(call, |call, name| call.output(name, Some(DType::F32))), bounds))
}

/// How far `value` goes as each half of the product is `moved` up or down, which takes in any jump on the way. A term
/// of a sum adds a share of its own size.
fn bound(graph: &mut Graph, value: Value, is_term: bool, moved: &[HashMap<Value, Value>]) -> Option<Value> {
    let mut parts = Vec::new();
    if is_term {
        let operands = [graph.constant(ARITHMETIC), graph.apply(Op::Abs, &[value])];
        parts.push(graph.apply(Op::Mul, &operands));
    }
    for both_ways in moved.as_chunks::<2>().0 {
        let distances = both_ways.each_ref().map(|moved| {
            let difference = graph.apply(Op::Sub, &[moved[&value], value]);
            graph.apply(Op::Abs, &[difference])
        });
        parts.push(graph.apply(Op::Max, &distances));
    }
    parts.into_iter().reduce(|a, b| graph.apply(Op::Add, &[a, b]))
}

/// What each value in `order` becomes with `new` in place of the leaf `old`. Row statistics stay, or a norm would
/// hide a move that all of a row makes together.
fn substituted(graph: &mut Graph, order: &[Value], old: Value, new: Value) -> HashMap<Value, Value> {
    let mut copies = HashMap::new();
    for &value in order {
        let copy = match graph[value].clone() {
            Node::Apply(op, operands) if op.statistic().is_none() => {
                graph.apply(op, &operands.iter().map(|v| copies[v]).collect::<Vec<_>>())
            }
            _ if value == old => new,
            _ => value,
        };
        copies.insert(value, copy);
    }
    copies
}

/// For each element of the product, the sum of its terms' magnitudes.
fn magnitudes(call: &HostCall) -> Result<Tensor> {
    let mut absolute = call.try_map(|_, tensor| mapped(&tensor.view(), tensor.dtype, f64::abs))?;
    absolute.epilogue = call.epilogue.keeping_product();
    let product = absolute.epilogue.outputs()[call.epilogue.outputs().len()].name.clone();
    let mut outputs = cpu::run(&absolute.output(&product, Some(DType::F32)))?;
    Ok(outputs.remove(outputs.len() - 1).1)
}
