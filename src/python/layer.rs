//! Runs a layer's programs on PyTorch's tensors. A warm call describes its arguments, finds its compiled program by
//! that description, allocates and launches.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};

use super::enqueued::Enqueued;
use super::epilogue::Epilogue;
use super::on_cpu;
use super::outline::{self, Outline};
use super::torch::{Reader, Torch, address};
use crate::common::environment::Environment;
use crate::gpu::{self, Allocator, DevicePtr, Executable, Gpu, Stream};
use crate::lower::{LoweredOp, Target};
use crate::program::{self, Bindings, Operation, Pass, Program, Wanted};
use crate::{Options, Result, Tensor, jit};

/// The pass; each wanted gradient's name, type and whether it is transposed; the weights that have a `main_grad`; and
/// those whose transposes are saved. The middle two tell a training pass which backward to compile with it.
type Request<'py> = (PyBackedStr, Vec<(String, Bound<'py, PyAny>, bool)>, Vec<String>, Vec<String>);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    layer: u64,
    pass: Pass,
    wanted: Vec<Wanted>,
    transposes: Vec<String>,
    device: usize,
    strict: bool,
    searches: bool,
    environment: Environment,
    /// The arguments' signature, and their addresses' alignment.
    arguments: Vec<u64>,
}

/// A model needs a few for each batch size. One that has been dropped is lowered again, but compiles nothing.
const KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

fn executables() -> MutexGuard<'static, LruCache<Key, Arc<Executable>>> {
    static ALL: LazyLock<Mutex<LruCache<Key, Arc<Executable>>>> = LazyLock::new(|| Mutex::new(LruCache::new(KEPT)));
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(frozen, module = "grouptile._native")]
pub struct Layer {
    id: u64,
    /// Without and with PyTorch's request for determinism.
    layers: [program::Layer; 2],
    torch: Py<Torch>,
}

#[pymethods]
impl Layer {
    /// `operation` may also be a kernel of a step, a format to quantise to, or a type to dequantise to.
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        torch: Py<Torch>,
        operation: &str,
        act: &Epilogue,
        post: Option<&Epilogue>,
        pairs: &str,
        deterministic: Option<bool>,
        schedule: &str,
        precision: Option<&str>,
    ) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let operation = match operation {
            "grouped_linear" => Operation::Linear,
            "apply" => Operation::Apply,
            "grouped_wgrad" => Operation::Wgrad,
            "expert_mlp" => Operation::Mlp,
            "moe" => Operation::Moe,
            other => (other.parse().map(Operation::Gemm))
                .or_else(|_| other.parse().map(Operation::Dequantize))
                .or_else(|_| other.parse().map(Operation::Quantize))?,
        };
        let options = Options {
            pairs: pairs.parse()?,
            deterministic,
            schedule: Some(act.0.parse_schedule(schedule)?.into()),
            precision: precision.map(str::parse).transpose()?,
            ..Options::default()
        };
        let layer = |strict| {
            let options = Options { framework_deterministic: strict, ..options.clone() };
            post.into_iter()
                .try_fold(program::Layer::new(operation, &act.0, options), |layer, post| layer.with_post(&post.0))
        };
        Ok(Self { id: COUNT.fetch_add(1, Ordering::Relaxed), layers: [layer(false)?, layer(true)?], torch })
    }

    #[getter]
    fn weight_format(&self) -> Option<&str> {
        self.layers[0].options.precision.map(|precision| precision.weights().word())
    }

    fn experts(&self) -> Result<[Epilogue; 2]> {
        Ok(self.layers[0].experts()?.map(Epilogue))
    }

    /// The cache keys of the kernels that `run` would launch on a card of this architecture. It needs no GPU.
    fn kernel_keys<'py>(
        &self,
        request: Request,
        arguments: &Bound<'py, PyDict>,
        device: Bound<'py, PyAny>,
        arch: &str,
    ) -> PyResult<Vec<String>> {
        let (py, (pass, wanted)) = (device.py(), self.parse(&request)?);
        let arguments = Reader { torch: self.torch.get(), device, held: Vec::new() }.bindings(arguments)?;
        let arch = arch.parse()?;
        let target = Target { arch, sms: Target::ANY_SMS, environment: Environment::read()?, tuning: None };
        let misalignments: Vec<_> = Executable::misalignments(&arguments).collect();
        let ops = target
            .lower(&mut build(&self.layer(false, false, &request.3), pass, &arguments, &wanted)?, &misalignments)?;
        let kernels: Vec<_> = ops.iter().flat_map(LoweredOp::kernels).collect();
        let key = |cuda| Ok(jit::key(cuda, arch)?.to_string());
        Ok(py.detach(|| kernels.iter().map(|kernel| key(&kernel.cuda)).collect::<Result<_>>())?)
    }

    /// The results' layouts, from outlines of the arguments.
    fn infer<'py>(
        &self,
        py: Python<'py>,
        request: Request,
        arguments: Vec<(String, Outline)>,
    ) -> PyResult<Vec<outline::Inferred<'py>>> {
        let (torch, (pass, wanted)) = (self.torch.get(), self.parse(&request)?);
        let program =
            build(&self.layer(false, false, &request.3), pass, &outline::bindings(torch, arguments)?, &wanted)?;
        Ok(outline::results(py, torch, &program))
    }

    /// The results by name. `allocate` is called as `torch.empty_strided` would be, and `observer` after each
    /// operation on a GPU. A saved product or transpose is taken out of `arguments` as soon as it can be freed. If it
    /// `searches` for a NaN, the results end with what it found.
    #[allow(clippy::too_many_arguments)]
    fn run<'py>(
        &self,
        request: Request,
        arguments: &Bound<'py, PyDict>,
        device: Bound<'py, PyAny>,
        ordinal: Option<usize>,
        strict: bool,
        searches: bool,
        allocate: &Bound<'py, PyAny>,
        observer: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, torch, (pass, wanted)) = (device.py(), self.torch.get(), self.parse(&request)?);
        let (.., accumulated, transposes) = &request;
        let layer = || self.layer(strict, searches, transposes);
        let keywords = PyDict::new(py);
        keywords.set_item(intern!(py, "device"), &device)?;
        let mut host = Host { torch, allocate, keywords, arguments, observer: None };
        let mut reader = Reader { torch, device, held: Vec::new() };
        let arguments = reader.bindings(arguments)?;

        let results = match ordinal {
            // SAFETY: the reader has checked that these are host tensors with memory, and holds them.
            None => unsafe { on_cpu::run(|stacked| build(&layer(), pass, stacked, &wanted), &arguments, &mut host) }?,
            Some(device) => {
                let mut signature = arguments.signature();
                signature.extend(Executable::misalignments(&arguments).map(u64::from));
                let environment = Environment::read()?;
                let transposes = transposes.clone();
                let key = Key {
                    layer: self.id,
                    pass,
                    wanted,
                    transposes,
                    device,
                    strict,
                    searches,
                    environment,
                    arguments: signature,
                };
                let found = executables().get(&key).filter(|executable| !executable.is_outdated()).cloned();
                let executable =
                    found.map_or_else(|| py.detach(|| compile(&layer(), key, &arguments, accumulated)), Ok)?;
                let stream = Stream(torch.current_stream.bind(py).call1((device,))?.extract()?);
                host.observer = observer.map(|observer| (observer, device, stream));
                // SAFETY: the memory is that of live tensors on this GPU, which PyTorch's allocator reuses only in
                // stream order. The key has matched their layouts with the program's.
                unsafe { executable.run_unchecked(&arguments, &mut host, stream) }?
            }
        };
        let named = PyDict::new(py);
        results.iter().try_for_each(|(name, result)| named.set_item(name, torch.result(result)?))?;
        Ok(named)
    }
}

