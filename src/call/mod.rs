//! One operation with its arguments, described in the same way for the CPU and the GPU.

mod checked;
mod offsets;
mod operand;

pub(crate) use checked::{Checked, Sizes, check_seed, quantizable};
pub(crate) use offsets::bad_offsets;
pub(crate) use offsets::group_ends;
pub use operand::Operand;

use crate::common::environment::Environment;
use crate::quant::{Format, Precision, Recipe, Role};
use crate::{Arch, DType, Epilogue, Kernel, Pairs, Result, Schedule, Tensor};

/// An operation on tensors whose bytes are `D`. Give it to [`cpu::run`](crate::cpu::run),
/// [`Gpu::prepare`](crate::gpu::Gpu::prepare) or [`Plan::new`](crate::Plan::new), which check it.
#[derive(Clone, Debug)]
pub struct Call<D> {
    pub(crate) epilogue: Epilogue,
    pub(crate) operands: Operands<D>,
    pub(crate) offs: Option<Tensor<D>>,
    pub(crate) inputs: Vec<(String, Argument<D>)>,
    wanted: Option<Vec<(String, Wanted)>>,
    /// What errors call a GEMM's two operands.
    pub(crate) names: [&'static str; 2],
    /// The distance in bytes of each group's matrix from its tensor's address, if they are not stacked.
    pub(crate) group_offsets: Option<Vec<usize>>,
    pub(crate) gather: Option<Gather<D>>,
    pub(crate) low_rank: Option<LowRank<D>>,
    /// For a row GEMM after a routing: the `[tokens, top]` ids, which were written before the kernel ahead of it began.
    /// They are only a hint of the weights that it will read.
    pub(crate) chosen: Option<Tensor<D>>,
    pub(crate) seed: Option<Tensor<D>>,
    /// After a routing: each row's choice, which `uniform()` takes for the row's number.
    pub(crate) choices: Option<Tensor<D>>,
    /// The operand that is a gradient, which a precision may round stochastically.
    pub(crate) gradient: Option<Side>,
    /// How it is to be run.
    pub options: Options,
}

/// Where the epilogue's first input comes from.
#[derive(Clone, Debug)]
pub(crate) enum Operands<D> {
    Linear { x: Operand<D>, w: Operand<D> },
    Wgrad { dy: Tensor<D>, x: Tensor<D> },
    Stored(Tensor<D>),
}

/// The type that an output is asked for in.
#[derive(Clone, Copy, Debug)]
enum Wanted {
    AsDeclared,
    Plain(DType),
    Quantized(Recipe),
}

/// An operand of a GEMM, by its place in the MMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    /// The weights, or a weight gradient's `x`.
    A,
    /// A row GEMM's `x`, or a weight gradient's `dy`.
    B,
}

/// Says that row `r` of an operand is row `index[r]` of the matrix at its address, which is contiguous, under 2 GB,
/// and has rows of a multiple of 16 bytes. The kernel trusts the index, so only a program's routing may supply it.
#[derive(Clone, Debug)]
pub(crate) struct Gather<D> {
    pub side: Side,
    pub index: Tensor<D>,
    /// For each row of that matrix, the operand's rows that are its copies.
    pub inverse: Tensor<D>,
}

/// See [`Call::plus_low_rank`].
#[derive(Clone, Debug)]
pub(crate) struct LowRank<D> {
    pub rows: Tensor<D>,
    pub cols: Tensor<D>,
}

#[derive(Clone, Debug)]
pub(crate) enum Argument<D> {
    Number(f64),
    Tensor(Tensor<D>),
}

/// The choices of a call that are not tensors.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// How every `2*col` tensor of the call lies in memory.
    pub pairs: Pairs,
    /// `Some(true)` demands slots. `Some(false)` asks for atomics, and gets them if nobody else demands slots.
    pub deterministic: Option<bool>,
    /// Whether the host framework demands determinism, as `torch.use_deterministic_algorithms` does.
    pub framework_deterministic: bool,
    /// Lines that override the epilogue's own.
    pub schedule: Option<std::sync::Arc<Schedule>>,
    /// Whose `schedule` block applies. By default `fc1`'s, or `dw1`'s for a weight gradient.
    pub kernel: Option<Kernel>,
    /// Quantises those of a GEMM's operands that are not yet, in blocks along the product's length. A weight
    /// gradient's blocks start at each group's first row, and in block FP8 it [has none](Precision::weight_gradients).
    pub precision: Option<Precision>,
    /// The card that [`Plan::new`](crate::Plan::new) plans for. A GPU plans for itself.
    pub arch: Arch,
    /// Makes the kernel record the order of its tiles, and its timeline.
    pub(crate) trace: bool,
}

