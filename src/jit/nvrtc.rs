//! Loads NVRTC and calls it.
//!
//! cudarc cannot be given a file: it opens the first of some bare names. So the chosen file is loaded first, calls go
//! through cudarc if it then opens that same file, and otherwise through our own handle.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};
use libloading::Library;

use super::{search, variable};
use crate::common::error::refuse;
use crate::{Arch, Error, Result};

/// Every option but the target. Without `--fmad=false`, a sum's bits would depend on what else the kernel stores.
pub(super) const OPTIONS: &[&str] = &["-std=c++17", "--fmad=false", "--ptxas-options=-v"];

/// Turns off NVRTC's own cache, whose hits come without ptxas's report. It changes no code, so it is not in the key.
const NO_CACHE: &str = "--no-cache";

const INSTALL: &str = "run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for a CUDA 12 driver), \
                       or set GROUPTILE_NVRTC to the path of a libnvrtc.so";

/// NVIDIA's run-time compiler, loaded for the life of the process.
#[derive(Debug)]
pub struct Nvrtc {
    path: PathBuf,
    version: (u32, u32),
    api: Api,
    _library: Library,
    _builtins: Option<Library>,
}

/// Declares the functions that we call, each with a method that takes cudarc's route or our own.
macro_rules! api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[derive(Debug)]
        #[allow(non_snake_case)]
        struct Api {
            through_cudarc: bool,
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(non_snake_case)]
        impl Api {
            /// Looks every function up at once, since cudarc would panic on a missing one.
            fn new(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of nvrtc.h, and `Nvrtc` keeps the library beside the pointers.
                unsafe { Ok(Self { through_cudarc: false, $($name: *library.get(stringify!($name))?,)* }) }
            }

            $(unsafe fn $name(&self, $($argument: $type),*) -> c_int {
                // SAFETY: the caller keeps the contract of the C function.
                unsafe {
                    if self.through_cudarc { sys::$name($($argument),*) as c_int } else { (self.$name)($($argument),*) }
                }
            })*
        }
    };
}

api! {
    nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    nvrtcCreateProgram(program: *mut Program, text: *const c_char, name: *const c_char, count: c_int,
                       headers: *const *const c_char, names: *const *const c_char);
    nvrtcCompileProgram(program: Program, count: c_int, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: Program, size: *mut usize);
    nvrtcGetProgramLog(program: Program, log: *mut c_char);
    nvrtcGetCUBINSize(program: Program, size: *mut usize);
    nvrtcGetCUBIN(program: Program, cubin: *mut c_char);
    nvrtcDestroyProgram(program: *mut Program);
}

/// What one run of the compiler gave.
struct Attempt {
    status: c_int,
    log: String,
    cubin: Vec<u8>,
}

impl Attempt {
    fn refused(&self, option: &str) -> bool {
        self.status == Status::NVRTC_ERROR_INVALID_OPTION as c_int && self.log.contains(option)
    }
}

impl Nvrtc {
    /// Finds and loads NVRTC on the first call that succeeds. `docs/cache.md` gives the order of the search.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Nvrtc> = OnceLock::new();
        static TURN: Mutex<()> = Mutex::new(());
        if let Some(found) = FOUND.get() {
            return Ok(found);
        }
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        match FOUND.get() {
            Some(found) => Ok(found),
            None => Self::find().map(|found| FOUND.get_or_init(|| found)),
        }
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn find() -> Result<Self> {
        if let Some(named) = variable("GROUPTILE_NVRTC") {
            let found = std::path::absolute(&named).map_err(|cause| cause.to_string()).and_then(Self::open);
            let named = named.display();
            return found.map_err(|why| {
                Error::Unavailable(format!("GROUPTILE_NVRTC names {named}, which cannot be used: {why}; {INSTALL}"))
            });
        }
        let mut rejected = String::new();
        for path in search::candidates() {
            match Self::open(path.clone()) {
                Ok(found) => return Ok(found),
                // A bare name that the loader does not know is no news.
                Err(why) if path.is_relative() && why.contains("cannot open") => {}
                Err(why) => rejected += &format!("\n  {} cannot be used: {why}", path.display()),
            }
        }
        refuse!(Unavailable, "NVRTC 12.0 or newer was not found; {INSTALL}{rejected}")
    }

    fn open(mut path: PathBuf) -> Result<Self, String> {
        let library = load(&path).map_err(reason)?;
        let mut api = Api::new(&library).map_err(reason)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { api.nvrtcVersion(&mut major, &mut minor) };
        // NVRTC's list of targets does not tell sm_90 from sm_90a, and a trial compile costs more than a cache hit.
        if major < 12 {
            return Err(format!("it is version {major}.{minor}, and sm_90a needs 12.0 or newer"));
        }
        let address = api.nvrtcVersion as usize;
        if path.is_relative() {
            let mapped = search::mappings().into_iter().find(|(addresses, _)| addresses.contains(&address));
            path = mapped.map_or(path, |(_, file)| file);
        }
        // NVRTC opens its builtins by bare name, which in a wheel works only if they are loaded already.
        let name = format!("libnvrtc-builtins.so.{major}.{minor}");
        let beside = |file: PathBuf| load(&file.with_file_name(&name)).ok();
        let builtins = path.is_absolute().then(|| path.canonicalize().ok().and_then(beside)).flatten();
        api.through_cudarc = cudarc_opens(address);
        Ok(Self { path, version: (major as u32, minor as u32), api, _library: library, _builtins: builtins })
    }

