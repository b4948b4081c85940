//! What a program is asked to compute.

use std::sync::Arc;

use super::builder::Builder;
use super::{Binding, Bindings, Program, mlp, moe, single};
use crate::call::check_seed;
use crate::common::error::{hint, refuse};
use crate::quant::Format;
use crate::{DType, Epilogue, Kernel, Options, Result, Tensor};

/// An operation, and the names of its arguments. The inputs of the activation are called `act.NAME`, those
/// of a [second epilogue](Layer::with_post) `post.NAME`, and the seed of `uniform()` and of stochastic rounding is `seed`.
///
/// Weights `W` may have a low-rank adapter, `W.a`, `W.b` and `W.scale`, and then stand for `W + scale * b @ a`. If
/// there are weights `w.gate` or `w1.gate`, they are the first half of a pair, and `w` or `w1` the second.
///
/// A forward pass gives each output as `out.NAME`. In `Mlp` and `Moe`, the first output's name stands for `y`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// `act(x @ w[group].T)`, with `offs`.
    Linear,
    /// `act(c)`, with or without `offs`. On the rows of a `Moe`, its `route.choices` gives `uniform()` the same numbers.
    Apply,
    /// `dy.T @ x` for each group of `offs`. It gives the one gradient that is wanted.
    Wgrad,
    /// `prob * (act(x @ w1.T + bias1) @ w2.T + bias2)`, with `offs`. `prob` and the biases are optional.
    Mlp,
    /// `Mlp` on `tokens`, which `topk_ids` and `topk_weights` route, summed for each token. What varies by `row` has a
    /// row for each choice, in the order of `topk_ids`.
    Moe,
    /// One GEMM of `Mlp`'s step. `fc2` reads `h`; `dact` reads `dy`, `w2` and `product`, and may be asked for `product`'s
    /// gradient and for `h`; `dx` reads `dc` and `w1`; `dw1` reads `dc` and `x`, and `dw2` reads `dy` and `h`.
    Gemm(Kernel),
    /// The first argument in this format, with any `tensor_scale`. Under a precision whose weights have the format, it is
    /// quantised as they are.
    Quantize(Format),
    /// The first argument, which is quantised, in this type.
    Dequantize(DType),
}

/// Which of a layer's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// The forward pass.
    Inference,
    /// The forward pass, with further results for the backward to read.
    Training,
    /// Takes the forward's arguments, those further results, and `grad.NAME` for each output that has a gradient.
    /// Arguments that no wanted gradient depends on may be left out.
    Backward,
}

/// A gradient that a program gives, under the name of the argument that it belongs to.
///
/// A weight's gradient is added to the argument `NAME.onto` if there is one. If there is an argument `NAME.out`, the
/// gradient is written there and is no result. The two may be the same memory, and must be dense.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Wanted {
    /// The argument's name.
    pub name: String,
    /// The gradient's type.
    pub dtype: DType,
    /// Whether `n` is the contiguous dimension of a weight's gradient.
    pub transposed: bool,
}

impl Wanted {
    /// A row-major gradient.
    pub fn new(name: &str, dtype: DType) -> Self {
        Self { name: name.to_owned(), dtype, transposed: false }
    }
}

/// An operation with its activation and options.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(super) operation: Operation,
    pub(super) act: Epilogue,
    /// As it was given, and with `bias2` and the routing weight.
    pub(super) post: Option<(Epilogue, Epilogue)>,
    pub(super) searches_for_nan: bool,
    /// The weights whose transposes a training pass saves.
    pub(super) transposes: Vec<String>,
    pub(crate) options: Options,
}

impl Layer {
    /// The activation's `schedule` blocks apply to every kernel of the layer, under any in `options`.
    pub fn new(operation: Operation, act: &Epilogue, mut options: Options) -> Self {
        options.schedule = Some(Arc::new(options.schedule.unwrap_or_default().over(act.schedule())));
        Self { operation, act: act.clone(), post: None, searches_for_nan: false, transposes: Vec::new(), options }
    }

    /// Makes `Mlp` or `Moe` compute `prob * post(act(x @ w1.T + bias1) @ w2.T + bias2)`.
    pub fn with_post(self, post: &Epilogue) -> Result<Self> {
        if !matches!(self.operation, Operation::Mlp | Operation::Moe) {
            refuse!(Argument, "{:?} has no second product for `post`", self.operation);
        }
        if !matches!(post.outputs(), [y] if y.axes.is_element() && y.is_differentiable() && y.format.is_none()) {
            let signature = post.signature();
            refuse!(Argument, "`post` is `{signature}`; expected one output, by row and col and not quantised");
        }
        let Some(act) = self.act.formula().unweighted() else {
            refuse!(
                Argument,
                "the routing weight comes after `post`, but `{}` uses `prob` in another way than to scale its first output",
                self.act.name()
            )
        };
        let expert = post.derived(post.formula().drawing_after(&act).expert("bias2"));
        Ok(Self { act: self.act.derived(act), post: Some((post.clone(), expert)), ..self })
    }

