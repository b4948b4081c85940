//! Turns a formula into exactly the arithmetic that runs, on the CPU and the GPU alike.

use std::collections::HashSet;

use super::{Formula, Graph, Node, Op, Value};

impl Formula {
    /// Folds away the inputs that are not `present`, expands small powers, and keeps the `wanted` outputs. Inputs keep
    /// their indices.
    ///
    /// Each rewrite looks at a node and its operands alone, never at its users, so an output's bits cannot depend on
    /// which others there are. No product is fused with a sum: that would give it a second, unrounded value.
    pub fn lower(&self, present: &[bool], wanted: &[bool]) -> Self {
        let mut lowered = self.without_absent(present).rewritten(expand);
        let mut wanted = wanted.iter();
        lowered.outputs.retain(|_| wanted.next() == Some(&true));
        lowered
    }

    /// A copy in which `rule` has replaced nodes; see [`Graph::rewrite`].
    pub fn rewritten(&self, rule: impl FnMut(&mut Graph, &Node) -> Option<Value>) -> Self {
        let mut outputs = self.outputs.clone();
        let graph = self.graph.rewrite(outputs.iter_mut().flat_map(|output| &mut output.values), rule);
        Self { name: self.name.clone(), inputs: self.inputs.clone(), outputs, graph }
    }

    /// Replaces each input that was left out by its default. One that defaults to 0 takes the terms that it
    /// multiplies with it, even infinite ones: that is how a gradient that nobody supplies costs nothing.
    fn without_absent(&self, present: &[bool]) -> Self {
        // Such a zero stays a node of its own until all that it touches is gone, since a written 0 has no such power.
        let mut vanished = HashSet::new();
        let marked = self.rewritten(|graph, node| match *node {
            Node::Input { index, half } if !present[index] => match self.inputs[index].default? {
                0.0 => {
                    let leaf = graph.input(index, half, Default::default());
                    vanished.insert(leaf);
                    Some(leaf)
                }
                default => Some(graph.constant(default)),
            },
            Node::Apply(op, ref operands) => {
                let gone = |value: Value| vanished.contains(&value);
                let zero = |value: Value| gone(value) || graph.as_constant(value) == Some(0.0);
                match (op, operands.as_slice()) {
                    (Op::Mul | Op::Div | Op::Neg | Op::RowSum, &[a, ..]) if gone(a) => Some(a),
                    (Op::Mul, &[_, b]) if gone(b) => Some(b),
                    (Op::Add | Op::Sub, &[a, b]) if gone(b) => Some(a),
                    (Op::Add, &[a, b]) if gone(a) => Some(b),
                    (Op::Sub, &[a, b]) if gone(a) => Some(graph.apply(Op::Neg, &[b])),
                    (Op::Where, &[_, a, b]) if zero(a) && zero(b) => Some(if gone(a) { a } else { b }),
                    _ => None,
                }
            }
            _ => None,
        });
        marked.rewritten(|graph, node| {
            matches!(*node, Node::Input { index, .. } if !present[index]).then(|| graph.constant(0.0))
        })
    }
}

/// Spells operations with cheaper ones.
fn expand(graph: &mut Graph, node: &Node) -> Option<Value> {
    let Node::Apply(op, operands) = node else { return None };
    match (op, operands.as_slice()) {
        (Op::Surrogate, &[value, _]) => Some(value),
        (Op::Clamp, &[a, low, high]) => {
            let mut bound = |op, a, limit, none| match graph.as_constant(limit) == Some(none) {
                true => a,
                false => graph.apply(op, &[a, limit]),
            };
            let raised = bound(Op::Max, a, low, f64::NEG_INFINITY);
            Some(bound(Op::Min, raised, high, f64::INFINITY))
        }
        (Op::Div, &[a, b]) => {
            let divisor = graph.as_constant(b)? as f32;
            let exact = divisor.to_bits() << 9 == 0 && divisor.is_normal() && divisor.recip().is_normal();
            (exact && graph.as_constant(b) == Some(divisor.into())).then(|| {
                let reciprocal = graph.constant(divisor.recip().into());
                graph.apply(Op::Mul, &[a, reciprocal])
            })
        }
        (Op::Pow, &[base, exponent]) => match graph.as_constant(exponent)? {
            0.5 => Some(graph.apply(Op::Sqrt, &[base])),
            -0.5 => Some(graph.apply(Op::Rsqrt, &[base])),
            whole if whole.fract() == 0.0 && (1.0..=8.0).contains(&whole) => Some(power(graph, base, whole as u32)),
            whole @ (-1.0 | -2.0) => {
                let operands = [graph.constant(1.0), power(graph, base, -whole as u32)];
                Some(graph.apply(Op::Div, &operands))
            }
            _ => None,
        },
        _ => None,
    }
}

fn power(graph: &mut Graph, base: Value, exponent: u32) -> Value {
    if exponent == 1 {
        return base;
    }
    let root = power(graph, base, exponent / 2);
    let square = graph.apply(Op::Mul, &[root, root]);
    if exponent % 2 == 1 { graph.apply(Op::Mul, &[square, base]) } else { square }
}
