//! Prints a formula as `.gt` text that parses back to the same formula.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::listing::{Dialect, Names, Text, list, shortest};
use super::{Binds, Formula, Graph, Input, Node, Op, Output, Value, pairs};
use crate::DType;
use crate::quant::Format;

/// A signature longer than this has an input on each line.
const MAX_WIDTH: usize = 116;

struct Language {
    names: Names,
    /// `inf`, unless an input or output hides it.
    infinity: &'static str,
}

impl Dialect for Language {
    fn constant(&self, number: f64) -> Text {
        match number.is_nan() {
            true => Text::atom("(0 / 0)"),
            false => Text::number(shortest(number).replace("inf", self.infinity)),
        }
    }

    fn operation(&self, op: Op, operands: &[Text]) -> Text {
        Text::operation(op, op.spelling(), operands)
    }

    fn variable(&mut self, wish: &str) -> String {
        self.names.fresh(wish)
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.axes)?;
        self.default.map_or(Ok(()), |default| write!(f, " = {}", shortest(default)))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.axes)?;
        let marked = self.dtype.map(DType::word).or(self.format.map(Format::word));
        marked.map_or(Ok(()), |word| write!(f, ": {word}"))?;
        self.tensor_scale.as_ref().map_or(Ok(()), |scale| write!(f, "({scale})"))
    }
}

fn joined<T: ToString>(items: &[T], separator: &str) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(separator)
}

impl Formula {
    /// `name(inputs) -> outputs`
    pub fn signature(&self) -> String {
        format!("{}({}) -> {}", self.name, joined(&self.inputs, ", "), joined(&self.outputs, ", "))
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = self.names();
        let infinity = if names.fresh("inf") == "inf" { "inf" } else { "1e999" };
        let cols = if names.fresh("cols") == "cols" { "cols" } else { "columns()" };
        let mut language = Language { names, infinity };

        let (mut graph, reached) = (self.graph.clone(), self.graph.reachable(&self.roots()));
        let leaf = |value: Value| match self.graph[value] {
            Node::Input { index, .. } => Some(Text::atom(&self.inputs[index].name)),
            Node::Cols => Some(Text::atom(cols)),
            _ => self.graph.as_constant(value).map(|number| language.constant(number)),
        };
        let mut known: HashMap<_, _> = reached.iter().filter_map(|&value| Some((value, leaf(value)?))).collect();
        // A random number is known by its place, so those before it are drawn too, whether or not anything reads them.
        let mut bindings = Vec::new();
        for place in 0..self.draws().last().map_or(0, |last| last + 1) {
            let value = graph.uniform(place);
            let name = language.variable(graph.name(value).unwrap_or("u"));
            bindings.push(format!("{name} = uniform()"));
            known.insert(value, Text::atom(name));
        }
        let pairs = pairs::find(self, &reached, &known);

        // An output that repeats a pair or an earlier output says so. The others are written out.
        let mut wholes: HashMap<_, _> =
            pairs.iter().filter_map(|pair| Some((vec![pair.halves[0]?, pair.halves[1]?], pair.code.clone()))).collect();
        let (mut roots, mut repeats) = (Vec::new(), Vec::new());
        for output in &self.outputs {
            repeats.push(wholes.get(&output.values).cloned());
            if !wholes.contains_key(&output.values) {
                // Each half counts as used twice, which gives it a line of its own.
                roots.extend(output.values.repeat(output.values.len()));
                if output.reduction.is_none() && !output.values.iter().any(|value| known.contains_key(value)) {
                    wholes.insert(output.values.clone(), output.name.clone());
                }
            }
            if let [first, second] = output.values[..] {
                for (half, value) in [first, second].into_iter().enumerate().filter(|(_, v)| !known.contains_key(v)) {
                    graph.suggest_name(value, &format!("{}_{half}", output.name));
                }
            }
        }

        let halves: HashSet<_> = pairs.iter().flat_map(|pair| pair.halves).flatten().collect();
        let needed = graph.reachable_until(&roots, |value| halves.contains(&value));
        let is_needed: HashSet<_> = needed.iter().copied().collect();
        for pair in pairs.iter().filter(|pair| pair.halves.iter().flatten().any(|half| is_needed.contains(half))) {
            let names = [0, 1].map(|half| {
                let named = pair.halves[half].and_then(|value| graph.name(value));
                language.variable(named.unwrap_or(&format!("{}_{half}", pair.stem)))
            });
            bindings.push(format!("{} = {}", names.join(", "), pair.code));
            known.extend(pair.halves.into_iter().zip(names).filter_map(|(v, name)| Some((v?, Text::atom(name)))));
        }
        // An input that was folded away must still be mentioned.
        let is_scale = |name| self.outputs.iter().any(|output| output.tensor_scale.as_ref() == Some(name));
        for (input, _) in self.inputs.iter().zip(self.reads()).skip(1).filter(|(i, read)| !read && !is_scale(&i.name)) {
            bindings.push(format!("{} = {}", language.variable("unused"), input.name));
        }
        name_shared_calls(&mut graph, &needed, &known);
        let lines = list(&graph, &roots, &mut known, &mut language);
        bindings.extend(lines.iter().map(|line| format!("{} = {}", line.name, line.text.code)));

        if cols != "cols" && reached.iter().any(|&value| graph[value] == Node::Cols) {
            writeln!(f, "fn columns() = cols\n")?;
        }
        match format!("epilogue {}({}) {{", self.name, joined(&self.inputs, ", ")) {
            line if line.len() <= MAX_WIDTH => writeln!(f, "{line}")?,
            _ => writeln!(f, "epilogue {}(\n    {},\n) {{", self.name, joined(&self.inputs, ",\n    "))?,
        }
        for binding in bindings {
            writeln!(f, "    let {binding}")?;
        }
        for (output, repeat) in self.outputs.iter().zip(repeats) {
            let value = repeat.unwrap_or_else(|| match output.values[..] {
                [first, second] => format!("({}, {})", known[&first].code, known[&second].code),
                _ => known[&output.values[0]].code.clone(),
            });
            match output.reduction {
                Some(reduction) => writeln!(f, "    out {output} = {reduction}({value})")?,
                None => writeln!(f, "    out {output} = {value}")?,
            }
        }
        writeln!(f, "}}")
    }
}

/// Calls a `sigmoid(gate)` that needs a line anyway `sigmoid_gate`, and so on.
fn name_shared_calls(graph: &mut Graph, needed: &[Value], known: &HashMap<Value, Text>) {
    let mut seen = HashSet::new();
    let operands = needed.iter().filter(|value| !known.contains_key(value)).flat_map(|&value| graph.operands(value));
    let shared = operands.filter(|&&operand| !seen.insert(operand));
    let named = shared.filter_map(|&value| {
        let Node::Apply(op, operands) = &graph[value] else { return None };
        let &[operand] = &operands[..] else { return None };
        let name = known.get(&operand).map(|text| text.code.as_str()).or(graph.name(operand))?;
        (op.binds() == Binds::Atom && !name.contains('(')).then(|| (value, format!("{}_{name}", op.spelling())))
    });
    for (value, name) in named.collect::<Vec<_>>() {
        graph.suggest_name(value, &name);
    }
}
