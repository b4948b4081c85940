//! A graph that folds constants and shares equal subexpressions as it is built.

use std::collections::HashMap;

use super::{Across, Axes, Op};

/// A node of a [`Graph`]. Operands always come before their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The bits of an `f64`.
    Constant(u64),
    /// The number of columns.
    Cols,
    /// A random number for each element. It holds the place of its `uniform()` in the text, counted from 0.
    Uniform(u32),
    Input {
        index: usize,
        half: usize,
    },
    Apply(Op, Vec<Value>),
}

#[derive(Clone, Debug)]
struct Entry {
    node: Node,
    axes: Axes,
    name: Option<String>,
    line: u32,
    /// For a chain of `not`s, the value at its end and whether their number is odd. A chain may be very long.
    under_nots: Option<(Value, bool)>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    entries: Vec<Entry>,
    known: HashMap<Node, Value>,
    /// The line of the user's text that new values are put down to, or 0. Only the search for a NaN reads these.
    pub current_line: u32,
}

impl std::ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.entries[value.index()].node
    }
}

impl Graph {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// All that it has ever held, operands first.
    pub fn values(&self) -> impl Iterator<Item = Value> {
        (0..self.len() as u32).map(Value)
    }

    pub fn axes(&self, value: Value) -> Axes {
        self.entries[value.index()].axes
    }

    /// What the user called the value.
    pub fn name(&self, value: Value) -> Option<&str> {
        self.entries[value.index()].name.as_deref()
    }

    /// The line that first computes the value, or whose derivative it is part of.
    pub fn line(&self, value: Value) -> u32 {
        self.entries[value.index()].line
    }

    /// Names a value that has no name yet.
    pub fn suggest_name(&mut self, value: Value, name: &str) {
        self.entries[value.index()].name.get_or_insert_with(|| name.to_owned());
    }

    pub fn operands(&self, value: Value) -> &[Value] {
        match &self[value] {
            Node::Apply(_, operands) => operands,
            _ => &[],
        }
    }

    /// The operands of `value`, if it applies `op`.
    pub fn applied<const N: usize>(&self, op: Op, value: Value) -> Option<[Value; N]> {
        match &self[value] {
            Node::Apply(found, operands) if *found == op => operands.as_slice().try_into().ok(),
            _ => None,
        }
    }

