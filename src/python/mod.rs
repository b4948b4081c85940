//! `grouptile._native`: what the Python package needs from Rust. `python/grouptile/_native.pyi` declares it.

mod call;
mod hooks;
mod program;
mod quant;
mod shortcut;
mod tune;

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
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| crate::cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::call::{Prepared, check_offsets, gathers, precision_formats, prepare, synchronize};
    #[pymodule_export]
    use super::main;
    #[pymodule_export]
    use super::program::{Program, Schedule};
    #[pymodule_export]
    use super::quant::{Conversion, dequantize, format_types, quantize, quantized_shape};
    #[pymodule_export]
    use super::shortcut::Shortcut;
    #[pymodule_export]
    use super::tune::{problem, tune};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::hooks::install(module.py())
    }
}
