//! A compiled program. Running it only binds addresses, allocates and launches.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::enqueue::{Frame, LoadedOp};
use super::memory_plan::{MemoryPlan, Storage};
use super::{Buffer, DevicePtr, Gpu, Launched, Stream};
use crate::codegen::layout::Address;
use crate::common::environment::Environment;
use crate::common::error::refuse;
use crate::lower::Target;
use crate::program::{Bindings, Op, Program};
use crate::{Call, DType, Error, Result, Tensor};

/// Where a run gets its memory. It also hears how the run goes.
pub trait Allocator {
    /// Owns an allocation. A temporary is dropped once its last use has been enqueued, so its memory may be reused
    /// only in the order of the run's stream.
    type Memory;
    /// What a run fails with.
    type Error: From<Error>;

    /// Memory for a dense tensor, at a multiple of 16 bytes. It need not be initialised.
    fn allocate(&mut self, layout: &Tensor<()>) -> Result<(DevicePtr, Self::Memory), Self::Error>;

    /// Says that the last operation that reads this argument has been enqueued.
    fn release(&mut self, _argument: &str) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Shows each operation once it has been enqueued, while its tensors still live.
    fn enqueued(&mut self, _op: Enqueued) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Makes calls into the driver, which wait if the GPU's queue is full.
    fn blocking<T: Send>(&self, calls: impl FnOnce() -> T + Send) -> T {
        calls()
    }
}

/// For programs that have no allocator of their own. Freeing such a buffer waits for the GPU.
impl Allocator for &Gpu {
    type Memory = Buffer;
    type Error = Error;

    fn allocate(&mut self, layout: &Tensor<()>) -> Result<(DevicePtr, Buffer)> {
        Gpu::allocate(self, layout.span()).map(|buffer| (buffer.address(), buffer))
    }
}

/// An operation of a program that has just been enqueued.
pub struct Enqueued<'a> {
    op: &'a Op,
    loaded: &'a LoadedOp,
    buffers: &'a [DevicePtr],
}

impl Enqueued<'_> {
    /// Its kernels, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.loaded.kernels()
    }

    /// The bytes of its slots and copies.
    pub fn workspace_bytes(&self) -> usize {
        self.loaded.workspace_bytes
    }

    /// The call, if it is one, on the memory that it ran on. It can be given to a [`Track`](super::Track).
    pub fn call(&self) -> Option<Call<DevicePtr>> {
        let Op::Call { call, .. } = self.op else { return None };
        call.try_map(|_, tensor| Ok(tensor.with_data(self.buffers[tensor.data.0]))).ok()
    }
}

/// A [`Program`] whose kernels are loaded on one GPU. It can be run any number of times.
pub struct Executable {
    gpu: Arc<Gpu>,
    program: Program,
    ops: Vec<LoadedOp>,
    memory: MemoryPlan,
    misalignments: Vec<u8>,
    /// How many schedules tuning had remembered when it was compiled.
    tunings: usize,
}

impl Gpu {
    /// Finds or compiles a program's kernels, side by side. Of the `arguments`, only the alignment is used.
    pub fn compile(self: &Arc<Self>, program: Program, arguments: &Bindings<DevicePtr>) -> Result<Executable> {
        self.compile_beside(program, arguments, Environment::read()?, |_| None)
    }

    /// The same. If any kernel is new, those of the program that is likely to come `next` are compiled with it.
    pub(crate) fn compile_beside(
        self: &Arc<Self>,
        mut program: Program,
        arguments: &Bindings<DevicePtr>,
        environment: Environment,
        next: impl FnOnce(&Program) -> Option<Program>,
    ) -> Result<Executable> {
        program.check(arguments)?;
        let (tunings, misalignments) = (self.winners.count(), Executable::misalignments(arguments).collect::<Vec<_>>());
        let target = self.target(environment);
        let lowered = target.lower(&mut program, &misalignments)?;
        let ops = self.load(lowered, || next(&program).and_then(|mut next| target.lower(&mut next, &[]).ok()))?;
        let memory = MemoryPlan::new(&program, ops.iter().map(|op| op.workspace_bytes));
        Ok(Executable { gpu: self.clone(), program, ops, memory, misalignments, tunings })
    }

    pub(super) fn target(&self, environment: Environment) -> Target<'_> {
        Target { arch: self.arch(), sms: self.sms(), environment, tuning: Some(&self.winners) }
    }
}

