//! The operations that programs are made of.

use super::BufferId;
use crate::call::Argument;
use crate::quant::{Quantized, Recipe};
use crate::{Call, Tensor};

#[derive(Clone, Debug)]
pub enum Op {
    /// A GEMM or an epilogue alone. `outputs` are in the order of [`Call::outputs`], and `role` is its part in a step.
    Call {
        role: &'static str,
        call: Box<Call<BufferId>>,
        outputs: Vec<BufferId>,
        scatter: Option<Scatter<BufferId>>,
    },
    /// What lowering makes of an adapter's calls.
    Narrow(Box<Narrow>),
    Route(Route),
    Combine(Combine),
    Quantize {
        x: Tensor<BufferId>,
        recipe: Recipe,
        tensor_scale: Option<Tensor<BufferId>>,
        to: Quantized<BufferId>,
        /// The same of `x`'s transpose, in a format whose blocks are square.
        transposed: Option<Quantized<BufferId>>,
    },
    Dequantize {
        from: Quantized<BufferId>,
        to: Tensor<BufferId>,
    },
}

/// Says that element `row` of a call's `[row]` output is stored at `index[row]`.
#[derive(Clone, Copy, Debug)]
pub struct Scatter<D> {
    pub output: D,
    pub index: D,
}

/// One pass over the rows `x`, for one or both of an adapter's narrow products with them.
#[derive(Clone, Debug)]
pub struct Narrow {
    pub x: Tensor<BufferId>,
    pub offs: Tensor<BufferId>,
    /// If `x` is a copy of some rows: the tensor and the index that are read in its place.
    pub gather: Option<(Tensor<BufferId>, Tensor<BufferId>)>,
    /// Whether this also writes that copy.
    pub copies: bool,
    pub projection: Option<Projection>,
    pub gradient: Option<FactorGradient>,
    /// A combine or another pass, which runs at the same time. Neither reads what the other writes.
    pub beside: Option<Op>,
}

/// `to = scale * x @ factor[group].T`
#[derive(Clone, Debug)]
pub struct Projection {
    pub factor: Tensor<BufferId>,
    pub scale: Argument<BufferId>,
    pub to: BufferId,
}

/// One of an adapter's two, whose product is `b @ a`.
#[derive(Clone, Copy, Debug)]
pub enum Factor {
    A,
    B,
}

/// `to[group] = other.T @ x`, over the group's rows.
#[derive(Clone, Debug)]
pub struct FactorGradient {
    pub of: Factor,
    pub other: Tensor<BufferId>,
    pub to: Tensor<BufferId>,
}

impl Narrow {
    /// A pass that makes nothing yet.
    pub fn over(x: Tensor<BufferId>, offs: Tensor<BufferId>) -> Self {
        Self { x, offs, gather: None, copies: false, projection: None, gradient: None, beside: None }
    }

    pub fn ranks(&self) -> usize {
        let factor = self.projection.as_ref().map(|projection| &projection.factor);
        factor.or(self.gradient.as_ref().map(|gradient| &gradient.to)).map_or(0, |factor| factor.shape[1])
    }

    fn reads(&self) -> Vec<BufferId> {
        let mut all = self.gather.as_ref().map_or(vec![&self.x], |(from, index)| vec![from, index]);
        all.push(&self.offs);
        if let Some(Projection { factor, scale, .. }) = &self.projection {
            all.push(factor);
            all.extend(if let Argument::Tensor(scale) = scale { Some(scale) } else { None });
        }
        all.extend(self.gradient.as_ref().map(|gradient| &gradient.other));
        ids(all).into_iter().chain(self.beside.iter().flat_map(Op::reads)).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        let written = [
            self.projection.as_ref().map(|projection| projection.to),
            self.copies.then_some(self.x.data),
            self.gradient.as_ref().map(|gradient| gradient.to.data),
        ];
        written.into_iter().flatten().chain(self.beside.iter().flat_map(Op::writes)).collect()
    }
}

