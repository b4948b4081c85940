//! `grouptile._native`: what the Python package needs from Rust. `python/grouptile/_native.pyi` declares it.

mod enqueued;
mod epilogue;
mod hooks;
mod layer;
mod on_cpu;
mod outline;
mod torch;

use std::ffi::OsString;

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyRuntimeWarning, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Error;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            // On a line of its own, so that the carets line up in a traceback.
            Error::Source(report) => PyValueError::new_err(format!("\n{report}")),
            Error::Argument(message) | Error::Plan(message) => PyValueError::new_err(message),
            Error::Type(message) => PyTypeError::new_err(message),
            Error::Io(message) => PyOSError::new_err(message),
            Error::Warning(message) => PyRuntimeWarning::new_err(message),
            Error::Unavailable(message) | Error::Cuda(message) => PyRuntimeError::new_err(message),
        }
    }
}

#[pyfunction]
#[pyo3(signature = (arguments, launcher = Vec::new()))]
fn main(py: Python, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    py.detach(|| crate::cli::main_started_by(&launcher, arguments))
}

#[pyfunction]
fn synchronize(py: Python, device: usize) -> crate::Result<()> {
    py.detach(|| crate::gpu::Gpu::open(device)?.synchronize())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{enqueued::Enqueued, epilogue::Epilogue, layer::Layer, torch::Torch};
    #[pymodule_export]
    use super::{main, on_cpu::check_offsets, outline::check_quantized, outline::format_types, synchronize};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::hooks::install(module.py())
    }
}
