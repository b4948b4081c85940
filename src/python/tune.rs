//! Tunes a call that Python has prepared, while `_launch.py` still holds its tensors.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::call::Prepared;
use crate::Result;
use crate::gpu::{Gpu, Problem, Stream, Track};
use crate::tune::{Trial, Tuner};

/// The kernel's role, the block, its speedup, each trial, and the report.
type Outcome = (&'static str, String, f64, Vec<(String, f64, f64)>, String);

/// A text that calls share if one tuning serves them both, or `None` if the call has nothing to tune.
#[pyfunction]
pub fn problem(prepared: &Prepared, device: usize) -> Result<Option<String>> {
    let gpu = Gpu::open(device)?;
    Ok(Problem::of(&prepared.call, gpu.arch()).ok().map(|problem| format!("{} {problem:?}", gpu.name())))
}

#[pyfunction]
pub fn tune(
    py: Python,
    prepared: &Prepared,
    device: usize,
    stream: usize,
    name: &str,
    remember: bool,
    progress: bool,
) -> Result<Outcome> {
    let tuned = py.detach(|| {
        // SAFETY: the memory is that of live tensors, and the stream is the one that the call has just run on.
        let track = unsafe { Track::borrow(&Gpu::open(device)?, &prepared.call, Stream(stream)) }?;
        Tuner { remember, progress, ..Tuner::new(name) }.tune(&track)
    })?;
    let report = tuned.to_string();
    let trials = tuned.trials.into_iter().map(|Trial { changes, ms, speedup }| (changes, ms, speedup)).collect();
    Ok((prepared.call.kernel().word(), tuned.block, tuned.speedup, trials, report))
}
