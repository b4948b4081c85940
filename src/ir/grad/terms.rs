//! Adds up the terms that reach one value on the way back.
//!
//! The branch that `where` did not take must give 0, even if its own derivative is infinite. So a term is not zeroed
//! when it enters a branch. It carries a *guard* through the branch's arithmetic, and is zeroed as late as possible.

use crate::ir::{Across, Graph, Node, Op, Value};

/// Products longer than this are not taken apart, which keeps the whole pass linear.
const MAX_FACTORS: usize = 12;

/// A condition of `where`, and the outcome under which a term counts.
pub type Test = (Value, bool);

#[derive(Clone, Debug)]
pub struct Guarded {
    pub value: Value,
    /// The term is 0 unless all of these hold.
    pub guard: Vec<Test>,
}

impl Guarded {
    /// The value with its guard applied.
    pub fn settle(&self, graph: &mut Graph) -> Value {
        select(graph, self.value, &self.guard)
    }

    /// Adds a test. A long guard is folded into a single one.
    pub fn under(mut self, graph: &mut Graph, test: Test) -> Self {
        self.guard.push(test);
        if self.guard.len() > MAX_FACTORS {
            self.guard = vec![(conjunction(graph, &self.guard), true)];
        }
        self
    }
}

/// Puts `term` among the others that reach a value. It joins at once only a term from the same branch or from the
/// opposite one, so that each `where` on the way forward is one `where` on the way back.
pub fn gather(graph: &mut Graph, forward: usize, terms: &mut Vec<Guarded>, mut term: Guarded) {
    let joins = |a: &[Test], b: &[Test]| match (a.split_last(), b.split_last()) {
        (Some((a_last, a_rest)), Some((b_last, b_rest))) => a_last.0 == b_last.0 && a_rest == b_rest,
        (a, b) => a == b,
    };
    while let Some(at) = terms.iter().position(|other| terms.len() >= MAX_FACTORS || joins(&other.guard, &term.guard)) {
        term = sum(graph, forward, terms.remove(at), term);
    }
    terms.push(term);
}

/// `a + b`. Nodes from `forward` on belong to the backward pass.
pub fn sum(graph: &mut Graph, forward: usize, a: Guarded, b: Guarded) -> Guarded {
    let (mut guard, only_a): (Vec<_>, Vec<_>) = a.guard.iter().partition(|test| b.guard.contains(test));
    let only_b: Vec<_> = b.guard.iter().copied().filter(|test| !guard.contains(test)).collect();
    let value = match (&only_a[..], &only_b[..]) {
        (&[(condition, outcome)], &[other]) if other == (condition, !outcome) => {
            let (yes, no) = if outcome { (a.value, b.value) } else { (b.value, a.value) };
            graph.apply(Op::Where, &[condition, yes, no])
        }
        _ => {
            if !only_a.is_empty() && !only_b.is_empty() {
                let either = [conjunction(graph, &only_a), conjunction(graph, &only_b)];
                guard.push((graph.apply(Op::Or, &either), true));
            }
            let (a, b) = (select(graph, a.value, &only_a), select(graph, b.value, &only_b));
            factored_sum(graph, forward, a, b)
        }
    };
    Guarded { value, guard }
}

/// The gradient of a row statistic: the sum of what each column passes back to it.
pub fn over_row(
    graph: &mut Graph,
    forward: usize,
    Guarded { mut value, guard }: Guarded,
    differentiable: bool,
) -> Guarded {
    // Factors that are the same in every column are applied to the sum, once a row.
    let mut outer = Vec::new();
    while let Node::Apply(op @ (Op::Mul | Op::Div | Op::Neg), operands) = &graph[value]
        && value.index() >= forward
        && operands[1..].iter().all(|&factor| graph.axes(factor).across == Across::None)
    {
        outer.push((*op, operands.clone()));
        value = operands[0];
    }
    let terms = select(graph, value, &guard);
    let total = if graph.axes(terms).across == Across::None {
        let operands = [terms, graph.cols()];
        graph.apply(Op::Mul, &operands)
    } else {
        graph.apply(Op::RowSum, &[terms])
    };
    // If no column took the branch, the statistic's own derivative must not count either.
    // A sum of 0 shows that at no cost, but would hide the derivative with respect to a gradient that is 0.
    let guard = Vec::from_iter((!guard.is_empty()).then(|| {
        let operands = [if differentiable { columns_under(graph, &guard) } else { total }, graph.constant(0.0)];
        (graph.apply(Op::Unequal, &operands), true)
    }));
    let value = outer.into_iter().rfold(total, |product, (op, mut operands)| {
        operands[0] = product;
        graph.apply(op, &operands)
    });
    Guarded { value, guard }
}

/// A value that is 0 unless the guard holds in some column of the row.
fn columns_under(graph: &mut Graph, guard: &[Test]) -> Value {
    let one = graph.constant(1.0);
    let holds = select(graph, one, guard);
    if graph.axes(holds).across == Across::None { holds } else { graph.apply(Op::RowSum, &[holds]) }
}

fn select(graph: &mut Graph, value: Value, guard: &[Test]) -> Value {
    let zero = graph.constant(0.0);
    guard.iter().rev().fold(value, |value, &(condition, outcome)| {
        graph.apply(Op::Where, &if outcome { [condition, value, zero] } else { [condition, zero, value] })
    })
}

fn conjunction(graph: &mut Graph, tests: &[Test]) -> Value {
    let tests = tests.iter().map(|&(test, outcome)| if outcome { test } else { graph.apply(Op::Not, &[test]) });
    let tests: Vec<_> = tests.collect();
    combine(graph, Op::And, &tests)
}

/// `p*q + p*r` as `p * (q + r)`. This is what turns the two paths through `x * sigmoid(x)` into the
/// `g * s * (1 + x * (1 - s))` that a person would write.
fn factored_sum(graph: &mut Graph, forward: usize, a: Value, b: Value) -> Value {
    let mut only_b = factors(graph, forward, b);
    let (mut shared, only_a): (Vec<_>, Vec<_>) = factors(graph, forward, a)
        .into_iter()
        .partition(|factor| only_b.iter().position(|other| other == factor).map(|at| only_b.remove(at)).is_some());
    if shared.is_empty() {
        // The graph turns `b + -a` into a difference.
        let operands = if graph.applied::<1>(Op::Neg, a).is_some() { [b, a] } else { [a, b] };
        return graph.apply(Op::Add, &operands);
    }
    let rest = [combine(graph, Op::Mul, &only_a), combine(graph, Op::Mul, &only_b)];
    shared.push(graph.apply(Op::Add, &rest));
    combine(graph, Op::Mul, &shared)
}

/// The factors of a product that the backward pass built from left to right. A value of the forward pass is computed
/// anyway, so it stays whole.
fn factors(graph: &Graph, forward: usize, mut value: Value) -> Vec<Value> {
    let mut factors = Vec::new();
    while let Some([left, right]) = graph.applied(Op::Mul, value) {
        if value.index() < forward || graph.name(value).is_some() || factors.len() == MAX_FACTORS {
            break;
        }
        factors.push(right);
        value = left;
    }
    factors.push(value);
    factors.reverse();
    factors
}

/// The product or conjunction of the values; 1 if there are none.
fn combine(graph: &mut Graph, op: Op, values: &[Value]) -> Value {
    values.iter().copied().reduce(|a, b| graph.apply(op, &[a, b])).unwrap_or_else(|| graph.constant(1.0))
}
