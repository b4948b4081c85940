//! Turns PyTorch's tensors into descriptions and addresses. No address leaves this module unless the tensor's storage
//! covers all of its elements, and the tensor is held for as long as the address is used.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyTuple};

use crate::gpu::DevicePtr;
use crate::program::{Binding, Bindings};
use crate::quant::Quantized;
use crate::{DType, Operand, Tensor};

/// What the package lends to Rust. `_native.pyi` gives each member's contract.
#[pyclass(frozen, module = "grouptile._native")]
pub struct Torch {
    dtypes: Vec<Py<PyAny>>,
    quantized: Py<PyAny>,
    transposed: Py<PyAny>,
    readable: Py<PyAny>,
    stacked: Py<PyAny>,
    pub(super) current_stream: Py<PyAny>,
}

#[pymethods]
impl Torch {
    #[new]
    #[pyo3(signature = (*, dtypes, quantized, transposed, readable, stacked, current_stream))]
    fn new(
        dtypes: Vec<Py<PyAny>>,
        quantized: Py<PyAny>,
        transposed: Py<PyAny>,
        readable: Py<PyAny>,
        stacked: Py<PyAny>,
        current_stream: Py<PyAny>,
    ) -> Self {
        Self { dtypes, quantized, transposed, readable, stacked, current_stream }
    }
}

impl Torch {
    pub fn dtype_of(&self, dtype: &Bound<PyAny>) -> Option<DType> {
        self.dtypes.iter().position(|known| dtype.is(known)).map(|index| DType::ALL[index])
    }

    pub fn dtype<'py>(&self, py: Python<'py>, dtype: DType) -> &Bound<'py, PyAny> {
        self.dtypes[dtype as usize].bind(py)
    }

    /// A tensor, or the `Quantized` that has these parts.
    pub fn result<'py>(&self, binding: &Binding<Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyAny>> {
        let parts: Vec<_> = binding.tensors().map(|part| part.data.clone()).collect();
        let py = parts[0].py();
        match binding {
            Binding::Operand(Operand::Quantized(quantized)) => {
                self.quantized.bind(py).call_method1(intern!(py, "_of"), (quantized.format.word(), parts))
            }
            _ => Ok(parts[0].clone()),
        }
    }
}

/// Describes the arguments of one call.
pub struct Reader<'a, 'py> {
    pub torch: &'a Torch,
    /// That of the first tensor, where all must be.
    pub device: Bound<'py, PyAny>,
    /// Copies that were made for the call.
    pub held: Vec<Bound<'py, PyAny>>,
}

