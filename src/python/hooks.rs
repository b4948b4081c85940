//! What the JIT asks of Python: to show a warning, and to find NVRTC.
//!
//! Both take the GIL, on whichever thread is compiling. So a thread that waits for a kernel must have released it.

use std::path::PathBuf;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::{Error, Result, jit};

/// Loads nothing of CUDA's.
pub fn install(py: Python) -> PyResult<()> {
    jit::set_warning_handler(warn);
    jit::HOST_SEARCH.get_or_init(|| find_nvrtc);
    // Pathfinder looks in the site folders, and would miss a wheel on `PYTHONPATH`.
    let folders = py.import("sys")?.getattr("path")?.try_iter()?;
    jit::search_also(folders.filter_map(|folder| folder.ok()?.extract().ok()).collect());
    Ok(())
}

/// If a filter makes the warning an exception, it travels as an error to the thread that called from Python.
fn warn(message: &str) -> Result<()> {
    let raised = Python::try_attach(|py| {
        let category = py.get_type::<PyRuntimeWarning>();
        py.import("warnings").and_then(|warnings| warnings.call_method1("warn", (message, category))).is_err()
    });
    if raised == Some(true) { Err(Error::Warning(message.to_owned())) } else { Ok(()) }
}

fn find_nvrtc() -> Option<PathBuf> {
    let find = |py: Python| -> PyResult<PathBuf> {
        py.import("cuda.pathfinder")?
            .call_method1("load_nvidia_dynamic_lib", ("nvrtc",))?
            .getattr("abs_path")?
            .extract()
    };
    Python::try_attach(|py| find(py).ok())?
}
