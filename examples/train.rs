//! Trains a layer of experts for a few steps, with no framework: `cargo run --example train`.
//!
//! The forward and the backward pass are each one program. They run on the GPU if there is one, and else on the CPU.
#![allow(unsafe_code)]

use std::process::ExitCode;
use std::sync::Arc;

use grouptile::gpu::{Gpu, Stream};
use grouptile::program::{Bindings, Layer, Operation, Pass, Program, Wanted};
use grouptile::{DType, Epilogue, Options, Result, Tensor, cpu};

const GROUPS: usize = 4;
const TOKENS: usize = 64;
const TOP: usize = 2;
const HIDDEN: usize = 32;
const FFN: usize = 64;

fn main() -> ExitCode {
    let Err(error) = train() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn train() -> Result<()> {
    let gpu = Gpu::open(0).ok();
    println!("on {}", gpu.as_ref().map_or("the CPU", |gpu| gpu.name()));
    let swiglu = Epilogue::pick(Epilogue::built_in(), Some("swiglu"))?;
    let layer = Layer::new(Operation::Moe, &swiglu, Options::default());

    let mut random = fastrand::Rng::with_seed(0);
    let mut drawn = |shape: &[usize], scale: f64| Tensor::from_fn(DType::Bf16, shape, |_| scale * (random.f64() - 0.5));
    let target: Vec<_> = drawn(&[TOKENS, HIDDEN], 1.0)?.values().collect();
    let mut arguments = Bindings::default()
        .with("tokens", drawn(&[TOKENS, HIDDEN], 2.0)?)
        .with("topk_ids", Tensor::from_fn(DType::I32, &[TOKENS, TOP], |choice| (choice % GROUPS) as f64)?)
        .with("topk_weights", Tensor::from_fn(DType::F32, &[TOKENS, TOP], |_| 0.5)?)
        .with("w1", drawn(&[GROUPS, 2 * FFN, HIDDEN], 0.5)?)
        .with("w2", drawn(&[GROUPS, HIDDEN, FFN], 0.5)?);
    let wanted = ["w1", "w2"].map(|name| Wanted::new(name, DType::F32));

    for step in 0..5 {
        // The training pass also gives what the backward reads: the first product, and the routing.
        let results = run(&gpu, layer.program(Pass::Training, &arguments, &[])?, &arguments)?;
        let errors: Vec<_> = results.tensor("out.h")?.values().zip(&target).map(|(y, target)| y - target).collect();
        println!("step {step}: loss {:.3}", errors.iter().map(|error| error * error / 2.0).sum::<f64>());

        let dy = Tensor::from_fn(DType::Bf16, &[TOKENS, HIDDEN], |index| errors[index])?;
        let saved = arguments.clone().and(results).with("grad.h", dy);
        let gradients = run(&gpu, layer.program(Pass::Backward, &saved, &wanted)?, &saved)?;
        for Wanted { name, .. } in &wanted {
            let (w, dw) = (arguments.tensor(name)?, gradients.tensor(name)?);
            let updated: Vec<_> = w.values().zip(dw.values()).map(|(w, dw)| w - 0.2 * dw).collect();
            let w = Tensor::from_fn(w.dtype, &w.shape, |index| updated[index])?;
            arguments = arguments.with(name, w);
        }
    }
    Ok(())
}

/// A real trainer would keep its tensors on the GPU, and compile each program once.
fn run(gpu: &Option<Arc<Gpu>>, program: Program, arguments: &Bindings<Vec<u8>>) -> Result<Bindings<Vec<u8>>> {
    let Some(gpu) = gpu else { return cpu::execute(&program, arguments) };
    let copies = arguments.try_map(|_, tensor| {
        let mut buffer = gpu.allocate(tensor.span())?;
        buffer.write(&tensor.data)?;
        Ok(tensor.with_data(buffer))
    })?;
    let addresses = copies.map(|tensor| tensor.data.address());
    let executable = gpu.compile(program, &addresses)?;
    // SAFETY: the copies are on this GPU and outlive the run, as reading the results waits for it.
    let results = unsafe { executable.run(&addresses, &mut &**gpu, Stream::default()) }?;
    results.try_map(|_, tensor| Ok(tensor.with_data(tensor.data.read()?)))
}
