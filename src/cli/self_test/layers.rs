//! The cases that are whole passes of a layer.
//!
//! Every tensor holds -1, 0 and 1, and the activation is ReGLU. All sums are then whole numbers below 2^24, which
//! float32 adds exactly in any order. So the GPU must give the CPU's very results, through any chain of kernels.

use std::sync::Arc;

use fastrand::Rng;

use super::cases::{ROWS, SIZES};
use crate::cli::verify::compare;
use crate::gpu::Gpu;
use crate::program::{Binding, Bindings, Layer, Operation, Pass, Program, Wanted};
use crate::quant::{self, Format, Precision};
use crate::{DType, Epilogue, Options, Result, Schedule, Tensor, cpu};

const GROUPS: usize = SIZES.len();
const HIDDEN: usize = 136;
const FFN: usize = 72;
const TOP: usize = 3;
const RANK: usize = 16;

/// It takes the place of 1 in what is quantised. Over 448 and over 6 x 448, it gives scales that are exact.
const EXACTLY_SCALED: f64 = 21.0 / 32.0;

type Host = Bindings<Vec<u8>>;

/// A forward pass, and a backward if any gradient is wanted.
pub struct Problem {
    operation: Operation,
    act: Epilogue,
    options: Options,
    arguments: Host,
    wanted: Vec<Wanted>,
    /// The type and the magnitude of what is drawn.
    dtype: DType,
    unit: f64,
    rng: Rng,
}

pub fn moe() -> Result<Vec<Problem>> {
    let problem =
        Problem::moe(150, HIDDEN, FFN)?.draw("bias1", &[GROUPS, 2 * FFN])?.draw("bias2", &[GROUPS, HIDDEN])?;
    Ok(vec![problem.wanting(&["tokens", "topk_weights", "w1", "w2", "bias1", "bias2"])])
}

/// Its scales are powers of two, so whole numbers stay whole.
pub fn moe_in_mxfp8() -> Result<Vec<Problem>> {
    Ok(vec![Problem::moe(150, 160, 96)?.under(Precision::Mxfp8).wanting(&["tokens", "w1"])])
}

/// Many tokens are counted by clusters, and for a wide layer the routing also copies them.
pub fn routing() -> Result<Vec<Problem>> {
    Ok(vec![Problem::moe(2801, 8, 8)?, Problem::moe(101, 24, 520)?])
}

pub fn decoding() -> Result<Vec<Problem>> {
    Ok(vec![Problem::moe(5, 520, FFN)?])
}

pub fn listed_weights() -> Result<Vec<Problem>> {
    let mut problem = Problem { dtype: DType::F16, ..Problem::new(Operation::Linear)? }.grouped("x", HIDDEN)?;
    let w = problem.drawn(&[GROUPS, 2 * FFN, HIDDEN])?;
    let offsets = (0..GROUPS).map(|group| group * w.span() / GROUPS).collect();
    Ok(vec![problem.with("w", Binding::Matrices(w, offsets)).wanting(&["x"])])
}

pub fn lora() -> Result<Vec<Problem>> {
    let mut problem = Problem::new(Operation::Mlp)?.grouped("x", HIDDEN)?;
    for (w, n, k) in [("w1", 2 * FFN, HIDDEN), ("w2", HIDDEN, FFN)] {
        problem = problem.draw(w, &[GROUPS, n, k])?.with(&format!("{w}.scale"), 1.0);
        problem = problem.draw(&format!("{w}.a"), &[GROUPS, RANK, k])?.draw(&format!("{w}.b"), &[GROUPS, n, RANK])?;
    }
    Ok(vec![problem.wanting(&["x", "w1.a", "w1.b", "w2.a", "w2.b"])])
}

pub fn apply() -> Result<Vec<Problem>> {
    let problem = Problem::new(Operation::Apply)?.grouped("c", 2 * HIDDEN)?.draw("act.bias", &[GROUPS, 2 * HIDDEN])?;
    Ok(vec![problem.draw("act.prob", &[ROWS])?.wanting(&["c", "act.bias", "act.prob"])])
}

