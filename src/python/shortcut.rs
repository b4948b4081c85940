//! `grouped_linear` in one native call, for plain CUDA tensors that autograd need not see. Small batches are bound by
//! the host's time, and half of that would go on Python. Anything unusual is left to the package.
#![allow(unsafe_code)]

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyTuple, PyType};

use super::program::{Program, Schedule};
use crate::gpu::{DevicePtr, Gpu, Stream};
use crate::{Call, DType, Tensor};

/// The parts of PyTorch that the shortcut uses.
#[pyclass(frozen, module = "grouptile._native")]
pub struct Shortcut {
    /// The classes of plain tensors.
    classes: Vec<Py<PyType>>,
    /// In the order of [`DType::ALL`].
    dtypes: Vec<Py<PyAny>>,
    current_stream: Py<PyAny>,
}

/// What every tensor of one call must agree with.
struct Plain<'a> {
    shortcut: &'a Shortcut,
    ordinal: isize,
    records_gradients: bool,
}

impl Plain<'_> {
    fn describe(&self, tensor: &Bound<PyAny>) -> Option<Tensor<DevicePtr>> {
        let py = tensor.py();
        let is_plain = self.shortcut.classes.iter().any(|class| tensor.get_type().is(class))
            && tensor.call_method0(intern!(py, "get_device")).ok()?.extract::<isize>().ok()? == self.ordinal
            && !(self.records_gradients && tensor.getattr(intern!(py, "requires_grad")).ok()?.is_truthy().ok()?)
            && !tensor.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()?;
        let dtype = tensor.getattr(intern!(py, "dtype")).ok().filter(|_| is_plain)?;
        let sizes = |tuple: Bound<PyAny>| -> Option<Vec<usize>> {
            tuple.cast::<PyTuple>().ok()?.iter().map(|size| size.extract().ok()).collect()
        };
        Some(Tensor {
            data: address(tensor).ok()?,
            dtype: DType::ALL[self.shortcut.dtypes.iter().position(|known| dtype.is(known))?],
            shape: sizes(tensor.getattr(intern!(py, "shape")).ok()?)?,
            strides: sizes(tensor.call_method0(intern!(py, "stride")).ok()?)?,
        })
    }

    fn call(
        &self,
        program: &Program,
        [x, w, offs]: &[Bound<PyAny>; 3],
        inputs: &Bound<PyDict>,
    ) -> Option<Call<DevicePtr>> {
        if program.0.outputs().iter().any(|output| output.format.is_some()) {
            return None;
        }
        let mut call = Call::linear(&program.0, self.describe(x)?, self.describe(w)?, self.describe(offs)?);
        for (name, value) in inputs {
            let name = name.extract::<&str>().ok()?;
            call = match value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() {
                true => call.number(name, value.extract().ok()?),
                false => call.input(name, self.describe(&value)?),
            };
        }
        Some(call)
    }
}

fn address(tensor: &Bound<PyAny>) -> PyResult<DevicePtr> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract().map(DevicePtr)
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(classes: Vec<Py<PyType>>, dtypes: Vec<Py<PyAny>>, current_stream: Py<PyAny>) -> Self {
        Self { classes, dtypes, current_stream }
    }

    /// The outputs, or `None` if the call is not a plain one. `x` must be on the CUDA device `ordinal`.
    #[allow(clippy::too_many_arguments)]
    fn linear<'py>(
        &self,
        program: &Program,
        operands: (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>),
        inputs: &Bound<'py, PyDict>,
        pairs: &str,
        deterministic: Option<bool>,
        schedule: &Schedule,
        ordinal: usize,
        records_gradients: bool,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let (py, operands) = (inputs.py(), <[_; 3]>::from(operands));
        let plain = Plain { shortcut: self, ordinal: ordinal as isize, records_gradients };
        let Some(mut call) = plain.call(program, &operands, inputs) else { return Ok(None) };
        call.options.pairs = pairs.parse()?;
        call.options.deterministic = deterministic;
        call.options.schedule = Some(schedule.0.clone());
        let launch = py.detach(|| Gpu::open(ordinal)?.prepare(&call))?;

        let allocate = |shape: &[usize], dtype: DType| {
            let keywords = PyDict::new(py);
            keywords.set_item(intern!(py, "dtype"), &self.dtypes[dtype as usize])?;
            operands[0].call_method(intern!(py, "new_empty"), (PyTuple::new(py, shape)?,), Some(&keywords))
        };
        let outputs = launch.outputs().iter().map(|(_, output)| allocate(&output.shape, output.dtype));
        let outputs = outputs.collect::<PyResult<Vec<_>>>()?;
        let addresses = outputs.iter().map(address).collect::<PyResult<Vec<_>>>()?;
        let bytes = launch.workspace_bytes();
        let workspace = (bytes > 0).then(|| allocate(&[bytes], DType::U8)).transpose()?;
        let scratch = workspace.as_ref().map_or(Ok(DevicePtr(0)), address)?;
        let stream = Stream(self.current_stream.bind(py).call1((ordinal,))?.extract()?);
        // SAFETY: the memory is that of live tensors, which PyTorch's allocator reuses only in stream order.
        py.detach(|| unsafe { launch.run(&addresses, scratch, stream) })?;
        Ok(Some(outputs))
    }
}
