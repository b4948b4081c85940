//! Quantises tensors that Python owns. They come as addresses, so the package's `_quantized.py` is this module's only
//! caller: beside every address it passes the tensor that has it, which thus lives until the call returns.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::call;
use crate::common::error::refuse;
use crate::gpu::{DevicePtr, Gpu, Launch, Stream};
use crate::quant::{self, Format, Quantized};
use crate::{DType, Result, Tensor};

/// A tensor, and its address, type, shape and strides. The type is an index into [`DType::ALL`].
type Held<'py> = (Bound<'py, PyAny>, u64, usize, Vec<usize>, Vec<usize>);

/// The bytes and the shape of a row-major tensor.
type Made<'py> = (Bound<'py, PyByteArray>, Vec<usize>);

fn tensor((_, address, dtype, shape, strides): Held) -> Tensor<DevicePtr> {
    call::tensor((address, dtype, shape, strides))
}

fn allocated(name: &str, held: Held) -> Result<Tensor<DevicePtr>> {
    let tensor = tensor(held);
    if tensor.data == DevicePtr(0) && tensor.span() > 0 {
        refuse!(Argument, "`{name}` has no memory; expected a tensor whose storage is allocated");
    }
    Ok(tensor)
}

/// # Safety
/// The address must be 0, or that of host memory which outlives `'a`.
unsafe fn on_host<'a>(name: &str, held: Held) -> Result<Tensor<&'a [u8]>> {
    // SAFETY: the caller vouches for the memory.
    Ok(unsafe { call::on_host(&allocated(name, held)?) })
}

fn made(py: Python, tensor: Tensor) -> PyResult<Made> {
    let bytes = PyByteArray::new_with(py, tensor.data.len(), |bytes| {
        bytes.copy_from_slice(&tensor.data);
        Ok(())
    })?;
    Ok((bytes, tensor.shape))
}

/// The types of a format's values and of its scales.
#[pyfunction]
pub fn format_types(format: &str) -> Result<(&'static str, &'static str)> {
    let (element, scale, _) = format.parse::<Format>()?.parts();
    Ok((element.word(), scale.word()))
}

/// Checks that the parts fit each other, wherever they lie, and gives the shape that they stand for.
#[pyfunction]
pub fn quantized_shape(format: &str, values: Held, scales: Held, tensor_scale: Option<Held>) -> Result<Vec<usize>> {
    Ok(Quantized::new(format.parse()?, tensor(values), tensor(scales), tensor_scale.map(tensor))?.shape())
}

/// The values, the scales and any tensor scale.
#[pyfunction]
pub fn quantize<'py>(
    py: Python<'py>,
    format: &str,
    x: Held,
    tensor_scale: Option<Held>,
) -> PyResult<(Made<'py>, Made<'py>, Option<Made<'py>>)> {
    // SAFETY: the memory is that of live CPU tensors.
    let (x, given) = unsafe { (on_host("x", x)?, tensor_scale.map(|s| on_host("tensor_scale", s)).transpose()?) };
    let Quantized { values, scales, tensor_scale, .. } =
        py.detach(|| quant::quantize(&x, format.parse()?, given.as_ref()))?;
    Ok((made(py, values)?, made(py, scales)?, tensor_scale.map(|scale| made(py, scale)).transpose()?))
}

#[pyfunction]
pub fn dequantize<'py>(
    py: Python<'py>,
    format: &str,
    values: Held,
    scales: Held,
    tensor_scale: Option<Held>,
    dtype: usize,
) -> PyResult<Made<'py>> {
    // SAFETY: the memory is that of live CPU tensors.
    let quantized = unsafe {
        let tensor_scale = tensor_scale.map(|scale| on_host("tensor_scale", scale)).transpose()?;
        Quantized::new(format.parse()?, on_host("values", values)?, on_host("scales", scales)?, tensor_scale)?
    };
    made(py, py.detach(|| quant::dequantize(&quantized, DType::ALL[dtype]))?)
}

/// A conversion on a GPU that waits for its outputs' memory.
#[pyclass(frozen, module = "grouptile._native")]
pub struct Conversion(Launch);

#[pymethods]
impl Conversion {
    #[staticmethod]
    fn quantize(py: Python, format: &str, x: Held, tensor_scale: Option<Held>, device: usize) -> Result<Self> {
        let (x, given) = (allocated("x", x)?, tensor_scale.map(|scale| allocated("tensor_scale", scale)).transpose()?);
        py.detach(|| Gpu::open(device)?.prepare_quantize(&x, format.parse()?, given.as_ref()).map(Self))
    }

    #[staticmethod]
    fn dequantize(
        py: Python,
        format: &str,
        values: Held,
        scales: Held,
        tensor_scale: Option<Held>,
        dtype: usize,
        device: usize,
    ) -> Result<Self> {
        let tensor_scale = tensor_scale.map(|scale| allocated("tensor_scale", scale)).transpose()?;
        let quantized =
            Quantized::new(format.parse()?, allocated("values", values)?, allocated("scales", scales)?, tensor_scale)?;
        py.detach(|| Gpu::open(device)?.prepare_dequantize(&quantized, DType::ALL[dtype]).map(Self))
    }

    /// Each one's shape and type.
    #[getter]
    fn outputs(&self) -> Vec<(Vec<usize>, usize)> {
        call::shapes_and_types(self.0.outputs())
    }

    #[getter]
    fn workspace(&self) -> usize {
        self.0.workspace_bytes()
    }

    #[getter]
    fn kernels(&self) -> Vec<call::Named<'_>> {
        call::kernels_of(&self.0)
    }

    fn run(&self, py: Python, outputs: Vec<u64>, workspace: u64, stream: usize) -> Result<()> {
        let outputs: Vec<_> = outputs.into_iter().map(DevicePtr).collect();
        // SAFETY: the memory is that of live tensors, which PyTorch's allocator reuses only in stream order.
        py.detach(|| unsafe { self.0.run(&outputs, DevicePtr(workspace), Stream(stream)) })
    }
}