    /// The cubin and the log.
    pub(super) fn compile(&self, cuda: &str, arch: Arch) -> Result<(Vec<u8>, String)> {
        let target = format!("--gpu-architecture={arch}");
        let mut attempt = self.attempt(cuda, &[OPTIONS, &[&target, NO_CACHE]].concat())?;
        if attempt.refused(NO_CACHE) {
            attempt = self.attempt(cuda, &[OPTIONS, &[&target]].concat())?;
        }
        let ((major, minor), path, log) = (self.version, self.path.display(), attempt.log.trim_end());
        if attempt.refused("--gpu-architecture") {
            refuse!(Unavailable, "NVRTC {major}.{minor} ({path}) cannot compile for {arch}; for another, {INSTALL}");
        }
        if attempt.status == Status::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE as c_int {
            refuse!(Unavailable, "{path} needs libnvrtc-builtins.so.{major}.{minor} beside it; {INSTALL}\n{log}");
        }
        if attempt.status != 0 || attempt.cubin.is_empty() {
            refuse!(Cuda, "NVRTC {major}.{minor} failed with status {}:\n{log}", attempt.status);
        }
        Ok((attempt.cubin, attempt.log))
    }

    fn attempt(&self, cuda: &str, options: &[&str]) -> Result<Attempt> {
        let terminate = |text: &str| CString::new(text).map_err(|_| Error::Cuda("CUDA text holds a NUL byte".into()));
        let text = terminate(cuda)?;
        let options = options.iter().map(|option| terminate(option)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, null_mut());
        // SAFETY: the strings end in NUL and outlive the call, and there are no headers.
        let status =
            unsafe { api.nvrtcCreateProgram(&mut program, text.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()) };
        if status != 0 {
            refuse!(Cuda, "NVRTC could not create a program: status {status}");
        }
        // SAFETY: `program` is live until the last line, `pointers` are to the strings in `options`, and each read is
        // given the function that reports its size.
        unsafe {
            let status = api.nvrtcCompileProgram(program, pointers.len() as c_int, pointers.as_ptr());
            let log = api.read(program, Api::nvrtcGetProgramLogSize, Api::nvrtcGetProgramLog);
            let cubin = api.read(program, Api::nvrtcGetCUBINSize, Api::nvrtcGetCUBIN);
            api.nvrtcDestroyProgram(&mut program);
            Ok(Attempt { status, log: String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned(), cubin })
        }
    }
}

type Getter<T> = unsafe fn(&Api, Program, *mut T) -> c_int;

impl Api {
    /// One of a program's outputs, or nothing. `program` must be live, and `size` must give what `get` writes.
    unsafe fn read(&self, program: Program, size: Getter<usize>, get: Getter<c_char>) -> Vec<u8> {
        let mut length = 0;
        // SAFETY: the caller vouches for the program and for the length of the buffer.
        unsafe {
            if size(self, program, &mut length) != 0 || length == 0 {
                return Vec::new();
            }
            let mut bytes = vec![0u8; length];
            if get(self, program, bytes.as_mut_ptr().cast()) == 0 { bytes } else { Vec::new() }
        }
    }
}

fn load(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: loading runs the library's initialisers. The file is NVRTC by its name, or because the user says so.
    unsafe { Library::new(path) }
}

/// The loader's own words, which libloading keeps out of its message.
fn reason(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Whether cudarc's `nvrtcVersion` is the one at `address`.
fn cudarc_opens(address: usize) -> bool {
    let is_ours = |library: &Library| {
        // SAFETY: the symbol is compared, never called.
        unsafe { library.get::<*const c_void>("nvrtcVersion") }.is_ok_and(|symbol| *symbol as usize == address)
    };
    let names = cudarc::get_lib_name_candidates("nvrtc");
    if names.iter().any(|name| search::in_current_dir(name)) {
        return false;
    }
    // Its search is rehearsed first, since it panics if it finds nothing and never unloads a rival.
    let first = names.iter().find_map(|name| load(Path::new(name)).ok());
    // SAFETY: it loads what the rehearsal loaded, which is ours.
    first.is_some_and(|first| is_ours(&first)) && is_ours(unsafe { sys::culib() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_handle_gives_what_the_chosen_route_gives() {
        let found = Nvrtc::get().unwrap();
        let mut own = Nvrtc::open(found.path.clone()).unwrap();
        own.api.through_cudarc = false;
        let cubin = |nvrtc: &Nvrtc| nvrtc.compile("extern \"C\" __global__ void k() {}", Arch::Sm90).unwrap().0;
        assert_eq!(cubin(found), cubin(&own));
        assert!(own.attempt("", &["--no-such"]).unwrap().refused("--no-such"));
    }
}