impl Executable {
    /// An executable serves only arguments that are aligned like those that it was compiled for.
    pub(crate) fn misalignments(arguments: &Bindings<DevicePtr>) -> impl Iterator<Item = u8> {
        arguments.tensors().map(|tensor| Address::misalignment_of(tensor.data))
    }

    /// Whether tuning has remembered a schedule since it was compiled, so that compiling again might do better.
    pub fn is_outdated(&self) -> bool {
        self.tunings != self.gpu.winners.count()
    }

    /// The kernels that a run enqueues, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Launched> {
        self.ops.iter().flat_map(LoadedOp::kernels)
    }

    /// Enqueues the program on `stream` and gives its results, without waiting. The stream may be capturing a graph.
    ///
    /// It first reports bad offsets that an earlier kernel has met.
    ///
    /// # Safety
    /// The arguments and what the allocator gives must be memory of this GPU, as large as their descriptions say,
    /// until the stream has run the program. A routing must be as a forward pass gave it. `stream` must belong to the
    /// GPU's primary context.
    pub unsafe fn run<A: Allocator>(
        &self,
        arguments: &Bindings<DevicePtr>,
        allocator: &mut A,
        stream: Stream,
    ) -> Result<Bindings<A::Memory>, A::Error> {
        self.check(arguments)?;
        // SAFETY: the caller's promise is the same, and the arguments are like the program's.
        unsafe { self.run_unchecked(arguments, allocator, stream) }
    }

    fn check(&self, arguments: &Bindings<DevicePtr>) -> Result<()> {
        self.program.check(arguments)?;
        if !Self::misalignments(arguments).eq(self.misalignments.iter().copied()) {
            refuse!(Argument, "the arguments are not aligned like those that the program was compiled for");
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run), and the arguments must have the program's signature and misalignments.
    pub(crate) unsafe fn run_unchecked<A: Allocator>(
        &self,
        arguments: &Bindings<DevicePtr>,
        allocator: &mut A,
        stream: Stream,
    ) -> Result<Bindings<A::Memory>, A::Error> {
        let (program, plan) = (&self.program, &self.memory);
        self.gpu.scratch.take_fault()?;
        let bytes = |count: usize| Tensor::new((), DType::U8, &[count]);
        let mut buffers: Vec<_> = arguments.tensors().map(|tensor| tensor.data).collect();
        buffers.resize(program.buffers.len(), DevicePtr(0));
        let mut owners: Vec<_> = buffers.iter().map(|_| None).collect();
        let arena = (plan.arena_bytes > 0).then(|| allocate(allocator, &bytes(plan.arena_bytes))).transpose()?;
        let in_arena = |offset: usize| DevicePtr(arena.as_ref().map_or(0, |(start, _)| start.0) + offset as u64);
        // SAFETY: the caller vouches for the stream.
        let queue = unsafe { self.gpu.queue(stream) }?;

        for ((op, loaded), lifetimes) in program.ops.iter().zip(&self.ops).zip(&plan.ops) {
            let mut place = |storage: Storage, layout: &Tensor<()>| match storage {
                Storage::Arena(offset) => Ok((in_arena(offset), None)),
                Storage::Own => allocate(allocator, layout).map(|(address, memory)| (address, Some(memory))),
            };
            for &(buffer, storage) in &lifetimes.born {
                (buffers[buffer], owners[buffer]) = place(storage, &program.buffers[buffer])?;
            }
            let (workspace, _owner) = place(lifetimes.workspace, &bytes(loaded.workspace_bytes))?;
            let frame = Frame { buffers: &buffers, workspace, trace: None };
            // SAFETY: the caller vouches for the arguments, and every other buffer has just been given its size.
            allocator.blocking(|| unsafe { loaded.enqueue(&queue, &frame) })?;
            allocator.enqueued(Enqueued { op, loaded, buffers: &buffers })?;
            lifetimes.dead.iter().for_each(|&buffer| owners[buffer] = None);
            lifetimes.released.iter().try_for_each(|argument| allocator.release(argument))?;
        }
        Ok(program.results.map(|result| owners[result.data.0].take().expect("each result has memory of its own")))
    }
}

fn allocate<A: Allocator>(allocator: &mut A, layout: &Tensor<()>) -> Result<(DevicePtr, A::Memory), A::Error> {
    let (address, memory) = allocator.allocate(layout)?;
    super::launch::require_aligned("an allocation", address)?;
    Ok((address, memory))
}
