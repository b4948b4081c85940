//! From the shared options to a call: which epilogue, which of its kernels, and which of its inputs.

use std::path::Path;
use std::sync::Arc;

use super::arguments::{Contiguous, Shared, Source, Widths};
use crate::common::error::{hint, nearest, refuse};
use crate::gpu::Gpu;
use crate::{Across, Along, Call, DType, Epilogue, Input, Kernel, Operand, Options, Pairs, Result, Tensor};

/// The epilogues of a file, or the built-in of that name if there is no such file.
pub fn load(source: &Source) -> Result<Vec<Epilogue>> {
    let (path, built_in) = (source.file.as_path(), Epilogue::built_in());
    if path.exists() && !path.is_dir() {
        return Epilogue::load_all(path);
    }
    if let Some(found) = built_in.iter().find(|epilogue| path == Path::new(epilogue.name())) {
        return Ok(vec![found.clone()]);
    }
    Epilogue::load_all(path).or_else(|error| {
        match nearest(&path.to_string_lossy(), built_in.iter().map(Epilogue::name)) {
            Some(near) => refuse!(Io, "{error}; did you mean the built-in `{near}`?"),
            None => Err(error),
        }
    })
}

/// The one epilogue that a command is about.
pub fn pick(source: &Source) -> Result<Epilogue> {
    let flag = if source.epilogue.is_none() { " with --epilogue" } else { "" };
    Epilogue::pick(load(source)?, source.epilogue.as_deref())
        .or_else(|error| refuse!(Argument, "{}: {error}{flag}", source.file.display()))
}

/// The options of a call in a step whose activation is this one.
pub fn options(shared: &Shared, activation: &Epilogue) -> Result<Options> {
    Ok(Options {
        pairs: shared.pairs,
        arch: shared.arch.or_else(|| Some(Gpu::open(0).ok()?.arch())).unwrap_or_default(),
        deterministic: shared.deterministic.then_some(true),
        // An empty text still brings the file's own blocks along, which a weight gradient would not see.
        schedule: Some(Arc::new(activation.parse_schedule(shared.schedule.as_deref().unwrap_or(""))?)),
        kernel: Some(shared.kernel),
        precision: shared.precision,
        ..Options::default()
    })
}

/// A number of columns for a call that is only planned. Only whether blocks divide it reaches a kernel's text, so any
/// will do whose half holds whole runs of pairs and, as in a real model, whole blocks of every format.
pub fn any_width(pairs: Pairs) -> usize {
    let block = if let Pairs::Interleave(block) = pairs { block.get().min(1 << 29) } else { 1 };
    (2 * block) << 7u32.saturating_sub(block.trailing_zeros())
}

/// The sizes of a call that is made up, not read.
#[derive(Clone, Copy)]
pub struct Extents {
    pub groups: usize,
    pub rows: usize,
    pub widths: Widths,
}

/// What a tensor of a made-up call is for.
#[derive(Clone, Copy)]
pub enum Role<'a> {
    X,
    /// `w`, or `dy` for a weight gradient.
    Factor,
    Offs,
    Seed,
    Input(&'a Input),
}

/// One kernel of one epilogue, with its options checked.
pub struct Job<'a> {
    pub shared: &'a Shared,
    /// The name of the user's epilogue, and so of its `schedule` blocks.
    pub name: String,
    /// The kernel's own epilogue.
    pub epilogue: Epilogue,
    /// The gradients of inputs that are left out or are numbers, which nobody could ask for.
    unwanted: Vec<String>,
    options: Options,
}

impl<'a> Job<'a> {
    pub fn new(shared: &'a Shared) -> Result<Self> {
        Self::of(shared, &pick(&shared.source)?)
    }

    /// The same for an epilogue that comes from no file.
    pub fn of(shared: &'a Shared, activation: &Epilogue) -> Result<Self> {
        let options = options(shared, activation)?;
        let epilogue = activation.for_kernel(shared.kernel)?;
        let is_settled = |name: &String| shared.without.contains(name) || shared.set.iter().any(|(set, _)| set == name);
        let gradients = activation.inputs().iter().zip(epilogue.outputs()).filter(|_| shared.kernel == Kernel::Dact);
        let unwanted =
            gradients.filter(|(input, _)| is_settled(&input.name)).map(|(_, gradient)| gradient.name.clone()).collect();
        let job = Self { shared, name: activation.name().to_owned(), epilogue, unwanted, options };
        job.check_names()?;
        Ok(job)
    }

    fn check_names(&self) -> Result<()> {
        let (owner, inputs) = (self.epilogue.name(), &self.epilogue.inputs()[1..]);
        let find = |flag: &str, name: &str| match inputs.iter().find(|input| input.name == name) {
            Some(input) => Ok(input),
            None => {
                let hint = hint(name, inputs.iter().map(|input| input.name.as_str()));
                refuse!(Argument, "{flag}: `{owner}` has no input `{name}`; {hint}")
            }
        };
        for name in &self.shared.without {
            if find("--without", name)?.default.is_none() {
                refuse!(Argument, "--without: the input `{name}` of `{owner}` is not optional");
            }
        }
        for (name, _) in &self.shared.set {
            let input = find("--set", name)?;
            if !is_number(input) {
                refuse!(Argument, "--set: `{name}{}` has axes, so it takes a tensor and not a number", input.axes);
            }
            if self.shared.without.contains(name) {
                refuse!(Argument, "`{name}` is named by both --set and --without");
            }
        }
        Ok(())
    }

