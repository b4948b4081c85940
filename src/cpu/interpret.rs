//! Evaluates an epilogue over a stored product, a strip of columns at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::{View, chunks, formats, row_key, split_off};
use crate::call::{Argument, Checked};
use crate::ir::{Across, Along, Formula, Node, Output, Reduction, Value};
use crate::{Call, DType, Pairs, Result, Tensor};

/// Columns that each operation is applied to in one go.
const STRIP: usize = 256;

/// What one chunk of rows writes for an output.
enum Sink<'a> {
    /// The chunk's own rows of an output that has `row`.
    Rows(&'a mut [u8], DType),
    /// The chunk's share of a reduction over rows.
    Partial(Vec<f64>),
}

struct Interpreter<'a> {
    formula: Formula,
    order: Vec<Value>,
    arguments: Vec<Option<Argument<&'a [u8]>>>,
    cols: usize,
    pairs: Pairs,
    is_double: bool,
    call: &'a Call<&'a [u8]>,
}

pub fn run<'a>(
    checked: &Checked<&'a [u8]>,
    product: &View<'a>,
    groups: &[Range<usize>],
) -> Result<Vec<(String, Tensor)>> {
    let mut arguments: Vec<_> = checked.inputs.iter().map(|argument| argument.cloned()).collect();
    arguments[0] = Some(Argument::Tensor(product.clone()));
    for argument in arguments.iter_mut().flatten() {
        // A weight gradient's earlier value is contiguous, and read with its groups stacked.
        if let Argument::Tensor(tensor) = argument
            && let [groups, n, k] = tensor.shape[..]
        {
            *tensor = Tensor::new(tensor.data, tensor.dtype, &[groups * n, k]);
        }
    }
    let wanted = checked.wanted();
    let formula = checked.call.epilogue.formula().lower(&checked.present(), &wanted);
    let (order, is_double) = (formula.graph.reachable(&formula.roots()), checked.dtype == DType::F64);
    let (cols, pairs) = (checked.sizes.cols, checked.call.options.pairs);
    let interpreter = Interpreter { formula, order, arguments, cols, pairs, is_double, call: checked.call };

    let blank = checked.outputs.iter().flatten().map(|described| Tensor::zeros(described.dtype, &described.shape));
    let mut results = blank.collect::<Result<Vec<_>>>()?;
    interpreter.fill(groups, &mut results);

    let mut named = Vec::new();
    for (index, result) in (0..wanted.len()).filter(|&index| wanted[index]).zip(results) {
        named.extend(formats::output(checked, index, result)?);
    }
    Ok(named)
}

