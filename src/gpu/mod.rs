//! Runs calls on an NVIDIA GPU, on the caller's own memory and stream.
//!
//! [`Gpu::prepare`] checks a call, finds or compiles its kernels, and says what memory they need.
//! [`Launch::run`] enqueues them. [`Gpu::run`] does all of that for tensors on the host.

mod coded;
mod convert;
mod hosted;
mod kernels;
mod launch;
mod listed;
mod operands;
mod parameters;
mod prepare;
mod scratch;
mod stager;
mod timeline;
mod totals;
mod track;
mod tuned;

use std::sync::{Arc, LazyLock};

pub use hosted::Resident;
pub use kernels::Launched;
pub use launch::Launch;
pub use timeline::{Lap, Losses, Timeline};
pub use track::Track;
pub(crate) use tuned::Problem;

pub use crate::common::device::{DevicePtr, Stream};
use crate::common::environment::Environment;
pub use crate::driver::Buffer;
use crate::jit::Once;
use crate::{Arch, Call, Result, driver};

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

    /// Checks a call on device memory, and finds or compiles its kernels. Nothing is enqueued.
    ///
    /// Schedule lines that the call leaves open come from [tuning](crate::tune), if a winner is remembered for it.
    /// It also reports bad offsets that an earlier kernel has met.
    pub fn prepare(self: &Arc<Self>, call: &Call<DevicePtr>) -> Result<Launch> {
        self.scratch.take_fault()?;
        prepare::launch(self, call, Environment::read()?)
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
