//! A checked epilogue, and the epilogues that are derived from it.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use crate::common::error::{hint, quoted, refuse};
use crate::ir::grad::{self, Lead};
use crate::ir::{Formula, Input, Output};
use crate::lang::check;
use crate::lang::syntax;
use crate::{Error, Kernel, Result, Schedule};

/// A checked epilogue with its schedule. Cloning one is cheap, and displaying one gives `.gt` text.
#[derive(Clone)]
pub struct Epilogue(Arc<Inner>);

struct Inner {
    formula: Formula,
    schedule: Schedule,
    /// The text that the formula's lines count in.
    source: Arc<Source>,
    /// A hash of the printed formula: epilogues that share it share their kernels.
    identity: blake3::Hash,
    /// Every program of a layer asks for these, so each is derived once.
    expert: OnceLock<Epilogue>,
    keeping_product: OnceLock<Epilogue>,
    with_gate_apart: OnceLock<Epilogue>,
    backward: OnceLock<Backward>,
    fused_backward: OnceLock<Backward>,
}

struct Source {
    origin: String,
    text: String,
}

/// A derived backward, with the names that tie it to its forward.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Backward {
    /// Its outputs are the gradients of the forward's inputs, in their order.
    pub epilogue: Epilogue,
    /// For each output of the forward, the input that takes its gradient, if that gradient is read.
    pub seeds: Vec<Option<String>>,
}

fn shipped(text: &str) -> Vec<Epilogue> {
    Epilogue::parse_all(text, "grouptile").expect("the shipped epilogues are tested")
}

static BUILT_IN: LazyLock<Vec<Epilogue>> = LazyLock::new(|| shipped(include_str!("../../grammar/builtins.gt")));
static STEP: LazyLock<Vec<Epilogue>> = LazyLock::new(|| shipped(include_str!("../../grammar/step.gt")));

impl Backward {
    /// The forward's output whose gradient is its first input. There is none if that is the forward's product.
    pub(crate) fn leading_output(&self) -> Option<usize> {
        self.seeds.iter().position(|seed| seed.as_ref() == Some(&self.epilogue.inputs()[0].name))
    }
}

impl Epilogue {
    fn new(formula: Formula, schedule: Schedule, source: Arc<Source>) -> Self {
        let identity = blake3::hash(formula.to_string().as_bytes());
        let (expert, keeping_product, with_gate_apart, backward, fused_backward) = Default::default();
        Self(Arc::new(Inner {
            formula,
            schedule,
            source,
            identity,
            expert,
            keeping_product,
            with_gate_apart,
            backward,
            fused_backward,
        }))
    }

    /// Checks text that holds one epilogue.
    pub fn parse(text: &str) -> Result<Self> {
        Self::pick(Self::parse_all(text, "<text>")?, None)
    }

    /// Checks text and gives every epilogue in it. `origin` is what error messages call the text.
    pub fn parse_all(text: &str, origin: &str) -> Result<Vec<Self>> {
        let checked = check::file(text, origin)?;
        let source = Arc::new(Source { origin: origin.to_owned(), text: syntax::plain_lines(text) });
        Ok(checked.into_iter().map(|(formula, schedule)| Self::new(formula, schedule, source.clone())).collect())
    }

