//! Finds the pairs in a graph again, so that printed text can say `let gate, up = acc + bias`.

use std::collections::HashMap;

use super::listing::Text;
use super::{Formula, Node, Value};

/// A `2*col` input, or one operation on such inputs and other leaves.
pub struct Pair {
    /// A half of an input is missing if nothing reads it.
    pub halves: [Option<Value>; 2],
    /// The text of both together.
    pub code: String,
    /// What to call halves that have no name.
    pub stem: String,
}

/// The pairs among the `reached` values. `leaves` has the text of each leaf, which for a half is its whole input's.
pub fn find(formula: &Formula, reached: &[Value], leaves: &HashMap<Value, Text>) -> Vec<Pair> {
    let values: HashMap<_, _> = reached.iter().map(|&value| (&formula.graph[value], value)).collect();
    let half = |index, half| values.get(&Node::Input { index, half }).copied();
    let inputs = formula.inputs.iter().enumerate().filter(|(_, input)| input.axes.halves() == 2);
    let inputs = inputs.map(|(index, input)| Pair {
        halves: [half(index, 0), half(index, 1)],
        code: input.name.clone(),
        stem: input.name.clone(),
    });

    // What stands in the second half for a leaf of the first.
    let twin = |leaf: &Value| match formula.graph[*leaf] {
        Node::Input { index, half: 0 } if formula.inputs[index].axes.halves() == 2 => half(index, 1),
        Node::Input { half: 1, .. } | Node::Apply(..) => None,
        _ => Some(*leaf),
    };
    let operations = reached.iter().filter_map(|&first| {
        let Node::Apply(op, operands) = &formula.graph[first] else { return None };
        let second = *values.get(&Node::Apply(*op, operands.iter().map(twin).collect::<Option<_>>()?))?;
        let texts: Vec<_> = operands.iter().map(|leaf| leaves[leaf].clone()).collect();
        let code = Text::operation(*op, op.spelling(), &texts).code;
        (second != first).then(|| Pair { halves: [Some(first), Some(second)], code, stem: "t".to_owned() })
    });
    inputs.chain(operations).collect()
}
