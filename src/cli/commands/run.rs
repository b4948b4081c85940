//! The `run` command, on files or on random data.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::call::Checked;
use crate::cli::arguments::{Run, Widths};
use crate::cli::device::{self, Place};
use crate::cli::io::unread::{Loaded, Unread};
use crate::cli::io::{console, files, perfetto, stored};
use crate::cli::job::{Extents, Job};
use crate::cli::memory;
use crate::cli::verify::compare::{self, Distance};
use crate::cli::verify::outcome::{self, Outcome};
use crate::cli::verify::random;
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::gpu::Resident;
use crate::{Call, DType, Result, cpu};

/// How long the GPU is timed for.
const TIMED: Duration = Duration::from_millis(100);

pub fn run(arguments: &Run) -> Result<()> {
    let Run { shared, inputs, rename, outputs, groups, rows, widths, seed, timeline } = arguments;
    let (job, timeline) = (Job::new(shared)?, timeline.as_deref());
    let sources: Vec<_> = inputs.iter().chain([&shared.source.file]).map(PathBuf::as_path).collect();
    if let Some(path) = timeline {
        files::check_destination(path, &sources)?;
        if outputs.as_ref().is_some_and(|outputs| files::is_same(path, outputs)) {
            refuse!(Argument, "--timeline and --outputs both name {}", path.display());
        }
    }
    let Some(outputs) = outputs else {
        return on_random_data(&job, Extents { groups: *groups, rows: *rows, widths: *widths }, *seed, timeline);
    };
    files::check_destination(outputs, &sources)?;
    let loaded = inputs.iter().map(|path| Loaded::read(path)).collect::<Result<Vec<_>>>()?;
    on_files(&job, Unread::new(&loaded, rename)?, outputs, timeline)
}

fn place(job: &Job, dtype: DType, timeline: Option<&Path>) -> Result<Place> {
    match device::choose(job.shared.device, Some(dtype))? {
        place @ Place::Cpu(_) if timeline.is_some() => {
            refuse!(Unavailable, "--timeline needs a GPU, and this would run on {place}")
        }
        place => Ok(place),
    }
}

fn write_timeline<D: AsRef<[u8]>>(job: &Job, place: &Place, call: &Call<D>, path: Option<&Path>) -> Result<()> {
    let (Place::Gpu(gpu), Some(path)) = (place, path) else { return Ok(()) };
    let timeline = gpu.timeline(call)?;
    files::write(path, &perfetto::trace(&job.title(), &timeline))?;
    let [waiting, padding, tail] =
        [timeline.losses.waiting, timeline.losses.padding, timeline.losses.tail].map(|share| 100.0 * share);
    console::print(&format!(
        "wrote {}: of {:.1} µs, the SMs lost {waiting:.1}% to waiting, {padding:.1}% to padding and {tail:.1}% to the tail",
        path.display(),
        timeline.nanoseconds as f64 / 1e3
    ))
}

fn on_files(job: &Job, inputs: Unread, destination: &Path, timeline: Option<&Path>) -> Result<()> {
    let purpose = format!("running on {}", inputs.origin);
    let call = stored::call(job, inputs)?;
    memory::reserve(memory::of_call(&call)?, &purpose)?;
    let place = place(job, Checked::new(&call, Environment::default())?.dtype, timeline)?;
    let parts = match &place {
        Place::Gpu(gpu) => gpu.run(&call)?,
        Place::Cpu(_) => memory::reserve(memory::of_reference(&call)?, &purpose).and_then(|()| cpu::run(&call))?,
    };
    let outputs = outcome::gather(&call, parts)?;
    stored::write(destination, &outputs)?;
    console::print(&format!("{} ran on {place}", job.title()))?;
    console::print(&format!("wrote {}:", destination.display()))?;
    described(&outputs).iter().try_for_each(|line| console::print(line.trim_end()))?;
    write_timeline(job, &place, &call, timeline)
}

fn on_random_data(job: &Job, extents: Extents, seed: u64, timeline: Option<&Path>) -> Result<()> {
    let (Extents { groups, rows, widths: Widths { k, n } }, outline) = (extents, job.outline(extents)?);
    let dtype = Checked::new(&outline, Environment::default())?.dtype;
    let place = place(job, dtype, timeline)?;
    // The reference has outputs of its own. In float64 it has operands too, of up to four times the size.
    let copies = if let Place::Gpu(_) = place { 2.0 } else { 6.0 };
    memory::reserve(copies * memory::of_reference(&outline)?, "a run with these --groups, --rows, --k and --n")?;

    let call = random::call(job, extents, seed)?;
    let (parts, time) = match &place {
        Place::Gpu(gpu) => {
            let mut resident = gpu.upload(&call)?;
            let time = time_of(&mut resident)?;
            (resident.outputs()?, time)
        }
        Place::Cpu(_) => {
            let began = Instant::now();
            (cpu::run(&call)?, began.elapsed())
        }
    };
    let outputs = outcome::gather(&call, parts)?;
    let precision = job.shared.precision.map(|precision| format!(" as {precision}")).unwrap_or_default();
    let (groups, seconds) = (console::counted(groups, "group"), time.as_secs_f64());
    let teraflops = 2e-12 * rows as f64 * k as f64 * n as f64 / seconds;
    let decimals = if teraflops < 1.0 { 4 } else { 1 };
    console::print(&format!("{} ran on {place}", job.title()))?;
    console::print(&format!(
        "{rows} rows in {groups}, k = {k}, n = {n}, {dtype}{precision}: {:.3} ms, {teraflops:.decimals$} TFLOP/s",
        seconds * 1e3
    ))?;
    write_timeline(job, &place, &call, timeline)?;

    let (reference, distances) = match place {
        Place::Gpu(_) => ("the CPU reference", compare::with_cpu(call, &outputs)?),
        Place::Cpu(_) => ("float64", compare::with_float64(&call, &outputs)?),
    };
    console::print(&format!("error against {reference}:"))?;
    for (output, Distance { largest, relative, .. }) in described(&outputs).iter().zip(&distances) {
        console::print(&format!("{output}  largest {largest:.1e}, relative {relative:.1e}"))?;
    }
    distances.into_iter().find_map(|distance| distance.failure).map_or(Ok(()), Err)
}

/// The mean time of one run among many, after two that warm the card up and say how many to take.
fn time_of(resident: &mut Resident) -> Result<Duration> {
    resident.run(1)?;
    let times = (TIMED.div_duration_f64(resident.run(1)?) as u32).clamp(1, 1000);
    Ok(resident.run(times as usize)? / times)
}

/// Each output's name, type and shape, in columns.
fn described(outputs: &[(String, Outcome)]) -> Vec<String> {
    let names = outputs.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    let layouts = outputs.iter().map(|(_, outcome)| outcome.to_string().len()).max().unwrap_or(0);
    outputs.iter().map(|(name, outcome)| format!("  {name:<names$}  {outcome:<layouts$}")).collect()
}