impl Layer {
    fn layer(&self, strict: bool, searches: bool, transposes: &[String]) -> program::Layer {
        let layer = self.layers[usize::from(strict)].clone().saving_transposes(transposes);
        if searches { layer.searching_for_nan() } else { layer }
    }

    fn parse(&self, (pass, wanted, ..): &Request) -> PyResult<(Pass, Vec<Wanted>)> {
        let pass = match &**pass {
            "inference" => Pass::Inference,
            "training" => Pass::Training,
            _ => Pass::Backward,
        };
        let wanted = wanted.iter().map(|(name, dtype, transposed)| match self.torch.get().dtype_of(dtype) {
            Some(dtype) => Ok(Wanted { name: name.clone(), dtype, transposed: *transposed }),
            None => Err(PyTypeError::new_err(format!("`{name}` has type {dtype}; expected bf16, f16, f32 or f64"))),
        });
        Ok((pass, wanted.collect::<PyResult<_>>()?))
    }
}

/// PyTorch's side of a run.
struct Host<'a, 'py> {
    torch: &'a Torch,
    allocate: &'a Bound<'py, PyAny>,
    keywords: Bound<'py, PyDict>,
    arguments: &'a Bound<'py, PyDict>,
    observer: Option<(&'a Bound<'py, PyAny>, usize, Stream)>,
}

impl<'py> Allocator for Host<'_, 'py> {
    type Memory = Bound<'py, PyAny>;
    type Error = PyErr;

    fn allocate(&mut self, layout: &Tensor<()>) -> PyResult<(DevicePtr, Self::Memory)> {
        let py = self.keywords.py();
        self.keywords.set_item(intern!(py, "dtype"), self.torch.dtype(py, layout.dtype))?;
        let sizes = (PyTuple::new(py, &layout.shape)?, PyTuple::new(py, &layout.strides)?);
        let tensor = self.allocate.call(sizes, Some(&self.keywords))?;
        Ok((address(&tensor)?, tensor))
    }

    fn release(&mut self, argument: &str) -> PyResult<()> {
        let is_saved = matches!(argument, "product" | "product2") || argument.ends_with(".mT");
        if is_saved { self.arguments.del_item(argument) } else { Ok(()) }
    }

    fn enqueued(&mut self, op: gpu::Enqueued) -> PyResult<()> {
        self.observer.map_or(Ok(()), |(observer, device, stream)| {
            observer.call1((Enqueued::new(&op, device, stream),)).map(drop)
        })
    }

    fn blocking<T: Send>(&self, calls: impl FnOnce() -> T + Send) -> T {
        self.keywords.py().detach(calls)
    }
}

/// The gradients that a training pass names are those of its backward.
fn build<D>(layer: &program::Layer, pass: Pass, arguments: &Bindings<D>, wanted: &[Wanted]) -> Result<Program> {
    layer.program(pass, arguments, if pass == Pass::Training { &[] } else { wanted })
}

/// If a training pass has new kernels, those of its usual backward are compiled beside them.
fn compile(
    layer: &program::Layer,
    key: Key,
    arguments: &Bindings<DevicePtr>,
    accumulated: &[String],
) -> Result<Arc<Executable>> {
    let program = build(layer, key.pass, arguments, &key.wanted)?;
    let backward = |forward: &Program| {
        let arguments = (key.pass == Pass::Training)
            .then(|| layer.usual_backward(forward, &key.wanted, usize::MAX, accumulated))?;
        layer.program(Pass::Backward, &arguments, &key.wanted).ok()
    };
    let executable = Arc::new(Gpu::open(key.device)?.compile_beside(program, arguments, key.environment, backward)?);
    executables().put(key, executable.clone());
    Ok(executable)
}
