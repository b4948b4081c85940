//! `compile --step`: every kernel that a training step of `expert_mlp` or `moe` asks for. It follows `_step.py` in the
//! Python package call for call, since a kernel's text depends on which tensors are present and on their types.

use std::collections::{BTreeMap, HashSet};

use rayon::prelude::*;

use crate::call::Side;
use crate::call::{Checked, Gather};
use crate::cli::arguments::{Contiguous, Shared, Step};
use crate::cli::io::console;
use crate::cli::job;
use crate::codegen::helpers::{Direction, Helper, Quantizer};
use crate::common::environment::Environment;
use crate::common::error::{hint, refuse};
use crate::gpu::DevicePtr;
use crate::jit::{self, Cache, Compiled, Origin};
use crate::quant::{Format, Precision, Quantized};
use crate::{Axes, Backward, Call, DType, Epilogue, Input, Kernel, Operand, Options, Plan, Result, Tensor, backend};

/// The operands of a step, and its own optional tensors, as `expert_mlp` calls them.
const OPERANDS: [&str; 3] = ["x", "w1", "w2"];
const EXTRAS: [&str; 3] = ["bias1", "prob", "bias2"];

pub fn compile(shared: &Shared, choices: &Step) -> Result<()> {
    let trainer = Trainer::new(shared, choices)?;
    let mut kernels = Vec::new();
    for parameters in [trainer.dtype, DType::F32] {
        for prob in [DType::F32, trainer.dtype] {
            for (role, call) in trainer.calls(parameters, prob)? {
                kernels.push((role.to_owned(), Plan::new(&call)?.emit()));
                if let Some(call) = trainer.gathering(call)? {
                    kernels.push((format!("{role}, gathering"), Plan::new(&call)?.emit()));
                }
            }
        }
    }
    kernels.extend(
        trainer
            .quantizers()?
            .into_iter()
            .map(Helper::Quantize)
            .map(|quantizer| (quantizer.kind().to_owned(), quantizer.emit())),
    );
    kernels.extend([("sum_slots".to_owned(), Helper::SumSlots.emit()), ("repack".to_owned(), Helper::Repack.emit())]);
    let mut seen = HashSet::new();
    kernels.retain(|(_, cuda)| seen.insert(cuda.clone()));

    let arch = trainer.options.arch;
    let compiled = kernels.par_iter().with_max_len(1).map(|(_, cuda)| jit::compile(cuda, arch));
    let compiled = compiled.collect::<Result<Vec<_>>>()?;
    let lines: String = kernels.iter().zip(&compiled).map(|((role, _), kernel)| line(role, kernel)).collect();
    console::print(&lines)?;

    // A job goes on without a cache, but here the cache is the whole result.
    let cache = Cache::from_env();
    let stored: HashSet<_> = cache.entries()?.into_iter().map(|entry| entry.key).collect();
    let (total, folder) = (compiled.len(), cache.dir().map(|dir| dir.display().to_string()).unwrap_or_default());
    match compiled.iter().filter(|kernel| !stored.contains(&kernel.key)).count() {
        0 => console::print(&format!("{total} kernels for {arch} are in {folder}")),
        lost => refuse!(
            Io,
            "{lost} of {total} kernels are not in {folder}; it must be writable, and GROUPTILE_CACHE_LIMIT must hold them"
        ),
    }
}

fn line(role: &str, kernel: &Compiled) -> String {
    let (key, spills) = (kernel.key, kernel.resources.spill_bytes);
    let outcome = if kernel.origin == Origin::Compiled { "miss" } else { "hit" };
    let spills = if spills > 0 { format!(", spills {spills} bytes") } else { String::new() };
    format!("{key}  {outcome:<4}  {role}{spills}\n")
}

/// What is passed for an input.
#[derive(Clone, Copy)]
enum Given {
    Number,
    Tensor { dtype: DType, learns: bool },
}

impl Given {
    /// The type of its gradient, if it has one.
    fn gradient(self) -> Option<DType> {
        match self {
            Self::Tensor { dtype, learns: true } => Some(dtype),
            _ => None,
        }
    }
}

/// By the names that one epilogue has for them.
type Inputs = BTreeMap<String, Given>;

struct Trainer<'a> {
    shared: &'a Shared,
    choices: &'a Step,
    activation: Epilogue,
    options: Options,
    dtype: DType,
}

