//! Runs one call under many schedules, to time them and to compare their bits.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::enqueue::Frame;
use super::{Buffer, DevicePtr, Gpu, Launch, Stream};
use crate::call::{Argument, Checked, Operands, group_ends};
use crate::codegen::abi::record;
use crate::codegen::helpers::Helper;
use crate::codegen::layout::Address;
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::common::schedule::ScheduleOptions;
use crate::driver::events::Stopwatch;
use crate::driver::failed;
use crate::lower::{LoweredOp, Step};
use crate::{Call, Result, program};

/// What memory holds before a run whose bits count, so that an element that is left out shows. It is finite in every
/// type, since a pointer-array weight gradient adds to it.
const BLANK: u32 = 0x3c5a_3c5a;

/// A call on a GPU, with outputs of its own: running it any number of times changes nothing of the caller's. Of a call
/// with row statistics it is the first stage, which has the GEMM.
pub struct Track {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) call: Call<DevicePtr>,
    stream: Stream,
    outputs: Vec<Output>,
    _inputs: Vec<Buffer>,
}

struct Output {
    found: Buffer,
    expected: Buffer,
    words: usize,
}

impl Track {
    /// Copies a call's tensors to the GPU.
    pub fn upload<D: AsRef<[u8]>>(gpu: &Arc<Gpu>, call: &Call<D>) -> Result<Self> {
        let (call, mut inputs) = (crate::cpu::borrowed(call)?, Vec::new());
        if let Some(offs) = &call.offs {
            group_ends(offs, Checked::new(&call, Environment::default())?.sizes.rows)?;
        }
        let call = call.try_map(|_, tensor| {
            let mut copy = gpu.allocate(tensor.span())?;
            copy.write(&tensor.data[..tensor.span()])?;
            let address = copy.address();
            inputs.push(copy);
            Ok(tensor.with_data(address))
        })?;
        // SAFETY: the tensors are ours, and live as long as the track.
        Ok(Self { _inputs: inputs, ..unsafe { Self::borrow(gpu, &call, Stream::default()) }? })
    }

