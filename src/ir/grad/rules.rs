//! The derivative of every operation. Kinks and ties follow PyTorch.

use std::cell::RefCell;
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use crate::ir::{Graph, Op, Value};

/// What `y = op(a, b, c)` passes to each operand when its own gradient is `g`. An operand past the end of the list,
/// or with `None`, gets nothing.
///
/// Each entry has `g` as its leftmost factor, so that [`sum`](super::terms::sum) can find what two terms share.
#[rustfmt::skip]
fn table<'g>(op: Op, g: Term<'g>, y: Term<'g>, [a, b, c]: [Term<'g>; 3]) -> Vec<Option<Term<'g>>> {
    use Op::*;
    let n = |number: f64| g.constant(number);
    let all = |terms: &[Term<'g>]| terms.iter().copied().map(Some).collect();
    let tied = || a.with(Equal, b).select(g * n(0.5), g);
    match op {
        Add       => all(&[g, g]),
        Sub       => all(&[g, -g]),
        Mul       => all(&[g * b, g * a]),
        Div       => all(&[g / b, -(g * y / b)]),
        Neg       => all(&[-g]),
        Pow       => all(&[(g * b * a.with(Pow, b - n(1.0))).unless(b.with(Equal, n(0.0))),
                           g * (y * a.then(Log)).unless(a.with(Equal, n(0.0)).with(And, b.with(AtLeast, n(0.0))))]),
        Abs       => all(&[g * (a.with(Greater, n(0.0)) - a.with(Less, n(0.0)))]),
        Min       => all(&[tied().unless(a.with(Greater, b)), tied().unless(a.with(Less, b))]),
        Max       => all(&[tied().unless(a.with(Less, b)), tied().unless(a.with(Greater, b))]),
        Clamp     => all(&[g.only_if(a.with(AtLeast, b).with(And, a.with(AtMost, c))),
                           g.only_if(a.with(Less, b).with(And, b.with(Less, c))),
                           g.only_if(a.with(Greater, c).with(Or, c.with(Less, b)))]),
        Relu      => all(&[g.unless(y.with(AtMost, n(0.0)))]),
        Exp       => all(&[g * y]),
        Exp2      => all(&[g * y * n(LN_2)]),
        Expm1     => all(&[g * (y + n(1.0))]),
        Log       => all(&[g / a]),
        Log2      => all(&[g * n(LOG2_E) / a]),
        Log1p     => all(&[g / (a + n(1.0))]),
        Sqrt      => all(&[g * n(0.5) / y]),
        Rsqrt     => all(&[g * n(-0.5) * y.with(Pow, n(3.0))]),
        Sin       => all(&[g * a.then(Cos)]),
        Cos       => all(&[-(g * a.then(Sin))]),
        Atan      => all(&[g / (n(1.0) + a * a)]),
        Tanh      => all(&[g * (n(1.0) - y * y)]),
        Erf       => all(&[g * n(FRAC_2_SQRT_PI) * (-(a * a)).then(Exp)]),
        Sigmoid   => all(&[g * y * (n(1.0) - y)]),
        Surrogate => vec![None, Some(g)],
        // Each branch gets all of it, under a guard: see `terms`.
        Where     => vec![None, Some(g), Some(g)],
        // Here `g` has been summed over the row: see `terms::over_row`. Tied maxima share it.
        RowSum    => all(&[g]),
        RowMax    => all(&[g / a.with(Equal, y).then(RowSum) * a.with(Equal, y)]),
        ToBf16 | ToF16 | ToE4m3 | ToE5m2 | ToE2m1 | AsBf16 | AsF16 => all(&[g]),
        Floor | Round | Or | And | Not | Less | AtMost | Greater | AtLeast | Equal | Unequal => vec![],
    }
}

/// Applies the table to the node `result`, whose gradient is `gradient`.
pub fn partials(graph: &mut Graph, op: Op, result: Value, gradient: Value) -> Vec<Option<Value>> {
    let operands = graph.operands(result).to_vec();
    let graph = RefCell::new(graph);
    let term = |value| Term { graph: &graph, value };
    let operands = std::array::from_fn(|i| term(operands[i.min(operands.len() - 1)]));
    table(op, term(gradient), term(result), operands).into_iter().map(|term| Some(term?.value)).collect()
}

/// A value with operators, so that the table reads as mathematics.
#[derive(Clone, Copy)]
struct Term<'g> {
    graph: &'g dyn Builder,
    value: Value,
}

trait Builder {
    fn build(&self, step: &dyn Fn(&mut Graph) -> Value) -> Value;
}

impl Builder for RefCell<&mut Graph> {
    fn build(&self, step: &dyn Fn(&mut Graph) -> Value) -> Value {
        step(&mut self.borrow_mut())
    }
}

impl Term<'_> {
    fn apply(self, op: Op, operands: &[Value]) -> Self {
        Self { value: self.graph.build(&|graph| graph.apply(op, operands)), ..self }
    }

    fn constant(self, number: f64) -> Self {
        Self { value: self.graph.build(&|graph| graph.constant(number)), ..self }
    }

    fn then(self, op: Op) -> Self {
        self.apply(op, &[self.value])
    }

    fn with(self, op: Op, other: Self) -> Self {
        self.apply(op, &[self.value, other.value])
    }

    fn select(self, yes: Self, no: Self) -> Self {
        self.apply(Op::Where, &[self.value, yes.value, no.value])
    }

    fn only_if(self, test: Self) -> Self {
        test.select(self, self.constant(0.0))
    }

    fn unless(self, test: Self) -> Self {
        test.select(self.constant(0.0), self)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl std::ops::$name for Term<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with(Op::$name, other)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.then(Op::Neg)
    }
}
