//! Prints a formula as `.gt` text that parses back to the same formula.

use std::collections::HashMap;
use std::fmt;

use super::listing::{Dialect, Names, Text, list, shortest};
use super::{Formula, Input, Node, Op, Output};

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
        self.dtype.map_or(Ok(()), |dtype| write!(f, ": {dtype}"))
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
        let cols_is_hidden = names.fresh("cols") != "cols";
        let mut language = Language { names, infinity };

        let mut splits = Vec::new();
        let mut leaves = HashMap::new();
        for ((index, input), read) in self.inputs.iter().enumerate().zip(self.reads()) {
            if input.axes.halves() == 2 && (read || index > 0) {
                let halves = [0, 1].map(|half| language.variable(&format!("{}_{half}", input.name)));
                splits.push(format!("{} = {}", halves.join(", "), input.name));
                leaves.extend(halves.into_iter().enumerate().map(|(half, name)| (Node::Input { index, half }, name)));
            } else {
                leaves.insert(Node::Input { index, half: 0 }, input.name.clone());
                // An input that was folded away must still be mentioned.
                if !read && index > 0 {
                    splits.push(format!("{} = {}", language.variable("unused"), input.name));
                }
            }
        }
        leaves.insert(Node::Cols, if cols_is_hidden { "columns()" } else { "cols" }.to_owned());
        let (roots, graph) = (self.roots(), &self.graph);
        let reached = graph.reachable(&roots);
        let mut known = reached.iter().filter_map(|&v| Some((v, Text::atom(leaves.get(&graph[v])?)))).collect();
        let lines = list(graph, &roots, &mut known, &mut language);

        if cols_is_hidden && reached.iter().any(|&value| graph[value] == Node::Cols) {
            writeln!(f, "fn columns() = cols\n")?;
        }
        match format!("epilogue {}({}) {{", self.name, joined(&self.inputs, ", ")) {
            line if line.len() <= MAX_WIDTH => writeln!(f, "{line}")?,
            _ => writeln!(f, "epilogue {}(\n    {},\n) {{", self.name, joined(&self.inputs, ",\n    "))?,
        }
        for binding in splits.into_iter().chain(lines.iter().map(|line| format!("{} = {}", line.name, line.text.code)))
        {
            writeln!(f, "    let {binding}")?;
        }
        for output in &self.outputs {
            let halves: Vec<_> = output.values.iter().map(|value| &known[value].code).collect();
            let value = if let [single] = halves[..] { single.clone() } else { format!("({})", joined(&halves, ", ")) };
            match output.reduction {
                Some(reduction) => writeln!(f, "    out {output} = {reduction}({value})")?,
                None => writeln!(f, "    out {output} = {value}")?,
            }
        }
        writeln!(f, "}}")
    }
}