impl Interpreter<'_> {
    /// Elements that an output has for each row or group.
    fn width(&self, output: &Output) -> usize {
        if output.axes.across == Across::None { 1 } else { self.cols * output.axes.halves() }
    }

    /// A line of `output` on which nothing has fallen yet.
    fn blank(&self, output: &Output) -> Vec<f64> {
        vec![output.reduction.map_or(0.0, Reduction::identity); self.width(output)]
    }

    fn fill(&self, groups: &[Range<usize>], results: &mut [Tensor]) {
        let outputs = &self.formula.outputs;
        let mut unwritten: Vec<_> =
            results.iter_mut().map(|tensor| (tensor.data.as_mut_slice(), tensor.dtype)).collect();
        let mut tasks = Vec::new();
        for (group, rows) in groups.iter().enumerate().flat_map(|(g, rows)| chunks(rows.clone()).map(move |c| (g, c))) {
            let sinks = outputs.iter().zip(&mut unwritten).map(|(output, (bytes, dtype))| match output.axes.along {
                Along::Row => Sink::Rows(split_off(bytes, rows.len() * self.width(output) * dtype.size()), *dtype),
                _ => Sink::Partial(self.blank(output)),
            });
            tasks.push((group, rows.clone(), sinks.collect::<Vec<_>>()));
        }
        tasks.par_iter_mut().for_each(|(group, rows, sinks)| self.chunk(*group, rows.clone(), sinks));

        for (index, (output, (bytes, dtype))) in outputs.iter().zip(unwritten).enumerate() {
            let Some(reduction) = output.reduction.filter(|_| output.axes.along != Along::Row) else { continue };
            let mut totals = vec![reduction.identity(); bytes.len() / dtype.size()];
            for (group, _, sinks) in &tasks {
                let Sink::Partial(partial) = &sinks[index] else { continue };
                let first = if output.axes.along == Along::Group { group * partial.len() } else { 0 };
                for (total, &part) in totals[first..].iter_mut().zip(partial) {
                    *total = reduction.op().evaluate([*total, part, 0.0]);
                }
            }
            self.write(&totals, dtype, bytes);
        }
    }

    fn chunk(&self, group: usize, rows: Range<usize>, sinks: &mut [Sink]) {
        let (graph, outputs) = (&self.formula.graph, &self.formula.outputs);
        let mut registers = vec![Vec::new(); graph.len()];
        let mut lines: Vec<_> = outputs.iter().map(|output| self.blank(output)).collect();
        for row in rows.clone() {
            for strip in (0..self.cols).step_by(STRIP).map(|col| col..self.cols.min(col + STRIP)) {
                for &value in &self.order {
                    let mut register = std::mem::take(&mut registers[value.index()]);
                    let cols = if graph.axes(value).across == Across::None { 0..1 } else { strip.clone() };
                    register.clear();
                    self.evaluate(value, group, row, cols, &registers, &mut register);
                    registers[value.index()] = register;
                }
                for (output, line) in outputs.iter().zip(&mut lines) {
                    self.gather(output, &registers, strip.clone(), line);
                }
            }
            for ((output, line), sink) in outputs.iter().zip(&mut lines).zip(&mut *sinks) {
                if let Sink::Rows(bytes, dtype) = sink {
                    self.write(line, *dtype, split_off(bytes, line.len() * dtype.size()));
                    line.fill(output.reduction.map_or(0.0, Reduction::identity));
                }
            }
        }
        for (sink, line) in sinks.iter_mut().zip(lines) {
            if let Sink::Partial(partial) = sink {
                *partial = line;
            }
        }
    }

    fn evaluate(
        &self,
        value: Value,
        group: usize,
        row: usize,
        cols: Range<usize>,
        registers: &[Vec<f64>],
        to: &mut Vec<f64>,
    ) {
        match &self.formula.graph[value] {
            Node::Constant(bits) => to.push(f64::from_bits(*bits)),
            Node::Cols => to.push(self.cols as f64),
            &Node::Uniform(place) => {
                let key = row_key(self.call, place, row);
                to.extend(cols.map(|col| f64::from(key.uniform(col as u32))));
            }
            &Node::Input { index, half } => match &self.arguments[index] {
                Some(Argument::Tensor(tensor)) => {
                    let axes = self.formula.inputs[index].axes;
                    let (along, across) = axes.strides(&tensor.strides);
                    let first = along * if axes.along == Along::Row { row } else { group };
                    to.extend(cols.map(|col| tensor.at(first + across * self.position(axes.halves(), col, half))));
                }
                Some(Argument::Number(number)) => to.push(*number),
                None => unreachable!("lowering folds absent inputs away"),
            },
            Node::Apply(op, operands) => {
                let operands: [_; 3] = std::array::from_fn(|i| &registers[operands[i % operands.len()].index()]);
                to.extend((0..cols.len()).map(|i| op.evaluate(operands.map(|register| lane(register, i)))));
            }
        }
        to.iter_mut().for_each(|result| *result = self.round(*result));
    }

    /// Moves one strip of an output's values into its line.
    fn gather(&self, output: &Output, registers: &[Vec<f64>], strip: Range<usize>, line: &mut [f64]) {
        for (half, value) in output.values.iter().enumerate() {
            for (i, col) in strip.clone().enumerate() {
                let at =
                    if output.axes.across == Across::None { 0 } else { self.position(output.values.len(), col, half) };
                let new = lane(&registers[value.index()], i);
                line[at] = output.reduction.map_or(new, |reduction| reduction.op().evaluate([line[at], new, 0.0]));
            }
        }
    }

    fn position(&self, halves: usize, col: usize, half: usize) -> usize {
        if halves == 1 { col } else { self.pairs.position(self.cols, col, half) }
    }

    fn round(&self, value: f64) -> f64 {
        if self.is_double { value } else { (value as f32).into() }
    }

    fn write(&self, values: &[f64], dtype: DType, bytes: &mut [u8]) {
        for (&value, bytes) in values.iter().zip(bytes.chunks_exact_mut(dtype.size())) {
            dtype.write(self.round(value), bytes);
        }
    }
}

/// A value that does not vary by column has a register of one element.
fn lane(register: &[f64], index: usize) -> f64 {
    register[index.min(register.len() - 1)]
}
