//! Calls on tensors that Python owns. They come as addresses, so the package's `_launch.py` is this module's only
//! caller: it takes every address from a live tensor, and keeps that tensor until the call returns.
#![allow(unsafe_code)]

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::program::{Program, Schedule};
use crate::call::Side;
use crate::call::{Gather, Operands, group_ends};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::gpu::{DevicePtr, Gpu, Launch, Stream};
use crate::quant::{Precision, Quantized};
use crate::{Call, DType, Operand, Options, Result, Tensor, cpu};

/// Address, type, shape and strides. The type is an index into [`DType::ALL`].
type Described = (u64, usize, Vec<usize>, Vec<usize>);

/// A GEMM's operand.
#[derive(FromPyObject)]
pub enum Given {
    Plain(Described),
    /// The format, whether it is transposed, the values, the scales and any tensor scale.
    Quantized(PyBackedStr, bool, Described, Described, Option<Described>),
}

/// What an output is asked for as: an index into [`DType::ALL`], or a format.
#[derive(FromPyObject)]
pub enum Asked {
    Plain(usize),
    Quantized(PyBackedStr),
}

/// `pairs`, `deterministic`, PyTorch's own switch, `schedule`, and whose block of it applies.
type Settings<'py> = (PyBackedStr, Option<bool>, bool, Option<Bound<'py, Schedule>>, PyBackedStr);

/// Where a GEMM's first and second operand lie.
const SIDES: [Side; 2] = [Side::B, Side::A];

pub(super) fn tensor((address, dtype, shape, strides): Described) -> Tensor<DevicePtr> {
    Tensor { data: DevicePtr(address), dtype: DType::ALL[dtype], shape, strides }
}

/// # Safety
/// The tensor must describe host memory that outlives `'a`.
pub(super) unsafe fn on_host<'a>(tensor: &Tensor<DevicePtr>) -> Tensor<&'a [u8]> {
    tensor.with_data(match tensor.span() {
        0 => &[][..],
        // SAFETY: the caller vouches for the memory.
        bytes => unsafe { std::slice::from_raw_parts(tensor.data.0 as *const u8, bytes) },
    })
}

pub(super) fn shapes_and_types(outputs: &[(String, Tensor<()>)]) -> Vec<(Vec<usize>, usize)> {
    outputs.iter().map(|(_, output)| (output.shape.clone(), output.dtype as usize)).collect()
}

/// A kernel's name, kind, key and way to reduce.
pub(super) type Named<'a> = (&'a str, &'a str, String, Option<&'a str>);

pub(super) fn kernels_of(launch: &Launch) -> Vec<Named<'_>> {
    launch.kernels().map(|k| (k.name.as_str(), k.kind, k.key.to_string(), k.reduce.map(|r| r.word()))).collect()
}

/// A checked call that waits for its outputs' memory.
#[pyclass(frozen, module = "grouptile._native")]
pub struct Prepared {
    pub(super) call: Call<DevicePtr>,
    /// There is none on the CPU.
    launch: Option<Launch>,
    /// Each one's shape and type.
    #[pyo3(get)]
    outputs: Vec<(Vec<usize>, usize)>,
    #[pyo3(get)]
    workspace: usize,
}

/// `form` is `linear`, `wgrad` or `apply`; `device` is a CUDA ordinal, or `None` for the CPU. For `places`, see
/// [`Call::listed`]. `gather` has an operand's position, the address of a [`Gather`]'s index, and its length.
#[pyfunction]
#[pyo3(signature = (
    form, program, operands, tensors, numbers, wanted, settings, device, places=None, gather=None, precision=None
))]
#[allow(clippy::too_many_arguments)]
pub fn prepare(
    py: Python,
    form: &str,
    program: &Program,
    operands: (Given, Option<Given>, Option<Described>),
    tensors: Vec<(PyBackedStr, Described)>,
    numbers: Vec<(PyBackedStr, f64)>,
    wanted: Vec<(PyBackedStr, Option<Asked>)>,
    settings: Settings,
    device: Option<usize>,
    places: Option<Vec<u64>>,
    gather: Option<(usize, u64, usize)>,
    precision: Option<&str>,
) -> Result<Prepared> {
    let operand = |position, given| -> Result<_> {
        Ok(match (given, gather) {
            (Given::Plain(described), Some((at, _, rows))) if at == position => {
                let source = tensor(described);
                Operand::Plain(Tensor::new(source.data, source.dtype, &[rows, source.shape[1]]))
            }
            (Given::Plain(described), _) => Operand::Plain(tensor(described)),
            (Given::Quantized(format, transposed, values, scales, outer), _) => {
                let quantized = Quantized::new(format.parse()?, tensor(values), tensor(scales), outer.map(tensor))?;
                if transposed { Operand::Transposed(quantized) } else { Operand::Quantized(quantized) }
            }
        })
    };
    let (first, second) = (operand(0, operands.0)?, operands.1.map(|second| operand(1, second)).transpose()?);
    let mut call = match (form, first, second, operands.2.map(tensor)) {
        ("linear", x, Some(w), Some(offs)) => Call::quantized_linear(&program.0, x, w, offs),
        ("wgrad", Operand::Plain(dy), Some(Operand::Plain(x)), Some(offs)) => Call::wgrad(dy, x, offs),
        ("apply", Operand::Plain(stored), None, offs) => Call::apply(&program.0, stored, offs),
        _ => refuse!(Type, "an operand or `offs` is None; expected a tensor"),
    };
    call = tensors.into_iter().fold(call, |call, (name, described)| call.input(&name, tensor(described)));
    call = numbers.into_iter().fold(call, |call, (name, number)| call.number(&name, number));
    for (name, asked) in wanted {
        call = match asked {
            None => call.output(&name, None),
            Some(Asked::Plain(dtype)) => call.output(&name, Some(DType::ALL[dtype])),
            Some(Asked::Quantized(format)) => call.quantized_output(&name, format.parse()?),
        };
    }
    let (pairs, deterministic, framework_deterministic, schedule, kernel) = settings;
    call.options = Options {
        pairs: pairs.parse()?,
        deterministic,
        framework_deterministic,
        schedule: schedule.map(|schedule| schedule.get().0.clone()),
        kernel: Some(kernel.parse()?),
        precision: precision.map(str::parse).transpose()?,
        ..Options::default()
    };
    call.places = places.map(|places| places.into_iter().map(DevicePtr).collect());
    call.gather = gather.map(|(at, index, _)| Gather { side: SIDES[at], index: DevicePtr(index) });

    Ok(match device {
        None => Prepared { outputs: shapes_and_types(&call.outputs()?), workspace: 0, launch: None, call },
        Some(ordinal) => {
            let launch = py.detach(|| Gpu::open(ordinal)?.prepare(&call))?;
            Prepared {
                outputs: shapes_and_types(launch.outputs()),
                workspace: launch.workspace_bytes(),
                launch: Some(launch),
                call,
            }
        }
    })
}

