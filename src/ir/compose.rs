//! Wraps an activation in what a training step adds to it.

use super::{Along, Axes, Formula, Input, Node, Op, Output};

impl Formula {
    /// `prob * self(acc + bias1)`, where `prob` weights the first output alone. The two new inputs come last.
    pub fn expert(&self) -> Self {
        let (product, first_new) = (self.inputs[0].axes, self.inputs.len());
        let bias_axes = Axes { along: Along::Group, ..product };
        let prob_axes = Axes { along: Along::Row, ..Axes::default() };
        let mut expert = self.rewritten(|graph, node| {
            let Node::Input { index: 0, half } = *node else { return None };
            let operands = [graph.input(0, half, product), graph.input(first_new, half, bias_axes)];
            Some(graph.apply(Op::Add, &operands))
        });
        let prob = expert.graph.input(first_new + 1, 0, prob_axes);
        for value in &mut expert.outputs[0].values {
            *value = expert.graph.apply(Op::Mul, &[prob, *value]);
        }
        let mut names = self.names();
        expert.inputs.push(Input { name: names.fresh("bias1"), axes: bias_axes, default: Some(0.0) });
        expert.inputs.push(Input { name: names.fresh("prob"), axes: prob_axes, default: Some(1.0) });
        expert
    }

    /// The same with the product as a last output, for the backward pass to read.
    pub fn keeping_product(&self) -> Self {
        let (mut keeping, axes) = (self.clone(), self.inputs[0].axes);
        let values = (0..axes.halves()).map(|half| keeping.graph.input(0, half, axes)).collect();
        keeping.outputs.push(Output::new(self.names().fresh("product"), axes, None, values));
        keeping
    }
}
