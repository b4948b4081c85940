//! The environment variables that the JIT heeds. `docs/cache.md` describes them.

use std::env;
use std::path::PathBuf;

use super::parse_size;
use crate::Result;

/// Where the disk cache is, and how it behaves.
pub(super) struct CacheConfig {
    /// `GROUPTILE_CACHE_DIR`
    pub named_dir: Option<PathBuf>,
    /// `grouptile` in `XDG_CACHE_HOME`, or else in `~/.cache`.
    pub default_dir: Option<PathBuf>,
    /// `GROUPTILE_CACHE_LIMIT`
    pub limit: Option<Result<u64>>,
    /// `GROUPTILE_LOG`
    pub log: bool,
}

impl CacheConfig {
    pub fn read() -> Self {
        let absolute = |name| variable(name).filter(|path| path.is_absolute());
        let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        Self {
            named_dir: variable("GROUPTILE_CACHE_DIR"),
            default_dir: caches.map(|caches| caches.join("grouptile")),
            limit: variable("GROUPTILE_CACHE_LIMIT").map(|text| parse_size(&text.to_string_lossy())),
            log: variable("GROUPTILE_LOG").is_some_and(|value| value.as_os_str() != "0"),
        }
    }
}

/// Where to look for NVRTC.
pub(super) struct SearchConfig {
    /// `GROUPTILE_NVRTC`
    pub named: Option<PathBuf>,
    /// The prefixes that may hold a Python environment.
    pub prefixes: Vec<PathBuf>,
    /// The roots of CUDA toolkits.
    pub toolkits: Vec<PathBuf>,
}

impl SearchConfig {
    pub fn read() -> Self {
        let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
        let own_bin = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
        let path = variable("PATH").unwrap_or_default();
        let above_bins =
            own_bin.into_iter().chain(env::split_paths(&path)).filter_map(|bin| Some(bin.parent()?.into()));
        let user = variable("PYTHONUSERBASE").or_else(|| Some(variable("HOME")?.join(".local")));
        Self {
            named: variable("GROUPTILE_NVRTC"),
            prefixes: environments.chain(above_bins).chain(user).collect(),
            toolkits: ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).collect(),
        }
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