/// A stable sort of the tokens' choices by expert. Each choice becomes a row, and those whose id is no expert's come
/// after the last group.
#[derive(Clone, Debug)]
pub struct Route {
    /// `[tokens, top]`, of any integer type.
    pub ids: Tensor<BufferId>,
    /// `[tokens, top]`
    pub weights: Tensor<BufferId>,
    /// `[groups]`: each group's end row.
    pub offs: Tensor<BufferId>,
    /// `[rows]`: each row's weight.
    pub prob: Tensor<BufferId>,
    /// `[rows, 1]`: each row's token.
    pub tokens: Tensor<BufferId>,
    /// `[rows, 1]`: each row's choice, by its place in `ids`.
    pub choices: Tensor<BufferId>,
    /// `[tokens, top]`: each choice's row.
    pub rows: Tensor<BufferId>,
    /// A gather of the tokens by `tokens`, which a pass has left to this kernel.
    pub copy: Option<Box<Combine>>,
}

/// Row `i` of `to` is the sum of the rows `index[i, :]` of `from + addend`, taken in that order in float32 (float64
/// for float64 tensors). With one index a row that is a gather, and with no index an element-wise sum or a cast.
#[derive(Clone, Debug)]
pub struct Combine {
    pub from: Tensor<BufferId>,
    /// Laid out like `from`.
    pub addend: Option<Tensor<BufferId>>,
    /// Made by a [`Route`], so every element is a row of `from`.
    pub index: Option<Tensor<BufferId>>,
    /// For a gather, the index the other way round: for each row of `from`, the rows of `to` that are its copies.
    pub inverse: Option<Tensor<BufferId>>,
    pub to: Tensor<BufferId>,
}

impl Combine {
    /// The rows that are summed for each row of `to`.
    pub fn terms(&self) -> usize {
        self.index.as_ref().map_or(1, |index| index.shape[1])
    }

    /// The index, if this only copies rows.
    pub fn gathers(&self) -> Option<&Tensor<BufferId>> {
        self.index.as_ref().filter(|_| self.terms() == 1 && self.addend.is_none() && self.from.dtype == self.to.dtype)
    }
}

impl Op {
    pub fn call(&self) -> Option<&Call<BufferId>> {
        if let Self::Call { call, .. } = self { Some(call) } else { None }
    }

    pub fn reads(&self) -> Vec<BufferId> {
        match self {
            Self::Call { call, scatter, .. } => {
                ids(call.tensors()).into_iter().chain(scatter.map(|scatter| scatter.index)).collect()
            }
            Self::Narrow(pass) => pass.reads(),
            Self::Route(route) => {
                ids([&route.ids, &route.weights].into_iter().chain(route.copy.as_ref().map(|copy| &copy.from)))
            }
            Self::Combine(Combine { from, addend, index, inverse, .. }) => {
                ids([from].into_iter().chain(addend).chain(index).chain(inverse))
            }
            Self::Quantize { x, tensor_scale, .. } => ids([x].into_iter().chain(tensor_scale)),
            Self::Dequantize { from, .. } => ids(from.parts()),
        }
    }

    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Self::Call { outputs, .. } => outputs.clone(),
            Self::Narrow(pass) => pass.writes(),
            Self::Route(Route { offs, prob, tokens, choices, rows, copy, .. }) => {
                ids([offs, prob, tokens, choices, rows].into_iter().chain(copy.as_ref().map(|copy| &copy.to)))
            }
            Self::Combine(Combine { to, .. }) | Self::Dequantize { to, .. } => vec![to.data],
            Self::Quantize { to, transposed, .. } => ids([to].into_iter().chain(transposed).flat_map(Quantized::parts)),
        }
    }
}

fn ids<'a>(tensors: impl IntoIterator<Item = &'a Tensor<BufferId>>) -> Vec<BufferId> {
    tensors.into_iter().map(|tensor| tensor.data).collect()
}
