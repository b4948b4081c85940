//! The disk cache. Nothing that goes wrong with it fails a compile.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::folder::Folder;
use super::shelf::Shelf;
use super::{Compiled, Key, Nvrtc, Origin, key, parse_size, say, variable};
use crate::common::error::refuse;
use crate::{Arch, Error, Result};

const DEFAULT_LIMIT: u64 = 1 << 30;

/// A lock or a temporary file this old was left by a killed process.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A folder of compiled kernels, which any number of processes may share.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<Folder>,
    limit: u64,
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
        if let Some(dir) = variable("GROUPTILE_CACHE_DIR") {
            return Self::at(dir);
        }
        let absolute = |name| variable(name).filter(|path| path.is_absolute());
        let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        Self { folder: base.map(|base| Folder::of_kernels(base.join("grouptile"), false)), limit: limit() }
    }

    /// The cache in `dir`, which is trusted whoever can write to it, and is created when first needed.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { folder: Some(Folder::of_kernels(dir.into(), true)), limit: limit() }
    }

    /// The folder, unless there is no home to put one in.
    pub fn dir(&self) -> Option<&Path> {
        self.folder.as_ref().map(|folder| folder.path.as_path())
    }

    /// The bytes that each compile prunes the cache to: `$GROUPTILE_CACHE_LIMIT`, else 1 GiB.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Reads the kernel from disk, or else compiles and stores it. Keeps nothing in memory.
    pub fn compile(&self, cuda: &str, arch: Arch) -> Result<Compiled> {
        let key = key(cuda, arch)?;
        let Ok(folder) = self.folder().inspect_err(warn) else {
            return build(key, cuda, arch, "no cache");
        };
        let fetch = || folder.read(key).inspect(|_| folder.touch(key));
        if let Ok(hit) = fetch() {
            return Ok(hit);
        }
        let lock = folder.lock(key).inspect_err(warn);
        let compiled = match fetch() {
            Ok(hit) => return Ok(hit),
            Err(miss) => build(key, cuda, arch, miss.word())?,
        };
        let written = folder.write(&compiled);
        drop(lock);
        // Pruning follows a failed write too: it may make room for the next.
        let _ = written.and(self.prune(self.limit)).inspect_err(warn);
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
        self.shelf()?.clear().and(Ok(removed))
    }

    /// The tuned schedules. They are small and cost a search each, so pruning spares them.
    pub(crate) fn shelf(&self) -> Result<Shelf> {
        Ok(Shelf(self.folder()?.schedules()))
    }

    fn folder(&self) -> Result<&Folder> {
        let Some(folder) = &self.folder else {
            refuse!(Io, "there is no home folder to keep the cache in; set GROUPTILE_CACHE_DIR");
        };
        folder.check().map(|()| folder)
    }
}

fn build(key: Key, cuda: &str, arch: Arch, miss: &str) -> Result<Compiled> {
    let start = Instant::now();
    let (cubin, log) = Nvrtc::get()?.compile(cuda, arch)?;
    let compiled = Compiled::new(key, &cubin, &log, Origin::Compiled);
    if variable("GROUPTILE_LOG").is_some_and(|value| value.as_os_str() != "0") {
        let (name, seconds) = (compiled.name(), start.elapsed().as_secs_f64());
        say(&format!("compiled {name} for {arch} in {seconds:.2} s, key {key} ({miss})"));
    }
    Ok(compiled)
}

fn limit() -> u64 {
    static WARNED: std::sync::Once = std::sync::Once::new();
    let Some(text) = variable("GROUPTILE_CACHE_LIMIT") else { return DEFAULT_LIMIT };
    parse_size(&text.to_string_lossy()).unwrap_or_else(|error| {
        WARNED.call_once(|| say(&format!("warning: GROUPTILE_CACHE_LIMIT is ignored: {error}")));
        DEFAULT_LIMIT
    })
}

/// Reports the first trouble that this process has with a cache.
fn warn(error: &Error) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED
        .call_once(|| say(&format!("warning: {error}. Going on, but kernels may be compiled again in each process.")));
}