    pub fn as_constant(&self, value: Value) -> Option<f64> {
        match self[value] {
            Node::Constant(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    /// Whether the value is always 1 or 0.
    pub fn is_test(&self, value: Value) -> bool {
        matches!(self[value], Node::Apply(op, _) if op.is_test())
    }

    pub fn constant(&mut self, number: f64) -> Value {
        let number = if number.is_nan() { f64::NAN } else { number };
        self.intern(Node::Constant(number.to_bits()), Axes::default())
    }

    pub fn cols(&mut self) -> Value {
        self.intern(Node::Cols, Axes::default())
    }

    pub fn uniform(&mut self, place: u32) -> Value {
        self.intern(Node::Uniform(place), Axes::ELEMENT)
    }

    /// One half of an input that has these axes.
    pub fn input(&mut self, index: usize, half: usize, axes: Axes) -> Value {
        self.intern(Node::Input { index, half }, Axes { across: axes.across.min(Across::Col), ..axes })
    }

    pub fn apply(&mut self, op: Op, operands: &[Value]) -> Value {
        debug_assert_eq!(operands.len(), op.arity());
        if op.statistic().is_some() {
            return self.intern(Node::Apply(op, operands.to_vec()), Axes::ROW);
        }
        if let Some(simpler) = self.simplify(op, operands) {
            return simpler;
        }
        let axes = operands.iter().fold(Axes::default(), |axes, &operand| axes.join(self.axes(operand)));
        self.intern(Node::Apply(op, operands.to_vec()), axes)
    }

    /// Only identities that hold for every operand, infinities and NaN included.
    fn simplify(&mut self, op: Op, operands: &[Value]) -> Option<Value> {
        let known: [_; 3] = std::array::from_fn(|i| operands.get(i).map_or(Some(0.0), |&v| self.as_constant(v)));
        if let [Some(a), Some(b), Some(c)] = known {
            return Some(self.constant(op.evaluate([a, b, c])));
        }
        let negated = |value| self.applied(Op::Neg, value).map(|[inner]| inner);
        match (op, operands, known) {
            (Op::Mul | Op::Div | Op::Pow, &[a, _], [_, Some(1.0), _]) => Some(a),
            (Op::Mul, &[_, a], [Some(1.0), ..]) => Some(a),
            (Op::Mul, &[a, _], [_, Some(-1.0), _]) | (Op::Mul, &[_, a], [Some(-1.0), ..]) => {
                Some(self.apply(Op::Neg, &[a]))
            }
            (Op::Mul, &[a, b], _) => self.known.get(&Node::Apply(Op::Mul, vec![b, a])).copied(),
            (Op::Pow, _, [_, Some(0.0), _]) => Some(self.constant(1.0)),
            (Op::Neg, &[a], _) => negated(a),
            (Op::Add, &[a, b], _) => negated(b).map(|b| self.apply(Op::Sub, &[a, b])),
            (Op::Sub, &[a, b], _) => negated(b).map(|b| self.apply(Op::Add, &[a, b])),
            (Op::Where, &[_, a, b], [Some(condition), ..]) => Some(if condition != 0.0 { a } else { b }),
            (Op::Where, &[_, a, b], _) if a == b => Some(a),
            (Op::Where, &[condition, a, b], _) => {
                let (plain, is_negated) = self.entries[condition.index()].under_nots?;
                Some(self.apply(Op::Where, &if is_negated { [plain, b, a] } else { [plain, a, b] }))
            }
            (Op::And | Op::Or, &[a, _], [_, Some(fixed), _]) | (Op::And | Op::Or, &[_, a], [Some(fixed), ..]) => {
                let decides = (fixed != 0.0) == (op == Op::Or);
                if decides { Some(self.constant(f64::from(op == Op::Or))) } else { self.is_test(a).then_some(a) }
            }
            (Op::And, &[above, below], _) => {
                // Between two bounds, an infinite one excludes only NaN, which the other excludes too.
                let ([a, low], [b, high]) = (self.applied(Op::AtLeast, above)?, self.applied(Op::AtMost, below)?);
                match (self.as_constant(low), self.as_constant(high)) {
                    (Some(f64::NEG_INFINITY), _) if a == b => Some(below),
                    (_, Some(f64::INFINITY)) if a == b => Some(above),
                    _ => None,
                }
            }
            (Op::Less, _, [_, Some(f64::NEG_INFINITY), _]) | (Op::Greater, _, [_, Some(f64::INFINITY), _]) => {
                Some(self.constant(0.0))
            }
            _ => None,
        }
    }

    fn intern(&mut self, node: Node, axes: Axes) -> Value {
        *self.known.entry(node).or_insert_with_key(|node| {
            let under_nots = match node {
                Node::Apply(Op::Not, operands) => {
                    let (plain, is_negated) =
                        self.entries[operands[0].index()].under_nots.unwrap_or((operands[0], false));
                    Some((plain, !is_negated))
                }
                _ => None,
            };
            self.entries.push(Entry { node: node.clone(), axes, name: None, line: self.current_line, under_nots });
            Value(self.entries.len() as u32 - 1)
        })
    }

    /// The roots and all that they depend on, operands first.
    pub fn reachable(&self, roots: &[Value]) -> Vec<Value> {
        self.reachable_until(roots, |_| false)
    }

    /// The same, without looking behind the values for which `stop` holds. The order is that of a depth-first walk
    /// from the roots, so it depends on the graph's shape and not on how it was built.
    pub fn reachable_until(&self, roots: &[Value], stop: impl Fn(Value) -> bool) -> Vec<Value> {
        let (mut seen, mut order) = (vec![false; self.len()], Vec::new());
        let mut stack: Vec<_> = roots.iter().rev().map(|&root| (root, false)).collect();
        while let Some((value, expanded)) = stack.pop() {
            if expanded {
                order.push(value);
            } else if !std::mem::replace(&mut seen[value.index()], true) {
                stack.push((value, true));
                if !stop(value) {
                    stack.extend(self.operands(value).iter().rev().map(|&operand| (operand, false)));
                }
            }
        }
        order
    }

    /// Copies what the roots depend on into a new graph, and updates them. `rule` is given each node, with its
    /// operands already copied, and may return something else to stand for it. Names and lines carry over.
    pub fn rewrite<'a>(
        &self,
        roots: impl IntoIterator<Item = &'a mut Value>,
        mut rule: impl FnMut(&mut Self, &Node) -> Option<Value>,
    ) -> Self {
        let roots: Vec<_> = roots.into_iter().collect();
        let (mut graph, mut copies) = (Self::default(), vec![Value(0); self.len()]);
        for value in self.reachable(&roots.iter().map(|root| **root).collect::<Vec<_>>()) {
            let node = match &self[value] {
                Node::Apply(op, operands) => Node::Apply(*op, operands.iter().map(|v| copies[v.index()]).collect()),
                leaf => leaf.clone(),
            };
            graph.current_line = self.line(value);
            let copy = rule(&mut graph, &node).unwrap_or_else(|| match node {
                Node::Apply(op, operands) => graph.apply(op, &operands),
                leaf => graph.intern(leaf, self.axes(value)),
            });
            if let Some(name) = self.name(value) {
                graph.suggest_name(copy, name);
            }
            copies[value.index()] = copy;
        }
        for root in roots {
            *root = copies[root.index()];
        }
        graph.current_line = 0;
        graph
    }
}
