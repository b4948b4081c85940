//! An operation whose kernels are loaded and whose parameters are packed. Enqueueing it fills in the addresses.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::kernels::{Launched, Loaded};
use super::{DevicePtr, Gpu, Stream};
use crate::Result;
use crate::codegen::abi::Packed;
use crate::codegen::layout::Address;
use crate::codegen::{Shape, TmaMap};
use crate::driver::{Current, Grid, TensorMap};
use crate::lower::{self, Kernel, LoweredOp};

pub struct LoadedOp {
    steps: Vec<Step>,
    pub workspace_bytes: usize,
    /// The kernel that has the epilogue. There is none without columns.
    pub main: Option<(&'static Kernel, Shape)>,
}

enum Step {
    Fill { to: Address, word: u32, words: usize },
    Launch { kernel: Arc<Loaded>, grid: Grid, parameters: Parameters },
}

/// All of a kernel's parameters, one after the other.
struct Parameters {
    bytes: Vec<u8>,
    starts: Vec<usize>,
    addresses: Vec<(usize, Address)>,
    /// Encoding a map takes far longer than giving it a new address.
    maps: Vec<(usize, Address, TensorMap)>,
}

/// A stream, with what launches on it need.
pub struct Queue<'a> {
    gpu: &'a Gpu,
    stream: Stream,
    counter: DevicePtr,
    allows_pdl: bool,
}

/// The memory of one operation.
pub struct Frame<'a> {
    pub buffers: &'a [DevicePtr],
    pub workspace: DevicePtr,
    /// For a traced kernel: room for all of its tiles, and a log.
    pub trace: Option<[DevicePtr; 2]>,
}

impl Gpu {
    /// # Safety
    /// `stream` must belong to the GPU's primary context for as long as the queue is used.
    pub(super) unsafe fn queue(&self, stream: Stream) -> Result<Queue<'_>> {
        let current = self.device.enter()?;
        // SAFETY: the caller vouches for the stream.
        let id = unsafe { current.identify(stream) }?;
        let allows_pdl = self.arch().number() >= 90 && (id.is_some() || self.device.captures_pdl());
        Ok(Queue { gpu: self, stream, counter: self.scratch.counter(&current, id)?, allows_pdl })
    }

    /// Readies operations to be enqueued. If any kernel is new, those of the `likely` operations are compiled too.
    pub(super) fn load(
        &self,
        ops: Vec<LoweredOp>,
        likely: impl FnOnce() -> Option<Vec<LoweredOp>>,
    ) -> Result<Vec<LoadedOp>> {
        let kernels = |ops: &[LoweredOp]| ops.iter().flat_map(LoweredOp::kernels).collect::<Vec<_>>();
        self.kernels.load_all(&self.device, &kernels(&ops), || kernels(&likely().unwrap_or_default()))?;
        let current = self.device.enter()?;
        let load = |step: lower::Step| match step {
            lower::Step::Fill { to, value, floats } => Ok(Step::Fill { to, word: value.to_bits(), words: floats }),
            lower::Step::Launch { kernel, blocks, cluster, parameters } => Ok(Step::Launch {
                grid: Grid { blocks, cluster, pdl: kernel.waits_for_previous },
                kernel: self.kernels.get(&self.device, kernel)?,
                parameters: Parameters::new(parameters, &current, self)?,
            }),
        };
        let ops = ops.into_iter().map(|LoweredOp { steps, workspace_bytes, main }| {
            Ok(LoadedOp { steps: steps.into_iter().map(load).collect::<Result<_>>()?, workspace_bytes, main })
        });
        ops.collect()
    }
}

impl Parameters {
    /// Each map has the address of the GPU's zeros until it is used.
    fn new(parameters: Vec<Packed>, current: &Current, gpu: &Gpu) -> Result<Self> {
        let mut all = Self { bytes: Vec::new(), starts: Vec::new(), addresses: Vec::new(), maps: Vec::new() };
        for Packed { bytes, addresses, maps } in parameters {
            let start = all.bytes.len();
            all.starts.push(start);
            all.bytes.extend(bytes);
            all.addresses.extend(addresses.into_iter().map(|(at, address)| (start + at, address)));
            for (at, TmaMap { address, element_bytes, rank, extents, strides, box_extents, allocated_bytes }) in maps {
                let map = current.tensor_map(
                    gpu.scratch.zeros(),
                    element_bytes,
                    &extents[..rank],
                    &strides[1..rank],
                    &box_extents[..rank],
                )?;
                all.maps.push((start + at, address, map.allocated(allocated_bytes, gpu.arch())));
            }
        }
        Ok(all)
    }

    fn bound(&self, current: &Current, resolve: impl Fn(Address) -> DevicePtr) -> Result<Vec<u8>> {
        let mut bytes = self.bytes.clone();
        for &(at, address) in &self.addresses {
            bytes[at..][..8].copy_from_slice(&resolve(address).0.to_le_bytes());
        }
        for (at, address, map) in &self.maps {
            bytes[*at..][..128].copy_from_slice(current.readdressed(map, resolve(*address))?.as_flattened());
        }
        Ok(bytes)
    }
}

impl LoadedOp {
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.steps
            .iter()
            .filter_map(|step| if let Step::Launch { kernel, .. } = step { Some(&kernel.about) } else { None })
    }

    /// # Safety
    /// The frame must be memory of the queue's GPU, with the sizes and the alignment that the operation was lowered for,
    /// until the stream has run it.
    pub unsafe fn enqueue(&self, queue: &Queue, frame: &Frame) -> Result<()> {
        let (current, scratch) = (queue.gpu.device.enter()?, &queue.gpu.scratch);
        let resolve = |address| match address {
            Address::Buffer { buffer, offset, .. } => DevicePtr(frame.buffers[buffer].0 + offset as u64),
            Address::Workspace(offset) => DevicePtr(frame.workspace.0 + offset as u64),
            Address::Zeros => scratch.zeros(),
            Address::Counter => queue.counter,
            Address::Fault => scratch.fault(),
            Address::Trace(which) => frame.trace.map_or(DevicePtr(0), |trace| trace[which]),
        };
        for step in &self.steps {
            match step {
                // SAFETY: `to` lies in the frame, for which the caller vouches.
                &Step::Fill { to, word, words } => unsafe { current.fill(resolve(to), word, words, queue.stream) }?,
                Step::Launch { kernel, grid, parameters } => {
                    let (bytes, grid) =
                        (parameters.bound(&current, resolve)?, Grid { pdl: grid.pdl && queue.allows_pdl, ..*grid });
                    // SAFETY: the parameters were packed from the kernel's own declaration, and name only the frame.
                    unsafe { current.launch(kernel.function, grid, queue.stream, &bytes, &parameters.starts) }?;
                }
            }
        }
        Ok(())
    }
}