impl<D> Call<D> {
    fn new(epilogue: Epilogue, operands: Operands<D>, offs: Option<Tensor<D>>) -> Self {
        Self {
            names: if let Operands::Wgrad { .. } = operands { ["dy", "x"] } else { ["x", "w"] },
            gradient: matches!(operands, Operands::Wgrad { .. }).then_some(Side::B),
            epilogue,
            operands,
            offs,
            inputs: Vec::new(),
            wanted: None,
            group_offsets: None,
            gather: None,
            low_rank: None,
            chosen: None,
            seed: None,
            choices: None,
            options: Options::default(),
        }
    }

    /// `epilogue(x @ w[group].T)`, for `x[rows, k]`, `w[groups, n, k]` and each group's end row in `offs[groups]`.
    pub fn linear(epilogue: &Epilogue, x: Tensor<D>, w: Tensor<D>, offs: Tensor<D>) -> Self {
        Self::quantized_linear(epilogue, x, w, offs)
    }

    /// The same where `x`, `w` or both may be [`Quantized`](crate::quant::Quantized). If `x` is, outputs are bf16 by
    /// default.
    pub fn quantized_linear(
        epilogue: &Epilogue,
        x: impl Into<Operand<D>>,
        w: impl Into<Operand<D>>,
        offs: Tensor<D>,
    ) -> Self {
        Self::new(epilogue.clone(), Operands::Linear { x: x.into(), w: w.into() }, Some(offs))
    }

    /// `dy.T @ x` over each group's rows, for `dy[rows, n]` and `x[rows, k]`. The output is `dw[groups, n, k]`.
    ///
    /// To accumulate, pass the earlier value as the contiguous input `onto`; on the GPU it may be the output's own
    /// buffer. For a gradient laid out as `[groups, k, n]`, swap the operands.
    pub fn wgrad(dy: Tensor<D>, x: Tensor<D>, offs: Tensor<D>) -> Self {
        Self::new(Epilogue::accumulating(), Operands::Wgrad { dy, x }, Some(offs))
    }

    /// The epilogue alone, over `stored[rows, n]`. Without `offs`, all rows are one group.
    pub fn apply(epilogue: &Epilogue, stored: Tensor<D>, offs: Option<Tensor<D>>) -> Self {
        Self::new(epilogue.clone(), Operands::Stored(stored), offs)
    }

    /// Gives an input a tensor, with one dimension for each of the input's axes.
    pub fn input(mut self, name: &str, tensor: Tensor<D>) -> Self {
        self.inputs.push((name.to_owned(), Argument::Tensor(tensor)));
        self
    }

    /// Gives an input without axes a number.
    pub fn number(mut self, name: &str, number: f64) -> Self {
        self.inputs.push((name.to_owned(), Argument::Number(number)));
        self
    }

    /// Adds `rows @ cols[group].T` to the product before the epilogue, for `rows[rows, rank]` and
    /// `cols[groups, n, rank]`. They have one type, and are never quantised.
    pub fn plus_low_rank(self, rows: Tensor<D>, cols: Tensor<D>) -> Self {
        Self { low_rank: Some(LowRank { rows, cols }), ..self }
    }

    /// Gives the seed of `uniform()`, and of the rounding of a weight gradient's `dy` in NVFP4, as one i64. It is a
    /// tensor so that a replayed graph can draw new numbers.
    pub fn seed(self, seed: Tensor<D>) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Asks for an output, in its own type or in `dtype`. Once any is asked for, the others are not computed.
    pub fn output(mut self, name: &str, dtype: Option<DType>) -> Self {
        self.wanted.get_or_insert_default().push((name.to_owned(), dtype.map_or(Wanted::AsDeclared, Wanted::Plain)));
        self
    }

    /// Asks for a per-element output in a low-precision format.
    pub fn quantized_output(self, name: &str, format: Format) -> Self {
        self.output_by(name, format.into())
    }

    pub(crate) fn output_by(mut self, name: &str, recipe: Recipe) -> Self {
        self.wanted.get_or_insert_default().push((name.to_owned(), Wanted::Quantized(recipe)));
        self
    }

    /// Replaces the options.
    pub fn with_options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// For the GPU: each group's matrix lies so many bytes after the address of `w`, or for a weight gradient after
    /// those of the output and of `onto`. The group stride that these tensors are described with is then ignored.
    pub fn listed(self, offsets: Vec<usize>) -> Self {
        Self { group_offsets: Some(offsets), ..self }
    }