    /// The epilogues of the two GEMMs of `Mlp` or `Moe`. Each ends with the inputs that an
    /// [expert](Epilogue::expert) adds.
    #[cfg(feature = "python")]
    pub(crate) fn experts(&self) -> Result<[Epilogue; 2]> {
        Ok([self.act.expert()?, self.post.as_ref().map_or_else(Epilogue::fc2, |(_, expert)| expert.clone())])
    }

    /// Gives each pass the further results `nan.act` and `nan.post`, for the epilogues that it runs. A positive one is a
    /// [line](Epilogue::quote) on which numbers became a NaN that reached a result. The search runs a GEMM again.
    pub fn searching_for_nan(self) -> Self {
        Self { searches_for_nan: true, ..self }
    }

    /// Under block FP8, makes a training pass or [`Operation::Quantize`] quantise each of these `weights` together with
    /// its transpose, which becomes the further result `NAME.mT`. That spares the backward a pass over the weights, and
    /// holds a byte for each until then.
    pub fn saving_transposes(self, weights: &[impl AsRef<str>]) -> Self {
        Self { transposes: weights.iter().map(|name| name.as_ref().to_owned()).collect(), ..self }
    }

    /// Checks the arguments, of which only the types and layouts matter, and builds a pass.
    pub fn program<D>(&self, pass: Pass, arguments: &Bindings<D>, wanted: &[Wanted]) -> Result<Program> {
        let mut program = Program::default();
        let arguments = arguments.try_map(|_, tensor| Ok(program.input(tensor)))?;
        arguments.optional("seed")?.map(check_seed).transpose()?; // in NVFP4, only the backward pass would read it
        let mut builder = Builder { program, layer: self, arguments: &arguments, wanted, last: Vec::new() };
        let (b, saves) = (&mut builder, pass == Pass::Training);
        match (self.operation, pass) {
            (Operation::Linear | Operation::Apply, Pass::Backward) => single::backward(b),
            (Operation::Mlp, Pass::Backward) => mlp::backward(b, None),
            (Operation::Moe, Pass::Backward) => moe::backward(b),
            (other, Pass::Backward) => refuse!(Argument, "{other:?} has no backward pass"),
            (Operation::Linear | Operation::Apply, _) => single::forward(b, saves),
            (Operation::Mlp, _) => mlp::forward(b, None, saves),
            (Operation::Moe, _) => moe::forward(b, saves),
            (Operation::Wgrad, _) => single::wgrad(b, Kernel::Dw1, ["dy", "x"]),
            (Operation::Gemm(kernel), _) => mlp::gemm(b, kernel, saves),
            (Operation::Quantize(format), _) => single::quantize(b, format),
            (Operation::Dequantize(dtype), _) => single::dequantize(b, dtype),
        }?;
        let Builder { mut program, last, .. } = builder;
        last.into_iter().for_each(|(name, tensor, rows)| program.result(&name, tensor, rows));
        let is_written = |name: &str| arguments.get(&format!("{name}.out")).is_some();
        if let Some(Wanted { name, .. }) =
            wanted.iter().find(|wanted| program.results.get(&wanted.name).is_none() && !is_written(&wanted.name))
        {
            let hint = hint(name, arguments.iter().map(|(name, _)| name).collect::<Vec<_>>());
            refuse!(Argument, "this pass has no gradient for `{name}`; {hint}");
        }
        Ok(Program { arguments, ..program })
    }

    /// The arguments that the backward pass of a training pass usually has, so that both can be compiled ahead.
    ///
    /// The first `seeded` outputs have dense gradients. The weights that are named in `accumulated` add theirs in place.
    pub(crate) fn usual_backward(
        &self,
        forward: &Program,
        wanted: &[Wanted],
        seeded: usize,
        accumulated: &[String],
    ) -> Bindings<()> {
        let (mut arguments, results) = (forward.arguments.map(|_| ()), forward.results());
        let (outputs, saved) = results.0.split_at(self.act.outputs().len());
        let first = arguments.0.iter().find_map(|(_, binding)| binding.tensors().next()).map(|first| first.dtype);
        for (output, (_, result)) in self.act.outputs().iter().zip(outputs).take(seeded) {
            let Binding::Operand(result) = result else { continue };
            let dtype = result.plain().map(|plain| plain.dtype).or(first.filter(|dtype| dtype.is_float()));
            let seed = Tensor::new((), dtype.unwrap_or(DType::Bf16), &result.described().shape);
            arguments = arguments.with(&format!("grad.{}", output.name), seed);
        }
        for Wanted { name, dtype, .. } in wanted.iter().filter(|wanted| accumulated.contains(&wanted.name)) {
            let total = match arguments.get(name) {
                Some(Binding::Matrices(w, offsets)) => {
                    Binding::Matrices(Tensor { dtype: *dtype, ..w.clone() }, offsets.clone())
                }
                Some(Binding::Operand(w)) => Tensor { dtype: *dtype, ..w.described() }.into(),
                _ => continue,
            };
            arguments = arguments.with(&format!("{name}.onto"), total.clone()).with(&format!("{name}.out"), total);
        }
        arguments.and(Bindings(saved.to_vec()))
    }
}
