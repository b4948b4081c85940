//! From CUDA text to a cubin: through memory, then the disk cache, then NVRTC. None of it needs a GPU or a driver.

mod autotune;
mod cache;
mod config;
mod entry;
mod folder;
mod key;
mod lock;
mod nvrtc;
mod ptxas;
mod search;
mod size;
mod warning;

use std::sync::{Arc, LazyLock};

pub use cache::{Cache, Entry, Removed};
pub use key::{Key, key};
pub use nvrtc::Nvrtc;
pub use ptxas::Resources;
#[cfg(feature = "python")]
pub(crate) use search::HOST_SEARCH;
pub use search::search_also;
pub use size::parse_size;
pub(crate) use warning::{WarnOnce, warn};
pub use warning::{WarningHandler, set_warning_handler};

use crate::common::once::Once;
use crate::{Arch, Result};

/// A compiled kernel.
#[derive(Clone)]
pub struct Compiled {
    /// Its address in the cache.
    pub key: Key,
    /// The machine code, as the driver loads it.
    pub cubin: Arc<[u8]>,
    /// Where this call got it.
    pub origin: Origin,
    /// What ptxas says that it uses.
    pub resources: Resources,
    /// All that NVRTC and ptxas printed when it was compiled.
    pub log: String,
}

/// Where a [`Compiled`] came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// NVRTC ran.
    Compiled,
    /// The disk cache had it.
    Disk,
    /// This process had it already.
    Memory,
}

impl Compiled {
    fn new(key: Key, cubin: &[u8], log: &str, origin: Origin) -> Self {
        Self { key, cubin: cubin.into(), origin, resources: Resources::parse(log), log: log.to_owned() }
    }

    /// The kernel's `extern "C"` name, as ptxas reported it.
    pub fn name(&self) -> &str {
        ptxas::kernel_name(&self.log).unwrap_or("(unnamed)")
    }
}

impl std::fmt::Debug for Compiled {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { key, origin, resources, .. } = self;
        write!(f, "Compiled({} {key}, {origin:?}, {resources:?})", self.name())
    }
}

/// Compiles `cuda` for `arch`, unless this process or [`Cache::from_env`] has the result.
pub fn compile(cuda: &str, arch: Arch) -> Result<Compiled> {
    static MEMORY: LazyLock<Once<Key, Compiled>> = LazyLock::new(Once::default);
    let mut origin = Origin::Memory;
    let compiled = MEMORY.get_or_try_init(&key(cuda, arch)?, || {
        Cache::from_env().compile(cuda, arch).inspect(|compiled| origin = compiled.origin)
    })?;
    warn_if_serialized(&compiled)?;
    Ok(Compiled { origin, ..compiled })
}

/// Such a kernel gives the right results, so nothing else would tell the user that it is slow.
fn warn_if_serialized(compiled: &Compiled) -> Result<()> {
    static SERIALIZED: WarnOnce = WarnOnce::new();
    let Some(reason) = ptxas::serialization(&compiled.log) else { return Ok(()) };
    let (nvrtc, name) = (Nvrtc::get()?, compiled.name());
    let advice = if reason.contains("register") {
        "A shorter tile needs fewer registers: try the schedule `tile 128 x 128`, or `tile 64 x 128`"
    } else {
        "Use a version that grouptile is tested with: run `pip install --target DIR 'nvidia-cuda-nvrtc-cu12==12.8.*'` \
         and set GROUPTILE_NVRTC=DIR/nvidia/cuda_nvrtc/lib/libnvrtc.so.12. If that warns too, please report it"
    };
    SERIALIZED.warn(&format!("{name} will be slow: {nvrtc} serialised its wgmma instructions {reason}. {advice}."))
}