impl<'a> Trainer<'a> {
    fn new(shared: &'a Shared, choices: &'a Step) -> Result<Self> {
        let activation = job::pick(&shared.source)?;
        let (options, dtype) = (job::options(shared, &activation)?, shared.dtype.unwrap_or(DType::Bf16));
        let trainer = Self { shared, choices, activation, options, dtype };
        trainer.check_names()?;
        Ok(trainer)
    }

    fn check_names(&self) -> Result<()> {
        let (owner, inputs) = (self.activation.name(), &self.activation.inputs()[1..]);
        let check = |flag: &str, what: &str, name: &str, fits: fn(&Input) -> bool, ours: &[&str]| {
            let theirs = inputs.iter().filter(|input| fits(input) && !ours.contains(&&*input.name));
            let known = theirs.map(|input| input.name.as_str()).chain(ours.iter().copied());
            if !known.clone().any(|known| known == name) {
                refuse!(Argument, "{flag}: a step of `{owner}` has no {what} `{name}`; {}", hint(name, known));
            }
            Ok(())
        };
        for name in &self.shared.without {
            check("--without", "optional input", name, |input| input.default.is_some(), &EXTRAS)?;
        }
        for (name, _) in &self.shared.set {
            check("--set", "input without axes", name, |input| input.axes == Axes::default(), &[])?;
        }
        for (name, _) in &self.choices.types {
            check("--type", "input", name, |_| true, &EXTRAS)?;
        }
        for name in &self.choices.frozen {
            check("--frozen", "tensor", name, |_| true, &[OPERANDS, EXTRAS].concat())?;
        }
        Ok(())
    }

    fn learns(&self, name: &str) -> bool {
        !self.choices.frozen.iter().any(|frozen| frozen == name)
    }

    /// What the options say of the input that the user calls `name`. A tensor has type `usual` unless they name one.
    fn given(&self, name: &str, input: &Input, usual: DType) -> Option<Given> {
        if input.default.is_some() && self.shared.without.iter().any(|absent| absent == name) {
            return None;
        }
        let named = self.choices.types.iter().rfind(|(other, _)| other == name).map(|&(_, dtype)| dtype);
        let is_setting = input.axes == Axes::default() && input.default.is_some() && named.is_none();
        if is_setting || self.shared.set.iter().any(|(other, _)| other == name) {
            return Some(Given::Number);
        }
        let dtype = named.unwrap_or(if input.axes.is_element() { self.dtype } else { usual });
        Some(Given::Tensor { dtype, learns: dtype.is_float() && self.learns(name) })
    }

    /// The calls of one step and of its forward alone, each with its part in the step.
    fn calls(&self, parameters: DType, prob: DType) -> Result<Vec<(&'static str, Call<()>)>> {
        let (expert, fc2) = (self.activation.expert()?, self.activation.for_kernel(Kernel::Fc2)?);
        let (own, extras) = expert.inputs()[1..].split_at(self.activation.inputs().len() - 1);
        // An activation's own `prob` cannot be bound beside the step's, so it is left out unless it is required.
        let weighs_itself = own.iter().any(|input| input.name == "prob" && input.default.is_none());
        let own = own.iter().filter(|input| input.name != "prob" || weighs_itself);
        let named = own.map(|input| (input.name.as_str(), input));
        let named = named.chain(EXTRAS.into_iter().zip(extras).filter(|(name, _)| *name != "prob" || !weighs_itself));
        let usual = |name| if name == "prob" { prob } else { parameters };
        let inputs: Inputs = named
            .filter_map(|(name, input)| Some((input.name.clone(), self.given(name, input, usual(name))?)))
            .collect();

        let mut second = Inputs::new();
        if let Some(bias2) = self.given("bias2", &fc2.inputs()[1], parameters) {
            second.insert("bias2".to_owned(), bias2);
            second.extend(inputs.get(&extras[1].name).map(|&prob| ("prob".to_owned(), prob)));
        }

        let mut calls = vec![
            ("fc1", self.fc1(&expert.keeping_product(), &inputs)?),
            ("fc1, forward only", self.fc1(&expert, &inputs)?),
            ("fc2", self.gemm(&fc2, Kernel::Fc2, &second)?.output("y", Some(self.dtype))),
        ];
        // The loss may or may not depend on the activation's further outputs.
        let backward = expert.fused_backward()?;
        for is_seeded in [false, true] {
            calls.extend(self.dact(&expert, &backward, &inputs, is_seeded)?.map(|call| ("dact", call)));
        }
        calls.extend(self.bias2_pass(&fc2, &second).map(|call| ("dbias2", call)));
        if self.learns("x") {
            calls.push(("dx", self.gemm(&Epilogue::linear(), Kernel::Dx, &Inputs::new())?));
        }
        for (weights, kernel) in [("w1", Kernel::Dw1), ("w2", Kernel::Dw2)] {
            calls.extend(self.learns(weights).then(|| (kernel.word(), self.wgrad(kernel))));
        }
        Ok(calls)
    }

