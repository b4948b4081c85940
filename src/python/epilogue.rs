//! Epilogues as Python objects.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::Result;

#[pyclass(frozen, module = "grouptile._native")]
pub struct Epilogue(pub crate::Epilogue);

#[pymethods]
impl Epilogue {
    #[staticmethod]
    fn parse(text: &str, name: Option<&str>) -> Result<Self> {
        crate::Epilogue::pick(crate::Epilogue::parse_all(text, "<text>")?, name).map(Self)
    }

    #[staticmethod]
    fn load(path: PathBuf, name: Option<&str>) -> Result<Self> {
        crate::Epilogue::pick(crate::Epilogue::load_all(path)?, name).map(Self)
    }

    #[staticmethod]
    fn built_in(name: &str) -> Result<Self> {
        crate::Epilogue::pick(crate::Epilogue::built_in(), Some(name)).map(Self)
    }

    #[staticmethod]
    fn linear() -> Self {
        Self(crate::Epilogue::linear())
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

    /// The output whose gradient the backward runs over, if it does not read the product.
    #[getter]
    fn leading_output(&self) -> Option<usize> {
        self.0.backward().leading_output()
    }

    #[getter]
    fn is_random(&self) -> bool {
        self.0.is_random()
    }

    #[getter]
    fn has_statistics(&self) -> bool {
        self.0.formula().has_statistics()
    }

    fn quote(&self, line: usize) -> Option<String> {
        self.0.quote(line)
    }

    fn grad(&self) -> Result<Self> {
        self.0.grad().map(Self)
    }

    /// With the input that takes the gradient of each of this epilogue's outputs.
    fn differentiable_backward(&self, by_product: bool, wanted: Vec<(usize, bool)>) -> (Self, Vec<Option<String>>) {
        let backward = self.0.differentiable_backward(by_product, &wanted);
        (Self(backward.epilogue), backward.seeds)
    }

    fn backward_reads(&self, input: &str) -> bool {
        self.0.backward_reads(input)
    }
}
