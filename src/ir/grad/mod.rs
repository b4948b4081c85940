//! Reverse-mode differentiation. The backward of an epilogue is an epilogue: the gradient of an input is an output
//! with that input's axes.
//!
//! The gradient of a value that lacks an axis is kept as each element's share of it. Those shares are summed where they
//! reach an input, or a row statistic.

mod constants;
mod rules;
mod terms;

use crate::ir::{Formula, Graph, Input, Node, Op, Output, Reduction, Value};
use terms::Guarded;

/// What takes the place of the product in a backward epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    /// The gradient of the first per-element output, if there is one. A GEMM can compute it in the same kernel.
    Gradient,
    /// The forward's product, so that the gradient of any output may be left out.
    Product,
}

/// A backward epilogue. Its outputs are the gradients of the forward's inputs, in their order.
pub struct Backward {
    pub formula: Formula,
    /// For each output of the forward, the input that takes its gradient, if it has one.
    pub seeds: Vec<Option<String>>,
    /// Names of the form `dNAME` that were taken, so that another had to be used.
    pub taken: Vec<String>,
}

/// Differentiates `forward`. With `rebuild`, its first output is computed again, as one more output at the end.
/// Gradients go straight through a format, and no output of the backward has one.
pub fn derive(forward: &Formula, lead: Lead, rebuild: bool) -> Backward {
    reverse(forward, lead, rebuild, false)
}

/// The same, with the first output computed again, for a backward that will itself be differentiated. It has the same
/// values, but keeps each `surrogate`, and no branch in it depends on a gradient.
#[cfg(feature = "python")]
pub fn derive_differentiable(forward: &Formula, lead: Lead) -> Backward {
    reverse(forward, lead, true, true)
}

fn reverse(forward: &Formula, lead: Lead, rebuild: bool, differentiable: bool) -> Backward {
    let (mut names, mut taken) = (forward.names(), Vec::new());
    let mut gradient_name = |name: &str| {
        let (wish, fresh) = (format!("d{name}"), names.fresh(&format!("d{name}")));
        taken.extend((fresh != wish).then_some(wish));
        fresh
    };

    let mut formula = Formula { name: format!("{}_grad", forward.name), outputs: Vec::new(), ..forward.clone() };
    let mut pass = Pass { gradients: vec![Vec::new(); forward.graph.len()], graph: &mut formula.graph };
    let (mut seeds, mut first) = (Vec::new(), None);
    for output in &forward.outputs {
        seeds.push(output.is_differentiable().then(|| {
            let (index, name) = (formula.inputs.len(), gradient_name(&output.name));
            let leads = lead == Lead::Gradient && output.axes.is_element() && *first.get_or_insert(index) == index;
            formula.inputs.push(Input { name: name.clone(), axes: output.axes, default: (!leads).then_some(0.0) });
            for (half, &value) in output.values.iter().enumerate() {
                let seed = pass.graph.input(index, half, output.axes);
                pass.add(value, Guarded { value: seed, guard: Vec::new() });
            }
            name
        }));
    }
    pass.run(&forward.roots(), differentiable);
    for (index, input) in forward.inputs.iter().enumerate() {
        let reduction = (!input.axes.is_element()).then_some(Reduction::Sum);
        let values = (0..input.axes.halves()).map(|half| pass.of_input(index, half, input)).collect();
        formula.outputs.push(Output::new(gradient_name(&input.name), input.axes, reduction, values));
    }
    constants::merge(&mut formula, forward.graph.len());
    if rebuild {
        formula.outputs.push(Output { format: None, tensor_scale: None, ..forward.outputs[0].clone() });
    }

    let formula = if differentiable { formula } else { without_proxies(&formula) };
    let formula = formula.with_only_needed_inputs(first.unwrap_or(0));
    let is_input = |name: &String| formula.inputs.iter().any(|input| input.name == *name);
    Backward { seeds: seeds.into_iter().map(|seed| seed.filter(is_input)).collect(), formula, taken }
}

struct Pass<'g> {
    graph: &'g mut Graph,
    /// For each value of the forward pass, the terms that have reached it.
    gradients: Vec<Vec<Guarded>>,
}

impl Pass<'_> {
    fn add(&mut self, to: Value, term: Guarded) {
        let forward = self.gradients.len();
        terms::gather(self.graph, forward, &mut self.gradients[to.index()], term);
    }

    /// The sum of all that reaches a value, once its users are done.
    fn total(&mut self, of: Value) -> Option<Guarded> {
        let forward = self.gradients.len();
        let terms = std::mem::take(self.gradients.get_mut(of.index())?);
        terms.into_iter().reduce(|a, b| terms::sum(self.graph, forward, a, b))
    }

    fn name(&mut self, gradient: Value, of: Value) {
        if let Some(name) = self.graph.name(of).map(|name| format!("d{name}")) {
            self.graph.suggest_name(gradient, &name);
        }
    }

    fn run(&mut self, roots: &[Value], differentiable: bool) {
        for value in self.graph.reachable(roots).into_iter().rev() {
            let Node::Apply(op, operands) = self.graph[value].clone() else { continue };
            self.graph.current_line = self.graph.line(value);
            let Some(mut total) = self.total(value) else { continue };
            if op.statistic().is_some() {
                total = terms::over_row(self.graph, self.gradients.len(), total, differentiable);
            }
            let Guarded { value: gradient, guard } = total;
            self.name(gradient, value);
            for (position, partial) in rules::partials(self.graph, op, value, gradient).into_iter().enumerate() {
                let Some(partial) = partial.filter(|_| self.graph.as_constant(operands[position]).is_none()) else {
                    continue;
                };
                let mut term = Guarded { value: partial, guard: guard.clone() };
                if op == Op::Where {
                    term = term.under(self.graph, (operands[0], position == 1));
                }
                self.add(operands[position], term);
            }
        }
    }

    fn of_input(&mut self, index: usize, half: usize, input: &Input) -> Value {
        let leaf = self.graph.input(index, half, input.axes);
        let Some(total) = self.total(leaf) else { return self.graph.constant(0.0) };
        let gradient = total.settle(self.graph);
        self.name(gradient, leaf);
        gradient
    }
}

fn without_proxies(formula: &Formula) -> Formula {
    formula.rewritten(|_, node| match node {
        Node::Apply(Op::Surrogate, operands) => Some(operands[0]),
        _ => None,
    })
}
