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
    /// One for each stage.
    pub(super) ops: Vec<LoadedOp>,
    buffers: Vec<Place>,
    outputs: Vec<(String, Tensor<()>)>,
    workspace_bytes: usize,
}

/// Where one of the program's buffers lies.
#[derive(Clone, Copy)]
enum Place {
    Input(DevicePtr),
    Output(usize),
    /// What one stage leaves for the next lies at this offset, after the stages' own workspace.
    Workspace(usize),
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

    fn launch_of(self: &Arc<Self>, mut program: Program, inputs: Vec<DevicePtr>) -> Result<Launch> {
        let misalignments: Vec<_> = inputs.iter().copied().map(Address::misalignment_of).collect();
        let lowered = self.target(Environment::read()?).lower(&mut program, &misalignments)?;
        let ops = self.load(lowered, || None)?;
        let mut workspace_bytes = ops.iter().map(|op| op.workspace_bytes).max().unwrap_or(0);
        let written = program.buffers.iter().enumerate().skip(inputs.len()).map(|(buffer, layout)| {
            program.results.tensors().position(|result| result.data.0 == buffer).map(Place::Output).unwrap_or_else(
                || {
                    let offset = workspace_bytes.next_multiple_of(256);
                    workspace_bytes = offset + layout.span();
                    Place::Workspace(offset)
                },
            )
        });
        let buffers = inputs.iter().copied().map(Place::Input).chain(written).collect();
        let outputs = program.results.parts().map(|(name, part)| (name, part.with_data(()))).collect();
        Ok(Launch { gpu: self.clone(), ops, buffers, outputs, workspace_bytes })
    }
}

impl Launch {
    /// The name, type and shape of each output, in the epilogue's order. Each is contiguous.
    pub fn outputs(&self) -> &[(String, Tensor<()>)] {
        &self.outputs
    }

    /// The scratch memory that a run needs, for slots, copies and row statistics. It is often 0.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// The kernels that a run enqueues, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.ops.iter().flat_map(LoadedOp::kernels)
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
        let buffers = self.buffers.iter().map(|&place| match place {
            Place::Input(address) => address,
            Place::Output(index) => outputs[index],
            Place::Workspace(offset) => DevicePtr(workspace.0 + offset as u64),
        });
        let frame = Frame { buffers: &buffers.collect::<Vec<_>>(), workspace, trace };
        // SAFETY: the caller vouches for the stream.
        let queue = unsafe { self.gpu.queue(stream) }?;
        // SAFETY: the caller vouches for the memory.
        self.ops.iter().try_for_each(|op| unsafe { op.enqueue(&queue, &frame) })
    }
}

pub(super) fn require_aligned(what: &str, address: DevicePtr) -> Result<()> {
    if Address::misalignment_of(address) != 0 {
        refuse!(Argument, "{what} starts at {:#x}; expected a multiple of {ALIGNMENT}", address.0);
    }
    Ok(())
}
