//! Wraps an activation in what a training step adds to it.

use super::{Across, Along, Axes, Formula, Input, Node, Op, Output};

const BY_ROW: Axes = Axes { along: Along::Row, across: Across::None };

impl Formula {
    /// The input through which the formula takes each row's routing weight, if it declares one.
    pub fn routing_weight(&self) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == "prob" && input.axes == BY_ROW)
    }

    /// `prob * self(acc + bias1)`, where `prob` weights the first output alone. The new inputs come last. A formula
    /// with a routing weight of its own gets no second one.
    pub fn expert(&self) -> Self {
        let (product, first_new, mut names) = (self.inputs[0].axes, self.inputs.len(), self.names());
        let bias_axes = Axes { along: Along::Group, ..product };
        let mut expert = self.rewritten(|graph, node| {
            let Node::Input { index: 0, half } = *node else { return None };
            let operands = [graph.input(0, half, product), graph.input(first_new, half, bias_axes)];
            Some(graph.apply(Op::Add, &operands))
        });
        expert.inputs.push(Input { name: names.fresh("bias1"), axes: bias_axes, default: Some(0.0) });
        if self.routing_weight().is_none() {
            let prob = expert.graph.input(first_new + 1, 0, BY_ROW);
            for value in &mut expert.outputs[0].values {
                *value = expert.graph.apply(Op::Mul, &[prob, *value]);
            }
            expert.inputs.push(Input { name: names.fresh("prob"), axes: BY_ROW, default: Some(1.0) });
        }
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