    /// The same call as `moe` makes it, if that is with a gathered operand.
    fn gathering(&self, mut call: Call<()>) -> Result<Option<Call<()>>> {
        // The gradient of transposed weights swaps its operands.
        let swaps = self.shared.weights == Some(Contiguous::N);
        let side = match call.options.kernel {
            // The kernel that quantises an operand comes between.
            _ if call.options.precision.is_some() => return Ok(None),
            Some(Kernel::Dw1) if !swaps => Side::A,
            Some(Kernel::Fc1 | Kernel::Dw1) => Side::B,
            _ => return Ok(None),
        };
        let lines = Checked::new(&call, Environment::read()?)?.lines;
        let can = backend::select(self.options.arch, lines.backend)?.can_gather(side, &lines);
        call.gather = Some(Gather { side, index: DevicePtr(0) });
        Ok(can.then_some(call))
    }

    /// The kernels that quantise activations, weights in either type, and an `h` that fc1 could not.
    fn quantizers(&self) -> Result<Vec<Quantizer>> {
        use Direction::{Across, Along, Grouped};
        let line = self
            .options
            .schedule
            .as_ref()
            .map_or(self.activation.schedule(), |schedule| schedule)
            .lines(Kernel::Fc1)
            .backend;
        let asked = Environment::read()?.backend;
        let (ours, usual) =
            (backend::select(self.options.arch, line.or(asked))?, backend::select(self.options.arch, asked)?);
        let mut passes = Vec::from_iter(self.hidden_format().map(|format| (ours, format, DType::F32, Along)));
        if let Some(precision) = self.options.precision {
            passes.extend([Along, Grouped].map(|direction| (ours, precision.activations(), self.dtype, direction)));
            for dtype in [self.dtype, DType::F32] {
                passes.extend([Along, Across].map(|direction| (usual, precision.weights(), dtype, direction)));
            }
        }
        let both = passes.into_iter().flat_map(|(backend, format, dtype, direction)| {
            [true, false].map(|measures| Quantizer { backend, format, dtype, direction, measures })
        });
        Ok(both.filter(|quantizer| !quantizer.measures || quantizer.format.is_measured()).collect())
    }

    /// The format in which fc1 hands its first output to fc2: the activation's own, or else the precision's. NVFP4's
    /// tensor scale is not known until fc1 has ended, so there fc2 quantises it.
    fn hidden_format(&self) -> Option<Format> {
        let usual = self.options.precision.map(Precision::activations).filter(|format| !format.has_tensor_scale());
        self.activation.outputs()[0].format.or(usual)
    }

    fn fc1(&self, epilogue: &Epilogue, inputs: &Inputs) -> Result<Call<()>> {
        let (call, outputs) = (self.gemm(epilogue, Kernel::Fc1, inputs)?, epilogue.outputs());
        let call = match self.hidden_format() {
            Some(format) => call.quantized_output(&outputs[0].name, format),
            None => call.output(&outputs[0].name, Some(self.dtype)),
        };
        Ok(outputs[1..].iter().fold(call, |call, output| call.output(&output.name, None)))
    }

    fn dact(
        &self,
        expert: &Epilogue,
        backward: &Backward,
        inputs: &Inputs,
        is_seeded: bool,
    ) -> Result<Option<Call<()>>> {
        let mut inputs = inputs.clone();
        let product = Given::Tensor { dtype: self.dtype, learns: self.learns("x") || self.learns("w1") };
        inputs.insert(expert.inputs()[0].name.clone(), product);
        for (seed, output) in backward.seeds.iter().zip(expert.outputs()).skip(1).filter(|_| is_seeded) {
            let gradient = Given::Tensor { dtype: output.dtype_for(self.dtype), learns: false };
            inputs.extend(seed.clone().map(|seed| (seed, gradient)));
        }
        let rebuilt = self.learns("w2").then_some(self.dtype);
        let call = self.gemm(&backward.epilogue, Kernel::Dact, &inputs)?;
        Ok(asking(call, gradients(expert, &inputs).chain([rebuilt])))
    }

