//! Arguments and results as types and shapes alone, for tensors that have no memory.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::torch::Torch;
use crate::program::{Binding, Bindings, Program};
use crate::quant::Quantized;
use crate::{Operand, Tensor};

/// A row-major tensor's type and shape.
type Dense<'py> = (Bound<'py, PyAny>, Vec<usize>);

#[derive(FromPyObject)]
pub enum Outline<'py> {
    Number(f64),
    Plain(Dense<'py>),
    /// The format, whether it is transposed, and the parts.
    Quantized(PyBackedStr, bool, Dense<'py>, Dense<'py>, Option<Dense<'py>>),
}

/// A result's name, any format, its rows for each of the first argument's, and each part's type, shape and strides.
pub type Inferred<'py> =
    (String, Option<&'static str>, Option<usize>, Vec<(Bound<'py, PyAny>, Vec<usize>, Vec<usize>)>);

pub fn bindings(torch: &Torch, arguments: Vec<(String, Outline)>) -> PyResult<Bindings<()>> {
    let bindings =
        arguments.into_iter().map(|(name, outline)| binding(torch, &name, outline).map(|binding| (name, binding)));
    bindings.collect::<PyResult<_>>().map(Bindings)
}

fn binding(torch: &Torch, name: &str, outline: Outline) -> PyResult<Binding<()>> {
    let tensor = |(dtype, shape): Dense| match torch.dtype_of(&dtype) {
        Some(dtype) => Ok(Tensor::new((), dtype, &shape)),
        None => Err(PyTypeError::new_err(format!(
            "`{name}` has type {dtype}; expected bf16, f16, f32, f64, bool, uint8 or a signed integer"
        ))),
    };
    Ok(match outline {
        Outline::Number(number) => number.into(),
        Outline::Plain(dense) => tensor(dense)?.into(),
        Outline::Quantized(format, transposed, values, scales, tensor_scale) => {
            let tensor_scale = tensor_scale.map(tensor).transpose()?;
            let quantized = Quantized::new(format.parse()?, tensor(values)?, tensor(scales)?, tensor_scale)?;
            if transposed { Operand::Transposed(quantized).into() } else { quantized.into() }
        }
    })
}

pub fn results<'py>(py: Python<'py>, torch: &Torch, program: &Program) -> Vec<Inferred<'py>> {
    let results = program.results.iter().zip(&program.rows).map(|((name, result), &rows)| {
        let format =
            if let Binding::Operand(Operand::Quantized(parts)) = result { Some(parts.format.word()) } else { None };
        let parts = result
            .tensors()
            .map(|part| (torch.dtype(py, part.dtype).clone(), part.shape.clone(), part.strides.clone()));
        (name.to_owned(), format, rows, parts.collect())
    });
    results.collect()
}

/// Checks that the parts of a quantised tensor fit each other. Those of one byte are given as `u8`.
#[pyfunction]
pub fn check_quantized(format: &str, parts: Vec<(PyBackedStr, Vec<usize>)>) -> crate::Result<()> {
    let mut parts = parts.into_iter().map(|(dtype, shape)| dtype.parse().map(|dtype| Tensor::new((), dtype, &shape)));
    let mut part = || parts.next().transpose();
    let (Some(values), Some(scales)) = (part()?, part()?) else {
        return Err(crate::Error::Argument("a part is missing".into()));
    };
    Quantized::new(format.parse()?, values, scales, part()?).map(drop)
}

/// The types of a format's values and of its scales.
#[pyfunction]
pub fn format_types(format: &str) -> crate::Result<(&'static str, &'static str)> {
    let (element, scale, _) = format.parse::<crate::quant::Format>()?.parts();
    Ok((element.word(), scale.word()))
}