impl<'py> Reader<'_, 'py> {
    pub fn bindings(&mut self, arguments: &Bound<'py, PyDict>) -> PyResult<Bindings<DevicePtr>> {
        let bindings = arguments.iter().map(|(name, value)| {
            let name: String = name.extract()?;
            let binding = self.binding(&name, value)?;
            Ok((name, binding))
        });
        bindings.collect::<PyResult<_>>().map(Bindings)
    }

    fn binding(&mut self, name: &str, value: Bound<'py, PyAny>) -> PyResult<Binding<DevicePtr>> {
        let (py, class) = (value.py(), value.get_type());
        if value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() {
            Ok(Binding::Number(value.extract()?))
        } else if class.is(&self.torch.quantized) {
            Ok(self.quantized(name, &value)?.into())
        } else if class.is(&self.torch.transposed) {
            Ok(Operand::Transposed(self.quantized(name, &value.getattr(intern!(py, "mT"))?)?).into())
        } else if let Ok(list) = value.cast::<PyList>() {
            self.matrices(name, list)
        } else {
            Ok(self.tensor(name, value, false)?.into())
        }
    }

    fn quantized(&mut self, name: &str, value: &Bound<'py, PyAny>) -> PyResult<Quantized<DevicePtr>> {
        let format: PyBackedStr = value.getattr(intern!(value.py(), "format"))?.extract()?;
        let mut part = |attribute| value.getattr(attribute).and_then(|part| self.tensor(name, part, true));
        let (values, scales) = (part("values")?, part("scales")?);
        let tensor_scale = (!value.getattr("tensor_scale")?.is_none()).then(|| part("tensor_scale")).transpose()?;
        Ok(Quantized::new(format.parse()?, values, scales, tensor_scale)?)
    }

    /// Matrices that are laid out alike are read where they lie.
    fn matrices(&mut self, name: &str, list: &Bound<'py, PyList>) -> PyResult<Binding<DevicePtr>> {
        let parts = list.iter().enumerate().map(|(at, part)| match self.describe(&part, false) {
            Some(described) => Ok(described),
            None => self.tensor(&format!("{name}[{at}]"), part, false),
        });
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        let is_alike = |[a, b]: &[Tensor<_>; 2]| (a.dtype, &a.shape, &a.strides) == (b.dtype, &b.shape, &b.strides);
        let is_regular = parts.windows(2).filter_map(<[_]>::first_chunk).all(is_alike);
        let Some(lowest) = parts.iter().min_by_key(|part| part.data.0).filter(|_| is_regular) else {
            let stack = self.torch.stacked.bind(list.py()).call1((list,))?;
            self.held.push(stack.clone());
            return Ok(self.tensor(name, stack, false)?.into());
        };
        let (shape, strides) = ([&[parts.len()], &lowest.shape[..]], [&[lowest.count()], &lowest.strides[..]]);
        let stack = Tensor { shape: shape.concat(), strides: strides.concat(), ..*lowest };
        Ok(Binding::Matrices(stack, parts.iter().map(|part| (part.data.0 - lowest.data.0) as usize).collect()))
    }

    /// The package explains, or copies, a tensor that cannot be read as it lies. The part of a quantised tensor may
    /// have any type of one byte.
    fn tensor(&mut self, name: &str, tensor: Bound<'py, PyAny>, is_part: bool) -> PyResult<Tensor<DevicePtr>> {
        if let Some(described) = self.describe(&tensor, is_part) {
            return Ok(described);
        }
        let copy = self.torch.readable.bind(tensor.py()).call1((shown(name), tensor, &self.device, is_part))?;
        let described = self.describe(&copy, is_part);
        self.held.push(copy);
        Ok(described.ok_or_else(|| crate::Error::Type(format!("`{name}` is not an ordinary dense tensor")))?)
    }

    fn describe(&self, tensor: &Bound<'py, PyAny>, is_part: bool) -> Option<Tensor<DevicePtr>> {
        let py = tensor.py();
        let number = |of: &Bound<'py, PyAny>, method| of.call_method0(method).ok()?.extract::<usize>().ok();
        let sizes = |tuple: PyResult<Bound<PyAny>>| -> Option<Vec<usize>> {
            tuple.ok()?.cast::<PyTuple>().ok()?.iter().map(|size| size.extract().ok()).collect()
        };
        let dtype = self.torch.dtype_of(&tensor.getattr(intern!(py, "dtype")).ok()?);
        let dtype =
            dtype.or_else(|| (is_part && number(tensor, intern!(py, "element_size"))? == 1).then_some(DType::U8))?;
        let described = Tensor {
            data: address(tensor).ok()?,
            dtype,
            shape: sizes(tensor.getattr(intern!(py, "shape")))?,
            strides: sizes(tensor.call_method0(intern!(py, "stride")))?,
        };
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).ok()?;
        let start = number(tensor, intern!(py, "storage_offset"))? * dtype.size();
        // A wrapper's storage, and that of autograd's zeros, has a size but a null pointer.
        let is_covered = described.count() == 0
            || described.data.0 != start as u64
                && described.span() <= number(&storage, intern!(py, "nbytes"))?.checked_sub(start)?;
        let is_here = tensor.getattr(intern!(py, "device")).ok()?.eq(&self.device).ok()?;
        let is_negated = tensor.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()?;
        (is_covered && is_here && !is_negated).then_some(described)
    }
}

/// What the user calls an argument.
fn shown(name: &str) -> &str {
    if name.starts_with("grad.") {
        "grad_output"
    } else {
        name.strip_prefix("act.").or(name.strip_prefix("post.")).unwrap_or(name)
    }
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<DevicePtr> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract().map(DevicePtr)
}
