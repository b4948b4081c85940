//! Interprets a program, one operation after the other.

use std::borrow::Cow;

use super::View;
use crate::common::error::refuse;
use crate::program::{Bindings, BufferId, Combine, Op, Program, Route};
use crate::quant;
use crate::{DType, Result, Tensor};

/// Runs a program on arguments like those that it was built for, and gives its results.
///
/// The arguments are only read: the new value of one that the program writes follows the results, under its name.
pub fn execute<D: AsRef<[u8]>>(program: &Program, arguments: &Bindings<D>) -> Result<Bindings<Vec<u8>>> {
    program.check(arguments)?;
    let arguments = arguments.try_map(|name, tensor| Ok(tensor.readable(name)?.view()))?;
    let mut memory = Memory::after(program, arguments.tensors().map(|tensor| tensor.data))?;
    let mut results = program.results.clone();
    let is_written = |tensor: &Tensor<BufferId>| matches!(memory.0[tensor.data.0], Cow::Owned(_));
    results.0.extend(program.arguments.0.iter().filter(|(_, given)| given.tensors().any(is_written)).cloned());
    Ok(results.map(|tensor| memory.take(tensor)))
}

/// The bytes of each buffer.
pub struct Memory<'a>(Vec<Cow<'a, [u8]>>);

impl<'a> Memory<'a> {
    /// Runs a program on the bytes of its arguments.
    pub fn after(program: &Program, arguments: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let mut memory = Self(arguments.into_iter().map(Cow::Borrowed).collect());
        memory.0.resize(program.buffers.len(), Cow::default());
        for op in &program.ops {
            for (BufferId(buffer), written) in op.writes().into_iter().zip(memory.evaluate(op)?) {
                memory.0[buffer] = written.data.into();
            }
        }
        Ok(memory)
    }

    pub fn take(&mut self, tensor: &Tensor<BufferId>) -> Vec<u8> {
        std::mem::take(&mut self.0[tensor.data.0]).into_owned()
    }

    fn view(&self, tensor: &Tensor<BufferId>) -> View<'_> {
        tensor.with_data(&self.0[tensor.data.0][..])
    }

    /// What the operation writes, in order.
    fn evaluate(&self, op: &Op) -> Result<Vec<Tensor>> {
        Ok(match op {
            Op::Call { call, .. } => {
                let outputs = super::run_stage(&call.try_map(|_, tensor| Ok(self.view(tensor)))?)?;
                outputs.into_iter().map(|(_, output)| output).collect()
            }
            Op::Narrow(_) => unreachable!("only lowering for a GPU makes one"),
            Op::Route(route) => self.route(route)?,
            Op::Combine(combine) => vec![self.combine(combine)?],
            Op::Quantize { x, recipe, tensor_scale, transposed, .. } => {
                let (tensor_scale, mut parts) = (tensor_scale.as_ref().map(|scale| self.view(scale)), Vec::new());
                for x in [self.view(x)].into_iter().chain(transposed.as_ref().map(|_| self.view(x).transposed())) {
                    let quantized = quant::quantize_by(&x, *recipe, tensor_scale.as_ref())?;
                    parts.extend(quantized.into_parts("").map(|(_, part)| part));
                }
                parts
            }
            Op::Dequantize { from, to } => {
                vec![quant::dequantize(&from.try_map("", &mut |_, part| Ok(self.view(part)))?, to.dtype)?]
            }
        })
    }

    fn route(&self, route: &Route) -> Result<Vec<Tensor>> {
        let (groups, top, weights) = (route.offs.count(), route.ids.shape[1], self.view(&route.weights));
        let group = |id: f64| if (0.0..groups as f64).contains(&id) { id as usize } else { groups };
        let keys: Vec<_> = self.view(&route.ids).values().map(group).collect();
        let (mut choices, mut rows): (Vec<_>, _) = ((0..keys.len()).collect(), vec![0; keys.len()]);
        choices.sort_by_key(|&choice| keys[choice]);
        choices.iter().enumerate().for_each(|(row, &choice)| rows[choice] = row);
        let filled =
            |to: &Tensor<BufferId>, element: &dyn Fn(usize) -> f64| Tensor::from_fn(to.dtype, &to.shape, element);
        Ok(vec![
            filled(&route.offs, &|group| choices.partition_point(|&choice| keys[choice] <= group) as f64)?,
            filled(&route.prob, &|row| weights.at(weights.offset(choices[row])))?,
            filled(&route.tokens, &|row| (choices[row] / top) as f64)?,
            filled(&route.choices, &|row| choices[row] as f64)?,
            filled(&route.rows, &|choice| rows[choice] as f64)?,
        ])
    }

    fn combine(&self, combine: &Combine) -> Result<Tensor> {
        let (from, terms, width) = (&combine.from, combine.terms(), combine.to.shape[1]);
        let rows: Vec<_> = match &combine.index {
            Some(index) => self.view(index).values().map(|row| row as usize).collect(),
            None => (0..from.shape[0]).collect(),
        };
        if let Some(row) = rows.iter().find(|&&row| row >= from.shape[0]) {
            refuse!(
                Argument,
                "the routing names row {row} of {}; expected the one that the forward pass gave",
                from.shape[0]
            );
        }
        let sources: Vec<_> = [from].into_iter().chain(&combine.addend).map(|source| self.view(source)).collect();
        let add = |a: f64, b: f64| if from.dtype == DType::F64 { a + b } else { f64::from(a as f32 + b as f32) };
        Tensor::from_fn(combine.to.dtype, &combine.to.shape, |element| {
            let places = rows[element / width * terms..][..terms].iter();
            let places = places.map(|row| row * from.strides[0] + element % width * from.strides[1]);
            places.flat_map(|at| sources.iter().map(move |source| source.at(at))).reduce(add).unwrap_or(0.0)
        })
    }
}
