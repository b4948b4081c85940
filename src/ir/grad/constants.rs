//! Merges the constant factors that the chain rule strings together. Nothing later may: it changes the rounding.

use crate::ir::{Formula, Graph, Node, Op, Value};

/// How far back along a product a constant is looked for, which keeps the pass linear.
const REACH: usize = 8;

/// Turns `g * 4 * a / 4` into `g * a`, and so on. Nodes before `forward` are left as the user wrote them, and a
/// product that something else uses is not taken apart.
pub fn merge(formula: &mut Formula, forward: usize) {
    let (roots, graph) = (formula.roots(), &mut formula.graph);
    let (order, mut uses) = (graph.reachable(&roots), vec![0; graph.len()]);
    for used in order.iter().flat_map(|&value| graph.operands(value)).chain(&roots) {
        uses[used.index()] += 1;
    }
    // For each value, what stands for it now, and how many links of its product belong to it alone.
    let (mut copies, mut links) = (vec![None; graph.len()], vec![0; graph.len()]);
    for value in order.into_iter().filter(|value| value.index() >= forward) {
        let Node::Apply(op, old) = graph[value].clone() else { continue };
        let operands: Vec<_> = old.iter().map(|&operand| copies[operand.index()].unwrap_or(operand)).collect();
        let mut merged = None;
        graph.current_line = graph.line(value);
        if matches!(op, Op::Mul | Op::Div) {
            let own = if uses[old[0].index()] == 1 { links[old[0].index()] } else { 0 };
            let factor = graph.as_constant(operands[1]);
            merged = factor.and_then(|factor| scaled(graph, operands[0], own, (op, factor)));
            links[value.index()] = merged.map_or(REACH.min(own + 1), |(_, links)| links);
        }
        let copy = merged.map_or_else(|| graph.apply(op, &operands), |(product, _)| product);
        if let Some(name) = graph.name(value).map(str::to_owned) {
            graph.suggest_name(copy, &name);
        }
        copies[value.index()] = Some(copy);
    }
    for value in formula.outputs.iter_mut().flat_map(|output| &mut output.values) {
        *value = copies[value.index()].unwrap_or(*value);
    }
}

/// `product` times or over a constant, if one of its last `links` factors is a constant that can take that in. Also
/// gives the links that are left.
fn scaled(graph: &mut Graph, product: Value, links: usize, by: (Op, f64)) -> Option<(Value, usize)> {
    let Node::Apply(op @ (Op::Mul | Op::Div), operands) = &graph[product] else { return None };
    let (op, left, right, inner) = (*op, operands[0], operands[1], links.checked_sub(1)?);
    let Some(constant) = graph.as_constant(right) else {
        let (left, links) = scaled(graph, left, inner, by)?;
        return Some((graph.apply(op, &[left, right]), links + 1));
    };
    let both = match (op, by) {
        (Op::Mul, (by, factor)) => by.evaluate([constant, factor, 0.0]),
        (_, (by, factor)) => by.evaluate([1.0, factor, 0.0]) / constant,
    };
    // Two constants that float32 holds may have a product that it does not.
    (both as f32).is_normal().then(|| {
        let operands = [left, graph.constant(both)];
        (graph.apply(Op::Mul, &operands), if both == 1.0 { inner } else { links })
    })
}
