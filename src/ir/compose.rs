//! Wraps an activation in what a training step adds to it.

use super::{Across, Along, Axes, Formula, Input, Node, Op, Output};

impl Formula {
    /// The input through which the formula takes each row's routing weight, if it declares one.
    pub fn routing_weight(&self) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == "prob" && input.axes == Axes::ROW)
    }

    /// `prob * self(acc + bias)`, where `prob` weights the first output alone. The new inputs come last. A formula
    /// with a routing weight of its own gets no second one.
    pub fn expert(&self, bias: &str) -> Self {
        let (product, first_new, mut names) = (self.inputs[0].axes, self.inputs.len(), self.names());
        let bias_axes = Axes { along: Along::Group, ..product };
        let mut expert = self.rewritten(|graph, node| {
            let Node::Input { index: 0, half } = *node else { return None };
            let operands = [graph.input(0, half, product), graph.input(first_new, half, bias_axes)];
            Some(graph.apply(Op::Add, &operands))
        });
        expert.inputs.push(Input { name: names.fresh(bias), axes: bias_axes, default: Some(0.0) });
        if self.routing_weight().is_none() {
            let prob = expert.graph.input(first_new + 1, 0, Axes::ROW);
            for value in &mut expert.outputs[0].values {
                *value = expert.graph.apply(Op::Mul, &[prob, *value]);
            }
            expert.inputs.push(Input { name: names.fresh("prob"), axes: Axes::ROW, default: Some(1.0) });
        }
        expert
    }

    /// The same with its routing weight optional, if leaving that out and weighting the first output afterwards comes to
    /// the same thing.
    pub fn unweighted(&self) -> Option<Self> {
        let Some(weight) = self.routing_weight() else { return Some(self.clone()) };
        // The power of the weight that each value is proportional to, if there is one.
        let mut powers = vec![Some(0i32); self.graph.len()];
        for value in self.graph.reachable(&self.roots()) {
            let of: Option<Vec<_>> = self.graph.operands(value).iter().map(|operand| powers[operand.index()]).collect();
            powers[value.index()] = of.and_then(|of| match (&self.graph[value], &of[..]) {
                (Node::Input { index, .. }, _) => Some((*index == weight).into()),
                (Node::Apply(Op::Mul, _), &[a, b]) => a.checked_add(b),
                (Node::Apply(Op::Div, _), &[a, 0]) | (Node::Apply(Op::Neg, _), &[a]) => Some(a),
                (Node::Apply(Op::Add | Op::Sub, _), &[a, b]) | (Node::Apply(Op::Where, _), &[0, a, b]) => {
                    (a == b).then_some(a)
                }
                _ => of.iter().all(|&power| power == 0).then_some(0),
            });
        }
        let mut outputs = self.outputs.iter().enumerate();
        outputs.all(|(at, output)| output.values.iter().all(|v| powers[v.index()] == Some((at == 0).into()))).then(
            || {
                let mut unweighted = self.clone();
                unweighted.inputs[weight].default = Some(1.0);
                unweighted
            },
        )
    }

    /// The same with its random numbers drawn at the places that follow those of `other`.
    pub fn drawing_after(&self, other: &Self) -> Self {
        let first = other.draws().last().map_or(0, |last| last + 1);
        self.rewritten(
            |graph, node| if let Node::Uniform(place) = node { Some(graph.uniform(first + place)) } else { None },
        )
    }

    /// The same where the product is only the second half of its pair. The first is one more input, at the end.
    pub fn with_gate_apart(&self) -> Self {
        let (gate, axes) = (self.inputs.len(), Axes { across: Across::Col, ..self.inputs[0].axes });
        let mut apart = self.rewritten(|graph, node| {
            let Node::Input { index: 0, half } = *node else { return None };
            Some(graph.input([gate, 0][half], 0, axes))
        });
        apart.inputs[0].axes = axes;
        apart.inputs.push(Input { name: self.names().fresh("gate"), axes, default: None });
        apart
    }

    /// The same with one more output at the end: what a bf16 tensor holds of the output with this index.
    pub fn repeating_as_bf16(&self, index: usize) -> Self {
        let (mut repeating, Output { name, axes, values, .. }) = (self.clone(), &self.outputs[index]);
        let values = values.iter().map(|&value| repeating.graph.apply(Op::AsBf16, &[value])).collect();
        repeating.outputs.push(Output::new(self.names().fresh(name), *axes, None, values));
        repeating
    }

    /// The same with the product as a last output, for the backward pass to read.
    pub fn keeping_product(&self) -> Self {
        let (mut keeping, axes) = (self.clone(), self.inputs[0].axes);
        let values = (0..axes.halves()).map(|half| keeping.graph.input(0, half, axes)).collect();
        keeping.outputs.push(Output::new(self.names().fresh("product"), axes, None, values));
        keeping
    }
}