    fn bias2_pass(&self, fc2: &Epilogue, inputs: &Inputs) -> Option<Call<()>> {
        let call = Call::apply(&fc2.backward().epilogue, self.operand(&[ROWS, self.cols()]), Some(offsets()));
        asking(self.finish(call, Kernel::Dact, inputs), gradients(fc2, inputs))
    }

    fn wgrad(&self, kernel: Kernel) -> Call<()> {
        let call = Call::wgrad(self.operand(&[ROWS, K]), self.operand(&[ROWS, K]), offsets());
        let call = self.finish(call, kernel, &Inputs::new());
        if !self.choices.main_grad {
            return call;
        }
        self.placed(call.input("onto", Tensor::new((), DType::F32, &[1, K, K])).output("dw", Some(DType::F32)))
    }

    /// Says where the one group's matrix lies, if the weights are listed.
    fn placed(&self, mut call: Call<()>) -> Call<()> {
        call.places = self.choices.listed.then(|| vec![DevicePtr(0)]);
        call
    }

    fn gemm(&self, epilogue: &Epilogue, kernel: Kernel, inputs: &Inputs) -> Result<Call<()>> {
        let n = self.cols() * epilogue.inputs()[0].axes.halves();
        let x = match self.hidden_format().filter(|_| kernel == Kernel::Fc2) {
            Some(format) => Operand::Quantized(Quantized::layout("x", format, &[ROWS, K])?),
            None => Operand::Plain(self.operand(&[ROWS, K])),
        };
        // The backward reads the same weights the other way round, or else a quantised copy of its own.
        let is_transposed = (self.shared.weights == Some(Contiguous::N)) != matches!(kernel, Kernel::Dact | Kernel::Dx);
        let call = |w: Operand<()>| Call::quantized_linear(epilogue, x, w, offsets());
        let call = match self.options.precision {
            Some(precision) => call(Quantized::layout("w", precision.weights(), &[1, n, K])?.into()),
            None if is_transposed => self.placed(call(self.operand(&[1, K, n]).transposed().into())),
            None => self.placed(call(self.operand(&[1, n, K]).into())),
        };
        Ok(self.finish(call, kernel, inputs))
    }

    /// Sets the options, and passes those of the `inputs` that the call's epilogue has.
    fn finish(&self, call: Call<()>, kernel: Kernel, inputs: &Inputs) -> Call<()> {
        let epilogue = call.epilogue.clone();
        let call = call.with_options(Options { kernel: Some(kernel), ..self.options.clone() });
        epilogue.inputs()[1..].iter().fold(call, |call, Input { name, axes, .. }| match inputs.get(name) {
            None => call,
            Some(Given::Number) => call.number(name, 0.0),
            Some(&Given::Tensor { dtype, .. }) => {
                call.input(name, Tensor::new((), dtype, &axes.shape(1, ROWS, self.cols())))
            }
        })
    }

    fn operand(&self, shape: &[usize]) -> Tensor<()> {
        Tensor::new((), self.dtype, shape)
    }

    fn cols(&self) -> usize {
        job::any_width(self.shared.pairs)
    }
}

/// Sizes do not reach a kernel's text.
const ROWS: usize = 64;
const K: usize = 64;

fn offsets() -> Tensor<()> {
    Tensor::new((), DType::I32, &[1])
}

/// For each input of `forward`, the type of its gradient if that is wanted.
fn gradients(forward: &Epilogue, inputs: &Inputs) -> impl Iterator<Item = Option<DType>> {
    forward.inputs().iter().map(|input| inputs.get(&input.name)?.gradient())
}

/// The call with those outputs that have a type in `dtypes`, unless there are none.
fn asking(call: Call<()>, dtypes: impl Iterator<Item = Option<DType>>) -> Option<Call<()>> {
    let epilogue = call.epilogue.clone();
    let mut wanted = epilogue.outputs().iter().zip(dtypes).filter(|(_, dtype)| dtype.is_some()).peekable();
    wanted.peek()?;
    Some(wanted.fold(call, |call, (output, dtype)| call.output(&output.name, dtype)))
}