    /// Reads a call's tensors where they lie, on `stream`. It first waits for all work on the GPU.
    ///
    /// # Safety
    /// The tensors must be memory of this GPU, as large as their descriptions say, and `stream` must belong to its
    /// primary context, for as long as the track lives.
    pub unsafe fn borrow(gpu: &Arc<Gpu>, call: &Call<DevicePtr>, stream: Stream) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        if unsafe { gpu.device.enter()?.identify(stream) }?.is_none() {
            refuse!(Argument, "the stream is capturing a graph, so nothing on it can be timed; tune before capturing");
        }
        gpu.synchronize()?;
        let mut call = program::first_stage(call)?;
        let described = call.outputs()?;
        call.options.arch = gpu.arch();
        let outputs = described.iter().map(|(_, output)| {
            let words = output.span().div_ceil(4).max(1);
            Ok(Output { found: gpu.allocate(4 * words)?, expected: gpu.allocate(4 * words)?, words })
        });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        // A pointer-array gradient is added to what lies where it is written, so both move to our own output.
        if let (Operands::Wgrad { .. }, Some(offsets), [(_, dw)]) =
            (&call.operands, &mut call.group_offsets, &described[..])
        {
            *offsets = (0..offsets.len()).map(|group| group * dw.strides[0] * dw.dtype.size()).collect();
            if let [(_, Argument::Tensor(onto))] = &mut call.inputs[..] {
                onto.data = outputs[0].found.address();
            }
        }
        Ok(Self { gpu: gpu.clone(), call, stream, outputs, _inputs: Vec::new() })
    }

    /// Compiles the call under these lines, with slots. The other methods take what this gives.
    pub(crate) fn prepare(&self, lines: &ScheduleOptions) -> Result<Launch> {
        let mut call = self.call.clone();
        (call.options.schedule, call.options.deterministic) = (Some(Arc::new(lines.clone().into())), Some(true));
        self.gpu.prepare(&call)
    }

    /// Runs a launch, and expects its bits of all others.
    pub(crate) fn expect(&self, launch: &Launch) -> Result<()> {
        self.run_on_blanks(launch)?;
        let (_current, stream) = (self.gpu.device.enter()?, self.stream.0 as sys::CUstream);
        for Output { found, expected, words } in &self.outputs {
            // SAFETY: both buffers are ours, and have so many words.
            unsafe { result::memcpy_dtod_async(expected.address().0, found.address().0, 4 * words, stream) }
                .map_err(failed("copy an output"))?;
        }
        Ok(())
    }

    /// Runs a launch, and gives the first output whose bits are not as expected, with the first such element.
    pub(crate) fn difference(&self, launch: &Launch) -> Result<Option<(String, usize)>> {
        self.run_on_blanks(launch)?;
        let first = self.gpu.allocate(8)?;
        for (Output { found, expected, words }, (name, output)) in self.outputs.iter().zip(launch.outputs()) {
            let buffers = [found, expected].map(Buffer::address);
            let [a, b] = [0, 1].map(|buffer| Address::Buffer { buffer, offset: 0, misalignment: 0 });
            let comparison = record! { a, b, count: 2 * words, first: Address::Workspace(0) };
            let steps = vec![
                Step::Fill { to: Address::Workspace(0), value: f32::from_bits(u32::MAX), floats: 2 },
                Step::helper(Helper::Compare, 8 * self.gpu.sms() as usize, comparison),
            ];
            let op = self.gpu.load(vec![LoweredOp { steps, workspace_bytes: 8, main: None }], || None)?.remove(0);
            let frame = Frame { buffers: &buffers, workspace: first.address(), trace: None };
            // SAFETY: the buffers are ours and have so many words, and the track's maker vouches for the stream.
            unsafe { op.enqueue(&self.gpu.queue(self.stream)?, &frame) }?;
            self.gpu.synchronize()?;
            if let Some(at) = first.read()?.first_chunk().copied().map(u64::from_le_bytes).filter(|&at| at < u64::MAX) {
                return Ok(Some((name.clone(), 2 * at as usize / output.dtype.size())));
            }
        }
        Ok(None)
    }

    /// Runs the launches back to back, and gives the milliseconds of each.
    pub(crate) fn time(&self, launches: &[&Launch]) -> Result<Vec<f64>> {
        let bytes = launches.iter().map(|launch| launch.workspace_bytes()).max().unwrap_or(0);
        let (workspace, current) = (self.gpu.allocate(bytes)?, self.gpu.device.enter()?);
        // SAFETY: the track's maker vouches for the stream.
        let mut stopwatch = unsafe { Stopwatch::start(&current, self.stream) }?;
        for launch in launches {
            self.enqueue(launch, &workspace)?;
            stopwatch.mark()?;
        }
        stopwatch.laps()
    }

    fn run_on_blanks(&self, launch: &Launch) -> Result<()> {
        let words = launch.workspace_bytes().div_ceil(4).max(1);
        let (workspace, current) = (self.gpu.allocate(4 * words)?, self.gpu.device.enter()?);
        let outputs = self.outputs.iter().map(|output| (&output.found, output.words));
        for (buffer, words) in outputs.chain([(&workspace, words)]) {
            // SAFETY: the buffer is ours, and has so many words.
            unsafe { current.fill(buffer.address(), BLANK, words, self.stream) }?;
        }
        self.enqueue(launch, &workspace)?;
        self.gpu.synchronize()
    }

    fn enqueue(&self, launch: &Launch, workspace: &Buffer) -> Result<()> {
        let outputs: Vec<_> = self.outputs.iter().map(|output| output.found.address()).collect();
        // SAFETY: the launch is of the track's call, for whose tensors and stream its maker vouches. What is written is
        // ours and was sized for it, and freeing a buffer waits for the GPU.
        unsafe { launch.run(&outputs, workspace.address(), self.stream) }
    }
}
