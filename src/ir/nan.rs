//! Finds the line of an epilogue that makes a NaN, with one more epilogue that runs wherever the first does.

use super::{Axes, Formula, Graph, Node, Op, Output, Reduction, Value};

impl Formula {
    /// A formula of the same inputs, whose one output is a line on which numbers become a NaN that reaches one of the
    /// `wanted` outputs. It is 0 or less if there is none.
    pub fn nan_search(&self, present: &[bool], wanted: &[bool]) -> Self {
        let mut search = self.lower(present, wanted);
        let (roots, graph) = (search.roots(), &mut search.graph);
        // For each value, the line to blame if it is NaN. One that came in with an input has line 0.
        let (none, below_all) = (graph.constant(0.0), graph.constant(-1.0));
        let mut lines = vec![none; graph.len()];
        for value in graph.reachable(&roots) {
            let Node::Apply(op, operands) = graph[value].clone() else { continue };
            let (own, line_of) = (graph.constant(graph.line(value).into()), |value: Value| lines[value.index()]);
            lines[value.index()] = match operands[..] {
                [condition, a, b] if op == Op::Where => graph.apply(op, &[condition, line_of(a), line_of(b)]),
                [terms] if op.statistic().is_some() => {
                    let of_terms = if_nan(graph, terms, line_of(terms), below_all);
                    let of_row = graph.apply(Op::RowMax, &[of_terms]);
                    let is_inherited = graph.apply(Op::AtLeast, &[of_row, none]);
                    graph.apply(Op::Where, &[is_inherited, of_row, own])
                }
                _ => operands
                    .iter()
                    .rfold(own, |otherwise, &operand| if_nan(graph, operand, line_of(operand), otherwise)),
            };
        }
        let line = roots.iter().fold(none, |found, &root| {
            let here = if_nan(graph, root, lines[root.index()], none);
            graph.apply(Op::Max, &[found, here])
        });
        let output = Output::new(search.names().fresh("line"), Axes::default(), Some(Reduction::Amax), vec![line]);
        Self { name: format!("{}_nan_search", self.name), outputs: vec![output], ..search }
    }
}

fn if_nan(graph: &mut Graph, value: Value, then: Value, otherwise: Value) -> Value {
    let is_nan = graph.apply(Op::Unequal, &[value, value]);
    graph.apply(Op::Where, &[is_nan, then, otherwise])
}