pub fn fp8_weights() -> Result<Vec<Problem>> {
    let by_block = Problem::quantized(Format::Fp8Block128x128)?.under(Precision::Fp8Block).wanting(&["x"]);
    let by_row = Problem::quantized(Format::Fp8Row)?;
    let x = quant::quantize(by_row.arguments.tensor("x")?, Format::Fp8Row, None)?;
    let trained = Problem::plain()?.under(Precision::Fp8Block).wanting(&["x", "w"]);
    Ok(vec![by_block, by_row.with("x", x), trained])
}

pub fn fp4_weights() -> Result<Vec<Problem>> {
    Ok(vec![Problem::quantized(Format::Mxfp4)?.wanting(&["x"]), Problem::quantized(Format::Nvfp4)?])
}

/// These have no sums, and are exact on any numbers.
pub fn conversions() -> Result<Vec<Problem>> {
    let (mut rng, mut problems) = (Rng::with_seed(0), Vec::new());
    let x = Tensor::from_fn(DType::Bf16, &[2, 131, 200], |_| (rng.f64() - 0.5) / (rng.f64() + 0.01))?;
    for &format in Format::ALL {
        problems.push(Problem::new(Operation::Quantize(format))?.with("x", x.clone()));
        problems.push(Problem::new(Operation::Dequantize(DType::Bf16))?.with("x", quant::quantize(&x, format, None)?));
    }
    Ok(problems)
}

impl Problem {
    fn new(operation: Operation) -> Result<Self> {
        Ok(Self {
            operation,
            act: Epilogue::pick(Epilogue::built_in(), Some("reglu"))?,
            options: Options::default(),
            arguments: Host::default(),
            wanted: Vec::new(),
            dtype: DType::Bf16,
            unit: 1.0,
            rng: Rng::with_seed(0),
        })
    }

    /// The last expert is never chosen, and some choices are no expert's.
    fn moe(tokens: usize, hidden: usize, ffn: usize) -> Result<Self> {
        let mut problem = Self::new(Operation::Moe)?.draw("tokens", &[tokens, hidden])?;
        let ids = Tensor::from_fn(DType::I64, &[tokens, TOP], |_| problem.rng.usize(..GROUPS) as f64 - 1.0)?;
        let weights = Tensor::from_fn(DType::F32, &[tokens, TOP], |_| problem.rng.u8(1..=2).into())?;
        let problem = problem.with("topk_ids", ids).with("topk_weights", weights);
        problem.draw("w1", &[GROUPS, 2 * ffn, hidden])?.draw("w2", &[GROUPS, hidden, ffn])
    }

    /// A GEMM without an activation, on operands that can be quantised.
    fn plain() -> Result<Self> {
        let problem = Self { act: Epilogue::linear(), unit: EXACTLY_SCALED, ..Self::new(Operation::Linear)? };
        problem.grouped("x", 352)?.draw("w", &[GROUPS, 208, 352])
    }

    /// The same on weights in this format.
    fn quantized(format: Format) -> Result<Self> {
        let problem = Self::plain()?;
        let w = quant::quantize(problem.arguments.tensor("w")?, format, None)?;
        Ok(problem.with("w", w))
    }

    fn drawn(&mut self, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_fn(self.dtype, shape, |_| self.unit * f64::from(self.rng.i8(-1..=1)))
    }

    fn with(self, name: &str, binding: impl Into<Binding<Vec<u8>>>) -> Self {
        Self { arguments: self.arguments.with(name, binding), ..self }
    }

    fn draw(mut self, name: &str, shape: &[usize]) -> Result<Self> {
        self.drawn(shape).map(|tensor| self.with(name, tensor))
    }

    /// Draws rows that lie in ragged groups.
    fn grouped(self, name: &str, width: usize) -> Result<Self> {
        Ok(self.draw(name, &[ROWS, width])?.with("offs", Tensor::offsets(&SIZES)?))
    }

