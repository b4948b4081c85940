//! `compile --step`: lowers the programs of `expert_mlp` and `moe` for the call that the options describe, and compiles
//! their kernels.

use std::collections::HashSet;

use rayon::prelude::*;

use crate::cli::arguments::{Contiguous, Shared, Step};
use crate::cli::io::console;
use crate::cli::job;
use crate::codegen::{Form, KernelKey, cost};
use crate::common::environment::Environment;
use crate::common::error::{hint, refuse};
use crate::jit::{self, Cache, Compiled, Origin};
use crate::lower::{Kernel, Target};
use crate::program::{Binding, Bindings, Layer, Op, Operation, Pass, Program, Wanted};
use crate::quant::Precision;
use crate::{Axes, DType, Epilogue, Input, Options, Plan, Result, Tensor};

/// The operands of a step, and its own optional tensors, as `expert_mlp` calls them.
const OPERANDS: [&str; 3] = ["x", "w1", "w2"];
const EXTRAS: [&str; 3] = ["bias1", "prob", "bias2"];

pub fn compile(shared: &Shared, choices: &Step) -> Result<()> {
    let trainer = Trainer::new(shared, choices)?;
    let arch = trainer.options.arch;
    let target = Target { arch, sms: Target::ANY_SMS, environment: Environment::read()?, tuning: None };
    let (mut kernels, mut seen) = (Vec::new(), HashSet::new());
    for mut program in trainer.programs()? {
        for (lowered, op) in target.lower(&mut program, &[])?.iter().zip(&program.ops) {
            kernels.extend(
                lowered
                    .kernels()
                    .filter(|kernel| seen.insert(&kernel.cuda))
                    .map(|kernel| (role(op, kernel), &kernel.cuda)),
            );
        }
    }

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

fn role(op: &Op, kernel: &Kernel) -> String {
    let (Op::Call { role, .. }, Some(Plan { key, .. })) = (op, &kernel.plan) else { return kernel.kind.to_owned() };
    let is_later_stage = key.form == Form::Stored && *role != "dbias2";
    let variants = [
        is_later_stage.then_some("later stage"),
        key.gathers.map(|_| "gathering"),
        key.small_batch.then_some("small batch"),
    ];
    [*role].into_iter().chain(variants.into_iter().flatten()).collect::<Vec<_>>().join(", ")
}

fn line(role: &str, kernel: &Compiled) -> String {
    let (key, spills) = (kernel.key, kernel.resources.spill_bytes);
    let outcome = if kernel.origin == Origin::Compiled { "miss" } else { "hit" };
    let spills = if spills > 0 { format!(", spills {spills} bytes") } else { String::new() };
    format!("{key}  {outcome:<4}  {role}{spills}\n")
}

/// The types that the options leave open.
#[derive(Clone, Copy)]
struct Types {
    weights: DType,
    /// Of the biases and the activation's inputs.
    parameters: DType,
    prob: DType,
    ids: DType,
}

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

    /// The forward with and without a backward, and that backward with and without gradients for further outputs.
    fn programs(&self) -> Result<Vec<Program>> {
        let (dtype, mut programs) = (self.dtype, Vec::new());
        let usual = Types { weights: dtype, parameters: dtype, prob: DType::F32, ids: DType::I64 };
        let master = if self.options.precision.is_some() { DType::F32 } else { dtype };
        let cases = [
            usual,
            Types { prob: dtype, ids: DType::I32, ..usual },
            Types { parameters: DType::F32, weights: master, ..usual },
            Types { parameters: DType::F32, prob: dtype, ..usual },
        ];
        let cols = job::any_width(self.shared.pairs);
        let calls = [
            (Operation::Mlp, MANY_ROWS, cols),
            (Operation::Moe, MANY_ROWS, cols),
            (Operation::Moe, MANY_ROWS, cols * cost::COPIED_FROM_N),
            (Operation::Moe, 1, cols),
        ];
        for (types, (operation, rows, cols)) in cases.into_iter().flat_map(|types| calls.map(|call| (types, call))) {
            let layer = Layer::new(operation, &self.activation, self.options.clone());
            let (arguments, wanted) = self.call(operation, types, rows, cols);
            let training = match layer.program(Pass::Training, &arguments, &[]) {
                // `moe` cannot make every call that `expert_mlp` can.
                Err(_) if operation == Operation::Moe => continue,
                built => built?,
            };
            let accumulated = ["w1", "w2"].map(str::to_owned);
            let accumulated = if self.choices.main_grad { &accumulated[..] } else { &[] };
            let backwards = [1, usize::MAX].map(|seeded| layer.usual_backward(&training, &wanted, seeded, accumulated));
            programs.extend([training, layer.program(Pass::Inference, &arguments, &[])?]);
            // Saved transposes take another quantiser, and the same GEMMs.
            programs.push(layer.clone().saving_transposes(&["w1", "w2"]).program(Pass::Training, &arguments, &[])?);
            for mut arguments in backwards {
                for name in accumulated
                    .iter()
                    .filter(|_| self.choices.listed)
                    .flat_map(|w| [format!("{w}.onto"), format!("{w}.out")])
                {
                    if let Ok(total) = arguments.tensor(&name).cloned() {
                        arguments = arguments.with(&name, Binding::Matrices(total, vec![0]));
                    }
                }
                programs.push(layer.program(Pass::Backward, &arguments, &wanted)?);
            }
        }
        Ok(programs)
    }

    /// The arguments of a call, and the gradients that it needs.
    fn call(&self, operation: Operation, types: Types, rows: usize, cols: usize) -> (Bindings<()>, Vec<Wanted>) {
        let (act, is_moe) = (&self.activation, operation == Operation::Moe);
        let (n, ffn) = (cols * act.inputs()[0].axes.halves(), cols * act.outputs()[0].axes.halves());
        let (mut arguments, mut wanted) = (Bindings::default(), Vec::new());
        // The options call a tensor `shown`.
        let mut pass = |shown: &str, name: &str, binding: Option<Binding<()>>| {
            let Some(binding) = binding else { return };
            let learns = !self.choices.frozen.iter().any(|frozen| frozen == shown);
            if let Some(tensor) = binding.tensors().next().filter(|tensor| learns && tensor.dtype.is_float()) {
                let is_weight = tensor.shape.len() == 3;
                let dtype = if is_weight && self.choices.main_grad { DType::F32 } else { tensor.dtype };
                wanted.push(Wanted { name: name.to_owned(), dtype, transposed: is_weight && self.is_n_major() });
            }
            arguments = std::mem::take(&mut arguments).with(name, binding);
        };
        pass("x", if is_moe { "tokens" } else { "x" }, Some(Tensor::new((), self.dtype, &[rows, HIDDEN]).into()));
        pass("w1", "w1", Some(self.weights(types.weights, n, HIDDEN)));
        pass("w2", "w2", Some(self.weights(types.weights, HIDDEN, ffn)));
        if is_moe {
            pass("", "topk_ids", Some(Tensor::new((), types.ids, &[rows, 1]).into()));
            pass("prob", "topk_weights", self.optional("prob", types.prob, &[rows, 1]));
        } else {
            pass("", "offs", Some(Tensor::new((), DType::I64, &[1]).into()));
            pass("prob", "prob", self.optional("prob", types.prob, &[rows]));
        }
        let draws = act.is_random() || self.options.precision == Some(Precision::Nvfp4);
        pass("", "seed", draws.then(|| Tensor::new((), DType::I64, &[]).into()));
        pass("bias1", "bias1", self.optional("bias1", types.parameters, &[1, n]));
        pass("bias2", "bias2", self.optional("bias2", types.parameters, &[1, HIDDEN]));
        let own =
            act.inputs().iter().enumerate().skip(1).filter(|&(index, _)| Some(index) != act.formula().routing_weight());
        own.for_each(|(_, input)| {
            pass(&input.name, &format!("act.{}", input.name), self.input(input, types.parameters, rows, cols))
        });
        (arguments, wanted)
    }

    fn is_n_major(&self) -> bool {
        self.shared.weights == Some(Contiguous::N)
    }

    fn weights(&self, dtype: DType, n: usize, k: usize) -> Binding<()> {
        let w = if self.is_n_major() {
            Tensor::new((), dtype, &[1, k, n]).transposed()
        } else {
            Tensor::new((), dtype, &[1, n, k])
        };
        // Under a precision, a list is stacked before it is quantised.
        if self.choices.listed && self.options.precision.is_none() { Binding::Matrices(w, vec![0]) } else { w.into() }
    }

    fn named_type(&self, name: &str) -> Option<DType> {
        self.choices.types.iter().rfind(|(other, _)| other == name).map(|&(_, dtype)| dtype)
    }

    /// A tensor of type `usual`, unless the options name another or leave it out.
    fn optional(&self, name: &str, usual: DType, shape: &[usize]) -> Option<Binding<()>> {
        let is_passed = !self.shared.without.iter().any(|absent| absent == name);
        is_passed.then(|| Tensor::new((), self.named_type(name).unwrap_or(usual), shape).into())
    }

    fn input(
        &self,
        Input { name, axes, default, .. }: &Input,
        usual: DType,
        rows: usize,
        cols: usize,
    ) -> Option<Binding<()>> {
        let tensor =
            self.optional(name, if axes.is_element() { self.dtype } else { usual }, &axes.shape(1, rows, cols))?;
        let is_setting = *axes == Axes::default() && default.is_some() && self.named_type(name).is_none();
        Some(if is_setting || self.shared.set.iter().any(|(other, _)| other == name) { 1.0.into() } else { tensor })
    }
}

/// Sizes do not reach a kernel's text, but for whether a batch is small and whether `fc1` gathers.
const MANY_ROWS: usize = KernelKey::SMALL_BATCH_ROWS + 1;
const HIDDEN: usize = 128;
