//! The `tune` command.

use std::sync::Arc;

use crate::cli::arguments::{Device, Tune};
use crate::cli::io::unread::{Loaded, Unread};
use crate::cli::io::{console, stored};
use crate::cli::job::{Extents, Job};
use crate::cli::verify::random;
use crate::cli::{device, memory};
use crate::common::error::refuse;
use crate::gpu::{Gpu, Problem, Track};
use crate::tune::Tuner;
use crate::{Call, Plan, Result, Tensor};

pub fn tune(arguments: &Tune) -> Result<()> {
    let job = Job::new(&arguments.shared)?;
    let track = match &arguments.inputs {
        Some(path) => {
            let loaded = [Loaded::read(path)?];
            let call = stored::call(&job, Unread::new(&loaded, &[])?)?;
            Track::upload(&card_for(&job, &call)?, &call)?
        }
        None => on_random_data(&job, arguments)?,
    };
    let tuner = Tuner { remember: !arguments.dry_run, progress: true, ..Tuner::new(&job.name) };
    console::print(&tuner.tune(&track)?.to_string())
}

fn on_random_data(job: &Job, Tune { groups, rows, sizes, widths, seed, .. }: &Tune) -> Result<Track> {
    let (groups, rows) = sizes.as_ref().map_or((*groups, *rows), |sizes| (sizes.len(), sizes.iter().sum()));
    let extents = Extents { groups, rows, widths: *widths };
    let outline = job.outline(extents)?;
    let gpu = card_for(job, &outline)?;
    memory::reserve(memory::of_call(&outline)?, "tuning at these sizes")?;
    let mut call = random::call(job, extents, *seed)?;
    if let Some(sizes) = sizes {
        call.offs = Some(Tensor::offsets(sizes)?);
    }
    Track::upload(&gpu, &call)
}

/// Mistakes in the call come first, so that they show on a machine without a GPU too.
fn card_for<D>(job: &Job, call: &Call<D>) -> Result<Arc<Gpu>> {
    Problem::of(call, call.options.arch)?;
    Plan::new(call)?;
    if job.shared.device == Device::Cpu {
        refuse!(Argument, "`tune` races kernels on a GPU, so it cannot go with `--device cpu`");
    }
    let gpu = device::open().or_else(|cause| refuse!(Unavailable, "`tune` needs a GPU: {cause}"))?;
    if call.options.arch != gpu.arch() {
        refuse!(Argument, "`tune` races on this card, which is {}, not `--arch {}`", gpu.arch(), call.options.arch);
    }
    Ok(gpu)
}