    fn under(mut self, precision: Precision) -> Self {
        self.options.precision = Some(precision);
        self
    }

    fn wanting(self, names: &[&str]) -> Self {
        let dtype = |name| self.arguments.tensor(name).map_or(self.dtype, |tensor| tensor.dtype);
        Self { wanted: names.iter().map(|name| Wanted::new(name, dtype(name))).collect(), ..self }
    }

    fn program(&self, pass: Pass, arguments: &Host, schedule: Option<&Schedule>) -> Result<Program> {
        let options = Options { schedule: schedule.cloned().map(Arc::new), ..self.options.clone() };
        let wanted = if pass == Pass::Backward { &self.wanted[..] } else { &[] };
        Layer::new(self.operation, &self.act, options).saving_transposes(&["w"]).program(pass, arguments, wanted)
    }

    /// Calls `run` for each pass. What it gives for the forward, the backward reads.
    fn passes(&self, mut run: impl FnMut(Pass, &Host) -> Result<Host>) -> Result<()> {
        if self.wanted.is_empty() {
            return run(Pass::Inference, &self.arguments).map(drop);
        }
        let (saved, name) = (run(Pass::Training, &self.arguments)?, &self.act.outputs()[0].name);
        let (output, mut rng) = (saved.tensor(&format!("out.{name}"))?, self.rng.clone());
        let gradient = Tensor::from_fn(output.dtype, &output.shape, |_| self.unit * f64::from(rng.i8(-1..=1)))?;
        run(Pass::Backward, &self.arguments.clone().and(saved).with(&format!("grad.{name}"), gradient)).map(drop)
    }

    /// The CPU takes no lists, and ours are stacks all the same.
    fn reference(&self, pass: Pass, arguments: &Host) -> Result<Host> {
        let stacked = arguments.iter().fold(Host::default(), |all, (name, binding)| match binding {
            Binding::Matrices(stack, _) => all.with(name, stack.clone()),
            _ => all.with(name, binding.clone()),
        });
        cpu::execute(&self.program(pass, &stacked, None)?, &stacked)
    }
}

pub fn programs(problems: &[Problem]) -> Result<Vec<Program>> {
    let mut programs = Vec::new();
    for problem in problems {
        problem.passes(|pass, arguments| {
            let program = problem.program(pass, arguments, None)?;
            let results = program.results().try_map(|_, result| Tensor::zeros(result.dtype, &result.shape));
            programs.push(program);
            results
        })?;
    }
    Ok(programs)
}

pub fn check(gpu: &Arc<Gpu>, problems: &[Problem], repeats: &[(Schedule, u32)]) -> Result<String> {
    for problem in problems {
        problem.passes(|pass, arguments| {
            let run = |schedule| gpu.execute(problem.program(pass, arguments, schedule)?, arguments);
            let (first, expected) = (run(None)?, problem.reference(pass, arguments)?);
            for ((name, found), (_, expected)) in first.iter().zip(expected.parts()) {
                compare::exactly(name, found, expected)?;
            }
            repeats.iter().try_for_each(|(schedule, sms)| compare::bits(&run(Some(schedule))?, &first, *sms))?;
            Ok(expected)
        })?;
    }
    Ok("exact".to_owned())
}

#[cfg(test)]
mod tests {
    use super::super::cases::{ALL, Test};
    use super::*;

    /// Results that were all zeros, or not finite, would agree for no good reason.
    #[test]
    fn the_reference_results_are_finite_and_vary() {
        for case in ALL {
            let Test::Layers(problems) = case.test else { continue };
            for problem in problems().unwrap() {
                let run = |pass, arguments: &Host| {
                    let results = problem.reference(pass, arguments)?;
                    for (name, result) in results.parts() {
                        assert!(result.values().all(f64::is_finite), "{name} of {}", case.name);
                        let varies = result.values().any(|value| value != result.at(0));
                        assert!(varies || name.contains("scale"), "{name} of {}", case.name);
                    }
                    Ok(results)
                };
                problem.passes(run).expect(case.name);
            }
        }
    }
}
