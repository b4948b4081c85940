//! The cases that are one GEMM. They have the data and the bounds of `run`.

use std::sync::Arc;

use clap::Parser;

use super::cases::{ROWS, SIZES};
use crate::cli::arguments::{Shared, Widths};
use crate::cli::job::{Extents, Job};
use crate::cli::verify::{compare, outcome, random};
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::gpu::{Gpu, Track};
use crate::program::Program;
use crate::quant::Precision;
use crate::tune::Timing;
use crate::{DType, Epilogue, Reduce, Result, Schedule, Tensor};

/// The runs that are timed, after as many that warm the card up.
const TIMED_RUNS: usize = 25;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Line {
    #[command(flatten)]
    shared: Shared,
}

/// The line starts with an epilogue's name, which is never taken for a file's.
fn with_job<T>(line: &str, action: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
    let Line { shared } = Line::try_parse_from(line.split(' ')).expect("the cases' lines are valid");
    let own = Epilogue::parse_all(include_str!("epilogues.gt"), "the self-test")?;
    action(&Job::of(&shared, &Epilogue::pick([own, Epilogue::built_in()].concat(), shared.source.file.to_str())?)?)
}

pub fn ragged(widths: Widths) -> Extents {
    Extents { groups: SIZES.len(), rows: ROWS, widths }
}

pub fn program(line: &str, extents: Extents) -> Result<Program> {
    Ok(Program::of_call(&with_job(line, |job| job.outline(extents))?)?.0)
}

pub fn check(gpu: &Arc<Gpu>, line: &str, widths: Widths, repeats: &[(Schedule, u32)]) -> Result<String> {
    let mut call = with_job(line, |job| random::call(job, ragged(widths), 0))?;
    call.offs = Some(Tensor::offsets(&SIZES)?);
    if call.options.precision == Some(Precision::Nvfp4) {
        call = call.seed(Tensor::zeros(DType::I64, &[])?); // so that gradients round stochastically
    }
    let mut first = gpu.upload(&call)?;
    first.run(1)?;
    let parts = first.outputs()?;
    let distances = compare::with_cpu(call.clone(), &outcome::gather(&call, parts.clone())?)?;
    let relative = distances.iter().map(|distance| distance.relative).fold(0.0, f64::max);
    distances.into_iter().find_map(|distance| distance.failure).map_or(Ok(()), Err)?;

    let has_atomics = first.launch().kernels().any(|kernel| kernel.reduce == Some(Reduce::Atomic));
    for (schedule, sms) in repeats.iter().filter(|_| !has_atomics) {
        let mut repeat = call.clone();
        repeat.options.schedule = Some(Arc::new(schedule.over(&repeat.options.schedule.unwrap_or_default())));
        compare::bits(&gpu.run(&repeat)?, &parts, *sms)?;
    }
    Ok(format!("relative error {relative:.1e}"))
}

/// The CPU would take too long at this size, so the results are only compared with a second run's.
pub fn time(gpu: &Arc<Gpu>, line: &str, extents: Extents) -> Result<String> {
    let call = with_job(line, |job| random::call(job, extents, 0))?;
    let track = Track::upload(gpu, &call)?;
    let launch = track.prepare(&ScheduleOptions::default())?;
    track.expect(&launch)?;
    let times = track.time(&[&launch; 2 * TIMED_RUNS])?;
    if let Some((output, element)) = track.difference(&launch)? {
        refuse!(Cuda, "element {element} of `{output}` has other bits in a repeat");
    }
    let ms = Timing::of(&times[TIMED_RUNS..].iter().map(|&time| vec![time]).collect::<Vec<_>>())[0].ms;

    let Extents { groups, rows, widths: Widths { k, n } } = extents;
    let outputs = launch.outputs().iter().map(|(_, output)| output.span());
    let bytes: usize = call.tensors().iter().map(|tensor| tensor.span()).chain(outputs).sum();
    let (teraflops, gigabytes) = (2e-9 * (rows * k * n) as f64 / ms, 1e-6 * bytes as f64 / ms);
    Ok(format!(
        "{rows} rows in {groups} groups, k = {k}, n = {n}: {ms:.3} ms, {teraflops:.0} TFLOP/s, {gigabytes:.0} GB/s"
    ))
}