    /// `swiglu.fc1`
    pub fn title(&self) -> String {
        format!("{}.{}", self.name, self.shared.kernel)
    }

    pub fn is_wgrad(&self) -> bool {
        matches!(self.shared.kernel, Kernel::Dw1 | Kernel::Dw2)
    }

    /// The name of the operand beside `x`.
    pub fn factor(&self) -> &'static str {
        if self.is_wgrad() { "dy" } else { "w" }
    }

    /// Whether `w` is stored as `[groups, k, n]`.
    pub fn is_transposed(&self) -> bool {
        let usual = matches!(self.shared.kernel, Kernel::Dact | Kernel::Dx);
        !self.is_wgrad() && self.shared.weights.map_or(usual, |weights| weights == Contiguous::N)
    }

    /// The inputs that neither `--set` nor `--without` has settled.
    pub fn open_inputs(&self) -> impl Iterator<Item = &Input> {
        let Shared { without, set, .. } = self.shared;
        let settled = move || without.iter().chain(set.iter().map(|(name, _)| name));
        self.epilogue.inputs()[1..].iter().filter(move |input| settled().all(|name| *name != input.name))
    }

    /// The call on these operands, as they are stored, with the numbers of `--set`.
    pub fn call<D>(&self, x: Operand<D>, factor: Operand<D>, offs: Tensor<D>) -> Result<Call<D>> {
        // A quantised `x` has no type for the outputs to follow.
        let dtype = self.shared.dtype.filter(|_| x.plain().is_none());
        let call = match (x, factor) {
            (Operand::Plain(x), Operand::Plain(dy)) if self.is_wgrad() => Call::wgrad(dy, x, offs),
            _ if self.is_wgrad() => refuse!(
                Type,
                "a weight gradient's blocks run along the rows, so `x` and `dy` cannot come quantised; expected bf16 \
                 or f16, with --precision"
            ),
            (x, Operand::Plain(w)) if self.is_transposed() => {
                Call::quantized_linear(&self.epilogue, x, w.transposed(), offs)
            }
            (x, Operand::Quantized(w)) if self.is_transposed() => {
                Call::quantized_linear(&self.epilogue, x, Operand::Transposed(w), offs)
            }
            (x, w) => Call::quantized_linear(&self.epilogue, x, w, offs),
        };
        let wanted = self.epilogue.outputs().iter().filter(|output| !self.unwanted.contains(&output.name));
        let call = wanted.fold(call.with_options(self.options.clone()), |call, output| {
            call.output(&output.name, dtype.filter(|_| output.format.is_none()).map(|dtype| output.dtype_for(dtype)))
        });
        Ok(self.shared.set.iter().fold(call, |call, (name, number)| call.number(name, *number)))
    }

    /// A typical call, with every optional input present and each tensor's bytes from `fill`.
    pub fn typical<D>(
        &self,
        Extents { groups, rows, widths: Widths { k, n } }: Extents,
        mut fill: impl FnMut(Role, DType, &[usize]) -> Result<Tensor<D>>,
    ) -> Result<Call<D>> {
        let dtype = self.shared.dtype.unwrap_or(DType::Bf16);
        let factor = match (self.is_wgrad(), self.is_transposed()) {
            (true, _) => vec![rows, n],
            (false, true) => vec![groups, k, n],
            (false, false) => vec![groups, n, k],
        };
        let (x, factor) = (fill(Role::X, dtype, &[rows, k])?, fill(Role::Factor, dtype, &factor)?);
        let mut call = self.call(x.into(), factor.into(), fill(Role::Offs, DType::I32, &[groups])?)?;
        if self.epilogue.is_random() {
            call = call.seed(fill(Role::Seed, DType::I64, &[])?);
        }
        // A typical weight gradient overwrites its output, so it has no `onto`.
        for input in self.open_inputs().filter(|_| !self.is_wgrad()) {
            let shape = input.axes.shape(groups, rows, n / self.epilogue.inputs()[0].axes.halves());
            let dtype = if input.axes.across == Across::None { dtype.arithmetic() } else { dtype };
            call = match is_number(input) {
                true => call.number(&input.name, input.default.unwrap_or(0.75)),
                false => call.input(&input.name, fill(Role::Input(input), dtype, &shape)?),
            };
        }
        Ok(call)
    }

    /// A typical call without bytes, checked.
    pub fn outline(&self, extents: Extents) -> Result<Call<()>> {
        let call = self.typical(extents, |_, dtype, shape| Ok(Tensor::new((), dtype, shape)))?;
        call.outputs().map(|_| call)
    }
}

fn is_number(input: &Input) -> bool {
    (input.axes.along, input.axes.across) == (Along::None, Across::None)
}
