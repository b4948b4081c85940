//! Where NVRTC may be, in the order to try. Nothing here loads a library.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use super::variable;

/// How the library's file name starts. Those of `libnvrtc.alt` and `libnvrtc-builtins` do not.
const LIBRARY: &str = "libnvrtc.so";

static GIVEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds folders, such as Python's `sys.path`, in which to look for NVRTC's pip wheel ahead of the usual ones.
///
/// This loads nothing, and changes nothing once NVRTC has been found. The current directory is never searched.
pub fn search_also(site_packages: Vec<PathBuf>) {
    GIVEN.lock().unwrap_or_else(PoisonError::into_inner).extend(site_packages);
}

/// Files to try, then bare names for the system's loader. A step runs only if all before it have failed.
pub(super) fn candidates() -> impl Iterator<Item = PathBuf> {
    let steps: [fn() -> Vec<PathBuf>; 6] = [loaded, given, environments, python, toolkits, system];
    let mut seen = std::collections::HashSet::new();
    steps.into_iter().flat_map(|step| step()).filter(move |path| seen.insert(path.clone()))
}

/// The copies of NVRTC in this process, with the addresses of each of their parts.
pub(super) fn mappings() -> Vec<(Range<usize>, PathBuf)> {
    let parse = |line: &str| {
        let path = Path::new(&line[line.find('/')?..]);
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let addresses = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        named(path, LIBRARY).then(|| (addresses, path.to_owned()))
    };
    String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()).lines().filter_map(parse).collect()
}

/// Whether the loader could take this bare name from the current directory, as a stray `:` in
/// `LD_LIBRARY_PATH` makes it do.
pub(super) fn in_current_dir(name: &str) -> bool {
    Path::new(name).exists()
}

fn loaded() -> Vec<PathBuf> {
    mappings().into_iter().map(|(_, path)| path).collect()
}

fn given() -> Vec<PathBuf> {
    let here = env::current_dir().ok();
    let folders = GIVEN.lock().unwrap_or_else(PoisonError::into_inner).clone();
    wheels(folders.into_iter().filter(|folder| folder.canonicalize().ok() != here))
}

fn environments() -> Vec<PathBuf> {
    let named = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let own_bin = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let around_bins = own_bin.into_iter().chain(path_entries()).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let user = variable("PYTHONUSERBASE").or_else(|| Some(variable("HOME")?.join(".local")));
    let pythons = named.chain(around_bins).chain(user).flat_map(|prefix| children(&prefix.join("lib"), "python3"));
    wheels(pythons.flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]))
}

/// Asks `python3`, which finds what a shim such as pyenv's hides. `-I` keeps it from importing local files.
fn python() -> Vec<PathBuf> {
    let script = "import site; print(*site.getsitepackages(), sep='\\n')";
    let ask = |bin: PathBuf| Command::new(bin.join("python3")).args(["-I", "-c", script]).output().ok();
    let Some(answer) = path_entries().into_iter().find_map(ask) else { return Vec::new() };
    wheels(answer.stdout.split(|&byte| byte == b'\n').map(|line| OsStr::from_bytes(line).into()))
}

fn toolkits() -> Vec<PathBuf> {
    let named = ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
    let roots = named.chain(["/usr/local/cuda".into()]).chain(children(Path::new("/usr/local"), "cuda-"));
    roots.flat_map(|root| ["lib64", "lib"].map(|lib| children(&root.join(lib), LIBRARY))).flatten().collect()
}

fn system() -> Vec<PathBuf> {
    let names = ["libnvrtc.so.13", "libnvrtc.so.12", LIBRARY];
    names.into_iter().filter(|name| !in_current_dir(name)).map(PathBuf::from).collect()
}

fn wheels(sites: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let layouts = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
    sites.flat_map(|site| layouts.map(|layout| children(&site.join(layout), LIBRARY))).flatten().collect()
}

fn path_entries() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|entry| entry.is_absolute()).collect()
}

/// What `folder` holds whose name has this start, higher versions first. A relative folder holds nothing.
fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.is_absolute().then(|| fs::read_dir(folder).ok()).flatten().into_iter().flatten().flatten();
    let mut found: Vec<_> = all.map(|child| child.path()).filter(|path| named(path, start)).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
}

fn named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
}
