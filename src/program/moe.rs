//! A whole layer of experts: route, expert MLP, combine.

use super::builder::{Builder, Symbol};
use super::{Binding, Op, Route, mlp};
use crate::common::error::refuse;
use crate::{DType, Result, Tensor};

/// The type of a row's or a token's number.
const INDEX: DType = DType::I32;

/// What a [`Route`] gives. A training pass returns it for the backward under these names.
#[derive(Clone)]
pub struct Routing {
    pub offs: Symbol,
    pub prob: Symbol,
    pub tokens: Symbol,
    pub choices: Symbol,
    pub rows: Symbol,
}

const SAVED: [&str; 5] = ["route.offs", "route.prob", "route.tokens", "route.choices", "route.rows"];

impl Routing {
    pub fn top(&self) -> usize {
        self.rows.shape[1]
    }

    /// A copy of a tensor that has a row for each token, with a row for each choice.
    pub fn sorted(&self, b: &mut Builder, by_token: &Symbol) -> Symbol {
        b.program.gather(by_token, &self.tokens, &self.rows)
    }

    /// Sorts an argument that has a row for each choice, in the order of `topk_ids`.
    pub fn sorted_choices(&self, b: &mut Builder, name: &str, by_choice: &Symbol) -> Result<Symbol> {
        let (shape, count) = (&by_choice.shape, self.rows.count());
        if !matches!(shape[..], [rows] | [rows, _] if rows == count) {
            refuse!(Argument, "`{name}` has shape {shape:?}; expected a row for each of {count} choices");
        }
        Ok(permuted(b, by_choice, &self.choices, &column(&self.rows)))
    }

    /// The other way round.
    pub fn unsorted(&self, b: &mut Builder, by_row: &Symbol) -> Symbol {
        permuted(b, by_row, &column(&self.rows), &self.choices)
    }
}

/// The rows of a vector or a matrix in the order of `index`. Integers become floats that hold them.
fn permuted(b: &mut Builder, tensor: &Symbol, index: &Symbol, inverse: &Symbol) -> Symbol {
    let mut matrix = tensor.clone();
    matrix.shape.resize(2, 1);
    matrix.strides.resize(2, 1);
    let copy = match tensor.dtype {
        dtype if dtype.is_float() => b.program.gather(&matrix, index, inverse),
        dtype => {
            b.program.combine(&matrix, None, Some(index), if dtype.size() == 1 { DType::Bf16 } else { DType::F64 })
        }
    };
    Tensor::new(copy.data, copy.dtype, &tensor.shape)
}

/// A dense tensor as one column.
pub fn column(dense: &Symbol) -> Symbol {
    Tensor::new(dense.data, dense.dtype, &[dense.count(), 1])
}

pub fn forward(b: &mut Builder, saves: bool) -> Result<()> {
    if let Some(output) = b.layer.act.outputs()[1..].iter().find(|output| output.format.is_some()) {
        refuse!(Argument, "`act` has the output `{output}`; in `moe` only the first output can be quantised");
    }
    let (ids, weights) = (b.arguments.tensor("topk_ids")?.clone(), b.arguments.tensor("topk_weights")?.clone());
    let (groups, choices) = (check_tensors(b, &ids, &weights)?, ids.count());
    let routing = Routing {
        offs: b.program.dense(DType::I32, &[groups]),
        prob: b.program.dense(weights.dtype, &[choices]),
        tokens: b.program.dense(INDEX, &[choices, 1]),
        choices: b.program.dense(INDEX, &[choices, 1]),
        rows: b.program.dense(INDEX, &ids.shape),
    };
    let Routing { offs, prob, tokens, choices, rows } = routing.clone();
    b.program.ops.push(Op::Route(Route { ids, weights, offs, prob, tokens, choices, rows, copy: None }));
    mlp::forward(b, Some(&routing), saves)?;
    if saves {
        let top = Some(routing.top());
        let saved = [
            (routing.offs, None),
            (routing.prob, top),
            (routing.tokens, top),
            (routing.choices, top),
            (routing.rows, Some(1)),
        ];
        SAVED.into_iter().zip(saved).for_each(|(name, (tensor, rows))| b.program.result(name, tensor, rows));
    }
    Ok(())
}

pub fn backward(b: &mut Builder) -> Result<()> {
    let [offs, prob, tokens, choices, rows] = SAVED.map(|name| b.arguments.tensor(name).cloned());
    let routing = Routing { offs: offs?, prob: prob?, tokens: tokens?, choices: choices?, rows: rows? };
    let dy = b.arguments.tensor(&format!("grad.{}", b.layer.act.outputs()[0].name))?;
    let is_index = |index: &Symbol| index.dtype == INDEX && index.shape.len() == 2 && index.is_dense(0);
    let is_by_row = |index: &Symbol| is_index(index) && index.shape == [routing.rows.count(), 1];
    if !is_index(&routing.rows) || !is_by_row(&routing.tokens) || !is_by_row(&routing.choices) {
        refuse!(Argument, "`route.tokens`, `route.choices` and `route.rows` are not as the forward pass gave them");
    }
    let tokens = b.arguments.optional("tokens")?.map(|tokens| ("tokens", tokens));
    for (name, tensor) in [("dy", dy)].into_iter().chain(tokens) {
        if tensor.shape.len() != 2 || tensor.shape[0] != routing.rows.shape[0] {
            refuse!(
                Argument,
                "`{name}` has shape {:?}; expected a row for each of {} tokens",
                tensor.shape,
                routing.rows.shape[0]
            );
        }
    }
    mlp::backward(b, Some(&routing))
}

/// Gives the number of groups.
fn check_tensors(b: &Builder, ids: &Symbol, weights: &Symbol) -> Result<usize> {
    let shape = |name| match b.arguments.required(name)? {
        Binding::Operand(w) => Ok(w.described().shape),
        Binding::Matrices(w, _) => Ok(w.shape.clone()),
        Binding::Number(_) => refuse!(Type, "`{name}` is a number; expected a tensor"),
    };
    let (tokens, w1, w2) = (&b.arguments.tensor("tokens")?.shape, shape("w1")?, shape("w2")?);
    let [groups, _, k] = w1[..] else { refuse!(Argument, "`w1` has shape {w1:?}; expected [groups, n, k]") };
    if tokens.len() != 2 || tokens[1] != k {
        refuse!(Argument, "`tokens` has shape {tokens:?}; expected [..., {k}], the k of `w1`");
    }
    if let Some(others) = w2.first().filter(|&&others| others != groups) {
        refuse!(Argument, "`w2` has {others} groups; expected {groups}, as `w1` has");
    }
    if ids.dtype.is_float() || ids.dtype == DType::Bool {
        refuse!(Type, "`topk_ids` has type {}; expected integers", ids.dtype);
    }
    if !weights.dtype.is_float() {
        refuse!(Type, "`topk_weights` has type {}; expected a floating-point type", weights.dtype);
    }
    if ids.shape.len() != 2 || ids.shape[0] != tokens[0] {
        refuse!(Argument, "`topk_ids` has shape {:?}; expected [{}, top], a row for each token", ids.shape, tokens[0]);
    }
    if weights.shape != ids.shape {
        refuse!(Argument, "`topk_weights` has shape {:?}; expected {:?}, as `topk_ids`", weights.shape, ids.shape);
    }
    Ok(groups)
}
