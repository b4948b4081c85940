//! One operation on the caller's own outputs and workspace.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::enqueue::{Frame, LoadedOp};
use super::{DevicePtr, Gpu, Launched, Stream};
use crate::codegen::layout::{ALIGNMENT, Address};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::program::{Bindings, Layer, Operation, Pass, Program};
use crate::quant::{Format, Quantized};
use crate::{Call, DType, Epilogue, Options, Result, Tensor};

/// A checked call whose kernels are loaded. It can be run any number of times.
pub struct Launch {
    pub(super) gpu: Arc<Gpu>,
    pub(super) op: LoadedOp,
    inputs: Vec<DevicePtr>,
    outputs: Vec<(String, Tensor<()>)>,
}

impl Gpu {
    /// Checks a call on device memory, and finds or compiles its kernels. Nothing is enqueued.
    ///
    /// Schedule lines that the call leaves open come from [tuning](crate::tune), if a winner is remembered for it.
    /// It also reports bad offsets that an earlier kernel has met.
    pub fn prepare(self: &Arc<Self>, call: &Call<DevicePtr>) -> Result<Launch> {
        self.scratch.take_fault()?;
        let (program, inputs) = Program::of_call(call)?;
        self.launch_of(program, inputs)
    }

    /// Prepares [`quant::quantize`](crate::quant::quantize) of a tensor on this GPU, with the same bits. The outputs are
    /// `values`, `values.scales` and in NVFP4 `values.tensor_scale`. A `tensor_scale` that cannot be used gives NaN.
    pub fn prepare_quantize(
        self: &Arc<Self>,
        x: &Tensor<DevicePtr>,
        format: Format,
        tensor_scale: Option<&Tensor<DevicePtr>>,
    ) -> Result<Launch> {
        let arguments = Bindings::default().with("x", x.clone());
        let arguments = tensor_scale.into_iter().fold(arguments, |all, scale| all.with("tensor_scale", scale.clone()));
        self.conversion(Operation::Quantize(format), &arguments)
    }

    /// Prepares [`quant::dequantize`](crate::quant::dequantize) of a tensor on this GPU, with the same bits but for
    /// those of a NaN.
    pub fn prepare_dequantize(self: &Arc<Self>, quantized: &Quantized<DevicePtr>, dtype: DType) -> Result<Launch> {
        self.conversion(Operation::Dequantize(dtype), &Bindings::default().with("x", quantized.clone()))
    }

    fn conversion(self: &Arc<Self>, operation: Operation, arguments: &Bindings<DevicePtr>) -> Result<Launch> {
        let program =
            Layer::new(operation, &Epilogue::linear(), Options::default()).program(Pass::Inference, arguments, &[])?;
        self.launch_of(program, arguments.tensors().map(|tensor| tensor.data).collect())
    }

    /// `program` must have one operation, whose outputs are its results.
    fn launch_of(self: &Arc<Self>, mut program: Program, inputs: Vec<DevicePtr>) -> Result<Launch> {
        let misalignments: Vec<_> = inputs.iter().copied().map(Address::misalignment_of).collect();
        let lowered = self.target(Environment::read()?).lower(&mut program, &misalignments)?;
        let (op, mut outputs) = (self.load(lowered, || None)?.remove(0), Vec::new());
        program.results.try_map(|name, result| {
            outputs.push((name.to_owned(), result.with_data(())));
            Ok(result.with_data(()))
        })?;
        Ok(Launch { gpu: self.clone(), op, inputs, outputs })
    }
}

impl Launch {
    /// The name, type and shape of each output, in the epilogue's order. Each is contiguous.
    pub fn outputs(&self) -> &[(String, Tensor<()>)] {
        &self.outputs
    }

    /// The scratch memory that a run needs, for slots and copies. It is often 0.
    pub fn workspace_bytes(&self) -> usize {
        self.op.workspace_bytes
    }

    /// The kernels that a run enqueues, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.op.kernels()
    }

    /// Enqueues the call on `stream`, without waiting for anything. The stream may be capturing a graph.
    ///
    /// Neither the outputs nor the workspace need to be initialised. All must start at multiples of 16 bytes.
    ///
    /// # Safety
    /// The call's tensors, `outputs` and `workspace` must be memory of this GPU, as large as their descriptions say,
    /// and stay so until the stream has run the call. What is written must overlap nothing else, but for a weight
    /// gradient and its `onto`. `stream` must belong to the GPU's primary context.
    pub unsafe fn run(&self, outputs: &[DevicePtr], workspace: DevicePtr, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.run_traced(outputs, workspace, stream, None) }
    }

    /// # Safety
    /// As for [`run`](Self::run). If the kernel is traced, `trace` must be room for all of its tiles, and a log.
    pub(super) unsafe fn run_traced(
        &self,
        outputs: &[DevicePtr],
        workspace: DevicePtr,
        stream: Stream,
        trace: Option<[DevicePtr; 2]>,
    ) -> Result<()> {
        if outputs.len() != self.outputs.len() {
            refuse!(Argument, "{} output addresses were given; expected {}", outputs.len(), self.outputs.len());
        }
        let names = self.outputs.iter().map(|(name, _)| name.as_str()).chain(["workspace"]);
        names
            .zip(outputs.iter().chain([&workspace]))
            .try_for_each(|(name, &address)| require_aligned(&format!("`{name}`"), address))?;
        let frame = Frame { buffers: &[&self.inputs, outputs].concat(), workspace, trace };
        // SAFETY: the caller vouches for the memory and the stream.
        unsafe { self.op.enqueue(&self.gpu.queue(stream)?, &frame) }
    }
}

pub(super) fn require_aligned(what: &str, address: DevicePtr) -> Result<()> {
    if Address::misalignment_of(address) != 0 {
        refuse!(Argument, "{what} starts at {:#x}; expected a multiple of {ALIGNMENT}", address.0);
    }
    Ok(())
}