    pub(crate) fn named(self, names: [&'static str; 2]) -> Self {
        Self { names, ..self }
    }

    /// Whose `schedule` block applies.
    pub(crate) fn kernel(&self) -> Kernel {
        let usual = if let Operands::Wgrad { .. } = self.operands { Kernel::Dw1 } else { Kernel::Fc1 };
        self.options.kernel.unwrap_or(usual)
    }

    /// How its precision quantises an operand that is plain.
    pub(crate) fn recipe(&self, side: Side) -> Option<Recipe> {
        let precision = self.options.precision?;
        let (format, role) = match (&self.operands, side) {
            (Operands::Linear { .. }, Side::A) => (precision.weights(), Role::Weights),
            (Operands::Linear { .. }, Side::B) => (precision.activations(), Role::Rows),
            (Operands::Wgrad { .. }, _) => (precision.weight_gradients()?, Role::Summed),
            (Operands::Stored(_), _) => return None,
        };
        Some(Recipe { format, role })
    }

    /// If that operand is rounded stochastically, the place at which it draws its numbers. Each kernel of a step has its
    /// own, and an epilogue's count up from 0.
    pub(crate) fn rounding_place(&self, side: Side) -> Option<u32> {
        let is_stochastic = self.gradient == Some(side) && self.seed.is_some() && self.recipe(side)?.is_stochastic();
        is_stochastic.then(|| u32::MAX - self.kernel() as u32)
    }

    /// Checks the call, and gives the name, type and shape of each output, in the epilogue's order. A quantised
    /// one comes as its parts: `NAME` for the codes, `NAME.scales`, and in NVFP4 `NAME.tensor_scale`.
    pub fn outputs(&self) -> Result<Vec<(String, Tensor<()>)>> {
        Ok(Checked::new(self, Environment::default())?.named_outputs())
    }

    /// The same call on other bytes, such as copies on the GPU. `convert` also gets each tensor's name.
    pub fn try_map<'a, E>(
        &'a self,
        mut convert: impl FnMut(&str, &'a Tensor<D>) -> Result<Tensor<E>>,
    ) -> Result<Call<E>> {
        let operands = match &self.operands {
            Operands::Linear { x, w } => {
                Operands::Linear { x: x.try_map("x", &mut convert)?, w: w.try_map("w", &mut convert)? }
            }
            Operands::Wgrad { dy, x } => Operands::Wgrad { dy: convert("dy", dy)?, x: convert("x", x)? },
            Operands::Stored(stored) => Operands::Stored(convert(&self.epilogue.inputs()[0].name, stored)?),
        };
        let offs = self.offs.as_ref().map(|offs| convert("offs", offs)).transpose()?;
        let mut inputs = Vec::new();
        for (name, argument) in &self.inputs {
            inputs.push(match argument {
                Argument::Number(number) => (name.clone(), Argument::Number(*number)),
                Argument::Tensor(tensor) => (name.clone(), Argument::Tensor(convert(name, tensor)?)),
            });
        }
        let gather = match &self.gather {
            Some(Gather { side, index, inverse }) => {
                Some(Gather { side: *side, index: convert("index", index)?, inverse: convert("inverse", inverse)? })
            }
            None => None,
        };
        let low_rank = match &self.low_rank {
            Some(LowRank { rows, cols }) => {
                Some(LowRank { rows: convert("projected", rows)?, cols: convert("b", cols)? })
            }
            None => None,
        };
        let mut optional =
            |name, tensor: &'a Option<_>| tensor.as_ref().map(|tensor| convert(name, tensor)).transpose();
        let chosen = optional("topk_ids", &self.chosen)?;
        let (seed, choices) = (optional("seed", &self.seed)?, optional("route.choices", &self.choices)?);
        let (epilogue, wanted, options) = (self.epilogue.clone(), self.wanted.clone(), self.options.clone());
        let (names, group_offsets) = (self.names, self.group_offsets.clone());
        Ok(Call {
            epilogue,
            operands,
            offs,
            inputs,
            wanted,
            names,
            group_offsets,
            gather,
            low_rank,
            chosen,
            seed,
            choices,
            gradient: self.gradient,
            options,
        })
    }

    /// The same call with another epilogue, which gets the inputs that it has a name for and gives all of its outputs.
    pub(crate) fn with_epilogue(mut self, epilogue: Epilogue) -> Self {
        self.inputs.retain(|(name, _)| epilogue.inputs().iter().any(|input| input.name == *name));
        Self { epilogue, wanted: None, ..self }
    }

    /// The same call without its GEMM, whose product has been stored.
    pub(crate) fn over(self, product: Tensor<D>) -> Self {
        Self {
            operands: Operands::Stored(product),
            group_offsets: None,
            gather: None,
            low_rank: None,
            chosen: None,
            ..self
        }
    }

    /// All that it reads.
    pub(crate) fn tensors(&self) -> Vec<&Tensor<D>> {
        let mut tensors = Vec::new();
        let _ = self.try_map(|_, tensor| {
            tensors.push(tensor);
            Ok(tensor.with_data(()))
        });
        tensors
    }
}
