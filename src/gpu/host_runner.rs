//! Runs a call or a program whose tensors are on the host, with memory of our own.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Allocator, Buffer, DevicePtr, Gpu, Launch, Stream, Timeline};
use crate::call::{Checked, group_ends};
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::lower::Kernel;
use crate::program::{Bindings, Program};
use crate::{Call, Error, Result, Tensor, Tile, TileOrder};

/// A call with all of its memory on the GPU.
pub struct Resident {
    launch: Launch,
    _inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    workspace: Buffer,
}

impl Gpu {
    /// Copies a call's tensors to the GPU, runs it, and gives its outputs by name, as [`cpu::run`](crate::cpu::run) does.
    pub fn run<D: AsRef<[u8]>>(self: &Arc<Self>, call: &Call<D>) -> Result<Vec<(String, Tensor)>> {
        let mut resident = self.upload(call)?;
        resident.run(1)?;
        resident.outputs()
    }

    /// Copies a call's tensors to the GPU, and allocates the rest of what it needs.
    pub fn upload<D: AsRef<[u8]>>(self: &Arc<Self>, call: &Call<D>) -> Result<Resident> {
        let call = crate::cpu::borrowed(call)?;
        ends(&call)?;
        let mut inputs = Vec::new();
        let launch = self.prepare(&call.try_map(|_, tensor| {
            let buffer = self.holding(&tensor.data[..tensor.span()])?;
            let copy = tensor.with_data(buffer.address());
            inputs.push(buffer);
            Ok(copy)
        })?)?;
        let outputs = launch.outputs().iter().map(|(_, output)| self.poisoned(output.span())).collect::<Result<_>>()?;
        Ok(Resident { workspace: self.poisoned(launch.workspace_bytes())?, launch, _inputs: inputs, outputs })
    }

    /// The same as [`run`](Self::run) for a program. A quantised result comes as its parts.
    pub(crate) fn execute(
        self: &Arc<Self>,
        program: Program,
        arguments: &Bindings<Vec<u8>>,
    ) -> Result<Vec<(String, Tensor)>> {
        let copies =
            arguments.try_map(|name, tensor| Ok(tensor.with_data(self.holding(&tensor.readable(name)?.data)?)))?;
        let addresses = copies.map(|tensor| tensor.data.address());
        let executable = self.compile(program, &addresses)?;
        // SAFETY: the copies are on this GPU and have their tensors' sizes, and freeing one waits for the GPU.
        let results = unsafe { executable.run(&addresses, &mut Poisoning(self), Stream::default()) }?;
        self.synchronize()?;
        results.parts().map(|(name, part)| Ok((name, part.with_data(part.data.read()?)))).collect()
    }

    fn holding(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes.len())?;
        buffer.write(bytes).map(|()| buffer)
    }

    /// Memory that is NaN in every floating-point type, so that an element which a kernel leaves out shows.
    fn poisoned(&self, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes)?;
        buffer.fill(u8::MAX).map(|()| buffer)
    }

    /// Runs a GEMM with a kernel that records its tiles, and gives them in the order in which they were handed
    /// out. They should be those of [`TileOrder::new`].
    pub fn tile_order<D: AsRef<[u8]>>(self: &Arc<Self>, call: &Call<D>) -> Result<Vec<Tile>> {
        Ok(self.trace(call)?.0)
    }

    /// Runs a GEMM with a kernel that records when and where it worked on each tile.
    pub fn timeline<D: AsRef<[u8]>>(self: &Arc<Self>, call: &Call<D>) -> Result<Timeline> {
        Ok(self.trace(call)?.1)
    }

    fn trace<D: AsRef<[u8]>>(self: &Arc<Self>, call: &Call<D>) -> Result<(Vec<Tile>, Timeline)> {
        let mut call = crate::cpu::borrowed(call)?;
        (call.options.trace, call.options.arch) = (true, self.arch());
        // Room for twice the expected tiles, so that a surplus shows too. At most four warpgroups share one.
        let room = 2 * TileOrder::new(&call, &ends(&call)?, self.sms())?.tiles.len() + 1;
        let (resident, blank) = (self.upload(&call)?, Timeline::blank(2 * room));
        let (mut order, mut log) = (self.allocate(16 * room)?, self.allocate(blank.len())?);
        order.write(&vec![0; 16 * room])?;
        // The first run loads the kernel and wakes the card.
        for _ in 0..2 {
            log.write(&blank)?;
            resident.enqueue(Some([order.address(), log.address()]))?;
            self.synchronize()?;
        }
        let Some((Kernel { plan: Some(plan), .. }, shape)) = &resident.launch.ops[0].main else {
            refuse!(Argument, "a GEMM without columns launches no kernel, so there is nothing to trace")
        };
        let words: Vec<_> = order.read()?.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
        let tiles = words.as_chunks::<4>().0.iter().filter(|[.., rows]| *rows > 0);
        let tiles = tiles.map(|&[group, col, row, rows]| shape.tile(group, col, row, rows));
        Ok((tiles.collect(), Timeline::read(&log.read()?, plan, shape)))
    }
}

struct Poisoning<'a>(&'a Gpu);

impl Allocator for Poisoning<'_> {
    type Memory = Buffer;
    type Error = Error;

    fn allocate(&mut self, layout: &Tensor<()>) -> Result<(DevicePtr, Buffer)> {
        self.0.poisoned(layout.span()).map(|buffer| (buffer.address(), buffer))
    }
}

/// The host has these offsets, so bad ones need not reach the GPU.
fn ends(call: &Call<&[u8]>) -> Result<Vec<usize>> {
    let rows = Checked::new(call, Environment::default())?.sizes.rows;
    call.offs.as_ref().map_or(Ok(vec![rows]), |offs| group_ends(offs, rows))
}

impl Resident {
    /// What is launched.
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    /// Runs the call `times` times back to back, and gives the time until the last has finished.
    pub fn run(&mut self, times: usize) -> Result<Duration> {
        let began = Instant::now();
        (0..times).try_for_each(|_| self.enqueue(None))?;
        self.launch.gpu.synchronize()?;
        Ok(began.elapsed())
    }

    /// Copies the outputs of the last run to the host.
    pub fn outputs(&self) -> Result<Vec<(String, Tensor)>> {
        let outputs = self.launch.outputs().iter().zip(&self.outputs);
        outputs.map(|((name, output), buffer)| Ok((name.clone(), output.with_data(buffer.read()?)))).collect()
    }

    fn enqueue(&self, trace: Option<[DevicePtr; 2]>) -> Result<()> {
        let outputs: Vec<_> = self.outputs.iter().map(Buffer::address).collect();
        // SAFETY: every buffer is ours and was sized for this launch, and freeing one waits for the GPU.
        unsafe { self.launch.run_traced(&outputs, self.workspace.address(), Stream::default(), trace) }
    }
}
