//! Runs calls and programs on an NVIDIA GPU, on the caller's own memory and stream.
//!
//! [`Gpu::prepare`] checks a call, finds or compiles its kernels, and says what memory they need.
//! [`Launch::run`] enqueues them. [`Gpu::run`] does all of that for tensors on the host.
//!
//! [`Gpu::compile`] and [`Executable::run`] do the same for a [`Program`](crate::program::Program), such as the
//! forward or the backward pass of a whole layer.

mod enqueue;
mod executable;
mod host_runner;
mod kernels;
mod launch;
mod memory_plan;
mod scratch;
mod timeline;
mod track;
mod tuned;

use std::sync::{Arc, LazyLock};

pub use executable::{Allocator, Enqueued, Executable};
pub use host_runner::Resident;
pub use kernels::Launched;
pub use launch::Launch;
pub use timeline::{Losses, Span, Timeline};
pub use track::Track;
pub(crate) use tuned::Problem;

pub use crate::common::device::{DevicePtr, Stream};
use crate::common::once::Once;
pub use crate::driver::Buffer;
use crate::{Arch, Result, driver};

/// One GPU, through its primary context, which is the one that the CUDA runtime and PyTorch use.
///
/// No method changes which context is current on the calling thread.
pub struct Gpu {
    device: driver::Device,
    kernels: kernels::Kernels,
    scratch: scratch::Scratch,
    pub(crate) winners: tuned::Winners,
}

static OPEN: LazyLock<Once<usize, Arc<Gpu>>> = LazyLock::new(Once::default);

impl Gpu {
    /// The GPU with this CUDA ordinal. It stays open, with its kernels, for as long as the process runs.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        OPEN.get_or_try_init(&ordinal, || {
            let device = driver::Device::open(ordinal)?;
            let winners = tuned::Winners::new(&device.name, device.sms, device.arch);
            Ok(Arc::new(Self {
                scratch: scratch::Scratch::new(&device)?,
                kernels: Default::default(),
                winners,
                device,
            }))
        })
    }

    /// The card's name.
    pub fn name(&self) -> &str {
        &self.device.name
    }

    /// Its architecture.
    pub fn arch(&self) -> Arch {
        self.device.arch
    }

    /// The number of its multiprocessors.
    pub fn sms(&self) -> u32 {
        self.device.sms
    }

    /// The major and minor version of CUDA that its driver is for.
    pub(crate) fn driver_version(&self) -> (u32, u32) {
        self.device.driver_version
    }

    /// Waits for all work on the GPU, and reports bad offsets that any kernel has met.
    pub fn synchronize(&self) -> Result<()> {
        self.device.enter()?.synchronize()?;
        self.scratch.take_fault()
    }

    /// Allocates device memory. For programs that have no allocator of their own.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.device, bytes)
    }
}
