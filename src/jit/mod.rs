//! From CUDA text to a cubin: through memory, then the disk cache, then NVRTC. None of it needs a GPU or a driver.

mod cache;
mod entry;
mod folder;
mod key;
mod lock;
mod nvrtc;
mod once;
mod ptxas;
mod search;
mod shelf;
mod size;

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

pub use cache::{Cache, Entry, Removed};
pub use key::{Key, key};
pub use nvrtc::Nvrtc;
pub use once::Once;
pub use ptxas::Resources;
pub use search::search_also;
pub use size::parse_size;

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
    Ok(Compiled { origin, ..compiled })
}

/// An environment variable as a path. An empty one counts as unset.
fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Prints a line in one write, so that processes do not interleave. Unlike `eprintln!`, survives a closed stderr.
pub(crate) fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("grouptile: {message}\n").as_bytes());
}
