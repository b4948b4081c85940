//! An operation that has just been enqueued, for `gt.record` and `gt.tune`.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use crate::gpu::{self, DevicePtr, Gpu, Problem, Stream, Track};
use crate::tune::{Trial, Tuner};
use crate::{Call, Result};

/// The kernel's role, the block, its speedup, each trial, and the report.
type Outcome = (&'static str, String, f64, Vec<(String, f64, f64)>, String);

/// Its tensors live only until the observer returns, so the package's observers do not keep it.
#[pyclass(frozen, module = "grouptile._native")]
pub struct Enqueued {
    /// Each one's name, kind, key and way to reduce.
    #[pyo3(get)]
    kernels: Vec<(String, &'static str, String, Option<&'static str>)>,
    #[pyo3(get)]
    workspace: usize,
    #[pyo3(get)]
    device: usize,
    call: Option<Call<DevicePtr>>,
    stream: Stream,
}

impl Enqueued {
    pub fn new(op: &gpu::Enqueued, device: usize, stream: Stream) -> Self {
        let kernels = op.kernels().map(|k| (k.name.clone(), k.kind, k.key.to_string(), k.reduce.map(|r| r.word())));
        Self { kernels: kernels.collect(), workspace: op.workspace_bytes(), device, call: op.call(), stream }
    }
}

#[pymethods]
impl Enqueued {
    /// A text that GEMMs share if one tuning serves them both, or `None` if there is nothing to tune.
    fn problem(&self) -> Result<Option<String>> {
        let gpu = Gpu::open(self.device)?;
        let problem = self.call.as_ref().and_then(|call| Problem::of(call, gpu.arch()).ok());
        Ok(problem.map(|problem| format!("{} {problem:?}", gpu.name())))
    }

    fn tune(&self, py: Python, name: &str, remember: bool, progress: bool) -> Result<Outcome> {
        let call = self.call.as_ref().ok_or_else(|| crate::Error::Argument("only a GEMM has a schedule".into()))?;
        let tuned = py.detach(|| {
            // SAFETY: the memory is that of live tensors, and the stream is the one that the call has just run on.
            let track = unsafe { Track::borrow(&Gpu::open(self.device)?, call, self.stream) }?;
            Tuner { remember, progress, ..Tuner::new(name) }.tune(&track)
        })?;
        let report = tuned.to_string();
        let trials = tuned.trials.into_iter().map(|Trial { changes, ms, speedup }| (changes, ms, speedup)).collect();
        Ok((call.kernel().word(), tuned.block, tuned.speedup, trials, report))
    }
}
