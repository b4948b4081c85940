//! Finds the work that can leave the element loop, and weighs what stays.

use crate::ir::{Formula, Graph, Level, Node, Op, Value};

/// The values that the element loop reads but does not compute, by how often they change.
#[derive(Clone, Debug, Default)]
pub struct Hoisted {
    pub by_tile: Vec<Value>,
    pub by_col: Vec<Value>,
    pub by_row: Vec<Value>,
    /// The places of the `uniform()`s, each of which has a key for each row.
    pub draws: Vec<u32>,
    /// Roughly, the instructions that are left for each element.
    pub element_cost: u32,
    /// The most of the element loop's own values that are alive at once.
    pub element_width: u32,
}

impl Hoisted {
    pub fn of(formula: &Formula) -> Self {
        let (graph, mut hoisted) = (&formula.graph, Self { draws: formula.draws(), ..Self::default() });
        let order = graph.reachable_until(&formula.roots(), |value| !graph.axes(value).is_element());
        for &value in order.iter().filter(|&&value| graph.as_constant(value).is_none()) {
            match graph.axes(value).level() {
                Level::Tile => hoisted.by_tile.push(value),
                Level::Col => hoisted.by_col.push(value),
                Level::Row => hoisted.by_row.push(value),
                Level::Element => hoisted.element_cost += cost(graph, value),
            }
        }
        hoisted.element_width = width(graph, &order);
        hoisted
    }

    pub fn is_empty(&self) -> bool {
        self.by_tile.is_empty() && self.by_col.is_empty() && self.by_row.is_empty() && self.draws.is_empty()
    }

    /// The size of the kernel's `Hoisted`.
    pub fn bytes(&self, max_rows: u32, wg_cols: u32) -> u32 {
        let words = self.by_tile.len() as u32
            + self.by_col.len() as u32 * wg_cols
            + self.words_by_row() as u32 * max_rows.next_multiple_of(32);
        (4 * words).max(1).next_multiple_of(8)
    }

    pub fn words_by_row(&self) -> usize {
        self.by_row.len() + 2 * self.draws.len()
    }
}

/// Roughly, the instructions that one value takes.
pub fn cost(graph: &Graph, value: Value) -> u32 {
    let op = match graph[value] {
        Node::Apply(op, _) => op,
        Node::Uniform(_) => return 16,
        _ => return 0,
    };
    match op {
        Op::Neg | Op::Abs => 0,
        Op::Sigmoid | Op::Rsqrt | Op::Exp2 => 4,
        Op::Exp | Op::ToBf16 | Op::ToF16 | Op::ToE4m3 | Op::ToE5m2 | Op::ToE2m1 => 8,
        Op::Div | Op::Sqrt | Op::Tanh | Op::Log1p => 16,
        Op::Erf | Op::Expm1 | Op::Log | Op::Log2 | Op::Sin | Op::Cos | Op::Atan => 24,
        Op::Pow => 64,
        _ => 1,
    }
}

fn width(graph: &Graph, order: &[Value]) -> u32 {
    let (mut is_alive, mut alive, mut most) = (vec![false; graph.len()], 0u32, 0);
    for &value in order.iter().rev().filter(|&&value| graph.axes(value).is_element()) {
        alive -= u32::from(is_alive[value.index()]);
        for operand in graph.operands(value).iter().filter(|&&operand| graph.axes(operand).is_element()) {
            alive += u32::from(!std::mem::replace(&mut is_alive[operand.index()], true));
        }
        most = most.max(alive);
    }
    most
}
