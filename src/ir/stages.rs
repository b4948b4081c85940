//! Splits a formula at its row statistics.
//!
//! A tile holds only part of a row, so a statistic is known only once a kernel has ended. Each *stage* but the last
//! gives, as `[row]` outputs, all statistics whose terms can be computed by then. The last gives the formula's outputs.
//! Every stage starts again from the product: arithmetic is cheaper than another tensor of that size.

use super::{Axes, Formula, Input, Node, Op, Output, Value};
use crate::DType;

/// A formula without its absent inputs, and its row statistics.
pub struct Stages {
    /// It has one more input in the place of each statistic.
    formula: Formula,
    statistics: Vec<Statistic>,
}

struct Statistic {
    /// The index of the input that stands for it.
    input: usize,
    /// What computes it.
    output: Output,
    /// The same for the same arithmetic on inputs of the same names, so a backward finds what its forward saved.
    fingerprint: String,
    /// The stages that must run before it is known. That is 0 if it is given.
    depth: usize,
}

impl Stages {
    /// The statistics whose fingerprints are `given` are not computed.
    pub fn new(formula: &Formula, present: &[bool], given: impl Fn(&str) -> bool) -> Self {
        let (own, mut found) = (formula.inputs.len(), Vec::new());
        let mut formula = formula.lower(present, &vec![true; formula.outputs.len()]).rewritten(|graph, node| {
            let Node::Apply(op, operands) = node else { return None };
            found.push((*op, op.statistic()?, operands[0]));
            Some(graph.input(own + found.len() - 1, 0, Axes::ROW))
        });

        let (graph, mut names, mut statistics) = (&formula.graph, formula.names(), Vec::new());
        let (mut hashes, mut depths) = (Vec::<blake3::Hash>::new(), Vec::<usize>::new());
        for value in graph.values() {
            let (hash, depth) = match graph[value] {
                Node::Input { index, .. } if index >= own => {
                    let (op, reduction, terms) = found[index - own];
                    let hash = hashed(op, &[terms], &hashes);
                    let fingerprint = hash.to_hex()[..16].to_owned();
                    let depth = if given(&fingerprint) { 0 } else { depths[terms.index()] + 1 };
                    let name = names.fresh(graph.name(value).unwrap_or(op.spelling()));
                    let output = Output::new(name, Axes::ROW, Some(reduction), vec![terms]);
                    statistics.push(Statistic { input: index, output, fingerprint, depth });
                    (hash, depth)
                }
                Node::Input { index, half } => {
                    (blake3::hash(format!("{}[{half}]", formula.inputs[index].name).as_bytes()), 0)
                }
                Node::Apply(op, ref operands) => {
                    (hashed(op, operands, &hashes), operands.iter().map(|v| depths[v.index()]).fold(0, usize::max))
                }
                ref leaf => (blake3::hash(format!("{leaf:?}").as_bytes()), 0),
            };
            hashes.push(hash);
            depths.push(depth);
        }
        let names = statistics.iter().map(|statistic| statistic.output.name.clone());
        formula.inputs.extend(names.map(|name| Input { name, axes: Axes::ROW, default: None }));
        Self { formula, statistics }
    }

    /// Whether any output needs a statistic that is not given.
    pub fn computes_statistics(&self) -> bool {
        self.statistics.iter().any(|statistic| statistic.depth > 0)
    }

    /// The fingerprint of the statistic that an input or output of a stage stands for, if it is one.
    pub fn fingerprint(&self, name: &str) -> Option<&str> {
        let statistic = self.statistics.iter().find(|statistic| statistic.output.name == name)?;
        Some(&statistic.fingerprint)
    }

    /// Whether this output of the formula is just the product.
    pub fn is_product(&self, output: usize) -> bool {
        let (Formula { inputs, outputs, graph, .. }, is_half) = (&self.formula, |half| Node::Input { index: 0, half });
        let Output { axes, values, .. } = &outputs[output];
        *axes == inputs[0].axes && values.iter().enumerate().all(|(half, &value)| graph[value] == is_half(half))
    }

    /// The stages that give the `wanted` outputs, in order.
    ///
    /// With a type to `store` the product in, the first stage has that as one more output, at the end. It also rounds the
    /// product that it reads itself, so that all stages see the same numbers.
    pub fn split(&self, wanted: &[bool], store: Option<DType>) -> Vec<Formula> {
        let outputs = self.formula.outputs.iter().zip(wanted).filter(|&(_, &wanted)| wanted);
        let mut stages = vec![self.stage(outputs.map(|(output, _)| output.clone()).collect())];
        let mut is_read = stages[0].reads();
        for depth in (1..=self.statistics.iter().map(|statistic| statistic.depth).max().unwrap_or(0)).rev() {
            let due = self.statistics.iter().filter(|statistic| statistic.depth == depth && is_read[statistic.input]);
            let stage = self.stage(due.map(|statistic| statistic.output.clone()).collect());
            is_read.iter_mut().zip(stage.reads()).for_each(|(is_read, here)| *is_read |= here);
            if !stage.outputs.is_empty() || depth == 1 && store.is_some() {
                stages.push(stage);
            }
        }
        stages.reverse();
        if let Some(dtype) = store {
            stages[0] = rounding_product(&stages[0], dtype).keeping_product();
        }
        let is_alone = stages.len() == 1;
        let named = stages.iter().zip(1..).map(|(stage, number)| Formula {
            name: if is_alone { stage.name.clone() } else { format!("{}_stage{number}", stage.name) },
            ..stage.with_only_needed_inputs(0)
        });
        named.collect()
    }

    fn stage(&self, outputs: Vec<Output>) -> Formula {
        Formula { outputs, ..self.formula.clone() }
    }
}

fn rounding_product(formula: &Formula, dtype: DType) -> Formula {
    let op = match dtype {
        DType::Bf16 => Op::AsBf16,
        DType::F16 => Op::AsF16,
        _ => return formula.clone(),
    };
    formula.rewritten(|graph, node| {
        let Node::Input { index: 0, half } = *node else { return None };
        let product = graph.input(0, half, formula.inputs[0].axes);
        Some(graph.apply(op, &[product]))
    })
}

/// The hash of an operation, from the `hashes` of earlier values.
fn hashed(op: Op, operands: &[Value], hashes: &[blake3::Hash]) -> blake3::Hash {
    let mut operands: Vec<_> = operands.iter().map(|operand| *hashes[operand.index()].as_bytes()).collect();
    // A graph keeps `a * b` or `b * a`, whichever it meets first.
    if op == Op::Mul {
        operands.sort_unstable();
    }
    blake3::Hasher::new().update(&[op as u8]).update(operands.as_flattened()).finalize()
}
