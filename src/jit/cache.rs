//! The disk cache. Whatever goes wrong with it is a warning, and the compile goes on.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::autotune::AutotuneCache;
use super::config::CacheConfig;
use super::folder::Folder;
use super::warning::{WarnOnce, say};
use super::{Compiled, Key, Nvrtc, Origin, key};
use crate::common::error::refuse;
use crate::{Arch, Result};

const DEFAULT_LIMIT: u64 = 1 << 30;

/// A lock or a temporary file this old was left by a killed process.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A folder of compiled kernels, which any number of processes may share.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<Folder>,
    limit: Option<Result<u64>>,
    log: bool,
}

/// One kernel in a [`Cache`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its key.
    pub key: Key,
    /// The kernel's `extern "C"` name, or in brackets why the entry is of no use: `(damaged)`.
    pub name: String,
    /// The size of its file.
    pub bytes: u64,
    /// When it was last written or read from disk.
    pub last_use: SystemTime,
}

/// What [`Cache::prune`] or [`Cache::clear`] removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    /// The number of kernels.
    pub entries: usize,
    /// The bytes freed.
    pub bytes: u64,
}

impl Cache {
    /// The cache in `$GROUPTILE_CACHE_DIR`, else `$XDG_CACHE_HOME/grouptile`, else `~/.cache/grouptile`.
    pub fn from_env() -> Self {
        Self::new(CacheConfig::read())
    }

    /// The cache in `dir`, which is trusted whoever can write to it, and is created when first needed.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self::new(CacheConfig { named_dir: Some(dir.into()), ..CacheConfig::read() })
    }

    fn new(CacheConfig { named_dir, default_dir, limit, log }: CacheConfig) -> Self {
        let named = named_dir.is_some();
        Self { folder: named_dir.or(default_dir).map(|dir| Folder::of_kernels(dir, named)), limit, log }
    }

    /// The folder, unless there is no home to put one in.
    pub fn dir(&self) -> Option<&Path> {
        self.folder.as_ref().map(|folder| folder.path.as_path())
    }

    /// The bytes that each compile prunes the cache to: `$GROUPTILE_CACHE_LIMIT`, else 1 GiB.
    pub fn limit(&self) -> Result<u64> {
        static IGNORED: WarnOnce = WarnOnce::new();
        self.limit.clone().unwrap_or(Ok(DEFAULT_LIMIT)).or_else(|error| {
            IGNORED.warn(&format!("GROUPTILE_CACHE_LIMIT is ignored: {error}")).map(|()| DEFAULT_LIMIT)
        })
    }

    /// Reads the kernel from disk, or else compiles and stores it. Keeps nothing in memory.
    pub fn compile(&self, cuda: &str, arch: Arch) -> Result<Compiled> {
        let key = key(cuda, arch)?;
        let Some(folder) = or_warn(self.folder())? else {
            return self.build(key, cuda, arch, "no cache");
        };
        let fetch = || folder.read(key).inspect(|_| folder.touch(key));
        if let Ok(hit) = fetch() {
            return Ok(hit);
        }
        let lock = or_warn(folder.lock(key))?;
        let compiled = match fetch() {
            Ok(hit) => return Ok(hit),
            Err(miss) => self.build(key, cuda, arch, miss.word())?,
        };
        let written = folder.write(&compiled);
        drop(lock);
        // Pruning follows a failed write too: it may make room for the next.
        or_warn(written.and(self.prune(self.limit()?)))?;
        Ok(compiled)
    }

    /// Every entry, the most recently used first. Listing does not count as use.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let folder = self.folder()?;
        let name = |key| folder.read(key).map_or_else(|miss| format!("({})", miss.word()), |hit| hit.name().to_owned());
        let files = folder.list()?.into_iter().filter(|file| file.is_entry);
        Ok(files
            .map(|file| Entry { key: file.key, name: name(file.key), bytes: file.bytes, last_use: file.last_use })
            .collect())
    }

    /// Removes the least recently used entries until the rest fit in `max_bytes`. Other people's files stay.
    pub fn prune(&self, max_bytes: u64) -> Result<Removed> {
        self.folder()?.prune(max_bytes, ABANDONED)
    }

    /// Removes every file that the cache made, tuned schedules included, and no other. Only kernels are counted.
    pub fn clear(&self) -> Result<Removed> {
        let removed = self.folder()?.prune(0, Duration::ZERO)?;
        self.autotune()?.clear().and(Ok(removed))
    }

    /// The tuned schedules. They are small and cost a search each, so pruning spares them.
    pub(crate) fn autotune(&self) -> Result<AutotuneCache> {
        Ok(AutotuneCache(self.folder()?.schedules()))
    }

    fn folder(&self) -> Result<&Folder> {
        let Some(folder) = &self.folder else {
            refuse!(Io, "there is no home folder to keep the cache in; set GROUPTILE_CACHE_DIR");
        };
        folder.check().map(|()| folder)
    }

    fn build(&self, key: Key, cuda: &str, arch: Arch, miss: &str) -> Result<Compiled> {
        let start = Instant::now();
        let (cubin, log) = Nvrtc::get()?.compile(cuda, arch)?;
        let compiled = Compiled::new(key, &cubin, &log, Origin::Compiled);
        if self.log {
            let (name, seconds) = (compiled.name(), start.elapsed().as_secs_f64());
            say(&format!("compiled {name} for {arch} in {seconds:.2} s, key {key} ({miss})"));
        }
        Ok(compiled)
    }
}

/// Turns trouble with a cache into `None`, and warns of the first that this process has.
fn or_warn<T>(outcome: Result<T>) -> Result<Option<T>> {
    static TROUBLE: WarnOnce = WarnOnce::new();
    outcome.map(Some).or_else(|error| {
        TROUBLE.warn(&format!("{error}. Going on, but kernels may be compiled again in each process.")).map(|()| None)
    })
}
