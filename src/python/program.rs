//! Epilogues and schedules as Python objects.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;

use crate::{Backward, Epilogue, Result};

#[pyclass(frozen, module = "grouptile._native")]
pub struct Program(pub Epilogue);

#[pyclass(frozen, module = "grouptile._native")]
pub struct Schedule(pub Arc<crate::Schedule>);

fn with_seeds(Backward { epilogue, seeds }: Backward) -> (Program, Vec<Option<String>>) {
    (Program(epilogue), seeds)
}

#[pymethods]
impl Program {
    #[staticmethod]
    fn parse(text: &str, name: Option<&str>) -> Result<Self> {
        Epilogue::pick(Epilogue::parse_all(text, "<text>")?, name).map(Self)
    }

    #[staticmethod]
    fn load(path: PathBuf, name: Option<&str>) -> Result<Self> {
        Epilogue::pick(Epilogue::load_all(path)?, name).map(Self)
    }

    #[staticmethod]
    fn built_in(name: &str) -> Result<Self> {
        Epilogue::pick(Epilogue::built_in(), Some(name)).map(Self)
    }

    #[staticmethod]
    fn linear() -> Self {
        Self(Epilogue::linear())
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn signature(&self) -> String {
        self.0.signature()
    }

    #[getter]
    fn text(&self) -> String {
        self.0.to_string()
    }

    /// Each one's name and axes.
    #[getter]
    fn inputs(&self) -> Vec<(&str, String)> {
        self.0.inputs().iter().map(|input| (input.name.as_str(), input.axes.to_string())).collect()
    }

    /// Each one's name and axes, and whether it is differentiable.
    #[getter]
    fn outputs(&self) -> Vec<(&str, String, bool)> {
        let outputs = self.0.outputs().iter();
        outputs.map(|output| (output.name.as_str(), output.axes.to_string(), output.is_differentiable())).collect()
    }

    /// The format that each output is marked with, if any.
    #[getter]
    fn formats(&self) -> Vec<Option<&str>> {
        self.0.outputs().iter().map(|output| output.format.map(|format| format.word())).collect()
    }

    fn schedule(&self, text: &str) -> Result<Schedule> {
        Ok(Schedule(Arc::new(self.0.parse_schedule(text)?)))
    }

    fn grad(&self) -> Result<Self> {
        self.0.grad().map(Self)
    }

    fn backward(&self) -> (Self, Vec<Option<String>>) {
        with_seeds(self.0.backward())
    }

    fn fused_backward(&self) -> Result<(Self, Vec<Option<String>>)> {
        self.0.fused_backward().map(with_seeds)
    }

    fn expert(&self) -> Result<Self> {
        self.0.expert().map(Self)
    }

    fn keeping_product(&self) -> Self {
        Self(self.0.keeping_product())
    }

    fn for_kernel(&self, kernel: &str) -> Result<Self> {
        self.0.for_kernel(kernel.parse()?).map(Self)
    }
}