    /// Checks a file and gives every epilogue in it.
    pub fn load_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::parse_all(&read_text(path.as_ref())?, &path.as_ref().display().to_string())
    }

    /// The one called `name`, or without a name the only one.
    pub fn pick(epilogues: Vec<Self>, name: Option<&str>) -> Result<Self> {
        let names = epilogues.iter().map(Self::name);
        match (name, &epilogues[..]) {
            (None, [only]) => Ok(only.clone()),
            (None, _) => refuse!(Argument, "there are several epilogues, so name one of {}", quoted(names)),
            (Some(name), _) => match epilogues.iter().find(|epilogue| epilogue.name() == name) {
                Some(found) => Ok(found.clone()),
                None => refuse!(Argument, "there is no epilogue `{name}`; {}", hint(name, names)),
            },
        }
    }

    /// The epilogues that ship with grouptile: `swiglu`, `srelu` and so on.
    pub fn built_in() -> Vec<Self> {
        BUILT_IN.clone()
    }

    /// The epilogue of a plain GEMM: `y = acc`.
    pub fn linear() -> Self {
        STEP[0].clone()
    }

    pub(crate) fn is_linear(&self) -> bool {
        self.identity() == STEP[0].identity()
    }

    pub(crate) fn fc2() -> Self {
        STEP[1].clone()
    }

    /// `acc + onto`, where `onto` is optional.
    pub(crate) fn accumulating() -> Self {
        STEP[2].clone()
    }

    pub(crate) fn projection() -> Self {
        STEP[3].clone()
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.formula.name
    }

    /// Its inputs. The first is the product.
    pub fn inputs(&self) -> &[Input] {
        &self.0.formula.inputs
    }

    /// Its outputs.
    pub fn outputs(&self) -> &[Output] {
        &self.0.formula.outputs
    }

    /// `name(inputs) -> outputs`
    pub fn signature(&self) -> String {
        self.0.formula.signature()
    }

    /// Whether it calls `uniform()`, so that a call needs a [seed](crate::Call::seed).
    pub fn is_random(&self) -> bool {
        !self.formula().draws().is_empty()
    }

    /// A line of the text that it was written in, after its place: `act.gt:3: let y = log(x)`.
    pub fn quote(&self, line: usize) -> Option<String> {
        let Source { origin, text } = &*self.0.source;
        Some(format!("{origin}:{line}: {}", text.lines().nth(line.checked_sub(1)?)?.trim()))
    }

    /// Checks `text`, which is `schedule` blocks for this epilogue or the bare lines of one, and lays it over the
    /// epilogue's own blocks. The result is for [`Options::schedule`](crate::Options::schedule).
    pub fn parse_schedule(&self, text: &str) -> Result<Schedule> {
        Ok(check::schedule_option(text, self.name())?.over(&self.0.schedule))
    }

    /// The backward, as `grouptile grad` prints it. Fails if one of its `dNAME`s is already taken.
    pub fn grad(&self) -> Result<Self> {
        let backward = grad::derive(self.formula(), Lead::Gradient, false);
        if let Some(taken) = backward.taken.first() {
            let (name, owner) = (self.name(), &taken[1..]);
            refuse!(
                Argument,
                "the gradient of `{owner}` would be `{taken}`, but `{name}` already uses that name; rename one"
            );
        }
        Ok(Self::new(backward.formula, Schedule::default(), self.0.source.clone()))
    }

    /// The backward for a pass over stored tensors. Its first input is the forward's product if it needs that, and
    /// otherwise the gradient of the first per-element output. Taken names are avoided.
    pub fn backward(&self) -> Backward {
        let derive = || {
            let led_by_gradient = self.differentiated(Lead::Gradient, false);
            let needs_product =
                led_by_gradient.epilogue.inputs().iter().any(|input| input.name == self.inputs()[0].name);
            if needs_product { self.differentiated(Lead::Product, false) } else { led_by_gradient }
        };
        self.0.backward.get_or_init(derive).clone()
    }

    /// Whether that backward reads this input of the forward.
    pub(crate) fn backward_reads(&self, name: &str) -> bool {
        self.backward().epilogue.inputs().iter().any(|input| input.name == name)
    }

    /// The backward for fusing into the GEMM that gives the first output's gradient. It also computes that output
    /// again, as its last and not quantised, so that the forward need not save it. Taken names are avoided.
    pub fn fused_backward(&self) -> Result<Backward> {
        self.feeds_a_gemm()?;
        Ok(self.0.fused_backward.get_or_init(|| self.differentiated(Lead::Gradient, true)).clone())
    }

    /// A backward that has a backward of its own. It runs over the product if `by_product`, and otherwise over the
    /// gradient of the first per-element output.
    ///
    /// It has only the `wanted` outputs of the [fused one](Self::fused_backward), each with whether it is float32.
    #[cfg(feature = "python")]
    pub(crate) fn differentiable_backward(&self, by_product: bool, wanted: &[(usize, bool)]) -> Backward {
        let lead = if by_product { Lead::Product } else { Lead::Gradient };
        let grad::Backward { mut formula, seeds, .. } = grad::derive_differentiable(self.formula(), lead);
        let output = |&(at, is_f32): &(usize, bool)| Output {
            dtype: is_f32.then_some(crate::DType::F32),
            ..formula.outputs[at].clone()
        };
        formula.outputs = wanted.iter().map(output).collect();
        let epilogue = Self::new(formula.with_only_needed_inputs(0), Schedule::default(), self.0.source.clone());
        Backward { epilogue, seeds }
    }

    /// `prob * self(acc + bias1)`, with `bias1` and `prob` as two more optional inputs at the end. `prob` weights
    /// the first output alone. An epilogue that declares `prob[row]` applies that itself, and gets only `bias1`.
    pub fn expert(&self) -> Result<Self> {
        self.feeds_a_gemm()?;
        Ok(self.0.expert.get_or_init(|| self.derived(self.formula().expert("bias1"))).clone())
    }

    /// The same with the product as one more output at the end, for a backward pass to read.
    pub fn keeping_product(&self) -> Self {
        self.0.keeping_product.get_or_init(|| self.derived(self.formula().keeping_product())).clone()
    }

    pub(crate) fn with_gate_apart(&self) -> Self {
        self.0.with_gate_apart.get_or_init(|| self.derived(self.formula().with_gate_apart())).clone()
    }

    /// The epilogue of one GEMM in a training step whose activation is this one, with this one's schedule.
    pub fn for_kernel(&self, kernel: Kernel) -> Result<Self> {
        let shared = match kernel {
            Kernel::Fc1 => return Ok(self.clone()),
            Kernel::Dact => return Ok(self.fused_backward()?.epilogue),
            Kernel::Dx => &STEP[0],
            Kernel::Fc2 => &STEP[1],
            Kernel::Dw1 | Kernel::Dw2 => &STEP[2],
        };
        Ok(self.derived(shared.formula().clone()))
    }

    fn feeds_a_gemm(&self) -> Result<()> {
        match &self.outputs()[0] {
            first if first.axes.is_element() && first.is_differentiable() => Ok(()),
            first => refuse!(
                Argument,
                "the first output of `{}` feeds the second GEMM, so it cannot be the reduction `{first}`",
                self.name()
            ),
        }
    }

    pub(crate) fn differentiated(&self, lead: Lead, rebuild: bool) -> Backward {
        let grad::Backward { formula, seeds, .. } = grad::derive(self.formula(), lead, rebuild);
        Backward { epilogue: self.derived(formula), seeds }
    }

    pub(crate) fn derived(&self, formula: Formula) -> Self {
        Self::new(formula, self.0.schedule.clone(), self.0.source.clone())
    }

    pub(crate) fn formula(&self) -> &Formula {
        &self.0.formula
    }

    pub(crate) fn schedule(&self) -> &Schedule {
        &self.0.schedule
    }

    pub(crate) fn identity(&self) -> blake3::Hash {
        self.0.identity
    }
}

/// The epilogue and its `schedule` blocks.
impl fmt::Display for Epilogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.formula())?;
        for (kernel, lines) in &self.schedule().blocks {
            let kernel = kernel.map(|kernel| format!(".{kernel}")).unwrap_or_default();
            write!(f, "\nschedule {}{kernel} {{\n{lines}}}\n", self.name())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Epilogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Epilogue({})", self.signature())
    }
}

fn read_text(path: &Path) -> Result<String> {
    // UTF-16 takes up to twice the bytes. Reading no more than that keeps a wrong, huge file from filling memory.
    let (mut bytes, most) = (Vec::new(), 2 * check::MAX_TEXT + 2);
    let read = std::fs::File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::io("read", path, cause))? > most {
        refuse!(Source, "error: {} is longer than the limit of {} bytes", path.display(), check::MAX_TEXT);
    }
    let text = syntax::decode(&bytes).filter(|text| !text.contains('\0'));
    text.ok_or_else(|| Error::Source(format!("error: {} is not text; save it as UTF-8", path.display())))
}
