//! Writes a graph as assignments, for both the language and CUDA C.
//!
//! A value gets a line of its own if the user named it or several others use it. The rest is written in place.

use std::collections::HashMap;

use super::{Binds, Graph, Node, Op, Value};

/// An expression longer than this gets a line of its own.
const MAX_INLINE: usize = 64;

/// Hands out names that are not yet taken.
#[derive(Clone, Debug, Default)]
pub struct Names {
    /// Each taken name, with the last number that was put after it.
    taken: HashMap<String, usize>,
}

impl FromIterator<String> for Names {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        Self { taken: names.into_iter().map(|name| (name, 1)).collect() }
    }
}

impl Names {
    /// Takes `wish`, or else `wish` with a number after it.
    pub fn fresh(&mut self, wish: &str) -> String {
        let mut name = wish.to_owned();
        while self.taken.contains_key(&name) {
            let number = self.taken.entry(wish.to_owned()).or_default();
            *number += 1;
            name = format!("{wish}{number}");
        }
        self.taken.insert(name.clone(), 1);
        name
    }
}

/// The text of a value.
#[derive(Clone, Debug)]
pub struct Text {
    pub code: String,
    pub binds: Binds,
    /// Whether it is a truth value, which C must convert before arithmetic.
    pub is_test: bool,
}

impl Text {
    pub fn atom(code: impl Into<String>) -> Self {
        Self { code: code.into(), binds: Binds::Atom, is_test: false }
    }

    /// A number that is already written out.
    pub fn number(code: String) -> Self {
        Self { binds: if code.starts_with('-') { Binds::Sign } else { Binds::Atom }, code, is_test: false }
    }

    /// `name(operands)`, or the operands round or after the operator `name`, in as few brackets as keep them apart.
    pub fn operation(op: Op, name: &str, operands: &[Self]) -> Self {
        let binds = op.binds();
        let operand = |text: &Self, may_tie: bool| match text.binds > binds || text.binds == binds && may_tie {
            true => text.code.clone(),
            false => format!("({})", text.code),
        };
        if name.starts_with(char::is_alphabetic) && !op.is_test() {
            let operands: Vec<_> = operands.iter().map(|text| text.code.as_str()).collect();
            return Self::atom(format!("{name}({})", operands.join(", ")));
        }
        let code = match operands {
            [a, b] => {
                let to_the_left = !matches!(binds, Binds::Power | Binds::Comparison);
                format!("{} {name} {}", operand(a, to_the_left), operand(b, false))
            }
            _ => format!("{name}{}{}", if name == "not" { " " } else { "" }, operand(&operands[0], false)),
        };
        Self { code, binds, is_test: op.is_test() }
    }
}

/// How a language spells things.
pub trait Dialect {
    fn constant(&self, number: f64) -> Text;
    fn operation(&self, op: Op, operands: &[Text]) -> Text;
    /// A new variable, called `wish` if possible.
    fn variable(&mut self, wish: &str) -> String;
}

/// `name = text`
pub struct Line {
    pub name: String,
    pub text: Text,
}

/// Writes what the `roots` need. `known` must hold the text of every input and `cols` that they reach, and may
/// hold other values, which are then not written again. Afterwards it also holds the roots and the new lines.
pub fn list(graph: &Graph, roots: &[Value], known: &mut HashMap<Value, Text>, dialect: &mut impl Dialect) -> Vec<Line> {
    let mut order = graph.reachable_until(roots, |value| known.contains_key(&value));
    order.retain(|value| !known.contains_key(value));
    let mut uses = vec![0usize; graph.len()];
    for used in order.iter().flat_map(|&value| graph.operands(value)) {
        uses[used.index()] += 1;
    }
    let mut is_root = vec![false; graph.len()];
    for root in roots {
        uses[root.index()] += 1;
        is_root[root.index()] = true;
    }
    let mut lines = Vec::new();
    for value in order {
        let Node::Apply(op, operands) = &graph[value] else {
            known.extend(graph.as_constant(value).map(|number| (value, dialect.constant(number))));
            continue;
        };
        let mut text = dialect.operation(*op, &operands.iter().map(|v| known[v].clone()).collect::<Vec<_>>());
        let stands_out = graph.name(value).is_some() || text.code.len() > MAX_INLINE;
        if uses[value.index()] > 1 || stands_out && !is_root[value.index()] {
            let name = dialect.variable(graph.name(value).unwrap_or("t"));
            let variable = Text { is_test: text.is_test, ..Text::atom(&name) };
            lines.push(Line { name, text: std::mem::replace(&mut text, variable) });
        }
        known.insert(value, text);
    }
    lines
}

/// A float in the shortest form that reads back the same, with an exponent if it is very large or small.
pub fn shortest<F: std::fmt::Debug>(number: F) -> String {
    let text = format!("{number:?}");
    text.strip_suffix(".0").map_or_else(|| text.clone(), str::to_owned)
}