#[pymethods]
impl Prepared {
    #[getter]
    fn kernels(&self) -> Vec<Named<'_>> {
        self.launch.as_ref().map(kernels_of).unwrap_or_default()
    }

    fn run(&self, py: Python, outputs: Vec<u64>, workspace: u64, stream: usize) -> Result<()> {
        py.detach(|| match &self.launch {
            Some(launch) => {
                let outputs: Vec<_> = outputs.into_iter().map(DevicePtr).collect();
                // SAFETY: the memory is that of live tensors, which PyTorch's allocator reuses only in stream order.
                unsafe { launch.run(&outputs, DevicePtr(workspace), Stream(stream)) }
            }
            // SAFETY: the memory is that of live tensors.
            None => unsafe { run_on_host(&self.call, &outputs) },
        })
    }
}

/// # Safety
/// The call's tensors and `outputs` must be host memory, as large as their descriptions say.
unsafe fn run_on_host(call: &Call<DevicePtr>, outputs: &[u64]) -> Result<()> {
    let is_wgrad = matches!(call.operands, Operands::Wgrad { .. });
    let results = cpu::run(&call.try_map(|name, tensor| {
        let Some(places) =
            call.places.as_ref().filter(|_| name == if is_wgrad { "onto" } else { "w" } && tensor.shape.len() == 3)
        else {
            // SAFETY: the caller vouches for the memory.
            return Ok(tensor.with_data(Cow::Borrowed(unsafe { on_host(tensor) }.data)));
        };
        // The reference converts its operands anyway, so listed matrices are simply stacked.
        let matrix = Tensor {
            data: (),
            dtype: tensor.dtype,
            shape: tensor.shape[1..].to_vec(),
            strides: tensor.strides[1..].to_vec(),
        };
        // SAFETY: as above.
        let matrices: Vec<_> = places.iter().map(|&place| unsafe { on_host(&matrix.with_data(place)) }.data).collect();
        let mut stacked = tensor.with_data(Cow::Owned(matrices.concat()));
        stacked.strides[0] = matrix.span() / matrix.dtype.size();
        Ok(stacked)
    })?)?;
    for ((_, Tensor { data, .. }), &address) in
        results.iter().zip(outputs).filter(|((_, result), _)| !result.data.is_empty())
    {
        let places = call.places.clone().filter(|_| is_wgrad).unwrap_or(vec![DevicePtr(address)]);
        for (DevicePtr(to), part) in places.iter().zip(data.chunks(data.len() / places.len())) {
            // SAFETY: `to` is contiguous, with this part's shape and type, and the inputs are no longer borrowed.
            unsafe { std::ptr::copy_nonoverlapping(part.as_ptr(), *to as *mut u8, part.len()) };
        }
    }
    Ok(())
}

/// Whether this kernel of a step can gather the operand at `position`, on this GPU.
#[pyfunction]
pub fn gathers(schedule: &Schedule, kernel: &str, position: usize, device: usize) -> Result<bool> {
    let mut lines = schedule.0.lines(kernel.parse()?);
    lines.backend = lines.backend.or(Environment::read()?.backend);
    Ok(crate::backend::select(Gpu::open(device)?.arch(), lines.backend)?.can_gather(SIDES[position], &lines))
}

/// The formats of a precision's activations and of its weights.
#[pyfunction]
pub fn precision_formats(precision: &str) -> Result<(&'static str, &'static str)> {
    let precision: Precision = precision.parse()?;
    Ok((precision.activations().word(), precision.weights().word()))
}

/// Checks offsets that lie on the CPU.
#[pyfunction]
pub fn check_offsets(offs: Described, rows: usize) -> Result<()> {
    // SAFETY: the memory is that of a live tensor.
    group_ends(&unsafe { on_host(&tensor(offs)) }, rows).map(drop)
}

#[pyfunction]
pub fn synchronize(py: Python, device: usize) -> Result<()> {
    py.detach(|| Gpu::open(device)?.synchronize())
}
