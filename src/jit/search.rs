//! Where NVRTC may be, in the order to try.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fs, iter};

use super::config::SearchConfig;
use crate::common::loader::Loaded;

/// How the library's file name starts. Those of `libnvrtc.alt` and `libnvrtc-builtins` do not.
const LIBRARY: &str = "libnvrtc.so";

/// The names that the dynamic loader may know it by.
const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", LIBRARY];

/// How the host language finds NVRTC. The Python package sets it.
pub(crate) static HOST_SEARCH: OnceLock<fn() -> Option<PathBuf>> = OnceLock::new();

static GIVEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds `site-packages` folders in which to look for NVRTC's pip wheel, ahead of the usual ones.
///
/// This loads nothing, and changes nothing once NVRTC has been found. The current directory is never searched.
pub fn search_also(site_packages: Vec<PathBuf>) {
    GIVEN.lock().unwrap_or_else(PoisonError::into_inner).extend(site_packages);
}

/// Files to try, then bare names for the dynamic loader.
pub(super) fn candidates(config: &SearchConfig) -> impl Iterator<Item = PathBuf> {
    // A copy that is loaded under the bare name comes first, as cudarc can then be given no other.
    let loaded = iter::once(LIBRARY).chain(NAMES).filter_map(|name| Loaded::existing(name)?.file_of("nvrtcVersion"));

    let (here, given) = (env::current_dir().ok(), GIVEN.lock().unwrap_or_else(PoisonError::into_inner).clone());
    let given = given.into_iter().filter(move |folder| folder.canonicalize().ok() != here);
    let from_host = HOST_SEARCH.get().into_iter().filter_map(|search| search());

    let pythons = config.prefixes.iter().flat_map(|prefix| children(&prefix.join("lib"), "python3"));
    let sites = pythons.flat_map(|python| joined(python, ["site-packages", "dist-packages"]));

    let usual = iter::once("/usr/local/cuda".into()).chain(children(Path::new("/usr/local"), "cuda-"));
    let toolkits = config.toolkits.iter().cloned().chain(usual).flat_map(|root| joined(root, ["lib64", "lib"]));

    // A stray `:` in `LD_LIBRARY_PATH` makes the loader search the current directory.
    let system = NAMES.into_iter().map(PathBuf::from).filter(|name| !name.exists());

    let installed = sites.flat_map(in_wheels).chain(toolkits.flat_map(|folder| children(&folder, LIBRARY)));
    let all = loaded.chain(given.flat_map(in_wheels)).chain(from_host).chain(installed).chain(system);
    let mut seen = std::collections::HashSet::new();
    all.filter(move |path| seen.insert(path.clone()))
}

fn in_wheels(site: PathBuf) -> impl Iterator<Item = PathBuf> {
    joined(site, ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"]).into_iter().flat_map(|lib| children(&lib, LIBRARY))
}

fn joined(folder: PathBuf, names: [&str; 2]) -> [PathBuf; 2] {
    names.map(|name| folder.join(name))
}

/// What `folder` holds whose name has this start, higher versions first. A relative folder holds nothing.
fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.is_absolute().then(|| fs::read_dir(folder).ok()).flatten().into_iter().flatten().flatten();
    let named = all.filter(|child| child.file_name().as_bytes().starts_with(start.as_bytes()));
    let mut found: Vec<_> = named.map(|child| child.path()).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
}
