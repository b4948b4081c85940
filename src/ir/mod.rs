//! The checked form of an epilogue: a graph of scalar operations, evaluated at every (row, col).
//!
//! Pairs are gone by now. A `2*col` input is two leaves and a `2*col` output two values, so no later stage has a
//! rule for them.

mod axes;
mod compose;
pub mod grad;
mod graph;
pub mod listing;
mod lower;
mod nan;
mod op;
mod pairs;
mod print;
pub mod random;
mod stages;

pub use axes::{Across, Along, Axes, Level};
pub use graph::{Graph, Node, Value};
pub use op::{Binds, Op};
pub use stages::Stages;

use crate::DType;
use crate::common::words::word_enum;
use crate::quant::Format;

word_enum! {
    /// How the values that fall on one element of an output are combined.
    pub enum Reduction ("reduction") {
        /// Their sum; 0 if there are none.
        Sum = "sum",
        /// The largest, or NaN if any is; -inf if there are none.
        Amax = "amax",
    }
}

impl Reduction {
    pub(crate) fn op(self) -> Op {
        match self {
            Self::Sum => Op::Add,
            Self::Amax => Op::Max,
        }
    }

    pub(crate) fn identity(self) -> f64 {
        match self {
            Self::Sum => 0.0,
            Self::Amax => f64::NEG_INFINITY,
        }
    }
}

/// A parameter of an epilogue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// What it varies along.
    pub axes: Axes,
    /// Its value when it is left out, if it may be.
    pub default: Option<f64>,
}

/// A result of an epilogue.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// Its name.
    pub name: String,
    /// What it varies along.
    pub axes: Axes,
    /// The reduction that it is, if any.
    pub reduction: Option<Reduction>,
    /// The type that it is marked with, if any.
    pub dtype: Option<DType>,
    /// The low-precision format that it is marked with, if any.
    pub format: Option<Format>,
    /// The input that gives that format's tensor-wide scale, if any.
    pub tensor_scale: Option<String>,
    /// One for each half.
    pub(crate) values: Vec<Value>,
}

impl Output {
    /// One that is not marked with a type.
    pub(crate) fn new(name: String, axes: Axes, reduction: Option<Reduction>, values: Vec<Value>) -> Self {
        Self { name, axes, reduction, dtype: None, format: None, tensor_scale: None, values }
    }

    /// Its type when the operands have type `operands`, unless it is quantised.
    pub fn dtype_for(&self, operands: DType) -> DType {
        self.dtype.unwrap_or(if self.reduction.is_some() { operands.arithmetic() } else { operands })
    }

    /// Whether gradients flow back through it.
    pub fn is_differentiable(&self) -> bool {
        self.reduction != Some(Reduction::Amax)
    }
}

/// An epilogue's arithmetic. The first input is the product.
#[derive(Clone, Debug)]
pub struct Formula {
    pub name: String,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    pub graph: Graph,
}

impl Formula {
    /// The values of all outputs.
    pub fn roots(&self) -> Vec<Value> {
        self.outputs.iter().flat_map(|output| output.values.iter().copied()).collect()
    }

    /// For each input, whether an output's arithmetic reads it. Giving a tensor-wide scale does not count.
    pub fn reads(&self) -> Vec<bool> {
        let mut reads = vec![false; self.inputs.len()];
        for value in self.graph.reachable(&self.roots()) {
            if let Node::Input { index, .. } = self.graph[value] {
                reads[index] = true;
            }
        }
        reads
    }

    /// The places of the `uniform()`s that the outputs read, in ascending order.
    pub fn draws(&self) -> Vec<u32> {
        let nodes = self.graph.reachable(&self.roots()).into_iter().map(|value| &self.graph[value]);
        let mut places: Vec<_> =
            nodes.filter_map(|node| if let Node::Uniform(place) = node { Some(*place) } else { None }).collect();
        places.sort_unstable();
        places
    }

    /// Whether an output needs a row statistic.
    pub fn has_statistics(&self) -> bool {
        let is_statistic = |value| matches!(self.graph[value], Node::Apply(op, _) if op.statistic().is_some());
        self.graph.reachable(&self.roots()).into_iter().any(is_statistic)
    }

    /// Puts the input `first` in front, and drops the others that no output needs.
    pub fn with_only_needed_inputs(&self, first: usize) -> Self {
        let is_scale = |name| self.outputs.iter().any(|output| output.tensor_scale.as_ref() == Some(name));
        let needed = self.reads().into_iter().zip(&self.inputs).map(|(read, input)| read || is_scale(&input.name));
        let others = needed.enumerate().filter_map(|(index, needed)| (needed && index != first).then_some(index));
        let kept: Vec<_> = [first].into_iter().chain(others).collect();
        let renumbered = self.rewritten(|graph, node| {
            let Node::Input { index, half } = *node else { return None };
            Some(graph.input(kept.iter().position(|&old| old == index)?, half, self.inputs[index].axes))
        });
        Self { inputs: kept.iter().map(|&old| self.inputs[old].clone()).collect(), ..renumbered }
    }

    /// The names of the inputs and outputs.
    pub fn names(&self) -> listing::Names {
        let inputs = self.inputs.iter().map(|input| &input.name);
        inputs.chain(self.outputs.iter().map(|output| &output.name)).cloned().collect()
    }
}
